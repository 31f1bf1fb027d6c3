"""TensorFlow 1's Adam, LazyAdam and their relatives as a Keras 3 optimizer."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from tfadam import _rule
from tfadam._rule import Coefficients, Form, Number
from tfadam._state import AdamState, Clock, checked_moments
from tfadam._variants import Settings, traced_executor

__all__ = ["Adam"]

# `keras.ops` promotes dtypes and hides the guard, so the rule runs on the backend's own operators.
_BACKEND = keras.backend.backend()
if _BACKEND == "tensorflow":
    import tensorflow as tf

    from tfadam._kernels.xla import OPS, assert_rows_exist, compiled
elif _BACKEND == "jax":
    from tfadam._kernels.jax_ops import OPS
elif _BACKEND == "torch":
    from tfadam._kernels.foreach import TENSOR_OPS as OPS
    from tfadam._kernels.foreach import flushing_subnormals
else:
    raise ImportError(f"Keras's {_BACKEND} backend cannot train. Set KERAS_BACKEND to tensorflow, jax or torch.")


@keras.saving.register_keras_serializable(package="tfadam")
class Adam(keras.optimizers.Optimizer):
    """TensorFlow's Adam for `model.compile`. `tfadam.Adam` gives the equations and the options.

    It also takes the keywords of every Keras optimizer. Import this module before `load_model`.

    >>> w = keras.Variable([1.0, 1.0])
    >>> Adam(learning_rate=0.25).apply([keras.ops.array([3.0, -4.0])], [w])
    >>> w.numpy().round(4)
    array([0.75, 1.25], dtype=float32)
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float | None = None,
        *,
        variant: str = "tf1",
        weight_decay: Any = None,
        lazy: bool = False,
        nesterov: bool = False,
        amsgrad: bool = False,
        clipvalue: float | None = None,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        name: str = "tfadam",
        **kwargs: Any,
    ) -> None:
        given = Settings(
            learning_rate, beta_1, beta_2, epsilon, weight_decay, variant,
            lazy, nesterov, amsgrad, clipvalue, clipnorm, global_clipnorm,
        ).checked()  # fmt: skip
        given = Settings._make(float(x) if isinstance(x, np.floating) else x for x in given)  # as JSON will hold them
        if lazy and _BACKEND != "tensorflow":
            raise ValueError(
                f"lazy=True needs sparse gradients, which Keras does not make on {_BACKEND}. "
                "Use the TensorFlow backend, or tfadam.torch.Adam with nn.Embedding(sparse=True)."
            )
        if lazy and kwargs.get("gradient_accumulation_steps"):
            raise ValueError("gradient accumulation makes gradients dense, which defeats lazy=True. Keep one.")
        rate = learning_rate if callable(learning_rate) else float(given.learning_rate)
        super().__init__(rate, given.weight_decay if given.decays else None, name=name, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = float(given.beta1), float(given.beta2), given.epsilon
        self.variant, self.lazy, self.nesterov, self.amsgrad = variant, lazy, nesterov, amsgrad
        self.clipvalue, self.clipnorm, self.global_clipnorm = given.clipvalue, given.clipnorm, given.global_clipnorm

    def build(self, variables: Sequence[Any]) -> None:
        """Keras saves variables by position, so this order is part of the file format."""
        if self.built:
            return
        super().build(variables)
        pairs = [(self._add_moment(w, "momentum"), self._add_moment(w, "velocity")) for w in variables]
        self._momentums, self._velocities = [m for m, _ in pairs], [v for _, v in pairs]
        self._velocity_hats = [self._add_moment(w, "velocity_hat") for w in variables if self.amsgrad]
        self._beta1_power = self._add_scalar("beta1_power", self.beta_1)
        self._beta2_power = self._add_scalar("beta2_power", self.beta_2)
        self._count_is_known = self._add_scalar("count_is_known", 1.0)

    def _add_moment(self, variable: Any, name: str) -> Any:
        if keras.backend.standardize_dtype(variable.dtype) not in ("float16", "bfloat16"):
            return self.add_variable_from_reference(variable, name)
        return self.add_variable(variable.shape, dtype="float32", name=f"{_name(variable).replace('/', '_')}_{name}")

    def _add_scalar(self, name: str, value: float) -> Any:
        return self.add_variable((), keras.initializers.Constant(value), "float32", "only_first_replica", name=name)

    def _settings(self, learning_rate: Any) -> Settings:
        return Settings(
            learning_rate, self.beta_1, self.beta_2, self.epsilon, self.weight_decay or 0.0, self.variant,
            self.lazy, self.nesterov, self.amsgrad, self.clipvalue, self.clipnorm, self.global_clipnorm,
        )  # fmt: skip

    def _moments(self, variable: Any) -> list[Any]:
        index = self._get_variable_index(variable)
        return [slots[index] for slots in (self._momentums, self._velocities, self._velocity_hats) if slots]

    def _apply_weight_decay(self, variables: Sequence[Any]) -> None:
        """The rule decays, where its variant says."""

    def _clip_gradients(self, grads: Sequence[Any]) -> list[Any]:
        """Unlike Keras's own, it keeps sparse gradients sparse."""
        settings = self._settings(None)
        if settings.clipvalue is None and not settings.clips_norm:
            return list(grads)
        values = [_widened(g.values if _is_sparse(g) else g) for g in grads]
        if settings.clipvalue is not None:
            limits = (Coefficients(limit=_cast(settings.clipvalue, g.dtype)) for g in values)
            values = [_rule.clip(Form(clamps=True), k, OPS, g, None) for k, g in zip(limits, values)]
        if settings.clips_norm:
            squares = [_cast(keras.ops.sum(g * g), values[0].dtype) for g in values]
            scales = _rule.norm_scales(OPS, squares, settings.clipnorm, settings.global_clipnorm)
            values = [
                _rule.clip(Form(scales=True), Coefficients(), OPS, g, _cast(scale, g.dtype))
                for g, scale in zip(values, scales)
            ]
        return [tf.IndexedSlices(x, g.indices, g.dense_shape) if _is_sparse(g) else x for g, x in zip(grads, values)]

    def _backend_update_step(
        self, grads: Sequence[Any], trainable_variables: Sequence[Any], learning_rate: Any
    ) -> None:
        """The one hook that runs once for each real update, after accumulation and loss scaling."""
        for g, variable in zip(grads, trainable_variables):
            _check(g, variable)
        is_torch = _BACKEND == "torch"
        with flushing_subnormals(self._beta1_power.value.device) if is_torch else contextlib.nullcontext():
            super()._backend_update_step(grads, trainable_variables, learning_rate)
            for power, beta in (self._beta1_power, self.beta_1), (self._beta2_power, self.beta_2):
                self.assign(power, _rule.advance(_cast(power, "float32"), _cast(beta, "float32")))

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        state, sparse = [variable, *self._moments(variable)], _is_sparse(gradient)
        dtype, settings = state[1].dtype, self._settings(learning_rate)
        if not self._use_weight_decay(variable):
            settings = settings._replace(weight_decay=0.0)
        elif callable(settings.weight_decay):
            settings = settings._replace(weight_decay=settings.weight_decay(self.iterations))
        executor = traced_executor(
            OPS, lambda value: _cast(value, dtype), tf.math if _BACKEND == "tensorflow" else keras.ops
        )
        k = settings.coefficients(executor, self.iterations, self._beta1_power, self._beta2_power, sparse)

        def update_all(form: Form, g: Number) -> None:
            for target, value in zip(state, _fused(form, k, [_cast(x, dtype) for x in state], g)):
                self.assign(target, value)

        if not sparse:
            update_all(settings.form(), _cast(gradient, dtype))
            return
        rows, places = tf.unique(gradient.indices)
        totals = tf.math.unsorted_segment_sum(_cast(gradient.values, dtype), places, tf.size(rows))
        batch = [_cast(tf.gather(x.value if isinstance(x, keras.Variable) else x, rows), dtype) for x in state]
        batch = _new_values(settings.form(sparse=True), k, batch, totals)
        if (absent := settings.absent_form()) is not None:
            update_all(absent, None)
        for target, values in zip(state, batch):
            self.assign(target, tf.IndexedSlices(values, rows))

    def export_state(self) -> AdamState:
        """A copy of the state, with each variable named by its `path`."""
        moments = self._moments_by_name()
        m, v, *vhat = (
            {name: x[slot].numpy().copy() for name, x in moments.items()} for slot in range(2 + self.amsgrad)
        )
        step = int(keras.ops.convert_to_numpy(self.iterations)) if self._count_is_known.numpy() else None
        beta1_power, beta2_power = (np.float32(power.numpy()) for power in (self._beta1_power, self._beta2_power))
        return AdamState(m, v, beta1_power, beta2_power, step, *vhat)

    def import_state(self, state: AdamState) -> None:
        """Continue from `state`, which must have the paths and shapes of the variables."""
        moments = self._moments_by_name()
        variables = {name: (tuple(m.shape), np.dtype(m.dtype)) for name, (m, *_) in moments.items()}
        imported = checked_moments(state, variables, self.amsgrad)
        is_scheduled = isinstance(self._learning_rate, keras.optimizers.schedules.LearningRateSchedule)
        clock = Clock.of(state, self._settings(self._learning_rate if is_scheduled else 0.0))
        for name, slots in moments.items():
            for slot, value in zip(slots, imported[name]):
                slot.assign(value)
        self._iterations.assign((clock.step or 0) * (self.gradient_accumulation_steps or 1))
        self._beta1_power.assign(clock.beta1_power)
        self._beta2_power.assign(clock.beta2_power)
        self._count_is_known.assign(float(clock.step is not None))
        for accumulated in self._accumulated_gradients if self.gradient_accumulation_steps else ():
            accumulated.assign(keras.ops.zeros_like(accumulated))

    def _moments_by_name(self) -> dict[str, list[Any]]:
        if not self.built:
            raise ValueError("the optimizer has no variables yet. Call optimizer.build(model.trainable_variables).")
        moments = {_name(variable): self._moments(variable) for variable in self._trainable_variables}
        if len(moments) < len(self._trainable_variables):
            raise ValueError("two variables have the same path. Give each layer its own name.")
        return moments

    def get_config(self) -> dict[str, Any]:
        own = ("beta_1", "beta_2", "epsilon", "variant", "lazy", "nesterov", "amsgrad")
        decay = keras.saving.serialize_keras_object(self.weight_decay)
        return super().get_config() | {name: getattr(self, name) for name in own} | {"weight_decay": decay}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        decay = keras.saving.deserialize_keras_object(config.get("weight_decay"), custom_objects)
        return super().from_config(config | {"weight_decay": decay}, custom_objects)


def _new_values(form: Form, k: Coefficients, state: Sequence[Number], g: Number) -> list[Number]:
    return list(_rule.update(form, k, OPS, state[0], state[1], state[2], state[-1], g)[: len(state)])


_fused = compiled(_new_values) if _BACKEND == "tensorflow" else _new_values


def _name(variable: Any) -> str:
    return getattr(variable, "path", variable.name)


def _is_sparse(gradient: Any) -> bool:
    return _BACKEND == "tensorflow" and isinstance(gradient, tf.IndexedSlices)


def _cast(value: Any, dtype: Any) -> Number:
    dtype = keras.backend.standardize_dtype(dtype)
    if isinstance(value, (int, float, np.generic)):
        return keras.ops.convert_to_tensor(np.asarray(value, dtype), dtype)
    return keras.ops.cast(value.value if isinstance(value, keras.Variable) else value, dtype)


def _widened(gradient: Any) -> Number:
    return _cast(gradient, "float64" if keras.backend.standardize_dtype(gradient.dtype) == "float64" else "float32")


def _check(gradient: Any, variable: Any) -> None:
    subject, shape = f"the gradient of {_name(variable)!r}", tuple(variable.shape)
    if _is_sparse(gradient):
        assert_rows_exist(gradient.indices, variable, subject)
        gradient, shape = gradient.values, (gradient.values.shape[0], *shape[1:])
    if _BACKEND == "tensorflow" and not tf.TensorShape(gradient.shape).is_fully_defined():
        tf.ensure_shape(gradient, shape)
    elif tuple(gradient.shape) != shape:
        raise ValueError(
            f"{subject} has shape {tuple(gradient.shape)}, but must have shape {shape}. Nothing was updated."
        )
