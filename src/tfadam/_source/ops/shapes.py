"""Operations that move numbers. Those that only reorder axes, or add one of length 1, need no step at all."""

from collections.abc import Sequence

import numpy as np

from tfadam._model import Node, ops
from tfadam._source import fused, tensors
from tfadam._source.call import Call
from tfadam._source.ops.arithmetic import in_one_order
from tfadam._source.ops.registry import writes
from tfadam._source.ops.windows import for_pad
from tfadam._source.tensors import NotWrittenError, Tensor, subscripted
from tfadam._source.text.literals import Code, invocation, literal
from tfadam._support.graphs import inputs_first

_CONVOLUTIONS = (ops.Convolution, ops.TransposedConvolution, fused.Separable)


def _renumbered(call: Call, x: Tensor, new_axes: Sequence[int]) -> Tensor:
    """Returns the same tensor in torch, under new numbers for each of Keras's axes."""
    return call.tensor(x.code, tuple(new_axes[axis] for axis in x.order or ()))


def _with_the_known_rank(call: Call, rank: int) -> Tensor:
    x = call.inputs[0]
    return x if x.order is not None else call.arranged(x, tensors.as_stored(rank))


@writes("transpose")
def _transpose(call: Call, axes: Sequence[int] | None = None) -> Tensor:
    axes = range(call.inputs[0].rank)[::-1] if axes is None else axes
    return _renumbered(call, _with_the_known_rank(call, len(axes)), np.argsort(np.mod(axes, len(axes))).tolist())


@writes("move_axis")
def _move_axis(call: Call, source: int, destination: int) -> Tensor:
    x = call.inputs[0]
    if x.order is None:
        return call.result(invocation(f"{x.code}.movedim", source, destination), None)
    axes = [axis for axis in range(x.rank) if axis != source % x.rank]
    axes.insert(destination % x.rank, source % x.rank)
    return _transpose(call, axes)


@writes("expand_dims")
def _expand_dims(call: Call, axis: int | tuple[int, ...]) -> Tensor:
    x, new = call.inputs[0], np.ravel(axis).tolist()
    if x.order is None and len(new) == 1:
        return call.result(invocation(f"{x.code}.unsqueeze", *new), None)
    rank = x.rank + len(new)
    return _renumbered(call, x, [each for each in range(rank) if each not in np.mod(new, rank)])


@writes("squeeze")
def _squeeze(call: Call, axis: int | tuple[int, ...] = ()) -> Tensor:
    x = call.as_stored(call.inputs[0])
    axes = axis if axis != () else tuple(number for number, size in enumerate(x.shape) if size == 1)
    return call.result(invocation(f"{x.code}.squeeze", axes), None)


@writes("reshape")
def _reshape(call: Call, shape: Sequence[int], keeps_batch: bool = False) -> Tensor:
    x, new = call.inputs[0], call.node.type.shape
    old = x.type.shape
    if keeps_batch and old and new and old[1:] == tuple(size for size in new[1:] if size != 1) and None not in old[1:]:
        return _renumbered(call, x, [axis for axis, size in enumerate(new) if size != 1 or not axis])
    long_axes = [axis for axis in x.order or () if old and old[axis] != 1]
    if long_axes != sorted(long_axes) or x.dim(0):
        if keeps_batch and tuple(shape) == (-1,) and _only_dense_layers_follow(call):
            return call.result(f"{x.code}.flatten(1)", None, "`load` reorders the inputs of the next layer to fit")
        x = call.as_stored(x)
    if keeps_batch and tuple(shape) == (-1,) and x.order is not None and len(x.order) > 1:
        return call.result(f"{x.code}.flatten(1)", None) if len(x.order) > 2 else call.tensor(x.code)
    if -1 in shape:
        sizes = [Code(f"len({x.code})"), *shape] if keeps_batch else list(shape)
    else:  # the batch size may be baked in
        sizes = [-1, *shape[not keeps_batch :]]
    return call.result(invocation(f"{x.code}.reshape", *sizes), None)


def _only_dense_layers_follow(call: Call) -> bool:
    """Whether `resume` can take an image's features in torch's order, and find that order by numbers."""
    wiring, x = call.findings.wiring, call.inputs[0]

    def takes_any_order(node: Node) -> bool:
        if isinstance(node.op, ops.Dense):
            return len(call.findings.calls[tuple(node.layer.weights.values())]) == 1
        is_plain_dropout = isinstance(node.op, ops.Dropout) and not node.op.shared_axes
        return is_plain_dropout and all_take_any_order(node)

    def all_take_any_order(node: Node) -> bool:
        return node not in call.findings.ends and all(map(takes_any_order, wiring.consumers[node]))

    if x.order != tensors.channels_first(x.rank) or None in x.shape[1:] or call.findings.has_opaque_layers:
        return False
    upstream = inputs_first([call.node], lambda node: [] if isinstance(node.op, _CONVOLUTIONS) else node.inputs)
    return all_take_any_order(call.node) and not any(isinstance(node.op, ops.Input) for node in upstream)


