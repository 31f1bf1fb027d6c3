"""The loss that a Keras model was compiled with."""

import re
from collections.abc import Mapping, Sequence

from tfadam._model.keras import objects
from tfadam._model.keras.dialect import Dialect
from tfadam._model.records import KerasObject, Loss, LossTerm, Node
from tfadam._support import json_values

_FUNCTIONS = (
    "mean_squared_error", "mean_absolute_error", "mean_absolute_percentage_error", "mean_squared_logarithmic_error",
    "binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy", "binary_focal_crossentropy",
    "categorical_focal_crossentropy", "huber", "log_cosh", "kl_divergence", "poisson", "cosine_similarity", "hinge",
    "squared_hinge", "categorical_hinge", "dice", "tversky", "ctc",
)  # fmt: skip
# By a class's or a function's name, in lower case and without underscores.
_FUNCTION_BY_NAME = {
    **{name.replace("_", ""): name for name in _FUNCTIONS},
    "mse": "mean_squared_error", "mae": "mean_absolute_error", "mape": "mean_absolute_percentage_error",
    "msle": "mean_squared_logarithmic_error", "bce": "binary_crossentropy", "kld": "kl_divergence",
    "kullbackleiblerdivergence": "kl_divergence", "huberloss": "huber",
}  # fmt: skip
_SHOWN = ("from_logits", "label_smoothing", "delta")


def read(training: json_values.Object, outputs: Sequence[Node], names: Sequence[str], dialect: Dialect) -> Loss | None:
    """`names` has the key or the layer by which `compile` knows each output."""
    stored = training.get("loss")
    if not stored:
        return None
    functions, weights = (_by_output(each, names) for each in (stored, training.get("loss_weights")))
    terms = {
        output: LossTerm(_function(function), weight if isinstance(weight, (int, float)) else 1.0)
        for output, function, weight in zip(outputs, functions, weights)
        if function
    }
    return Loss(terms, _in_words(stored), averages_over_unmasked_steps=dialect.since(2, 10) or dialect.is_standalone)


def _by_output(stored: object, names: Sequence[str]) -> Sequence[object]:
    stored = json_values.plain_value(stored)
    if isinstance(stored, Mapping) and "class_name" not in stored:
        return [stored.get(name) for name in names]
    if isinstance(stored, tuple):
        return [*stored, *[None] * len(names)]
    return [stored] * len(names)


def _function(serialized: object) -> KerasObject:
    stored = objects.object_of(serialized)
    name = _FUNCTION_BY_NAME.get(stored.name.lower().replace("_", ""), "")
    settings = {key: value for key, value in stored.settings.items() if key not in ("name", "fn", "dtype")}
    return KerasObject(_in_words(serialized), name, settings)


def _in_words(loss: object) -> str:
    if isinstance(loss, dict) and "class_name" in loss:
        config = loss.get("config")
        if isinstance(config, str):
            return config
        options = {name: json_values.as_object(config).get(name) for name in _SHOWN}
        if re.fullmatch("sum|none", str(reduction := json_values.as_object(config).get("reduction"))):
            options["reduction"] = reduction
        return f"{loss['class_name']}({', '.join(f'{name}={value}' for name, value in options.items() if value)})"
    if isinstance(loss, dict):
        return ", ".join(f"{name}: {_in_words(each)}" for name, each in loss.items())
    return ", ".join(map(_in_words, loss)) if isinstance(loss, list) else json_values.as_text(loss)
