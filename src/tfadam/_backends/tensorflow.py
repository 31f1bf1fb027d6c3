"""The rule in TensorFlow's ordinary ops, and the same ops fused by XLA."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfadam import _coefficients, _rule
from tfadam._coefficients import ScalarMath
from tfadam._gradients import gradient_checks
from tfadam._rule import Coefficients, Number, Ops, Options, VariableState


def _guard(product: tf.Tensor) -> tf.Tensor:
    # Neither XLA nor Grappler sees through this select, so they cannot fuse or regroup across it.
    return tf.where(tf.equal(product, product), product, tf.constant(math.nan, product.dtype))


def _sqrt(x: tf.Tensor) -> tf.Tensor:
    # With epsilon = 0, XLA would turn the division by an unguarded root into a reciprocal root.
    return _guard(tf.sqrt(x))


OPS = Ops(sqrt=_sqrt, guard=_guard, maximum=tf.maximum, minimum=tf.minimum)


def scalar_math(cast: Callable[[Number], tf.Tensor]) -> ScalarMath:
    return _coefficients.traced_math(OPS, cast, tf.math)


def is_being_compiled() -> bool:
    """Whether the ops that are made now will run under `jit_compile`."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def update(
    options: Options, scalars: Coefficients, variables: VariableState[tf.Variable], g: tf.Tensor | None, locking: bool
) -> tf.Operation:
    """Updates one variable of any kind, in ordinary ops."""
    old = variables.map(lambda variable: variable.read_value())
    new = _new_values(options, scalars, old, g)
    with tf.control_dependencies(new.tensors()):  # a read of a reference variable shares its buffer
        return tf.group([target.assign(value, locking) for target, value in zip(variables.tensors(), new.tensors())])


def _new_values(
    options: Options, scalars: Coefficients, old: VariableState[tf.Tensor], g: tf.Tensor | None
) -> VariableState[tf.Tensor]:
    """Returns the state after one step.

    The arithmetic has the dtype of the moments, which may be wider than the weights.
    """
    new = _rule.update(options, scalars, OPS, old._replace(w=tf.cast(old.w, old.m.dtype)), g)
    return new._replace(w=tf.cast(new.w, old.w.dtype))


_EAGER_LOCK = threading.Lock()


def under_lock(variable: tf.Variable, make_update: Callable[[], tf.Operation]) -> tf.Operation:
    """Runs an update while no other locked update of this variable runs, in any thread or session."""
    if tf.executing_eagerly():
        with _EAGER_LOCK:
            return make_update()
    # Not tf.CriticalSection, which adds a collection that a Saver cannot export.
    with tf.device(variable.device):
        mutex = tf.raw_ops.MutexV2(shared_name=f"{variable.name}/tfadam_lock")
        lock = tf.raw_ops.MutexLock(mutex=mutex)
    with tf.control_dependencies([lock]):
        update = make_update()
    with tf.device(variable.device), tf.control_dependencies([update]):
        return tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)


def update_in_tensorflows_kernel(
    scalars: Coefficients, variables: VariableState[tf.Variable], g: tf.Tensor, nesterov: bool
) -> tf.Operation:
    """Updates one variable by TensorFlow's own kernel.

    For the update that this kernel computes: no decay, no AMSGrad, and 1 - beta taken in the variable's dtype.
    """
    zero = tf.constant(0, g.dtype)  # with powers of zero, the kernel takes `lr` as the step size
    return tf.raw_ops.ResourceApplyAdam(
        var=variables.w.handle,
        m=variables.m.handle,
        v=variables.v.handle,
        beta1_power=zero,
        beta2_power=zero,
        lr=scalars.step_size,
        beta1=scalars.beta1,
        beta2=scalars.beta2,
        epsilon=scalars.epsilon,
        grad=g,
        use_nesterov=nesterov,
    )


def can_fuse(variable: tf.Variable) -> bool:
    """Whether XLA is known to update this variable in place: a resource variable on a CPU or GPU of this process."""
    if not (hasattr(variable, "handle") and variable.dtype.is_floating and tf.test.is_built_with_xla()):
        return False
    device = tf.DeviceSpec.from_string(variable.device)
    return device.job in (None, "localhost") and device.device_type in (None, "CPU", "GPU")


class _Signature(NamedTuple):
    """What a trace for one variable depends on. A handle does not tell it."""

    options: Options
    dtypes: tuple[tf.DType, ...]  # of the weights and each moment
    shape: str


def update_fused(
    options: Sequence[Options],
    scalars: Coefficients,
    states: Sequence[VariableState[tf.Variable]],
    gradients: Sequence[tf.Tensor | None],
) -> tf.Operation:
    """Updates distinct variables on one device, each with its options, in one XLA call."""
    signatures = [
        _Signature(each, tuple(variable.dtype for variable in state.tensors()), str(state.w.shape))
        for each, state in zip(options, states)
    ]
    # Handles, since a trace on variables fails in the next graph once the first ones are collected.
    handles = [[variable.handle for variable in state.tensors()] for state in states]
    return tf.group(_update_handles(signatures, scalars, handles, list(gradients)))


