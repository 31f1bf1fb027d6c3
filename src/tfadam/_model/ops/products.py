"""Dense layers and embeddings."""

from dataclasses import dataclass

import numpy as np

from tfadam._model.ops.arithmetic import einsum
from tfadam._model.ops.base import UNKNOWN, Context, NamedTypes, Op, TensorType, Types, checked
from tfadam._state import Array


def with_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias


@dataclass(frozen=True)
class Dense(Op):
    axes: int = 1  # how many of the input's last axes the kernel takes; after attention, the heads and their width

    def run(self, context: Context, x: Array, kernel: Array, bias: Array | None = None) -> Array:
        checked([*x.shape[: -self.axes], *kernel.shape[self.axes :]])
        return with_bias(np.tensordot(x.astype(kernel.dtype, copy=False), kernel, self.axes), bias)

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        shape, kernel = inputs[0].shape, named["kernel"].shape or ()
        return UNKNOWN if shape is None else TensorType((*shape[: -self.axes], *kernel[self.axes :]))


@dataclass(frozen=True)
class EinsumDense(Op):
    equation: str

    def run(self, context: Context, x: Array, kernel: Array, bias: Array | None = None) -> Array:
        return with_bias(einsum(x, kernel, equation=self.equation), bias)

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        shape = inputs[0].shape
        if shape is None:
            return UNKNOWN
        of_input, of_kernel, of_output = self.equation.replace("->", ",").split(",")
        others = "ZYXWVU"[: len(shape) - len(of_input.replace("...", ""))]
        sizes = dict(zip(of_input.replace("...", others), shape)) | dict(zip(of_kernel, named["kernel"].shape or ()))
        return TensorType(tuple(sizes[letter] for letter in of_output.replace("...", others)))


@dataclass(frozen=True)
class Embedding(Op):
    """A lookup along one axis, which in a TensorFlow 1 graph may be any `gather`."""

    def run(self, context: Context, ids: Array, embeddings: Array, axis: Array | int = 0) -> Array:
        (number,) = np.ravel(axis)
        checked([ids.size, embeddings.size // embeddings.shape[number]])
        return np.take(embeddings, ids.astype(np.int64), number)

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        shape, table = inputs[0].shape, named["embeddings"].shape or ()
        return UNKNOWN if shape is None else TensorType((*shape, *table[1:]))
