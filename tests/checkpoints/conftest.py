import pytest

from tfadam._cli import main


@pytest.fixture
def command(capsys):
    """Runs `tfadam ...`, and returns what it prints. A failure must be one line and a non-zero exit."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        code = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert bool(code) == fails, printed
        assert not fails or printed.err.count("\n") == 1
        return printed.err if fails else printed.out

    return run
