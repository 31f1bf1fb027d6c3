"""All that `_model` and `_resume` may use of this package, beyond its public names."""

from tfadam.checkpoint._destination import parse_destination
from tfadam.checkpoint._formats.keras.keras_config import KERAS_PACKAGES, KerasLayer, LayerName
from tfadam.checkpoint._formats.keras.references import (
    Arguments,
    Reference,
    arguments_of,
    parsed,
    references_in,
    with_references_replaced,
)
from tfadam.checkpoint._formats.source import Naming, Source
from tfadam.checkpoint._formats.tensorflow.graph_def import VARIABLE_OPS, GraphDef, NodeDef, Output
from tfadam.checkpoint._formats.tensorflow.object_graph import ROOT, VARIABLE_SUFFIX, ObjectGraph, attribute_path
from tfadam.checkpoint._optimizers.inventory import Constraint, Partitions, Penalty, Topic
from tfadam.checkpoint._optimizers.keras.h5 import H5Weight, h5_weights
from tfadam.checkpoint._optimizers.keras.layer_groups import layer_names_of, variable_groups
from tfadam.checkpoint._optimizers.keras.optimizer_config import compiled_settings, is_standalone_keras, version_numbers
from tfadam.checkpoint._optimizers.keras.regularizers import as_call, class_and_config, penalty_of
from tfadam.checkpoint._optimizers.tf1_graph.arithmetic import constant_number
from tfadam.checkpoint._optimizers.tf1_graph.gradients import Backpropagation
from tfadam.checkpoint._optimizers.untrained import STATISTICS, is_bookkeeping, is_global_step
from tfadam.checkpoint._read import (
    Checkpoint,
    Contents,
    StoredAdam,
    contents_of,
    is_from_a_file,
    read,
    record_of,
    with_settings,
)
from tfadam.checkpoint._tensors import StoredTensor, Tensors, as_stored, cast, computed, in_memory
from tfadam.checkpoint._write import add_under_default_names, add_under_stored_names, write_like

__all__ = [
    "KERAS_PACKAGES",
    "ROOT",
    "STATISTICS",
    "VARIABLE_OPS",
    "VARIABLE_SUFFIX",
    "Arguments",
    "Backpropagation",
    "Checkpoint",
    "Constraint",
    "Contents",
    "GraphDef",
    "H5Weight",
    "KerasLayer",
    "LayerName",
    "Naming",
    "NodeDef",
    "ObjectGraph",
    "Output",
    "Partitions",
    "Penalty",
    "Reference",
    "Source",
    "StoredAdam",
    "StoredTensor",
    "Tensors",
    "Topic",
    "add_under_default_names",
    "add_under_stored_names",
    "arguments_of",
    "as_call",
    "as_stored",
    "attribute_path",
    "cast",
    "class_and_config",
    "compiled_settings",
    "computed",
    "constant_number",
    "contents_of",
    "h5_weights",
    "in_memory",
    "is_bookkeeping",
    "is_from_a_file",
    "is_global_step",
    "is_standalone_keras",
    "layer_names_of",
    "parse_destination",
    "parsed",
    "penalty_of",
    "read",
    "record_of",
    "references_in",
    "variable_groups",
    "version_numbers",
    "with_references_replaced",
    "with_settings",
    "write_like",
]
