"""One kind of error for every unreadable file, and the limit on decompression."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

_ALWAYS_EXPANDED = 256 << 20
_MOST_EXPANSION = 100
_NOT_THE_FILES_FAULT = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE)
_LFS_POINTER = b"version https://git-lfs"


class CheckpointError(ValueError):
    """A checkpoint is missing, truncated, corrupt or of an unknown kind. The message names the file."""


def damaged(path: Path, cause: str) -> CheckpointError:
    if is_lfs_pointer(path):
        return CheckpointError(f"{path} is only a Git LFS pointer. Run `git lfs pull`.")
    return CheckpointError(f"{path} is truncated or corrupt: {cause}. Copy or download it again.")


def is_lfs_pointer(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


@contextlib.contextmanager
def damaged_if(path: Path, *raised: type[Exception]) -> Iterator[None]:
    """Turns what a parsing library raises on bad bytes into a CheckpointError. Keep our own logic outside."""
    try:
        yield
    except (CheckpointError, PermissionError):
        raise
    except raised as error:
        if isinstance(error, OSError) and error.errno in _NOT_THE_FILES_FAULT:
            raise OSError(f"{path} could not be read or unpacked: {error.strerror}.") from error
        raise damaged(path, f"{type(error).__name__}: {error}") from error


def check_expansion(path: Path, stored: int, expanded: int) -> None:
    """Raises if a whole checkpoint of `stored` bytes, or what has been seen of it so far, expands too far."""
    if expanded > max(_ALWAYS_EXPANDED, _MOST_EXPANSION * stored):
        raise CheckpointError(
            f"{path} would expand from {stored:,} to {expanded:,} bytes. Past {_ALWAYS_EXPANDED >> 20} "
            f"MiB the limit is {_MOST_EXPANSION} times. If the file is sound, save it without compression."
        )
