"""Which of a checkpoint's optimizers trained the port's weights."""

from collections.abc import Sequence

from tfadam._resume.open_points import misfit_error
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import Contents, StoredAdam


def owner_of(contents: Contents, keys: set[str]) -> StoredAdam | None:
    """Returns the one Adam that trains these weights, or None if there is none. It raises if several may."""
    owners = owners_of(contents, keys)
    if is_in_doubt(contents, owners, keys) or (contents.inventory.unpaired and len(contents.optimizers) == 1):
        raise misfit_error(
            contents.source.path,
            [f"{' '.join(contents.inventory.notes)} Then pass what tfadam.checkpoint.read returns"],
        )
    if not owners:
        has_taken_no_step = len(contents.optimizers) == 1 and not contents.optimizers[0].m
        return contents.optimizers[0] if has_taken_no_step else None

    trained = {key for state in owners for key in state.m} & keys
    complete = [state for state in owners if trained <= state.m.keys()]
    exact = [state for state in complete if state.m.keys() <= keys]
    if len(best := exact or complete) == 1:
        return best[0]
    problem = (
        f"the optimizers {listed(state.name for state in owners)} each train some or all of these weights. "
        "Resume each part of the model on its own, or pass one of tfadam.checkpoint.read(path).optimizers"
    )
    raise misfit_error(contents.source.path, [problem])


def owners_of(contents: Contents, keys: set[str]) -> list[StoredAdam]:
    """Returns each Adam that has moments for any of these weights."""
    return [state for state in contents.optimizers if not keys.isdisjoint(state.m)]


def is_in_doubt(contents: Contents, owners: Sequence[StoredAdam], keys: set[str]) -> bool:
    """Returns whether moments that the file cannot place may belong to these weights."""
    are_all_placed = len(owners) == 1 and keys <= owners[0].m.keys()
    return bool(contents.inventory.unpaired) and not are_all_placed
