"""All that the commands may use of this package, beyond its public names."""

from tfadam.checkpoint._destination import parse_destination
from tfadam.checkpoint._edits.convert import convert
from tfadam.checkpoint._edits.diff import Difference, Gap, difference
from tfadam.checkpoint._edits.edited import Edited
from tfadam.checkpoint._edits.rename import new_keys, rename
from tfadam.checkpoint._edits.reset import reset
from tfadam.checkpoint._edits.strip import strip
from tfadam.checkpoint._optimizers.inventory import AdamRecord
from tfadam.checkpoint._read import Contents, contents_of, record_of
from tfadam.checkpoint._survey import Survey, UpdateGap

__all__ = [
    "AdamRecord",
    "Contents",
    "Difference",
    "Edited",
    "Gap",
    "Survey",
    "UpdateGap",
    "contents_of",
    "convert",
    "difference",
    "new_keys",
    "parse_destination",
    "record_of",
    "rename",
    "reset",
    "strip",
]
