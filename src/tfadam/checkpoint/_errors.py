"""One kind of error for every unreadable file, and the limit on decompression."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

_ALWAYS_EXPANDED, _MOST_EXPANSION = 256 << 20, 100
_NOT_THE_FILES_FAULT = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE)


class CheckpointError(ValueError):
    """A checkpoint is missing, truncated, corrupt or of an unknown kind. The message names the file."""


def damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} is truncated or corrupt: {cause}. Copy or download it again.")


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """The parsers underneath raise many types on bad bytes; callers should need to catch one."""
    try:
        yield
    except (CheckpointError, PermissionError, MemoryError, ImportError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NOT_THE_FILES_FAULT:
            raise OSError(f"{path} could not be read or unpacked: {error.strerror}.") from error
        raise damaged(path, f"{type(error).__name__}: {error}") from error


def check_expansion(path: Path, what: str, stored: int, expanded: int) -> None:
    if expanded > max(_ALWAYS_EXPANDED, _MOST_EXPANSION * stored):
        raise CheckpointError(
            f"{path}: {what} would expand from {stored:,} to {expanded:,} bytes. Past {_ALWAYS_EXPANDED >> 20} "
            f"MiB the limit is {_MOST_EXPANSION} times. If the file is sound, save it without compression."
        )
