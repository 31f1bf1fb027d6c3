"""The CPU kernel's surroundings: threads, forks, the floating-point mode, the cache, huge arrays."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scenarios
from oracles import oracle
from support import assert_same_outcome, python

import tfadam
from tfadam._cli.verify.drivers import run_numpy

LARGE = {"shapes": {"a": (700_001,), "b": (3,), "t": (9001, 63)}, "sparse": {"t"}, "steps": 5}
ONE_STEP = """
    import numpy as np, tfadam
    w = np.ones(1 << 20, np.float32)
    optimizer = tfadam.Adam([w], 0.5)
    optimizer.step([w.copy()])
    assert abs(w - 0.5).max() < 1e-4
"""


@pytest.fixture(autouse=True)
def default_threads():
    yield
    tfadam.set_num_threads(None)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_thread_computes_tensorflows_bits(threads):
    problem = scenarios.problem(**LARGE)
    tfadam.set_num_threads(threads)
    assert_same_outcome(run_numpy(problem), oracle(problem))


def test_norms_do_not_depend_on_the_threads():
    problem = scenarios.problem(**LARGE, dtype="float64", global_clipnorm=1.0)
    tfadam.set_num_threads(1)
    alone = run_numpy(problem)
    tfadam.set_num_threads(3)
    assert_same_outcome(run_numpy(problem), alone)


def test_stepping_from_several_python_threads():
    problem = scenarios.problem(**LARGE)
    with ThreadPoolExecutor(4) as pool:
        for outcome in pool.map(run_numpy, [problem] * 8):
            assert_same_outcome(outcome, run_numpy(problem))


def test_the_callers_floating_point_mode_is_restored():
    run_numpy(scenarios.problem(**LARGE))
    assert np.float64(sys.float_info.min) / 2 > 0


def test_thread_count(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    for variable, expected in ("", 3), ("2", 2), ("2,1", 2), ("64", 3), ("0", 3), ("many", 3):
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
        assert tfadam.get_num_threads() == expected
    tfadam.set_num_threads(7)
    assert tfadam.get_num_threads() == 7
    with pytest.raises(ValueError, match="1 or more"):
        tfadam.set_num_threads(0)


def test_a_forked_child_and_a_late_thread_can_step():
    code = """
    import os, threading
    tfadam.set_num_threads(2)
    optimizer.step([w.copy()])
    if (child := os.fork()) == 0:
        optimizer.step([w.copy()])
        os._exit(0 if "tfadam_0" in [thread.name for thread in threading.enumerate()] else 1)
    assert os.waitpid(child, 0)[1] == 0
    threading.Timer(0.2, lambda: print(optimizer.step([w.copy()]) or "stepped")).start()
    """
    assert python(code=ONE_STEP + code) == "stepped\n"


def test_compiled_code_is_cached(tmp_path):
    cold, warm = (python(code=ONE_STEP, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in "12")
    assert "data saved" in cold
    assert "data loaded" in warm
    assert "data saved" not in warm


def test_kernels_that_different_processes_cached_do_not_take_each_others_place(tmp_path):
    def sums_of_squares(*dtypes):
        code = f"""
        import numpy as np
        from tfadam._cpu import dense, threads
        from tfadam._settings import Settings
        for dtype in {dtypes}:
            print(*dense.strided_sum_of_squares(np.ones(1000, dtype), Settings(clipvalue=0.5), threads.ThreadPool()))
        """
        # Numba spells a set of flags into each name, in the order of their hashes.
        return python(code=code, NUMBA_CACHE_DIR=str(tmp_path), PYTHONHASHSEED="0").split()

    assert sums_of_squares("float64") == sums_of_squares("float32") == ["250.0"]
    assert sums_of_squares("float32", "float64") == ["250.0", "250.0"]


def test_it_runs_with_nowhere_to_write_a_cache(tmp_path):
    shutil.copytree(Path(tfadam.__file__).parent, tmp_path / "tfadam", ignore=shutil.ignore_patterns("__pycache__"))
    blocker = tmp_path / "tfadam" / "_cpu" / "__pycache__"
    blocker.touch()  # permissions would not stop root
    nowhere = str(blocker / "cache")
    printed = python(code=ONE_STEP + "    print(tfadam.__file__)", cwd=tmp_path, XDG_CACHE_HOME=nowhere, HOME=nowhere)
    assert str(tmp_path) in printed
    assert not list(tmp_path.rglob("*.nbi"))


def test_other_processors_run_and_keep_subnormals(tmp_path):
    code = """
    import numba, numpy as np, platform, tfadam
    platform.machine = lambda: "ppc64le"
    optimizer = tfadam.Adam([np.ones(1, np.float32)])
    optimizer.step([np.float32([1e-19])])
    print(0 < optimizer.export_state().v["0"][0] < np.finfo("f").tiny)
    """
    assert python(code=code, NUMBA_CACHE_DIR=str(tmp_path)) == "True\n"


def test_importing_loads_no_framework_and_no_compiler():
    heavy = {"numba", "tensorflow", "torch", "jax", "keras", "h5py"}
    assert not heavy & set(python(code="import sys, tfadam; print(*sys.modules)").split())


def test_a_table_past_two_to_the_31_elements(tmp_path):
    """Untouched pages cost nothing, so a lazy step reaches these offsets in a few megabytes."""
    code = """
    import numpy as np, tfadam
    table, small = np.zeros((2**25 + 9, 64), np.float16), np.zeros((1, 64), np.float16)
    for w in table, small:
        tfadam.Adam([w], lazy=True).step([tfadam.IndexedSlices(np.ones((1, 64), np.float16), [len(w) - 1])])
    print(table.size > 2**31, (table[-1] == small).all(), small.all(), table[:9].any())
    """
    assert python(code=code) == "True True True False\n"


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_cache_file_that_was_cut_short_is_made_again(suffix, tmp_path):
    python(code=ONE_STEP, NUMBA_CACHE_DIR=str(tmp_path))
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2 if suffix == "nbc" else 0])
    assert "data saved" in python(code=ONE_STEP, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in python(code=ONE_STEP, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")


def test_float16_on_a_processor_without_instructions_for_it():
    """Every float16 is a weight, and the decay makes NumPy's rounding of it the expected result."""
    code = """
    import numpy as np, tfadam
    from support import assert_same_bits
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    for rate, decay in (1.0, 0.0), (1.0, 0.37), (1.0, 0.5), (1.0, 0.999), (-1.0, 0.25):
        w, wide = every.copy(), every.astype(np.float32)
        tfadam.Adam([w], rate, weight_decay=decay, variant="keras").step([np.zeros_like(w)])
        with np.errstate(all="ignore"):
            decayed = wide - wide * np.float32(decay) * np.float32(rate) if decay else wide
            expected = decayed - np.float32(0) * np.float32(rate)
            assert_same_bits(w, expected.astype(np.float16))
    """
    python(code=code, NUMBA_CPU_NAME="generic")
