"""The rule in TensorFlow ops, and fused by XLA."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfadam import _rule
from tfadam._rule import Coefficients, Form, Number, Ops
from tfadam._variants import Executor, Settings


def _guard(product: Number) -> Number:
    # Neither XLA nor Grappler sees through this select, so they cannot fuse or regroup across it.
    return tf.where(tf.equal(product, product), product, tf.constant(math.nan, product.dtype))


# With epsilon = 0, XLA would turn the division by an unguarded root into a reciprocal root.
OPS = Ops(lambda x: _guard(tf.sqrt(x)), _guard, tf.maximum, tf.minimum)


def compiled(function: Callable[..., Any]) -> Any:
    fused = tf.function(function, jit_compile=True, autograph=False)
    fused._omit_frequent_tracing_warning = True  # a trace for each shape of variable is intended
    return fused


class Scalars(NamedTuple):
    """What a step starts from, as tensors."""

    learning_rate: Number
    beta1: Number
    beta2: Number
    epsilon: Number
    weight_decay: Number
    beta1_power: Number
    beta2_power: Number

    def coefficients(self, dtype: tf.DType) -> Coefficients:
        executor = Executor(OPS, lambda value: tf.cast(value, dtype))
        return Settings(*self[:5]).coefficients(executor, None, self.beta1_power, self.beta2_power)


def is_fusable(variable: tf.Variable) -> bool:
    """Whether XLA can update this variable in place. Reference variables have no handle."""
    return hasattr(variable, "handle") and _compiles(variable)


def _compiles(variable: tf.Variable) -> bool:
    return variable.dtype.is_floating and tf.test.is_built_with_xla()


def update_together(
    form: Form, scalars: Scalars, states: Sequence[Sequence[tf.Variable]], gradients: Sequence[Number]
) -> Any:
    """Update distinct fusable variables on one device, each given as (w, m, v), in one XLA call."""
    # Handles, since a trace on variables fails in the next graph once the first ones are collected.
    handles = [variable.handle for state in states for variable in state]
    kinds = tuple((w.dtype, str(w.shape)) for w, _, _ in states)
    if not tf.executing_eagerly():
        return tf.group(_in_place(form, kinds, scalars, handles, gradients))
    # Matching so many arguments to a trace would take longer than the step.
    if (key := (form, kinds, *(scalar.dtype for scalar in scalars))) not in _eager_traces:
        _eager_traces[key] = _in_place.get_concrete_function(form, kinds, scalars, handles, gradients)
    _eager_traces[key]._call_flat([*scalars, *handles, *(gradients if form.present else ())], captured_inputs=[])
    return None


_eager_traces: dict[Any, Any] = {}


@compiled
def _in_place(
    form: Form, kinds: Sequence[Any], scalars: Scalars, handles: Sequence[Number], gradients: Sequence[Number]
) -> Number:
    coefficients = {dtype: scalars.coefficients(dtype) for dtype in dict(kinds)}
    for index, ((dtype, _), g) in enumerate(zip(kinds, gradients)):
        state = handles[3 * index : 3 * index + 3]
        w, m, v = (tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype) for handle in state)
        for handle, value in zip(state, _rule.update(form, coefficients[dtype], OPS, w, m, v, None, g)):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return tf.constant(True)  # something for a graph to depend on


def _new_values(form: Form, scalars: Scalars, state: Sequence[Number], g: Number) -> Sequence[Number]:
    w, m, v = state
    return _rule.update(form, scalars.coefficients(w.dtype), OPS, w, m, v, None, g)[:3]


_fused_new_values = compiled(_new_values)


def update(form: Form, scalars: Scalars, state: Sequence[tf.Variable], g: Number, locking: bool) -> Any:
    """Update one variable of any kind, given as (w, m, v)."""
    if is_fusable(state[0]):
        return update_together(form, scalars, [state], [g])
    new_values = _fused_new_values if _compiles(state[0]) else _new_values
    values = new_values(form, scalars, [variable.read_value() for variable in state], g)
    with tf.control_dependencies(values):  # a read of a reference variable shares its buffer
        return tf.group([variable.assign(value, locking) for variable, value in zip(state, values)])


def update_sparse(
    form: Form,
    absent: Form | None,
    scalars: Scalars,
    state: Sequence[tf.Variable],
    slices: Any,
    locking: bool,
) -> Any:
    """Compute the batch's rows, update the table as if all were absent, and write those rows over it."""
    # Not compiled: XLA would compile again for every number of rows.
    batch = [tf.gather(variable, slices.indices) for variable in state]
    rows = _new_values(form, scalars, batch, slices.values)
    with tf.control_dependencies(rows):
        table = [] if absent is None else [update(absent, scalars, state, None, locking)]
        with tf.control_dependencies(table):
            return tf.group(
                [
                    variable.scatter_update(tf.IndexedSlices(values, slices.indices), locking)
                    for variable, values in zip(state, rows)
                ]
            )


def assert_rows_exist(indices: Number, variable: tf.Variable, subject: str) -> Any:
    rows = tf.cast(tf.shape(variable)[0] if variable.shape[0] is None else variable.shape[0], indices.dtype)
    in_range = tf.reduce_all((indices >= 0) & (indices < rows))
    return tf.debugging.Assert(in_range, [f"{subject} has an index outside [0, rows):", rows])
