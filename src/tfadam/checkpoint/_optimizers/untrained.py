"""The variables that no optimizer trains, as their names tell: statistics, metrics and the global step."""

import re

from tfadam.checkpoint._formats.tensorflow.object_graph import VARIABLE_SUFFIX
from tfadam.checkpoint._tensors import StoredTensor

GLOBAL_STEP = "global_step"
STATISTICS = ("moving_mean", "moving_variance")  # a batch norm's, in the order in which Keras stores them
_STATISTIC = re.compile(
    r"((^|/)(moving_mean|moving_variance|ExponentialMovingAverage)|_running_(mean|std))(_\d+)?(:0)?$"
)
_BOOKKEEPING = re.compile(r"(^|[/\\])(_?\w*metrics\w*|keras_api|ExponentialMovingAverage)[/\\]")  # \ on Windows


def is_statistic(name: str) -> bool:
    """Returns whether the variable follows the batches, or another variable, by a moving average."""
    return _STATISTIC.search(name) is not None


def is_bookkeeping(key: str) -> bool:
    """Returns whether the variable is kept beside the model, and takes no part in its outputs."""
    return _BOOKKEEPING.search(key) is not None


def untrained_at_the_end(group_names: list[str], count: int) -> int:
    """Returns how many of a group's `count` unnamed variables are never trained. Keras stores those last."""
    if group_names[-1] == "normalization" or any("metric" in name for name in group_names):
        return count
    return min(len(STATISTICS), count) if group_names[-1].endswith("batchnormalization") else 0


def is_global_step(key: str, tensor: StoredTensor) -> bool:
    return tensor.is_scalar and key.removesuffix(VARIABLE_SUFFIX).rpartition("/")[2] == GLOBAL_STEP
