"""Adam for NumPy arrays."""

import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfadam._numpy import gradients
from tfadam._state import AdamState, Array, Clock, checked_moments, listed, moment_dtype
from tfadam._variants import Schedule, Settings

if TYPE_CHECKING:
    from tfadam._numpy.layout import Layout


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
        weight_decay: Decoupled decay as the variant defines it; a number or a schedule.
        exclude_from_weight_decay: The names of parameters that do not decay.
        lazy: Leave the rows that a sparse gradient does not name untouched, as LazyAdam does.
        nesterov: TensorFlow's Nesterov momentum, which is not Keras's or torch's Nadam.
        amsgrad: Divide by the largest v so far.
        clipvalue, clipnorm, global_clipnorm: A limit on each element of the gradients, on the norm
            of each gradient, or on the norm of all of them together.
    """

    # With slots, `optimizer.learning_rate = ...` is an error rather than silently ignored.
    __slots__ = ("__weakref__", "_clock", "_layout", "_lock", "_moments", "_params", "_settings", "_undecayed")
    _clock: Clock
    _layout: "Layout"
    _lock: threading.RLock

    def __init__(
        self,
        params: Mapping[str, Array] | Iterable[Array],
        learning_rate: float | Schedule = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float | None = None,
        *,
        variant: str = "tf1",
        weight_decay: float | Schedule = 0.0,
        exclude_from_weight_decay: Iterable[str] = (),
        lazy: bool = False,
        nesterov: bool = False,
        amsgrad: bool = False,
        clipvalue: float | None = None,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
    ) -> None:
        settings = Settings(
            learning_rate, beta1, beta2, epsilon, weight_decay, variant,
            lazy, nesterov, amsgrad, clipvalue, clipnorm, global_clipnorm,
        ).checked()  # fmt: skip
        named = gradients.named_parameters(params)
        excluded = exclude_from_weight_decay
        undecayed = [excluded] if isinstance(excluded, str) else list(excluded)
        if unknown := [name for name in undecayed if name not in named]:
            raise ValueError(
                f"exclude_from_weight_decay has {listed(unknown)}, but takes whole names of parameters: "
                f"{listed(list(named))}."
            )
        # An array that is listed twice has one set of moments and is updated twice, as in TensorFlow.
        zeros = {id(w): [_zeros_like(w) for _ in range(3 if amsgrad else 2)] for w in named.values()}
        moments = {name: zeros[id(w)] for name, w in named.items()}
        clock = Clock.after(0, settings.beta1, settings.beta2)
        self.__setstate__((named, moments, settings, frozenset(undecayed), clock))

    def step(self, grads: Mapping[str, Any] | Iterable[Any]) -> None:
        """Take one step. `grads` is shaped like `params`; each is an array, `IndexedSlices` or None.

        Every gradient is checked before anything is written, and none is altered.
        """
        with self._lock:
            settings = self._settings.at(self._clock.step)
            self._layout.step(gradients.in_order(grads, self._params), settings, self._clock)
            self._clock = self._clock.advanced(settings)

    def export_state(self) -> AdamState:
        """A copy of the state, which every front end can import."""
        with self._lock:
            m, v, *vhat = (
                {name: moments[slot].copy() for name, moments in self._moments.items()}
                for slot in range(3 if self._settings.amsgrad else 2)
            )
            return AdamState(m, v, **self._clock._asdict(), vhat=vhat[0] if vhat else None)

    def import_state(self, state: AdamState) -> None:
        """Continue from `state`, which must have the names and shapes of the parameters."""
        variables = {name: (m.shape, m.dtype) for name, (m, *_) in self._moments.items()}
        imported = checked_moments(state, variables, self._settings.amsgrad)
        with self._lock:
            self._clock = Clock.of(state, self._settings)
            for name, moments in self._moments.items():
                for moment, value in zip(moments, imported[name]):
                    moment[...] = value

    def reset(self) -> None:
        """Forget all earlier steps. The weights stay as they are."""
        with self._lock:
            self._clock = Clock.after(0, self._settings.beta1, self._settings.beta2)
            for moments in self._moments.values():
                for moment in moments:
                    moment.fill(0)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._params, self._moments, self._settings, self._undecayed, self._clock

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        from tfadam._numpy.layout import Layout  # loads Numba

        self._params, self._moments, self._settings, self._undecayed, self._clock = state
        self._layout = Layout(self._params, self._moments, self._undecayed)
        self._lock = threading.RLock()


def _zeros_like(weights: Array) -> Array:
    """A moment in the layout of its weights. Unlike `np.zeros_like`, it takes memory only as it is used."""
    axes = np.argsort([-abs(stride) for stride in weights.strides], kind="stable")
    zeros = np.zeros([weights.shape[axis] for axis in axes], moment_dtype(weights.dtype))
    return zeros.transpose(np.argsort(axes))