@tf.function(jit_compile=True, autograph=False)
def _update_handles(
    signatures: list[_Signature], scalars: Coefficients, handles: list[list[tf.Tensor]], gradients: list[tf.Tensor]
) -> tf.Tensor:
    for signature, own_handles, g in zip(signatures, handles, gradients):
        old = [
            tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
            for handle, dtype in zip(own_handles, signature.dtypes)
        ]
        new = _new_values(signature.options, scalars, VariableState(*old), g)
        for handle, value in zip(own_handles, new.tensors()):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return tf.constant(True)  # something for a graph to depend on


_update_handles._omit_frequent_tracing_warning = True  # a trace for each shape of variable is intended

_SMALLEST_FUSED_TABLE = 1 << 16  # elements; a smaller table would not repay the time to compile


def _is_in_v1_control_flow() -> bool:
    """Returns whether ops are being made inside TensorFlow 1's control flow.

    TensorFlow 1's `while_loop` leaves a call of a compiled function outside its frame.
    """
    return not tf.executing_eagerly() and tf.compat.v1.get_default_graph()._get_control_flow_context() is not None


class TensorFlowRows:
    """A variable with a gradient for some distinct rows, for `_sparse.update_table`. It chains its ops."""

    def __init__(
        self,
        variables: VariableState[tf.Variable],
        gradient: tf.IndexedSlices,
        scalars: Coefficients,
        *,
        may_fuse: bool,
        locking: bool = False,
    ) -> None:
        self._variables = variables
        self._gradient = gradient
        self._scalars = scalars
        self._locking = locking
        is_large = (variables.w.shape.num_elements() or 0) >= _SMALLEST_FUSED_TABLE
        self._fuses = may_fuse and is_large and all(map(can_fuse, variables.tensors())) and not _is_in_v1_control_flow()
        self.last_ops: list[tf.Tensor | tf.Operation] = []

    def updated_rows(self, options: Options) -> VariableState[tf.Tensor]:
        # Never fused: XLA would compile again for every number of rows.
        old = self._variables.map(lambda variable: _rows_of(variable, self._gradient.indices))
        rows = _new_values(options, self._scalars, old, self._gradient.values)
        self.last_ops = rows.tensors()
        return rows

    def update_as_absent(self, options: Options) -> None:
        with tf.control_dependencies(self.last_ops):
            if self._fuses:
                self.last_ops = [update_fused([options], self._scalars, [self._variables], [None])]
            else:
                self.last_ops = [update(options, self._scalars, self._variables, None, self._locking)]

    def write_rows(self, rows: VariableState[tf.Tensor]) -> None:
        with tf.control_dependencies(self.last_ops):
            self.last_ops = [
                variable.scatter_update(tf.IndexedSlices(values, self._gradient.indices), self._locking)
                for variable, values in zip(self._variables.tensors(), rows.tensors())
            ]


def _rows_of(variable: tf.Variable, indices: tf.Tensor) -> tf.Tensor:
    """Returns these rows as they are now.

    A plain gather from a reference variable reads its snapshot, which may be from before a lock was taken.
    """
    return tf.gather(variable if hasattr(variable, "handle") else variable.read_value(), indices)


def checked_gradient(
    name: str, gradient: tf.Tensor | tf.IndexedSlices, variable: tf.Variable, run_time_checks: list[tf.Operation]
) -> tf.Tensor | tf.IndexedSlices:
    """Checks the shape and the indices. What is known only when the graph runs is added to `run_time_checks`."""
    if not isinstance(gradient, tf.IndexedSlices):
        if gradient.shape.rank is not None and variable.shape.rank is not None:
            gradient_checks.check_dense_shape(name, gradient.shape.as_list(), variable.shape.as_list())
        return _with_shape(gradient, variable.shape, run_time_checks)

    indices = tf.convert_to_tensor(gradient.indices)
    shapes = [gradient.values.shape, indices.shape, variable.shape]
    if all(shape.rank is not None for shape in shapes):
        gradient_checks.check_sparse_shapes(name, *[shape.as_list() for shape in shapes])
    run_time_checks.append(_assert_rows_exist(name, indices, variable))
    values_shape = indices.shape.with_rank(1).concatenate(variable.shape[1:])
    return tf.IndexedSlices(_with_shape(gradient.values, values_shape, run_time_checks), indices, gradient.dense_shape)


def _with_shape(tensor: tf.Tensor, shape: tf.TensorShape, run_time_checks: list[tf.Operation]) -> tf.Tensor:
    if tensor.shape.is_fully_defined():
        return tensor
    checked = tf.ensure_shape(tensor, shape)
    run_time_checks.append(checked.op)
    return checked


def _assert_rows_exist(name: str, indices: tf.Tensor, variable: tf.Variable) -> tf.Operation:
    rows = tf.cast(tf.shape(variable)[0] if variable.shape[0] is None else variable.shape[0], indices.dtype)
    are_in_range = tf.reduce_all((indices >= 0) & (indices < rows))
    return tf.debugging.Assert(are_in_range, [f"the gradient of {name!r} has an index outside [0, rows):", rows])
