"""The loss that a Keras model was compiled with."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from tfadam._model import ops
from tfadam._model.keras import objects
from tfadam._model.keras.dialect import Dialect
from tfadam._model.records import KerasObject, Loss, LossTerm, Node
from tfadam._support import json_values

_FUNCTIONS = (
    "mean_squared_error", "mean_absolute_error", "mean_absolute_percentage_error", "mean_squared_logarithmic_error",
    "binary_crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy", "binary_focal_crossentropy",
    "categorical_focal_crossentropy", "huber", "log_cosh", "kl_divergence", "poisson", "cosine_similarity", "hinge",
    "squared_hinge", "categorical_hinge",
)  # fmt: skip
_ABBREVIATIONS = {
    "mse": "mean_squared_error", "mae": "mean_absolute_error", "mape": "mean_absolute_percentage_error",
    "msle": "mean_squared_logarithmic_error", "bce": "binary_crossentropy", "kld": "kl_divergence",
}  # fmt: skip
# An .h5 has only a function's name, so one that is spelled in any other way is the user's.
_FUNCTION_BY_NAME = {
    **{spelling: name for name in _FUNCTIONS for spelling in (name, name.title().replace("_", ""))},
    **{spelling: name for short, name in _ABBREVIATIONS.items() for spelling in (short, short.upper())},
    "KLDivergence": "kl_divergence", "kullback_leibler_divergence": "kl_divergence", "logcosh": "log_cosh",
    "huber_loss": "huber",
}  # fmt: skip
_SHOWN = ("from_logits", "label_smoothing", "delta")


def read(training: json_values.Object, outputs: Sequence[Node], names: Sequence[str], dialect: Dialect) -> Loss | None:
    """`names` has the key or the layer by which `compile` knows each output."""
    stored = training.get("loss")
    if not stored:
        return None
    names = _numbered(names, outputs)
    functions, weights = _by_output(stored, names), _loss_weights(training.get("loss_weights"), names)
    if functions and weights and len(set(outputs)) == len(outputs):
        every = zip(outputs, functions, weights)
        terms = {output: _term(function, weight, output, dialect) for output, function, weight in every if function}
    else:
        terms = dict.fromkeys(outputs, LossTerm(KerasObject(_in_words(stored))))
    return Loss(
        terms,
        _in_words(stored),
        averages_over_unmasked_steps=dialect.since(2, 10) or dialect.is_standalone,
        adds_epsilon_in_logs=not (dialect.is_keras_3 or dialect.is_standalone),
    )


def _numbered(names: Sequence[str], outputs: Sequence[Node]) -> list[str]:
    """Keras 2 tells the outputs of one layer apart by a number."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in [*names, *[names[-1]] * (len(outputs) - len(names))]:
        numbered.append(f"{name}_{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return numbered


def _by_output(stored: object, names: Sequence[str]) -> Sequence[object] | None:
    """Returns None if it cannot be told which output each entry is for."""
    stored = json_values.plain_value(stored)
    if isinstance(stored, Mapping) and "class_name" not in stored:
        return [stored.get(name) for name in names] if stored.keys() <= set(names) else None
    if isinstance(stored, tuple):
        return stored if len(stored) == len(names) else None
    return [stored] * len(names)


def _loss_weights(stored: object, names: Sequence[str]) -> list[float] | None:
    given = [1.0 if each is None else each for each in _by_output(stored, names) or ()]
    numbers = [each for each in given if isinstance(each, (int, float))]
    return numbers if len(numbers) == len(names) else None


def _term(serialized: object, weight: float, output: Node, dialect: Dialect) -> LossTerm:
    stored = objects.object_of(serialized)
    name = _FUNCTION_BY_NAME.get(stored.name, "")
    if name == "huber" and dialect.is_standalone and not dialect.since(2, 3):  # which had none
        name = ""
    settings = {key: value for key, value in stored.settings.items() if key not in ("name", "fn", "dtype")}
    function = KerasObject(_in_words(serialized), name, settings)
    finds_the_logits = _finds_the_logits(function, output, dialect)
    in_2_3 = _finds_the_logits(function, output, dialect._replace(version=(2, 3, 0)))
    return LossTerm(function, weight, finds_the_logits, is_in_doubt=dialect.may_be_2_3 and finds_the_logits != in_2_3)


def _finds_the_logits(function: KerasObject, output: Node, dialect: Dialect) -> bool:
    """From 2.4, a crossentropy finds them behind either activation, also behind the one that is not its own."""
    op = output.op
    if not isinstance(op, ops.Activation) or op.function not in ("softmax", "sigmoid"):
        return False
    if not function.name.endswith("crossentropy") or output.layer.kind == "TimeDistributed":
        return False
    if op.function == "softmax" and op.axis not in (-1, (output.type.rank or 0) - 1):
        return False
    is_its_own = (op.function == "sigmoid") == function.name.startswith("binary")
    if "focal" in function.name:  # which also takes the probabilities
        return is_its_own and not function.settings.get("from_logits")
    return dialect.since(2, 4) or (is_its_own and not function.settings.get("from_logits"))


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
