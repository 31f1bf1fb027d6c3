"""The Keras optimizer."""

import dataclasses
import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np
from keras.optimizers.schedules import LearningRateSchedule
from typing_extensions import Self

from tfadam import _state
from tfadam._clock import Clock
from tfadam._rule import Number, VariableState
from tfadam._settings import CLIP_LIMITS, Schedule, Settings
from tfadam._state import AdamState, MomentSpec
from tfadam._variants import DEFAULT_VARIANT, VariantName
from tfadam.keras._schedules import for_keras
from tfadam.keras._variables import Update, dtype_of, name_of


class _Stepper(Protocol):
    """What differs between Keras's backends. Each has a module `_on_NAME` with such a class."""

    takes_sparse_gradients: bool
    clips_while_updating: bool  # if so, `update` takes settings that clip, and saves a pass over the gradients

    def needs_keras_loop(self) -> bool:
        """Whether Keras must call `update_step` for each variable, as it must under a distribution strategy."""

    def can_count_the_step(self) -> bool:
        """Whether `update` can advance the clock's variables itself, in one go with the weights."""

    def run_whole(self, work: Callable[[], object], gradients: Sequence[object]) -> None:
        """Runs a step, and where it runs in Python lets no signal tear it."""

    def clipped(self, gradients: Sequence[Number], settings: Settings) -> list[Number]: ...

    def checked(self, gradient: Number, variable: keras.Variable) -> Number: ...

    def update(self, updates: Sequence[Update], settings: Settings, clock: Clock, counts: bool = False) -> None: ...

    def advance(self, power: keras.Variable, beta: float) -> None: ...


_BACKEND = keras.backend.backend()
if _BACKEND not in ("tensorflow", "jax", "torch"):
    raise ImportError(f"Keras's {_BACKEND} backend cannot train. Set KERAS_BACKEND to tensorflow, jax or torch.")
_new_stepper: Callable[[], _Stepper] = importlib.import_module(f"tfadam.keras._on_{_BACKEND}").Stepper

# The settings that this class keeps as attributes, under Keras's names. The base class keeps the rate and the decay.
_ATTRIBUTE_OF_SETTING = {
    name: name.replace("beta", "beta_")
    for name in Settings._fields
    if name not in ("learning_rate", "weight_decay", "maximize")
}


def _numbered(name: str) -> str:
    """Returns the name, with a number after the first time, as Keras names its own optimizers."""
    earlier = keras.backend.get_uid(name) - 1
    return f"{name}_{earlier}" if earlier else name


@dataclasses.dataclass(frozen=True)
class _Exclusions:
    identities: frozenset[int]
    patterns: tuple[str, ...]

    def cover(self, variable: keras.Variable) -> bool:
        return id(variable) in self.identities or any(re.search(each, variable.name) for each in self.patterns)


