"""From tensors to optimizers: which moments belong to which variable. One module for each way of naming them."""

from collections.abc import Callable

from tfadam.checkpoint._formats.source import Naming, Source
from tfadam.checkpoint._pairing import keras_h5, keras_penalties, keras_vars, layout, names, objects
from tfadam.checkpoint._pairing.found import Findings, Hints

_SCHEMES: dict[Naming, Callable[[Source, Hints], Findings]] = {
    Naming.SAVER: names.find,
    Naming.OBJECT_GRAPH: objects.find,
    Naming.KERAS_H5: keras_h5.find,
    Naming.KERAS_VARS: keras_vars.find,
    Naming.LAYOUT: layout.find,
}


def find(source: Source, hints: Hints) -> Findings:
    if unknown := [key for key in hints.trainable or () if key not in source.tensors]:
        raise ValueError(f"trainable names {unknown[0]!r}, which is not a key in {source.path}.")
    findings = _SCHEMES[source.naming](source, hints)
    # A SavedModel of a subclassed model has no graph of layers, but still describes each layer.
    keras_penalties.add(source.config or {"config": list(source.keras_nodes.values())}, findings)
    return findings
