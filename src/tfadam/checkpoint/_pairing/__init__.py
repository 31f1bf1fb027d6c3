"""From tensors to optimizers: which moments belong to which variable. One module for each scheme."""

from tfadam.checkpoint import _bundle, _hdf5, _safetensors
from tfadam.checkpoint._errors import parsing
from tfadam.checkpoint._pairing import keras_h5, keras_vars, names, objects
from tfadam.checkpoint._pairing.found import Findings, Found, Hints
from tfadam.checkpoint._stored import Source


def find(source: Source, hints: Hints) -> Findings:
    schemes = {
        _bundle.OBJECT_BASED: objects.find,
        _hdf5.H5: keras_h5.find,
        _hdf5.WEIGHTS_H5: keras_vars.find,
        _hdf5.ZIP: keras_vars.find,
    }
    if source.format in schemes:
        if unknown := [key for key in hints.trainable or () if key not in source.tensors]:
            raise ValueError(f"trainable names {unknown[0]!r}, which is not a key in {source.path}.")
        with parsing(source.path):
            return schemes[source.format](source, hints)
    if source.format == _safetensors.FORMAT and source.details:
        with parsing(source.path):
            layout = source.details
            optimizers = [Found(**fields) for fields in layout["optimizers"]]
            findings = Findings(optimizers, set(layout["state"]), layout["unpaired"], layout["notes"])
            findings.name_based = layout["name_based"]
            findings.partitions = layout["partitions"]
        if not (findings.name_based and hints.owners):
            return findings
    return names.find(source, hints)
