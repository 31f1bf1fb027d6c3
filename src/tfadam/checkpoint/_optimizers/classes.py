"""What the name of an optimizer's class, or of an instance, tells about its rule."""

import enum
import re

_KERAS_OWN = {
    "adadelta", "adafactor", "adagrad", "adam", "adamax", "adamw", "ftrl", "lamb", "lion", "muon", "nadam",
    "rmsprop", "schedulefreeadamw", "sgd", "lossscale",
}  # fmt: skip
_ADAMS = {"adam", "adamw", "adamweightdecay", "lazyadam", "tfadam"}
_OTHERS = (_KERAS_OWN - _ADAMS - {"lossscale"}) | {
    "adabelief", "adabound", "adagradda", "addsign", "cocob", "conditionalgradient", "lars", "momentum", "momentumw",
    "novograd", "powersign", "proximaladagrad", "radam", "rectifiedadam", "sgdw", "yogi",
}  # fmt: skip


class Rule(enum.Enum):
    ADAM = enum.auto()
    OTHER = enum.auto()
    UNKNOWN = enum.auto()  # a name of the user's own


def plain(name: str) -> str:
    """Returns the name without its package, its number and its case.

    `Addons>LazyAdam`, `lazy_adam_1` and `LazyAdamOptimizer` are all "lazyadam".
    """
    without_package = name.rpartition(">")[2]
    return re.sub(r"(_\d+)+$", "", without_package).lower().replace("_", "").removesuffix("optimizer")


def rule_of(name: str) -> Rule:
    if plain(name) in _ADAMS:
        return Rule.ADAM
    return Rule.OTHER if plain(name) in _OTHERS else Rule.UNKNOWN


def is_keras_own(class_name: str) -> bool:
    return ">" not in class_name and plain(class_name) in _KERAS_OWN
