"""A drop-in replacement for `tf.compat.v1.train.AdamOptimizer`."""

import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tfadam._kernels import xla
from tfadam._variants import Settings

__all__ = ["AdamOptimizer"]

# TensorFlow's hooks come one variable at a time; this carries a step's work from them to `_finish`.
_step = threading.local()


class AdamOptimizer(tf.compat.v1.train.AdamOptimizer):
    """`tf.train.AdamOptimizer`, with the same arguments, variables, checkpoints and bits.

    The update is tfadam's rule in TensorFlow ops, fused by XLA. It also takes Keras 3 variables.

    Args:
        lazy: Update only the rows that a sparse gradient names, as `tf.contrib.opt.LazyAdamOptimizer`.
        nesterov: Nesterov momentum, as `tf.contrib.opt.NadamOptimizer`.
        weight_decay: As in `tf.contrib.opt.AdamWOptimizer`: before the step, and not scaled by the
            learning rate. Like the other settings, it may be a number, a tensor or a callable.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "Adam",
        use_own_namescope_for_non_slot_vars: bool = False,
        *,
        lazy: bool = False,
        nesterov: bool = False,
        weight_decay: Any = 0.0,
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, use_locking, name, use_own_namescope_for_non_slot_vars)
        self._options = Settings(weight_decay=weight_decay, lazy=lazy, nesterov=nesterov).checked(tf.is_tensor)
        self._dtypes_seen: set[tf.DType] = set()

    def compute_gradients(self, loss: Any, var_list: Any = None, *args: Any, **kwargs: Any) -> list[Any]:
        """As TensorFlow's; `var_list` may also hold Keras 3 variables."""
        given = {id(_unwrapped(variable)): variable for variable in tf.nest.flatten(var_list)}
        pairs = super().compute_gradients(loss, tf.nest.map_structure(_unwrapped, var_list), *args, **kwargs)
        return [(gradient, given.get(id(variable), variable)) for gradient, variable in pairs]

    def apply_gradients(
        self,
        grads_and_vars: Iterable[Any],
        global_step: Any = None,
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
    ) -> Any:
        """As TensorFlow's, but every gradient is checked before any variable changes."""
        given = list(grads_and_vars)
        checks: list[Any] = []
        pairs = [(_checked(g, variable, checks), _unwrapped(variable)) for g, variable in given]
        with tf.control_dependencies(checks):
            applied = super().apply_gradients(pairs, _unwrapped(global_step), name, skip_gradients_aggregation)
        for g, variable in given:
            if g is not None and _unwrapped(variable) is not variable and variable.constraint is not None:
                variable.assign(variable.constraint(variable))
        return applied

    def get_slot(self, var: Any, name: str) -> Any:
        """As TensorFlow's; `var` may also be a Keras 3 variable."""
        return super().get_slot(_unwrapped(var), name)

    def _create_or_restore_slot_variable(self, slot_variable_position: Any, slot_name: str, variable: Any) -> Any:
        return super()._create_or_restore_slot_variable(slot_variable_position, slot_name, _unwrapped(variable))

    def _prepare(self) -> None:
        super()._prepare()
        decay = self._call_if_callable(self._options.weight_decay)
        self._weight_decay_t = tf.convert_to_tensor(decay, dtype_hint=tf.float64, name="weight_decay")
        for name, setting in zip(xla.Scalars._fields, self._setting_tensors()):
            if setting.shape.rank:
                raise ValueError(f"{name} has shape {setting.shape}, but must be a scalar.")
        _step.deferred, _step.latest = {}, {}

    def _apply_dense(self, grad: Any, var: Any) -> Any:
        state = self._state(var)
        # A constraint follows its own update, and a strategy calls us once for each copy.
        if var.constraint is None and xla.is_fusable(var) and not tf.distribute.has_strategy():
            _step.deferred.setdefault(var.device, {})[id(var)] = (state, grad)
            return tf.no_op()
        form = self._options.form()
        return _in_turn([id(var)], lambda: xla.update(form, self._scalars(), state, grad, self._use_locking))

    _resource_apply_dense = _apply_dense

    def _apply_sparse(self, grad: Any, var: Any) -> Any:
        forms, state = (self._options.form(sparse=True), self._options.absent_form()), self._state(var)
        return _in_turn([id(var)], lambda: xla.update_sparse(*forms, self._scalars(), state, grad, self._use_locking))

    def _resource_apply_sparse(self, grad: Any, var: Any, indices: Any) -> Any:
        return self._apply_sparse(tf.IndexedSlices(grad, indices), var)

    def _finish(self, update_ops: list[Any], name_scope: str) -> Any:
        for device in list(_step.deferred):
            self._apply_deferred(device)
        latest, _step.latest = _step.latest, {}
        return super()._finish([*update_ops, *dict.fromkeys(latest.values())], name_scope)

    def _apply_deferred(self, device: str) -> None:
        batch = _step.deferred.pop(device)
        with tf.device(device):
            form, (states, gradients) = self._options.form(), zip(*batch.values())
            _in_turn(batch, lambda: xla.update_together(form, self._scalars(), states, gradients))

    def _setting_tensors(self) -> tuple[Any, Any, Any, Any, Any]:
        return self._lr_t, self._beta1_t, self._beta2_t, self._epsilon_t, self._weight_decay_t

    def _scalars(self) -> xla.Scalars:
        beta1_power, beta2_power = self._get_beta_accumulators()
        return xla.Scalars(*self._setting_tensors(), beta1_power.read_value(), beta2_power.read_value())

    def _state(self, var: Any) -> tuple[Any, Any, Any]:
        """The variable and its moments, with no update of theirs still waiting."""
        if id(var) in _step.deferred.get(var.device, ()):
            self._apply_deferred(var.device)
        if var.dtype not in self._dtypes_seen:
            self._dtypes_seen.add(var.dtype)
            self._warn_of_lost_settings(var.dtype.base_dtype)
        return var, super().get_slot(var, "m"), super().get_slot(var, "v")

    def _warn_of_lost_settings(self, dtype: tf.DType) -> None:
        for name, tensor, lost, effect in (
            ("epsilon", self._epsilon_t, 0, "a small gradient makes the weight NaN or infinite"),
            ("beta2", self._beta2_t, 1, "v stays 0 and the steps explode"),
        ):
            value = tf.get_static_value(tensor)
            if value is not None and value != lost and np.asarray(value, dtype.as_numpy_dtype) == lost:
                warnings.warn(
                    f"{name}={value!s} rounds to {lost} in {dtype.name}, as it does in TensorFlow's Adam, so "
                    f"{effect}. Keep the variables in float32, or choose a value that {dtype.name} can hold.",
                    stacklevel=2,
                )