@writes("concatenate")
def _concatenate(call: Call, axis: int = -1) -> Tensor:
    is_float = call.node.type.is_float
    parts, order = in_one_order(call, [call.in_floats(each) if is_float else each for each in call.inputs])
    return call.result(invocation("torch.cat", parts, call.tensor(parts[0], order).dim(axis)), order, is_major=True)


@writes("stack")
def _stack(call: Call, axis: int = 0) -> Tensor:
    parts = [call.as_stored(each).code for each in call.inputs]
    return call.result(invocation("torch.stack", parts, axis), None, is_major=True)


@writes("subscript")
def _subscript(call: Call, index: Sequence[object]) -> Tensor:
    if any(isinstance(each, slice) and each.step is not None and each.step < 0 for each in index):
        return _backwards(call, index)
    return call.result(subscripted(call.as_stored(call.inputs[0]).code, list(index)), None)


def _backwards(call: Call, index: Sequence[object]) -> Tensor:
    """Torch has no slices that step backwards."""
    x = call.as_stored(call.inputs[0])
    if not all(each in (slice(None), slice(None, None, -1), ...) for each in index):
        raise NotWrittenError("it slices backwards")
    ellipsis = index.index(...) if ... in index else len(index)
    dims = [n if n < ellipsis else n - len(index) for n, each in enumerate(index) if each == slice(None, None, -1)]
    return call.result(invocation(f"{x.code}.flip", *dims), None)


@writes("reverse")
def _reverse(call: Call, axis: int) -> Tensor:
    x = call.whole(call.inputs[0])
    return call.result(invocation(f"{x.code}.flip", x.dim(axis)), x.order)


@writes("pad")
def _pad(call: Call, widths: Sequence[tuple[int, int]]) -> Tensor:
    x = call.whole(_with_the_known_rank(call, len(widths)))
    by_dim = [widths[axis] for axis in x.order or ()]
    first = next((dim for dim, both in enumerate(by_dim) if any(both)), None)
    return x if first is None else call.result(invocation("F.pad", x.code, for_pad(by_dim[first:])), x.order)


@writes("crop")
def _crop(call: Call, widths: Sequence[tuple[int, int]]) -> Tensor:
    x = call.whole(_with_the_known_rank(call, len(widths)))
    index: list[object] = [slice(widths[axis][0] or None, -widths[axis][1] or None) for axis in x.order or ()]
    return call.result(subscripted(x.code, index), x.order)


@writes("tile")
def _tile(call: Call, multiples: Sequence[int]) -> Tensor:
    return call.result(invocation(f"{call.as_stored(call.inputs[0]).code}.repeat", *multiples), None)


@writes("broadcast_to")
def _broadcast_to(call: Call, shape: Sequence[int | None]) -> Tensor:
    sizes = [-1 if size is None else size for size in shape]
    return call.result(invocation(f"{call.as_stored(call.inputs[0]).code}.expand", *sizes), None)


@writes("depth_to_space")
def _depth_to_space(call: Call, block_size: int) -> Tensor:
    x = call.channels_first(call.x, 4)
    by_channel = call.step(
        f"{x.code}.unflatten(1, {literal((block_size * block_size, -1))}).transpose(1, 2).flatten(1, 2)"
    )
    return call.result(invocation("F.pixel_shuffle", by_channel, block_size), x.order, is_major=True)


def _time_second(call: Call, x: Tensor) -> Tensor:
    return x if x.is_whole and (x.order or (0, 1))[:2] == (0, 1) else call.as_stored(x)


@writes("merge_time")
def _merge_time(call: Call) -> Tensor:
    x = _time_second(call, call.inputs[0])
    return call.result(f"{x.code}.flatten(0, 1)", x.order and (0, *(axis - 1 for axis in x.order[2:])))


@writes(ops.SplitTime)
def _split_time(call: Call, op: ops.SplitTime) -> Tensor:
    x, original = call.inputs
    x = x if x.is_whole and not x.dim(0) else call.as_stored(x)
    length = (original.type.shape or (None, None))[1]
    sizes = (-1, length) if length else Code(f"{_time_second(call, original).code}.shape[:2]")
    return call.result(
        invocation(f"{x.code}.unflatten", 0, sizes), x.order and (0, 1, *(each + 1 for each in x.order[1:]))
    )