@keras.saving.register_keras_serializable(package="tfadam")
class Adam(keras.optimizers.Optimizer):
    """TensorFlow's Adam for `model.compile`. `tfadam.Adam` gives the equations and the options.

    It also takes the keywords of every Keras optimizer. Import this module before `load_model`.

    >>> import keras
    >>> w = keras.Variable([1.0, 1.0])
    >>> Adam(learning_rate=0.25).apply([keras.ops.array([3.0, -4.0])], [w])
    >>> w.numpy().round(4)
    array([0.75, 1.25], dtype=float32)
    """

    __module__ = "tfadam.keras"  # the name in saved models

    _takes_late_exclusions = False  # from `resume`, which builds the optimizer, until the first step
    _late_exclusions: "_Exclusions | None" = None

    def __init__(
        self,
        learning_rate: float | LearningRateSchedule | Callable[[], float] = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float | None = None,
        *,
        variant: VariantName = DEFAULT_VARIANT,
        weight_decay: float | Schedule | None = None,
        lazy: bool = False,
        nesterov: bool = False,
        amsgrad: bool = False,
        clipvalue: float | None = None,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        checked = Settings.from_arguments(locals(), beta1=beta_1, beta2=beta_2).checked()
        settings = Settings._make(float(x) if isinstance(x, np.floating) else x for x in checked)  # as JSON holds them
        stepper = _new_stepper()
        if lazy and not stepper.takes_sparse_gradients:
            raise ValueError(
                f"lazy=True needs sparse gradients, which Keras does not make on {_BACKEND}. "
                "Use the TensorFlow backend, or tfadam.torch.Adam with nn.Embedding(sparse=True)."
            )
        if lazy and kwargs.get("gradient_accumulation_steps"):
            raise ValueError("gradient accumulation makes gradients dense, which defeats lazy=True. Keep one.")
        rate = learning_rate if callable(learning_rate) else float(settings.learning_rate)
        super().__init__(
            learning_rate=for_keras(rate, kwargs.get("gradient_accumulation_steps")),
            weight_decay=for_keras(settings.weight_decay) if settings.decays else None,
            name=name or _numbered("tfadam"),
            **kwargs,
        )
        settings = settings._replace(beta1=float(settings.beta1), beta2=float(settings.beta2))
        for setting, attribute in _ATTRIBUTE_OF_SETTING.items():
            setattr(self, attribute, getattr(settings, setting))
        self._stepper = stepper

    def build(self, variables: Sequence[keras.Variable]) -> None:
        """Makes the optimizer's variables.

        Keras saves variables by position, so this order is part of the file format.
        """
        if self.built:
            return
        super().build(variables)
        pairs = [(self._add_moment(w, "momentum"), self._add_moment(w, "velocity")) for w in variables]
        self._momentums = [m for m, _ in pairs]
        self._velocities = [v for _, v in pairs]
        self._velocity_hats = [self._add_moment(w, "velocity_hat") for w in variables] if self.amsgrad else []
        self._beta1_power = self._add_scalar("beta1_power", self.beta_1)
        self._beta2_power = self._add_scalar("beta2_power", self.beta_2)
        self._count_is_known = self._add_scalar("count_is_known", 1.0)

    def _add_moment(self, variable: keras.Variable, name: str) -> keras.Variable:
        if dtype_of(variable) not in ("float16", "bfloat16"):
            return self.add_variable_from_reference(variable, name)
        return self.add_variable(variable.shape, dtype="float32", name=f"{name_of(variable).replace('/', '_')}_{name}")

    def _add_scalar(self, name: str, value: float) -> keras.Variable:
        initializer = keras.initializers.Constant(value)
        return self.add_variable((), initializer, dtype="float32", aggregation="only_first_replica", name=name)

    def _settings(self, learning_rate: Number, weight_decay: Number = 0.0) -> Settings:
        """Returns the settings as they are now, since callbacks write to the attributes."""
        own = {setting: getattr(self, attribute) for setting, attribute in _ATTRIBUTE_OF_SETTING.items()}
        return Settings(learning_rate=learning_rate, weight_decay=weight_decay, **own)

    def _state_of(self, variable: keras.Variable) -> VariableState[keras.Variable]:
        index = self._get_variable_index(variable)
        vhat = self._velocity_hats[index] if self._velocity_hats else None
        return VariableState(w=variable, m=self._momentums[index], v=self._velocities[index], vhat=vhat)

    def exclude_from_weight_decay(
        self, var_list: Sequence[keras.Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Excludes variables from the decay.

        After `resume` it works until the first step, and adds to its exclusions.
        """
        if self._takes_late_exclusions:
            self._late_exclusions = _Exclusions(frozenset(map(id, var_list or ())), tuple(var_names or ()))
        else:
            super().exclude_from_weight_decay(var_list, var_names)

    def _use_weight_decay(self, variable: keras.Variable) -> bool:
        is_excluded_late = self._late_exclusions is not None and self._late_exclusions.cover(variable)
        return not is_excluded_late and super()._use_weight_decay(variable)

    def apply(self, grads: Sequence[Number], trainable_variables: Sequence[keras.Variable] | None = None) -> None:
        """Takes one step, as any Keras optimizer does."""
        self._takes_late_exclusions = False  # a traced step would not see a later change
        if not self.built and keras.backend.backend() == "torch" and trainable_variables is not None and len(grads):
            with keras.name_scope(self.name, caller=self):  # here, since the step may run outside the caller's scopes
                self.build(trainable_variables)
        variables = getattr(self, "_trainable_variables", []) if trainable_variables is None else trainable_variables
        if self._stepper.can_count_the_step() and self._is_a_bare_update(grads, variables):
            self._check_variables_are_known(variables)
            checked = list(map(self._stepper.checked, grads, variables))
            self._update(checked, variables, self.learning_rate, counts=True)
        else:
            self._stepper.run_whole(functools.partial(super().apply, grads, trainable_variables), grads)

    def _is_a_bare_update(self, grads: Sequence[Number], variables: Sequence[keras.Variable]) -> bool:
        """Whether Keras's `apply` would do nothing but update and count. Its other work is most of a small step."""
        if type(self) not in (Adam, AdamW) or not isinstance(variables, (list, tuple)):
            return False
        has_options = self.use_ema or self.gradient_accumulation_steps or self.loss_scale_factor is not None
        if has_options or not self.built or not 0 < len(grads) == len(variables):
            return False
        return not any(
            g is None or w.constraint is not None or w.overwrite_with_gradient for g, w in zip(grads, variables)
        )

    def _apply_weight_decay(self, variables: Sequence[keras.Variable]) -> None:
        """Does nothing, since the rule decays where its variant says."""

    def _clip_gradients(self, grads: Sequence[Number]) -> list[Number]:
        if all(getattr(self, limit) is None for limit in CLIP_LIMITS) or self._clips_while_updating():
            return list(grads)
        return self._stepper.clipped(grads, self._settings(learning_rate=None))

    def _backend_update_step(
        self, grads: Sequence[Number], trainable_variables: Sequence[keras.Variable], learning_rate: Number
    ) -> None:
        """Updates the variables and the powers. Keras calls it once for each real update, after accumulation."""
        grads = [self._stepper.checked(g, variable) for g, variable in zip(grads, trainable_variables)]
        if self._updates_one_by_one():
            super()._backend_update_step(grads, trainable_variables, learning_rate)
        else:
            self._update(grads, trainable_variables, learning_rate)
        self._stepper.advance(self._beta1_power, self.beta_1)
        self._stepper.advance(self._beta2_power, self.beta_2)

    def _updates_one_by_one(self) -> bool:
        return type(self).update_step is not Adam.update_step or self._stepper.needs_keras_loop()

    def _clips_while_updating(self) -> bool:
        return self._stepper.clips_while_updating and not self._updates_one_by_one()

    def update_step(self, gradient: Number, variable: keras.Variable, learning_rate: Number) -> None:
        self._update([gradient], [variable], learning_rate)

    def _update(
        self, grads: Sequence[Number], variables: Sequence[keras.Variable], learning_rate: Number, counts: bool = False
    ) -> None:
        decay = self.weight_decay(self.iterations) if callable(self.weight_decay) else self.weight_decay
        settings = self._settings(learning_rate, 0.0 if decay is None else decay)
        settings.check_meaning_of_decay()  # a callback may have set it
        if not self._clips_while_updating():
            settings = settings.without_clipping()
        updates = [
            Update(self._state_of(variable), gradient, decays=decay is not None and self._use_weight_decay(variable))
            for gradient, variable in zip(grads, variables)
        ]
        self._stepper.update(updates, settings, Clock(self.iterations, self._beta1_power, self._beta2_power), counts)

    def export_state(self) -> AdamState:
        """Returns a copy of the state, with each variable named by its `path`."""
        states = self._states_by_name()
        slots = {
            slot: {name: getattr(state, slot).numpy().copy() for name, state in states.items()}
            for slot in _state.slot_names(self.amsgrad)
        }
        clock = Clock(
            step=int(keras.ops.convert_to_numpy(self.iterations)) if self._count_is_known.numpy() else None,
            beta1_power=np.float32(self._beta1_power.numpy()),
            beta2_power=np.float32(self._beta2_power.numpy()),
        )
        return _state.state_from(slots, clock, self.variant)

    def import_state(self, state: AdamState) -> None:
        """Continues from `state`, which must have the paths and shapes of the variables."""
        own = self._states_by_name()
        specs = {name: MomentSpec(tuple(each.m.shape), np.dtype(dtype_of(each.m))) for name, each in own.items()}
        imported = _state.checked_moments(state, specs, self.amsgrad)
        schedule = self._learning_rate if isinstance(self._learning_rate, LearningRateSchedule) else 0.0
        clock = _state.checked_clock(state, self._settings(schedule, self.weight_decay or 0.0))
        for slot, moments in imported.items():
            for name, moment in moments.items():
                getattr(own[name], slot).assign(moment)
        set_clock(self, clock)
        for accumulated in accumulators_of(self).values():
            accumulated.assign(keras.ops.zeros_like(accumulated))
        for name, average in averages_of(self).items():  # at the end of `fit`, the averages replace the weights
            average.assign(own[name].w)

    def _states_by_name(self) -> dict[str, VariableState[keras.Variable]]:
        if not self.built:
            raise ValueError("the optimizer has no variables yet. Call optimizer.build(model.trainable_variables).")
        states = {name_of(variable): self._state_of(variable) for variable in self._trainable_variables}
        if len(states) < len(self._trainable_variables):
            raise ValueError("two variables have the same path. Give each layer its own name.")
        return states

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        config.update({attribute: getattr(self, attribute) for attribute in _ATTRIBUTE_OF_SETTING.values()})
        config["variant"] = str(self.variant)
        config["weight_decay"] = keras.saving.serialize_keras_object(self.weight_decay)
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Mapping[str, object] | None = None) -> Self:
        decay = keras.saving.deserialize_keras_object(config.get("weight_decay"), custom_objects)
        return super().from_config(config | {"weight_decay": decay}, custom_objects)


@keras.saving.register_keras_serializable(package="tfadam")
class AdamW(Adam):
    """`Adam` with `variant="keras"`, under the signature and the defaults of `keras.optimizers.AdamW`."""

    __module__ = "tfadam.keras"

    def __init__(
        self,
        learning_rate: float | LearningRateSchedule | Callable[[], float] = 0.001,
        weight_decay: float | Schedule = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        if (variant := kwargs.pop("variant", "keras")) != "keras":  # a saved configuration has it
            raise ValueError(f"AdamW is the variant 'keras'. For {variant!r}, use tfadam.keras.Adam.")
        super().__init__(
            learning_rate,
            beta_1,
            beta_2,
            epsilon,
            variant="keras",
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            global_clipnorm=global_clipnorm,
            use_ema=use_ema,
            ema_momentum=ema_momentum,
            ema_overwrite_frequency=ema_overwrite_frequency,
            loss_scale_factor=loss_scale_factor,
            gradient_accumulation_steps=gradient_accumulation_steps,
            name=name or _numbered("adamw"),
            **kwargs,
        )


# What `resume` may touch of a built optimizer. Variables are named by their path.


def moments_of(optimizer: Adam) -> dict[str, VariableState[keras.Variable]]:
    return optimizer._states_by_name()


def averages_of(optimizer: Adam) -> dict[str, keras.Variable]:
    averages = optimizer._model_variables_moving_average if optimizer.use_ema else []
    return {name: average for name, average in zip(moments_of(optimizer), averages) if average is not None}


def accumulators_of(optimizer: Adam) -> dict[str, keras.Variable]:
    return dict(
        zip(moments_of(optimizer), optimizer._accumulated_gradients if optimizer.gradient_accumulation_steps else [])
    )


def set_clock(optimizer: Adam, clock: Clock, pending_batches: int = 0) -> None:
    """Sets the count and the powers.

    Keras's counter counts batches, also those whose gradients are only accumulated.
    """
    optimizer._iterations.assign((clock.step or 0) * (optimizer.gradient_accumulation_steps or 1) + pending_batches)
    optimizer._beta1_power.assign(clock.beta1_power)
    optimizer._beta2_power.assign(clock.beta2_power)
    optimizer._count_is_known.assign(float(clock.step is not None))


def allow_late_exclusions(optimizer: Adam) -> None:
    optimizer._takes_late_exclusions = True