def _in_turn(variables: Iterable[int], update: Callable[[], Any]) -> Any:
    """A variable that is listed twice is updated twice; a graph must be told the order."""
    earlier = [_step.latest.get(key) for key in variables]
    with tf.control_dependencies([op for op in earlier if op is not None]):
        op = update()
    _step.latest.update(dict.fromkeys(variables, op))
    return op


def _unwrapped(variable: Any) -> Any:
    """The TensorFlow variable inside a Keras 3 variable; anything else as it is."""
    inner = getattr(variable, "value", None)
    return inner if isinstance(inner, tf.Variable) else variable


def _checked(gradient: Any, given: Any, checks: list[Any]) -> Any:
    """`gradient` as a tensor or slices. What cannot be checked before the run is added to `checks`."""
    variable = _unwrapped(given)
    if gradient is None or not isinstance(variable, tf.Variable):
        return gradient
    dtype, shape = variable.dtype.base_dtype, variable.shape
    subject = f"the gradient of {getattr(given, 'path', variable.name)!r}"
    if not (dtype.is_floating or dtype.is_complex):
        raise TypeError(f"{subject} belongs to a variable of dtype {dtype.name}. Adam needs floats.")

    sparse = isinstance(gradient, tf.IndexedSlices)
    values = gradient.values if sparse else gradient
    try:
        values = tf.convert_to_tensor(values, dtype_hint=None if hasattr(values, "dtype") else dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{subject} must be a tensor, IndexedSlices or None: {error}") from None
    if values.dtype.base_dtype != dtype:
        raise TypeError(
            f"{subject} has dtype {values.dtype.name}, but the variable has dtype {dtype.name}. "
            "Convert it with tf.cast. Nothing was updated."
        )
    if sparse:
        indices = tf.convert_to_tensor(gradient.indices)
        shape = indices.shape.with_rank(1).concatenate(shape[1:])
        checks.append(xla.assert_rows_exist(indices, variable, subject))
    if not values.shape.is_compatible_with(shape):
        raise ValueError(f"{subject} has shape {values.shape}, but must have shape {shape}. Nothing was updated.")
    if not values.shape.is_fully_defined():
        values = tf.ensure_shape(values, shape)
        checks.append(values)
    return tf.IndexedSlices(values, indices, gradient.dense_shape) if sparse else values
