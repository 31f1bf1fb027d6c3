"""The layers that call another: in both directions, or at each time."""

import dataclasses

from tfadam._model import ops
from tfadam._model.keras.call import LayerCall, MaskedTensor, NotKnownError, tensors_in
from tfadam._model.keras.layers.registry import build, layer
from tfadam._model.records import Node
from tfadam.checkpoint._for_resuming import KerasLayer

_MERGES = {"sum": "add", "mul": "multiply", "ave": "average"}
_ON_THE_LAST_AXIS = ("Dense", "ReLU", "LeakyReLU", "ELU")


def _wrapped(call: LayerCall) -> KerasLayer:
    call.without_effect("layer")
    wrapped = call.layer.wrapped
    if wrapped is None:
        raise NotKnownError("it has no layer")
    call.shown["layer"] = wrapped.class_name
    return wrapped


def _with(wrapped: KerasLayer, **settings: object) -> KerasLayer:
    return dataclasses.replace(wrapped, config=wrapped.config | settings)


@layer("Bidirectional")
def _bidirectional(call: LayerCall) -> list[MaskedTensor]:
    call.only_by_default("weights", "num_constants")
    layers = {"forward": (wrapped := _wrapped(call))}
    if call.unshown_setting("backward_layer"):
        layers["backward"] = KerasLayer.parse(call.layer.config["backward_layer"])
    else:
        layers["backward"] = _with(wrapped, go_backwards=not wrapped.config.get("go_backwards"))
    is_sequence = bool(wrapped.config.get("return_sequences"))
    x = MaskedTensor(call.tensors[0].node, call.mask())
    first_states = [*call.tensors[1:], *tensors_in(call.keyword("initial_state"))]
    half = len(first_states) // 2

    def in_direction(part: str, states: list[MaskedTensor]) -> list[MaskedTensor]:
        inner = _with(layers[part], zero_output_for_mask=is_sequence and not call.dialect.is_standalone)
        return build(call.within(inner, [[x, *states]], part))

    backward, *backward_states = in_direction("backward", first_states[half:])
    forward, *forward_states = in_direction("forward", first_states[:half])  # last, so that its settings are shown
    both = [forward.node, call.primitive("reverse", backward.node, axis=1) if is_sequence else backward.node]
    has_a_mask = is_sequence and not call.dialect.since(3, 16)
    mask = (x.mask or call.tensors[0].mask) if has_a_mask else None
    return [
        *(MaskedTensor(each, mask) for each in _merged(call, both)),
        *forward_states,
        *backward_states,
    ]


def _merged(call: LayerCall, both: list[Node]) -> list[Node]:
    mode = call.setting("merge_mode", None)
    if mode is None:
        return both
    return [call.primitive("concatenate", *both, axis=-1) if mode == "concat" else call.primitive(_MERGES[mode], *both)]


@layer("TimeDistributed")
def _time_distributed(call: LayerCall) -> MaskedTensor:
    wrapped, x, mask = _wrapped(call), call.x, call.mask()
    if call.dialect.is_keras_3:  # it calls the wrapped layer past the code that adds a loss or a mask
        wrapped = _with(wrapped, activity_regularizer=None)
        call.site = call.site._replace(sequence=x)
        mask_of_output = None if call.dialect.since(3, 16) else mask
    elif any(each.config.get("activity_regularizer") for each in (wrapped, *wrapped.layers)):
        raise NotKnownError("its layer has an activity_regularizer")
    else:
        mask_of_output = mask

    if wrapped.class_name in _ON_THE_LAST_AXIS:
        (y,) = build(call.within(wrapped, [MaskedTensor(x)]))
        return MaskedTensor(y.node, mask_of_output)
    is_within_each_time = mask is not None and mask.type.rank != 2
    merged = MaskedTensor(
        call.primitive("merge_time", x), call.primitive("merge_time", mask) if mask and is_within_each_time else None
    )
    (y,) = call.call_model(wrapped, call.site, [merged]) if wrapped.is_graph else build(call.within(wrapped, [merged]))
    if y.mask and not call.dialect.is_keras_3:
        mask_of_output = call.apply(ops.SplitTime(), y.mask, x)
    elif mask and is_within_each_time and not call.dialect.is_keras_3:
        mask_of_output = call.primitive("any", mask, axis=-1)
    return MaskedTensor(call.apply(ops.SplitTime(), y.node, x), mask_of_output)
