"""The variants: one row for each library whose Adam tfadam reproduces."""

import enum
import importlib
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast

from tfadam._rule import Average, Decay

VariantName: TypeAlias = Literal["tf1", "keras", "keras-legacy", "bert", "transformers"]


class Unstated(str):
    """The default variant, which equals "tf1" but shows that nobody chose it. Once stored, it is a plain string."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


DEFAULT_VARIANT = cast(VariantName, Unstated("tf1"))


class BiasCorrection(enum.Enum):
    """How beta ** t is obtained."""

    RUNNING_PRODUCT = enum.auto()
    POW = enum.auto()
    POW_IN_FLOAT64 = enum.auto()
    NONE = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Variant:
    default_epsilon: float
    bias_correction: BiasCorrection
    decay: Decay
    decay_scaled_by_rate: bool  # if not, a sparse step also decays only the rows of its batch
    dense_average: Average
    sparse_average: Average
    agrees_in_bits: bool  # with its library; if not, to rounding
    one_minus_beta_in_float64: bool = False
    rounded_to_float32: tuple[str, ...] = ()  # settings whose Python float is rounded even for float64 weights
    regroups_sparse_step_size: bool = False
    zero_epsilon_means_default: bool = False
    clips_by_value_and_norm: bool = False  # whether both may be set at once

    @property
    def needs_step_count(self) -> bool:
        return self.bias_correction in (BiasCorrection.POW, BiasCorrection.POW_IN_FLOAT64)


VARIANTS: dict[VariantName, Variant] = {
    "tf1": Variant(
        default_epsilon=1e-8,
        bias_correction=BiasCorrection.RUNNING_PRODUCT,
        decay=Decay.BEFORE_STEP,
        decay_scaled_by_rate=False,
        dense_average=Average.ADD_GAP,
        sparse_average=Average.WEIGHTED_SUM,
        agrees_in_bits=True,
        rounded_to_float32=("learning_rate", "beta1", "beta2", "epsilon"),
    ),
    "keras": Variant(
        default_epsilon=1e-7,
        bias_correction=BiasCorrection.POW,
        decay=Decay.BEFORE_STEP,
        decay_scaled_by_rate=True,
        dense_average=Average.ADD_GAP,
        sparse_average=Average.SHRINK_THEN_ADD,
        agrees_in_bits=True,
        one_minus_beta_in_float64=True,
        rounded_to_float32=("learning_rate", "beta1", "beta2", "weight_decay"),
    ),
    "keras-legacy": Variant(
        default_epsilon=1e-7,
        bias_correction=BiasCorrection.POW,
        decay=Decay.BEFORE_STEP,
        decay_scaled_by_rate=False,
        dense_average=Average.ADD_GAP,
        sparse_average=Average.WEIGHTED_SUM,
        agrees_in_bits=True,
        rounded_to_float32=("learning_rate", "beta1", "beta2", "weight_decay"),
        regroups_sparse_step_size=True,
        zero_epsilon_means_default=True,
        clips_by_value_and_norm=True,
    ),
    "bert": Variant(
        default_epsilon=1e-6,
        bias_correction=BiasCorrection.NONE,
        decay=Decay.IN_UPDATE,
        decay_scaled_by_rate=True,
        dense_average=Average.WEIGHTED_SUM,
        sparse_average=Average.WEIGHTED_SUM,
        agrees_in_bits=False,
        one_minus_beta_in_float64=True,
    ),
    "transformers": Variant(
        default_epsilon=1e-6,
        bias_correction=BiasCorrection.POW_IN_FLOAT64,
        decay=Decay.AFTER_STEP,
        decay_scaled_by_rate=True,
        dense_average=Average.WEIGHTED_SUM,
        sparse_average=Average.WEIGHTED_SUM,
        agrees_in_bits=False,
        one_minus_beta_in_float64=True,
    ),
}


def __getattr__(name: str) -> object:
    """Pickles of format 1 look for `Settings` in this module."""
    if name == "Settings":
        return importlib.import_module("tfadam._settings").Settings
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
