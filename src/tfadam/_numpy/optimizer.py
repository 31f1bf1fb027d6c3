"""Adam for NumPy arrays."""

import functools
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfadam import _state
from tfadam._clock import Clock
from tfadam._numpy import gradients
from tfadam._numpy.gradients import Gradient
from tfadam._rule import VariableState
from tfadam._settings import Schedule, Settings
from tfadam._state import AdamState, Array, MomentSpec
from tfadam._support.messages import listed
from tfadam._variants import DEFAULT_VARIANT, VariantName

if TYPE_CHECKING:
    from tfadam._numpy.stepper import Stepper


class _Pickled(NamedTuple):
    """All that an optimizer is made from. Pickles hold it as a plain tuple, so the order is a stored format."""

    params: dict[str, Array]
    moments: dict[str, list[Array]]  # m, v and perhaps vhat
    settings: Settings
    excluded_from_decay: frozenset[str]
    clock: Clock


class Adam:
    """TensorFlow's Adam, updating NumPy arrays in place. With t counting from 1:

        alpha = learning_rate * sqrt(1 - beta2 ** t) / (1 - beta1 ** t)
        m += (g - m) * (1 - beta1)
        v += (g * g - v) * (1 - beta2)
        w -= m * alpha / (sqrt(v) + epsilon)

    >>> w = np.ones(2, np.float32)
    >>> optimizer = Adam({"w": w}, learning_rate=0.25)
    >>> optimizer.step({"w": [3.0, -4.0]})
    >>> w.round(4)
    array([0.75, 1.25], dtype=float32)

    Args:
        params: Arrays by name, or a list of them, which are then named "0", "1", ...
        learning_rate: A number, or a function of the number of steps taken.
        beta1, beta2: The decay rates of m and v, in [0, 1).
        epsilon: Added to the uncorrected root. None is the variant's default.
        variant: Whose arithmetic: "tf1", "keras", "keras-legacy", "bert" or "transformers".
        weight_decay: Decoupled decay as the variant defines it; a number or a schedule. Its meaning differs
            so much between variants that a decay other than zero needs an explicit `variant`.
        exclude_from_weight_decay: The names of parameters that do not decay.
        lazy: Leave the rows that a sparse gradient does not name untouched, as LazyAdam does.
        nesterov: TensorFlow's Nesterov momentum, which is not Keras's or torch's Nadam.
        amsgrad: Divide by the largest v so far.
        clipvalue, clipnorm, global_clipnorm: A limit on each element of the gradients, on the norm
            of each gradient, or on the norm of all of them together.
    """

    # With slots, `optimizer.learning_rate = ...` is an error rather than silently ignored.
    __slots__ = (
        "__weakref__",
        "_clock",
        "_excluded_from_decay",
        "_lock",
        "_moments",
        "_params",
        "_settings",
        "_stepper",
    )
    _clock: Clock
    _stepper: "Stepper"

    def __init__(
        self,
        params: Mapping[str, Array] | Iterable[Array],
        learning_rate: float | Schedule = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float | None = None,
        *,
        variant: VariantName = DEFAULT_VARIANT,
        weight_decay: float | Schedule = 0.0,
        exclude_from_weight_decay: Iterable[str] = (),
        lazy: bool = False,
        nesterov: bool = False,
        amsgrad: bool = False,
        clipvalue: float | None = None,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
    ) -> None:
        settings = Settings.from_arguments(locals()).checked()
        settings.check_schedules()
        named = gradients.named_parameters(params)
        excluded = _checked_exclusions(exclude_from_weight_decay, named)
        # An array that is listed twice has one set of moments and is updated twice, as in TensorFlow.
        zeros = {id(w): [_zeros_like(w) for _ in _state.slot_names(amsgrad)] for w in named.values()}
        self._set_up(
            _Pickled(
                params=named,
                moments={name: zeros[id(w)] for name, w in named.items()},
                settings=settings,
                excluded_from_decay=excluded,
                clock=Clock.after(0, settings),
            )
        )

    def _set_up(self, parts: _Pickled) -> None:
        from tfadam._numpy.stepper import Stepper  # loads Numba

        self._params = parts.params
        self._moments = parts.moments
        self._settings = parts.settings
        self._excluded_from_decay = parts.excluded_from_decay
        self._clock = parts.clock
        self._stepper = Stepper(self._states(), parts.excluded_from_decay)
        self._lock = threading.RLock()

    def step(self, grads: Mapping[str, Gradient] | Iterable[Gradient]) -> None:
        """Takes one step. `grads` is shaped like `params`; each is an array, `IndexedSlices` or None.

        Every gradient is checked before anything is written, and none is altered.
        """
        with self._lock:
            settings = self._settings.at(self._clock.step)
            in_order = gradients.in_order(grads, self._params)
            count_it = functools.partial(setattr, self, "_clock", self._clock.advanced(settings))
            self._stepper.step(in_order, settings, self._clock, count_it)

    def export_state(self) -> AdamState:
        """Returns a copy of the state, which every front end can import."""
        with self._lock:
            states = self._states()
            slots = {
                slot: {name: getattr(state, slot).copy() for name, state in states.items()}
                for slot in _state.slot_names(self._settings.amsgrad)
            }
            return _state.state_from(slots, self._clock, self._settings.variant)

    def import_state(self, state: AdamState) -> None:
        """Continues from `state`, which must have the names and shapes of the parameters."""
        own = self._states()
        specs = {name: MomentSpec(each.m.shape, each.m.dtype) for name, each in own.items()}
        imported = _state.checked_moments(state, specs, self._settings.amsgrad)
        with self._lock:
            self._clock = _state.checked_clock(state, self._settings)
            for slot, moments in imported.items():
                for name, moment in moments.items():
                    np.copyto(getattr(own[name], slot), moment)

    def reset(self) -> None:
        """Forgets all earlier steps. The weights stay as they are."""
        with self._lock:
            self._clock = Clock.after(0, self._settings)
            for moments in self._moments.values():
                for moment in moments:
                    moment.fill(0)

    def _states(self) -> dict[str, VariableState[Array]]:
        return {name: VariableState(w, *self._moments[name]) for name, w in self._params.items()}

    def __getstate__(self) -> tuple[object, ...]:
        return tuple(_Pickled(self._params, self._moments, self._settings, self._excluded_from_decay, self._clock))

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self._set_up(_Pickled._make(state))


def _checked_exclusions(given: Iterable[str], params: Mapping[str, Array]) -> frozenset[str]:
    names = [given] if isinstance(given, str) else list(given)
    if unknown := [name for name in names if name not in params]:
        raise ValueError(
            f"exclude_from_weight_decay has {listed(unknown)}, but takes whole names of parameters: {listed(params)}."
        )
    return frozenset(names)


def _zeros_like(weights: Array) -> Array:
    """Returns a moment whose axes lie in memory as the weights' do. It takes memory only as it is used."""
    outermost_first = np.argsort([-abs(stride) for stride in weights.strides], kind="stable")
    zeros = np.zeros([weights.shape[axis] for axis in outermost_first], _state.moment_dtype(weights.dtype))
    return zeros.transpose(np.argsort(outermost_first))
