"""`adam`, and the transformation that it returns."""

import functools
from typing import cast

import jax
import optax
from jax.typing import ArrayLike

from tfadam._settings import Schedule, Settings
from tfadam._state import AdamState
from tfadam._variants import VariantName
from tfadam.jax import _state, _update
from tfadam.jax._state import State
from tfadam.jax._update import Mask


class Transformation(optax.GradientTransformationExtraArgs):
    """optax's pair of `init` and `update`, with the means to exchange its state."""

    _settings: Settings

    @classmethod
    def create(cls, settings: Settings, mask: Mask) -> "Transformation":
        init = cast(optax.TransformInitFn, functools.partial(_state.initial, settings))
        update = cast(optax.TransformUpdateExtraArgsFn, functools.partial(_update.update, settings, mask))
        transformation = cls(init, update)
        transformation._settings = settings
        return transformation

    def export_state(self, opt_state: State | optax.OptState) -> AdamState:
        """A copy of `opt_state`, with each leaf named by its path, such as "dense/kernel"."""
        if not isinstance(opt_state, State):
            raise TypeError(f"opt_state is a {type(opt_state).__name__}. Pass the tfadam.jax.State inside it.")
        return _state.exported(self._settings, opt_state)

    def import_state(self, state: AdamState, params: optax.Params) -> State:
        """The `State` that continues from `state`, with the structure and sharding of `params`."""
        return _state.imported(self._settings, state, params)


def adam(
    learning_rate: ArrayLike | Schedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike | None = None,
    *,
    variant: VariantName = "tf1",
    weight_decay: ArrayLike | Schedule | None = None,
    mask: Mask = None,
    lazy: bool = False,
    nesterov: bool = False,
    amsgrad: bool = False,
    clipvalue: ArrayLike | None = None,
    clipnorm: ArrayLike | None = None,
    global_clipnorm: ArrayLike | None = None,
) -> Transformation:
    """TensorFlow's Adam, in place of `optax.adam`. `tfadam.Adam` gives the equations and the options.

    The result also has `export_state(opt_state)` and `import_state(state, params)`.

    >>> optimizer = adam(0.25)
    >>> w = jax.numpy.ones(2)
    >>> updates, state = optimizer.update(jax.numpy.array([3.0, -4.0]), optimizer.init(w))
    >>> print(optax.apply_updates(w, updates).round(2))
    [0.75 1.25]

    Args:
        mask: Which parameters decay: a tree of booleans, a prefix of one, or a function of the parameters.
    """
    settings = Settings.from_arguments(locals(), beta1=b1, beta2=b2, epsilon=eps)
    if lazy:
        raise ValueError("lazy=True needs sparse gradients, which JAX does not make. Use another front end.")
    if any(isinstance(value, jax.Array) and value.dtype.itemsize == 2 for value in (b1, b2, eps)):
        raise TypeError(
            "b1, b2 or eps is a 16-bit array, which loses it: 0.999 is 1 in bfloat16. "
            "Pass hyperparam_dtype=jnp.float32 to inject_hyperparams."
        )
    return Transformation.create(settings.checked(is_traced=lambda value: isinstance(value, jax.core.Tracer)), mask)
