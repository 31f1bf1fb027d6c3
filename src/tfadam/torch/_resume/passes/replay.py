"""A call of a torch function that can be made again on other numbers, in float32 on the CPU."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tfadam._state import Array

CONVERSIONS = ("half", "bfloat16", "double", "cuda", "cpu")
# These take only the shape, the type or the device of their last tensor.
LIKE_ANOTHER = ("type_as", "to", "view_as", "expand_as", "reshape_as")
# The names of the arguments that an error shows, by their positions.
_CONVOLUTION = {3: "stride", 4: "padding", 5: "dilation"}
_SETTINGS = {
    "conv1d": _CONVOLUTION, "conv2d": _CONVOLUTION, "conv3d": _CONVOLUTION,
    "leaky_relu": {1: "negative_slope"}, "hardtanh": {1: "min", 2: "max"}, "group_norm": {1: "groups"},
    "max_pool1d": {1: "size"}, "max_pool2d": {1: "size"}, "pad": {1: "widths"},
    "avg_pool1d": {1: "size", 2: "stride", 3: "padding"}, "avg_pool2d": {1: "size", 2: "stride", 3: "padding"},
    "multi_head_attention_forward": {4: "heads"}, "lstm": {8: "batch_first"}, "gru": {8: "batch_first"},
}  # fmt: skip
_SHOWN_KEYWORDS = ("eps", "negative_slope", "stride", "padding", "approximate", "mode", "align_corners", "dim", "alpha")


class _Operand(NamedTuple):
    number: int


class Replay:
    """A recorded call. Its arguments have a number in place of each operand, and other tensors are constants."""

    def __init__(
        self,
        function: Callable[..., object],
        operation: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        operands: Sequence[Tensor],
    ) -> None:
        self._function = function
        self.operation = operation
        self._writes_in_place = (
            bool(kwargs.get("inplace"))
            or "out" in kwargs
            or operation.startswith(("__i", "__set"))
            or operation.endswith("_")
        ) and operation != "__get__"
        numbers = {id(tensor): number for number, tensor in enumerate(operands)}

        def kept(tensor: Tensor) -> object:
            return _Operand(numbers[id(tensor)]) if id(tensor) in numbers else tensor.detach().clone()

        self._args, self._kwargs = with_tensors((tuple(args), dict(kwargs)), kept)

    def __call__(self, *arrays: Array) -> Array | tuple[Array, ...]:
        def restored(kept: object) -> object:
            if isinstance(kept, _Operand):
                array = arrays[kept.number]
                can_be_shared = array.flags.writeable and array.flags.c_contiguous and not self._writes_in_place
                return _on_the_cpu(torch.from_numpy(array if can_be_shared else np.array(array, order="C")))
            if isinstance(kept, Tensor):
                return _on_the_cpu(kept).clone()
            return for_the_cpu(kept)

        args, kwargs = mapped((self._args, self._kwargs), restored)
        if self.operation in (*CONVERSIONS, "detach") or self._is_dropout:
            return as_array(args[0] if args else kwargs["input"])
        # A view needs strides that an array from the stored graph may lack.
        function = (
            Tensor.reshape if self.operation == "view" and not isinstance(args[-1], torch.dtype) else self._function
        )
        with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            torch.default_generator.manual_seed(0)
            result = function(*args, **kwargs)
        results = tuple(map(as_array, tensors_in(args[0] if self.operation == "__setitem__" else result)))
        return results[0] if len(results) == 1 else results

    @property
    def _is_dropout(self) -> bool:
        return "dropout" in self.operation and not self.operation.startswith("native")

    def _argument(self, position: int, keyword: str) -> Any:
        return self._args[position] if position < len(self._args) else self._kwargs.get(keyword)

    def settings(self) -> dict[str, object]:
        named = {name: self._argument(position, name) for position, name in _SETTINGS.get(self.operation, {}).items()}
        named |= {name: self._kwargs[name] for name in _SHOWN_KEYWORDS if name in self._kwargs}
        return {name: value for name, value in named.items() if value is not None}


def name_of(function: Callable[..., object]) -> str:
    return getattr(function, "__name__", "").removesuffix(".default")


def for_the_cpu(argument: object) -> object:
    """Returns the CPU for any device, and float32 for any type of float."""
    if isinstance(argument, torch.device) or (isinstance(argument, str) and argument.startswith(("cuda", "mps"))):
        return torch.device("cpu")
    return torch.float32 if isinstance(argument, torch.dtype) and argument.is_floating_point else argument


def _on_the_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def as_array(tensor: Tensor) -> Array:
    return _on_the_cpu(tensor).numpy(force=True)


def mapped(tree: Any, change: Callable[[Any], object]) -> Any:
    if isinstance(tree, Mapping):
        return {key: mapped(each, change) for key, each in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(mapped(each, change) for each in tree)
    if isinstance(tree, tuple) and hasattr(tree, "_make") and not isinstance(tree, _Operand):
        return tree._make(mapped(each, change) for each in tree)
    if isinstance(tree, slice):
        return slice(*mapped((tree.start, tree.stop, tree.step), change))
    return change(tree)


def with_tensors(tree: Any, change: Callable[[Tensor], object]) -> Any:
    return mapped(tree, lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf)


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, each.name, None) for each in dataclasses.fields(value)])
    elif isinstance(value, torch.distributions.Distribution):  # as a policy returns
        yield from tensors_in(vars(value))
