"""The expression for each of Keras's losses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfadam._source.text.body import Body
from tfadam._source.text.literals import Code, invocation, literal, unless

_OF_EACH_ELEMENT = {
    "mean_absolute_percentage_error": "absolute_percentage_error", "log_cosh": "log_cosh", "poisson": "poisson",
    "mean_squared_logarithmic_error": "squared_logarithmic_error", "hinge": "hinge", "squared_hinge": "squared_hinge",
}  # fmt: skip
_OVER_THE_CLASSES = ("categorical_hinge", "kl_divergence", "cosine_similarity")
_OF_TORCH = {"mean_squared_error": "F.mse_loss", "mean_absolute_error": "F.l1_loss", "huber": "F.huber_loss"}
KNOWN_SETTINGS = frozenset({
    "reduction", "from_logits", "label_smoothing", "axis", "delta", "ignore_class", "alpha", "gamma",
    "apply_class_balancing",
})  # fmt: skip


@dataclass
class Compared:
    """An output and its targets."""

    name: str  # of Keras's function
    settings: Mapping[str, Any]
    output: Code
    given: Code  # the targets, as the caller has them
    are_logits: bool
    dim: int  # of the classes, counted from the front; -1 if the rank is unknown
    rank: int | None
    has_one_class: bool
    adds_epsilon_in_logs: bool
    body: Body

    @property
    def targets(self) -> Code:
        """Keras adds a last axis of length 1 that the targets lack."""
        reshaped = f".view_as({self.output})" if self.has_one_class else ""
        return self.body.once(f"{self.given}.to({self.output}){reshaped}", like=self.given)

    def smoothed(self, classes: object) -> Code:
        share = self.settings.get("label_smoothing")
        if not share:
            return self.targets
        return self.body.once(
            f"{self.targets} * (1 - {literal(share)}) + {literal(share)} / {classes}", like=self.given
        )

    def with_the_classes_second(self, tensor: Code) -> Code:
        return tensor if self.dim == 1 else self.body.once(f"{tensor}.movedim({self.dim}, 1)", like=tensor)


class Losses(NamedTuple):
    unreduced: str
    is_of_each_element: bool = False  # Keras then takes the mean over the classes
    mean: str = ""  # where torch has a shorter way to it


def _of_torch(function: str, *arguments: Code, is_of_each_element: bool, **keywords: object) -> Losses:
    unreduced = invocation(function, *arguments, **keywords, reduction="none")
    return Losses(unreduced, is_of_each_element, mean=invocation(function, *arguments, **keywords))


def _distance(compared: Compared) -> Losses:
    name, arguments = compared.name, (compared.output, compared.targets)
    if name in _OF_TORCH:
        delta = unless(compared.settings.get("delta", 1), 1)
        return _of_torch(_OF_TORCH[name], *arguments, is_of_each_element=True, delta=delta)
    if name in _OF_EACH_ELEMENT:
        return Losses(invocation(_OF_EACH_ELEMENT[name], *arguments), is_of_each_element=True)
    return Losses(invocation(name, *arguments, dim=compared.dim))


def _binary_crossentropy(compared: Compared) -> Losses:
    arguments = compared.output, compared.smoothed(classes=2)
    if compared.are_logits:
        return _of_torch("F.binary_cross_entropy_with_logits", *arguments, is_of_each_element=True)
    epsilon = 1e-7 if compared.adds_epsilon_in_logs else None
    return Losses(invocation("clipped_binary_crossentropy", *arguments, epsilon=epsilon), is_of_each_element=True)


def _binary_focal_crossentropy(compared: Compared) -> Losses:
    settings, body = compared.settings, compared.body
    weights, plain = (body.variable(hint, keeps_its_name=True) for hint in ("weights", "losses"))
    probabilities = Code(f"{compared.output}.sigmoid()") if compared.are_logits else compared.output
    alpha = settings.get("alpha", 0.25) if settings.get("apply_class_balancing") else None
    made = invocation("focal_weights", probabilities, compared.smoothed(2), gamma=settings.get("gamma", 2), alpha=alpha)
    body.assign(weights, made, is_major=True)
    body.assign(plain, _binary_crossentropy(compared).unreduced, is_major=True)
    return Losses(f"{weights} * {plain}", is_of_each_element=True)


def _categorical_crossentropy(compared: Compared) -> Losses:
    if compared.are_logits:
        arguments = map(compared.with_the_classes_second, (compared.output, compared.targets))
        smoothing = compared.settings.get("label_smoothing") or None
        return _of_torch("F.cross_entropy", *arguments, is_of_each_element=False, label_smoothing=smoothing)
    labels = compared.smoothed(f"{compared.output}.shape[{compared.dim}]")
    return Losses(invocation("clipped_categorical_crossentropy", compared.output, labels, dim=compared.dim))


def _categorical_focal_crossentropy(compared: Compared) -> Losses:
    output, dim, alpha = compared.output, compared.dim, compared.settings.get("alpha", 0.25)
    if isinstance(alpha, tuple):  # one for each class
        later_axes = (compared.rank or 0) - 1 - dim if dim > 0 else 0
        alpha = Code(f"{output}.new_tensor({literal(alpha)})" + (f".view(-1{', 1' * later_axes})" * bool(later_axes)))
    probabilities = Code(f"{output}.softmax({dim})") if compared.are_logits else output
    labels, gamma = compared.smoothed(f"{output}.shape[{dim}]"), compared.settings.get("gamma", 2)
    return Losses(
        invocation("categorical_focal_crossentropy", probabilities, labels, dim=dim, gamma=gamma, alpha=alpha)
    )


def class_numbers(compared: Compared) -> Code:
    like = compared.with_the_classes_second(compared.output)
    shaped = "flatten()" if compared.rank == 2 else f"reshape_as({like}[:, 0])"
    return compared.body.once(f"{compared.given}.long().{shaped}", like=compared.given)


def _sparse_categorical_crossentropy(compared: Compared) -> Losses:
    logits = compared.with_the_classes_second(compared.output)
    if not compared.are_logits:
        logits = compared.body.once(f"{logits}.clamp(1e-7, 1 - 1e-7).log()", like=logits)
    return _of_torch(
        "F.cross_entropy",
        logits,
        class_numbers(compared),
        is_of_each_element=False,
        ignore_index=compared.settings.get("ignore_class"),
        label_smoothing=compared.settings.get("label_smoothing") or None,
    )


WRITERS: dict[str, Callable[[Compared], Losses]] = {
    **dict.fromkeys([*_OF_TORCH, *_OF_EACH_ELEMENT, *_OVER_THE_CLASSES], _distance),
    "binary_crossentropy": _binary_crossentropy,
    "binary_focal_crossentropy": _binary_focal_crossentropy,
    "categorical_crossentropy": _categorical_crossentropy,
    "categorical_focal_crossentropy": _categorical_focal_crossentropy,
    "sparse_categorical_crossentropy": _sparse_categorical_crossentropy,
}
