"""The order of a sparse step, for backends that cannot tell rows apart while they pass over a table."""

from typing import Protocol

from tfadam._rule import Number, Options, VariableState
from tfadam._settings import Settings


class SparseRows(Protocol):
    """A variable, with a gradient for some of its rows that is already clipped and free of duplicates."""

    def updated_rows(self, options: Options) -> VariableState[Number]:
        """Returns new values for the gradient's rows. The table stays as it is."""

    def update_as_absent(self, options: Options) -> None:
        """Updates every row in place, with no gradient."""

    def write_rows(self, rows: VariableState[Number]) -> None: ...


def update_table(table: SparseRows, settings: Settings) -> None:
    """Treats all rows as absent, which is one plain pass, and then writes the gradient's rows over the result."""
    rows = table.updated_rows(present_row_options(settings))
    absent = settings.absent_row_options()
    if absent is not None:
        table.update_as_absent(absent)
    table.write_rows(rows)


def present_row_options(settings: Settings) -> Options:
    """Returns the options for the gradient's own rows.

    Slices are clipped before their duplicates are summed, so the update does not clip again.
    """
    return settings.options(sparse=True)._replace(clips_by_value=False, scales_gradient=False)
