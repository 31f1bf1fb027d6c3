"""The objects that a configuration holds beside its layers: activations, initializers, regularizers and constraints."""

from tfadam._model import ops
from tfadam._model.keras.dialect import Dialect
from tfadam._model.ops.activations import ACTIVATIONS
from tfadam._model.records import KerasObject, Regularizer
from tfadam._support import json_values
from tfadam.checkpoint._for_resuming import KERAS_PACKAGES, as_call, class_and_config, penalty_of

_ACTIVATIONS = {
    **{name: ops.Activation(name) for name in ACTIVATIONS if name != "gelu_by_tanh"},
    "swish": ops.Activation("silu"),
    "hard_swish": ops.Activation("hard_silu"),
    "relu6": ops.Activation("relu", max_value=6.0),
    "leaky_relu": ops.Activation("leaky_relu", slope=0.2),
    "softmax_v2": ops.Activation("softmax"),  # tf.nn.softmax
    "log_softmax_v2": ops.Activation("log_softmax"),
    "exp": ops.Activation("exponential"),
}
_NO_MODULE = "builtins"  # what a .keras file long stated for every function, Keras's losses included


def is_keras_own(serialized: object) -> bool:
    """Whether nothing shows that it is the user's. Early versions do not state a module."""
    outer = json_values.as_object(serialized)
    return str(outer.get("module", "keras")).partition(".")[0] in KERAS_PACKAGES


def activation_named(serialized: object, dialect: Dialect) -> ops.Activation | None:
    """Returns None for a function that is unknown, or the user's."""
    outer = json_values.as_object(serialized)
    name = outer.get("config") if outer.get("class_name") == "function" else serialized
    is_of_tensorflow = name in ("softmax_v2", "log_softmax_v2") and outer.get("module") == _NO_MODULE
    if not isinstance(name, str) or not (is_keras_own(serialized) or is_of_tensorflow):
        return None
    if name == "gelu" and str(outer.get("module")).startswith(("keras.ops", "keras.src.ops")):
        return ops.Activation("gelu_by_tanh")
    if name == "hard_sigmoid":
        return ops.Activation(name, slope=dialect.hard_sigmoid_slope)
    return _ACTIVATIONS.get(name)


def object_of(serialized: object) -> KerasObject:
    name, config = class_and_config(serialized)
    if not is_keras_own(serialized) and json_values.as_object(serialized).get("module") != _NO_MODULE:
        return KerasObject(as_call(serialized))
    return KerasObject(as_call(serialized), name, {key: json_values.plain_value(each) for key, each in config.items()})


def regularizer_of(serialized: object) -> Regularizer | None:
    """Returns None for one that adds nothing."""
    regularizer = Regularizer.of(penalty_of((), "", serialized))
    return regularizer if serialized and any(regularizer) else None
