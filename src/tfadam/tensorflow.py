"""A drop-in replacement for `tf.compat.v1.train.AdamOptimizer`."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfadam import _coefficients
from tfadam._backends import tensorflow as backend
from tfadam._clock import Clock
from tfadam._gradients import gradient_checks, sparse_order
from tfadam._rule import Coefficients, VariableState
from tfadam._schedules import StoredSchedule
from tfadam._settings import Settings
from tfadam._support.messages import Caution

__all__ = ["AdamOptimizer"]

_Setting: TypeAlias = float | tf.Tensor | tf.Variable | Callable[[], float | tf.Tensor] | StoredSchedule
_Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None


class AdamOptimizer(tf.compat.v1.train.AdamOptimizer):
    """`tf.train.AdamOptimizer`, with the same arguments, variables, checkpoints and bits.

    It also takes Keras 3 variables. As in TensorFlow, a callable setting takes no argument.

    Args:
        lazy: Update only the rows that a sparse gradient names, as `tf.contrib.opt.LazyAdamOptimizer`.
        nesterov: Nesterov momentum, as `tf.contrib.opt.NadamOptimizer`.
        weight_decay: As in `tf.contrib.opt.AdamWOptimizer`: before the step, and not scaled by the
            learning rate. Like the other settings, it may be a number, a tensor or a callable.
        fused: False computes tfadam's rule in ordinary TensorFlow ops. The default has the same bits and is
            faster: it gives dense gradients to TensorFlow's own kernel, and the pass over a large table to XLA.
    """

    def __init__(
        self,
        learning_rate: _Setting = 0.001,
        beta1: _Setting = 0.9,
        beta2: _Setting = 0.999,
        epsilon: _Setting = 1e-8,
        use_locking: bool = False,
        name: str = "Adam",
        use_own_namescope_for_non_slot_vars: bool = False,
        *,
        lazy: bool = False,
        nesterov: bool = False,
        weight_decay: _Setting = 0.0,
        fused: bool | None = None,
    ) -> None:
        # TensorFlow 2.17 and earlier lack this argument.
        newer = {"use_own_namescope_for_non_slot_vars": True} if use_own_namescope_for_non_slot_vars else {}
        super().__init__(learning_rate, beta1, beta2, epsilon, use_locking, name, **newer)
        options = Settings(variant="tf1", weight_decay=weight_decay, lazy=lazy, nesterov=nesterov)
        self._options = options.checked(tf.is_tensor)
        self._may_fuse = fused is None or fused
        self._dtypes_seen: set[tf.DType] = set()
        self._latest_updates: dict[int, tf.Operation] = {}
        self._eager_powers: dict[tf.DType, list[tf.Tensor]] = {}
        self._global_step: tf.Variable | None = None

    def compute_gradients(
        self,
        loss: tf.Tensor | Callable[[], tf.Tensor],
        var_list: Iterable[tf.Variable] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> list[tuple[_Gradient, tf.Variable]]:
        """Computes gradients as TensorFlow does. `var_list` may also hold Keras 3 variables."""
        given = {id(_unwrapped(variable)): variable for variable in tf.nest.flatten(var_list)}
        pairs = super().compute_gradients(loss, tf.nest.map_structure(_unwrapped, var_list), *args, **kwargs)
        return [(gradient, given.get(id(variable), variable)) for gradient, variable in pairs]

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[_Gradient, tf.Variable]],
        global_step: tf.Variable | None = None,
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
    ) -> tf.Operation:
        """Takes a step as TensorFlow does, but checks every gradient before any variable changes."""
        given = list(grads_and_vars)
        self._global_step = _unwrapped(global_step)
        run_time_checks: list[tf.Operation] = []
        pairs = [(_checked(g, variable, run_time_checks), _unwrapped(variable)) for g, variable in given]
        with tf.control_dependencies(run_time_checks):
            applied = super().apply_gradients(pairs, _unwrapped(global_step), name, skip_gradients_aggregation)
        for g, variable in given:
            is_keras_variable = _unwrapped(variable) is not variable
            if g is not None and is_keras_variable and variable.constraint is not None:
                variable.assign(variable.constraint(variable))
        return applied

    def get_slot(self, var: tf.Variable, name: str) -> tf.Variable | None:
        """Returns a moment as TensorFlow does. `var` may also be a Keras 3 variable."""
        return super().get_slot(_unwrapped(var), name)

    def _create_or_restore_slot_variable(
        self, slot_variable_position: object, slot_name: str, variable: tf.Variable
    ) -> None:
        super()._create_or_restore_slot_variable(slot_variable_position, slot_name, _unwrapped(variable))

    def _call_if_callable(self, param: _Setting) -> float | tf.Tensor:
        return param(self._steps_taken()) if isinstance(param, StoredSchedule) else super()._call_if_callable(param)

    def _steps_taken(self) -> tf.Tensor:
        """Returns the count.

        The class keeps no count, but beta2_power tells it. Once that has underflowed, `global_step` must.
        """
        power = _cast(self._get_beta_accumulators()[1], tf.float64)
        beta2 = _cast(super()._call_if_callable(self._beta2), tf.float64)
        count = tf.round(tf.math.log(power) / tf.math.log(beta2)) - 1
        if self._global_step is not None:
            return tf.where(power > 0, count, _cast(self._global_step, tf.float64))
        message = "beta2_power has underflowed, so the schedule needs the count. Pass global_step."
        with tf.control_dependencies([tf.debugging.Assert(power > 0, [message])]):
            return tf.identity(count)

    def _prepare(self) -> None:
        super()._prepare()
        decay = 0.0
        if self._options.decays:
            decay = self._call_if_callable(self._options.weight_decay)
            decay = tf.convert_to_tensor(decay, dtype_hint=tf.float64, name="weight_decay")
        tensors = {
            "learning_rate": self._lr_t,
            "beta1": self._beta1_t,
            "beta2": self._beta2_t,
            "epsilon": self._epsilon_t,
            "weight_decay": decay,
        }
        for name, setting in tensors.items():
            if tf.is_tensor(setting) and setting.shape.rank:
                raise ValueError(f"{name} has shape {setting.shape}, but must be a scalar.")
        self._decay_of_step = decay
        self._latest_updates = {}
        self._eager_powers = {}

    # Each hook updates its own variable and returns that update. Subclasses wrap the hooks, and wait for the result.

    def _apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        return self._in_turn(var, lambda: self._update_dense(grad, var, is_resource=False))

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable) -> tf.Operation:
        return self._in_turn(var, lambda: self._update_dense(grad, var, is_resource=True))

    def _apply_sparse_shared(
        self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor, scatter_add: object
    ) -> tf.Operation:
        update = functools.partial(self._update_sparse, tf.IndexedSlices(grad, indices), var)
        return self._in_turn(var, lambda: self._exclusively(var, update))

    def _finish(self, update_ops: list[tf.Operation], name_scope: str) -> tf.Operation:
        self._latest_updates = {}
        self._eager_powers = {}
        return super()._finish(update_ops, name_scope)

    def _in_turn(self, var: tf.Variable, make_update: Callable[[], tf.Operation]) -> tf.Operation:
        """Makes an update wait for this variable's earlier one.

        A variable that is listed twice is updated twice. A graph must be told the order.
        """
        if var.dtype not in self._dtypes_seen:
            self._dtypes_seen.add(var.dtype)
            self._warn_of_lost_settings(var.dtype.base_dtype)
        earlier = self._latest_updates.get(id(var))
        if earlier is None or earlier.graph is not tf.compat.v1.get_default_graph():
            update = make_update()
        else:
            with tf.control_dependencies([earlier]):
                update = make_update()
        self._latest_updates[id(var)] = update
        return update

    def _exclusively(self, var: tf.Variable, make_update: Callable[[], tf.Operation]) -> tf.Operation:
        """Makes an update, under a lock if the caller asked for one.

        The rule reads and then writes, so under `use_locking` nothing may come between the two.
        """
        if not self._use_locking or backend.is_being_compiled():
            return make_update()
        return backend.under_lock(var, make_update)

    def _update_dense(self, grad: tf.Tensor, var: tf.Variable, is_resource: bool) -> tf.Operation:
        # XLA has its own version of TensorFlow's kernel, which rounds differently.
        if not self._may_fuse or backend.is_being_compiled():
            options = self._options.options()
            return self._exclusively(
                var, lambda: backend.update(options, self._coefficients(var), self._state(var), grad, self._use_locking)
            )
        if not self._options.decays:
            return self._tensorflows_kernel(grad, var, is_resource)
        decay = var.read_value() * _cast(self._decay_of_step, var.dtype.base_dtype)
        with tf.control_dependencies([var.assign_sub(decay, self._use_locking, read_value=False)]):
            return self._tensorflows_kernel(grad, var, is_resource)

    def _tensorflows_kernel(self, grad: tf.Tensor, var: tf.Variable, is_resource: bool) -> tf.Operation:
        state = self._state(var)
        if is_resource:
            state = state.map(lambda variable: variable.handle)
        dtype = var.dtype.base_dtype
        beta1_power, beta2_power = self._powers(dtype)
        kernel = tf.raw_ops.ResourceApplyAdam if is_resource else tf.raw_ops.ApplyAdam
        update = kernel(
            var=state.w,
            m=state.m,
            v=state.v,
            beta1_power=beta1_power,
            beta2_power=beta2_power,
            lr=_cast(self._lr_t, dtype),
            beta1=_cast(self._beta1_t, dtype),
            beta2=_cast(self._beta2_t, dtype),
            epsilon=_cast(self._epsilon_t, dtype),
            grad=grad,
            use_locking=self._use_locking,
            use_nesterov=bool(self._options.nesterov),
        )
        return update if is_resource else update.op

    def _powers(self, dtype: tf.DType) -> list[tf.Tensor]:
        """Returns both powers in this dtype.

        An eager step reads them once: a read for each variable would take a third of its time.
        """
        if dtype in self._eager_powers:
            return self._eager_powers[dtype]
        powers = [_cast(power, dtype) for power in self._get_beta_accumulators()]
        if tf.executing_eagerly():
            self._eager_powers[dtype] = powers
        return powers

    def _update_sparse(self, grad: tf.IndexedSlices, var: tf.Variable) -> tf.Operation:
        table = backend.TensorFlowRows(
            self._state(var), grad, self._coefficients(var), may_fuse=self._may_fuse, locking=self._use_locking
        )
        sparse_order.update_table(table, self._options)
        return tf.group(table.last_ops)

    def _state(self, var: tf.Variable) -> VariableState[tf.Variable]:
        return VariableState(w=var, m=self.get_slot(var, "m"), v=self.get_slot(var, "v"))

    def _coefficients(self, var: tf.Variable) -> Coefficients:
        settings = self._options._replace(
            learning_rate=self._lr_t,
            beta1=self._beta1_t,
            beta2=self._beta2_t,
            epsilon=self._epsilon_t,
            weight_decay=self._decay_of_step,
        )
        scalar_math = backend.scalar_math(lambda value: _cast(value, var.dtype.base_dtype))
        return _coefficients.coefficients(settings, scalar_math, Clock(None, *self._get_beta_accumulators()))

    def _warn_of_lost_settings(self, dtype: tf.DType) -> None:
        _warn_if_rounded(
            "epsilon", self._epsilon_t, dtype, to=0, effect="a small gradient makes the weight NaN or infinite"
        )
        _warn_if_rounded("beta2", self._beta2_t, dtype, to=1, effect="v stays 0 and the steps explode")


def _warn_if_rounded(name: str, setting: tf.Tensor, dtype: tf.DType, to: int, effect: str) -> None:
    value = tf.get_static_value(setting)
    if value is not None and value != to and np.asarray(value, dtype.as_numpy_dtype) == to:
        warnings.warn(
            f"{name}={value!s} rounds to {to} in {dtype.name}, as it does in TensorFlow's Adam, so "
            f"{effect}. Keep the variables in float32, or choose a value that {dtype.name} can hold.",
            Caution,
            stacklevel=2,
        )


def _cast(value: float | tf.Tensor | tf.Variable, dtype: tf.DType) -> tf.Tensor:
    """Returns the value as a tensor of this dtype.

    A variable is converted, not read: the read of a power must stay on the power's own device.
    """
    tensor = value if isinstance(value, tf.Tensor) else tf.convert_to_tensor(value)
    return tensor if tensor.dtype.base_dtype == dtype else tf.cast(tensor, dtype)


def _unwrapped(variable: tf.Variable) -> tf.Variable:
    """Returns the TensorFlow variable inside a Keras 3 variable; anything else as it is."""
    inner = getattr(variable, "value", None)
    return inner if isinstance(inner, tf.Variable) else variable


def _checked(gradient: _Gradient, given: tf.Variable, run_time_checks: list[tf.Operation]) -> _Gradient:
    variable = _unwrapped(given)
    if gradient is None or not isinstance(variable, tf.Variable):
        return gradient
    name = getattr(given, "path", variable.name)
    dtype = variable.dtype.base_dtype
    if not (dtype.is_floating or dtype.is_complex):
        raise TypeError(f"the gradient of {name!r} belongs to a variable of dtype {dtype.name}. Adam needs floats.")
    if isinstance(gradient, tf.IndexedSlices):
        gradient = tf.IndexedSlices(_as_tensor(name, gradient.values, dtype), gradient.indices, gradient.dense_shape)
    else:
        gradient = _as_tensor(name, gradient, dtype)
    return backend.checked_gradient(name, gradient, variable, run_time_checks)


def _as_tensor(name: str, values: object, dtype: tf.DType) -> tf.Tensor:
    """Returns a gradient as a tensor.

    Python's numbers take the variable's dtype. An array or a tensor must have it already.
    """
    try:
        tensor = tf.convert_to_tensor(values, dtype_hint=None if hasattr(values, "dtype") else dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"the gradient of {name!r} must be a tensor, IndexedSlices or None: {error}") from None
    if tensor.dtype.base_dtype != dtype:
        raise gradient_checks.wrong_dtype(name, tensor.dtype.name, dtype.name, converter="tf.cast")
    return tensor
