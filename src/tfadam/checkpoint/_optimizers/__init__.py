"""From tensors to optimizers: which moments belong to which variable. One module for each way of naming them."""

from collections.abc import Callable

from tfadam.checkpoint._formats.source import Naming, Source
from tfadam.checkpoint._optimizers import metadata, name_based, object_based
from tfadam.checkpoint._optimizers.inventory import Hints, Inventory
from tfadam.checkpoint._optimizers.keras import h5, numbered_vars, regularizers

_SCHEMES: dict[Naming, Callable[[Source, Hints], Inventory]] = {
    Naming.SAVER: name_based.find,
    Naming.OBJECT_GRAPH: object_based.find,
    Naming.KERAS_H5: h5.find,
    Naming.KERAS_VARS: numbered_vars.find,
    Naming.METADATA: metadata.find,
}


def find(source: Source, hints: Hints) -> Inventory:
    if unknown := [key for key in hints.trainable or () if key not in source.tensors]:
        raise ValueError(f"trainable names {unknown[0]!r}, which is not a key in {source.path}.")
    return _SCHEMES[source.naming](source, hints) | regularizers.find(source)
