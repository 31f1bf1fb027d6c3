"""Recurrent layers."""

import dataclasses

from tfadam._model import ops
from tfadam._model.keras import objects
from tfadam._model.keras.call import LayerCall, MaskedTensor, NotKnownError, tensors_in
from tfadam._model.keras.layers.registry import build, layer
from tfadam._model.ops import DropoutMasks
from tfadam._model.ops.recurrent import SIGMOID, TANH
from tfadam._model.records import Distribution, Initializer
from tfadam.checkpoint._for_resuming import as_call

_OF_THE_LOOP = (
    "return_sequences", "return_state", "go_backwards", "stateful", "zero_output_for_mask", "time_major",
    "num_constants",
)  # fmt: skip


def _activation(call: LayerCall, name: str, default: ops.Activation) -> ops.Activation:
    serialized = call.setting(name, None)
    activation = default if serialized is None else objects.activation_named(serialized, call.dialect)
    if activation is None:
        raise NotKnownError(f"its {name} {as_call(serialized):.60} is unknown")
    return activation


def _dropout_masks(call: LayerCall, op: ops.Recurrent) -> DropoutMasks:
    dialect = call.dialect
    implementation, is_unrolled = call.unshown_setting("implementation"), call.unshown_setting("unroll")
    if op.cell == "SimpleRNN" or not (op.dropout or op.recurrent_dropout):
        return DropoutMasks.ONE_FOR_THE_SEQUENCE
    suits_cudnn = (
        (op.activation, op.recurrent_activation) == (TANH, SIGMOID)
        and not (op.recurrent_dropout or is_unrolled)
        and call.layer.config.get("use_bias")
        and (op.cell == "LSTM" or op.reset_after)
    )
    if suits_cudnn and not (dialect.is_keras_3 or dialect.is_standalone):
        return DropoutMasks.ONE_FOR_EACH_STEP
    if dialect.is_keras_3:
        is_by_gate = bool(op.recurrent_dropout) and dialect.since(3, 8)
    else:
        is_by_gate = implementation == 1
    return DropoutMasks.ONE_FOR_EACH_GATE if is_by_gate else DropoutMasks.ONE_FOR_THE_SEQUENCE


def _op(call: LayerCall, cell: str, is_from_cudnn: bool) -> ops.Recurrent:
    op = ops.Recurrent(
        cell,
        activation=_activation(call, "activation", TANH),
        recurrent_activation=_activation(call, "recurrent_activation", SIGMOID),
        reset_after=cell == "GRU" and call.setting("reset_after", is_from_cudnn),
        go_backwards=call.setting("go_backwards", False),
        zero_output_for_mask=bool(call.unshown_setting("zero_output_for_mask")),
        stateful=call.setting("stateful", False),
        dropout=call.setting("dropout", 0.0),
        recurrent_dropout=call.setting("recurrent_dropout", 0.0),
        is_from_cudnn=is_from_cudnn,
    )
    is_early_keras_3 = call.dialect.is_keras_3 and not call.dialect.since(3, 8)
    drops_the_kept_state = cell == "GRU" and bool(op.recurrent_dropout) and is_early_keras_3
    return dataclasses.replace(op, masks=_dropout_masks(call, op), drops_the_kept_state=drops_the_kept_state)


@layer("(CuDNN|)(LSTM|GRU|SimpleRNN)")
def _recurrent(call: LayerCall, cudnn: str, cell: str) -> list[MaskedTensor]:
    call.sizes("units", "use_bias")
    call.without_effect("use_cudnn")
    call.only_by_default("time_major", "num_constants")
    op = _op(call, cell, is_from_cudnn=bool(cudnn))
    mask = call.mask()
    x, *first_states = (each.node for each in (*call.tensors, *tensors_in(call.keyword("initial_state"))))
    if len(first_states) not in (0, op.state_count):
        raise NotKnownError(f"it takes {len(first_states)} states")
    weights = call.weights("kernel", "recurrent_kernel", optional=["bias"])
    if call.unshown_setting("unit_forget_bias") and "bias" in weights:
        given = weights["bias"].initializer or Initializer("zeros", Distribution.CONSTANT)
        weights["bias"].initializer = given._replace(unit_forget_bias=True)

    results = call.apply(op, x, *first_states, weights=weights, mask=mask)
    sequence, *states = (call.apply(ops.Item(number), results) for number in range(1 + op.state_count))
    if call.setting("return_sequences", False):
        output = MaskedTensor(sequence, None if call.dialect.since(3, 16) else mask or call.tensors[0].mask)
    elif mask and (op.zero_output_for_mask or first_states or op.stateful):  # a masked output is then not the state
        output = MaskedTensor(call.primitive("subscript", sequence, index=(slice(None), -1)))
    else:
        output = MaskedTensor(states[0])
    return [output, *map(MaskedTensor, states if call.setting("return_state", False) else ())]


@layer("RNN")
def _around_a_cell(call: LayerCall) -> list[MaskedTensor]:
    cell = call.layer.wrapped
    if cell is None or not cell.class_name.endswith("Cell"):
        raise NotKnownError("its cell is unknown")
    call.without_effect("cell", "unroll")
    config = cell.config | {name: call.unshown_setting(name) for name in _OF_THE_LOOP} | {"unroll": True}  # no cuDNN
    whole = dataclasses.replace(cell, class_name=cell.class_name.removesuffix("Cell"), config=config)
    return build(call.within(whole, call.arguments))
