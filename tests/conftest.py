import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Threads that spin while they wait would take the core of the other pytest worker.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["JAX_PLATFORMS"] = "cpu"

import hypothesis
import pytest

pytest.register_assert_rewrite("devices", "scenarios", "support", "written")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """Under `-m quick`, the other files are not even imported, since they need frameworks."""
    if config.getoption("markexpr") == "quick" and collection_path.match("test_*.py"):
        return "pytest.mark.quick" not in collection_path.read_text("utf-8")
    return None


def pytest_collection_finish(session):
    """TensorFlow fixes its devices at first use, and the strategy tests need two."""
    import sys

    if tf := sys.modules.get("tensorflow"):
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.fixture
def command(capsys):
    """Runs `tfadam ...`, and returns what it prints. A failure must be one line and a non-zero exit."""
    from tfadam._cli import main

    def run(*arguments, fails=False):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert bool(code) == fails, printed
        assert not fails or printed.err.count("\n") == 1
        return printed.err if fails else printed.out

    return run
