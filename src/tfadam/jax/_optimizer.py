"""`adam`, and the transformation that it returns."""

import functools
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from tfadam._settings import Schedule, Settings
from tfadam._state import AdamState
from tfadam._variants import DEFAULT_VARIANT, Unstated, VariantName
from tfadam.jax import _state, _update
from tfadam.jax._state import State, Tree
from tfadam.jax._update import Mask


class Transformation(optax.GradientTransformationExtraArgs):
    """optax's pair of `init` and `update`, with the means to exchange its state."""

    _settings: Settings

    @classmethod
    def create(
        cls,
        settings: Settings,
        mask: Mask,
        *,
        frozen: frozenset[str] = frozenset(),
        variables: Mapping[str, int] | None = None,
        mu_dtype: DTypeLike | None = None,
    ) -> "Transformation":
        """Builds the transformation. `frozen` has the names of leaves whose gradients are ignored.

        Leaves with the same number in `variables` are one variable of a resumed run, and have one norm under clipnorm.
        """
        init = functools.partial(_init, settings, mu_dtype)
        update = functools.partial(_update.update, settings, mask, frozen, variables or {})
        transformation = cls(cast(optax.TransformInitFn, init), cast(optax.TransformUpdateExtraArgsFn, update))
        transformation._settings = settings
        return transformation

    def export_state(self, opt_state: State | optax.OptState) -> AdamState:
        """Returns a copy of `opt_state`, with each leaf named by its path, such as "dense/kernel"."""
        states = _states_in(opt_state)
        if len(states) != 1:
            raise TypeError(f"opt_state holds {len(states)} states of tfadam. Pass one tfadam.jax.State.")
        return _state.exported(self._settings, states[0])

    def import_state(self, state: AdamState, params: optax.Params) -> Any:
        """Returns the `State` that continues from `state`, with the structure and sharding of `params`.

        In place of `params` it takes the state of a chain or a wrapper, and returns that with its `State` replaced.
        The counts of an `inject_hyperparams` around it are then set too, so that its schedules go on.
        """
        states = _states_in(params)
        if not states:
            return _state.imported(self._settings, state, params)
        if len(states) > 1:
            raise TypeError(f"the wrapper's state holds {len(states)} states of tfadam. Import each on its own.")
        return _with_state(params, _state.imported(self._settings, state, states[0].m))


def _states_in(tree: Tree) -> list[State]:
    return [
        node for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, State)) if isinstance(node, State)
    ]


def _with_state(opt_state: Tree, state: State) -> Tree:
    def is_injecting(node: object) -> bool:
        return hasattr(node, "hyperparams") and hasattr(node, "inner_state") and bool(_states_in(node))

    def replaced(node: Tree) -> Tree:
        if not is_injecting(node):
            return state if isinstance(node, State) else node
        if state.count < 0:
            raise ValueError("the state has no count, which inject_hyperparams needs. Set state.step.")
        changes = {"count": state.count.copy(), "inner_state": _with_state(node.inner_state, state)}
        if hasattr(node, "hyperparams_states"):
            changes["hyperparams_states"] = {
                name: own._replace(count=state.count.copy()) if "count" in getattr(own, "_fields", ()) else own
                for name, own in node.hyperparams_states.items()
            }
        return node._replace(**changes)

    return jax.tree.map(replaced, opt_state, is_leaf=lambda node: isinstance(node, State) or is_injecting(node))


def _init(settings: Settings, mu_dtype: DTypeLike | None, params: optax.Params) -> State:
    state = _state.initial(settings, params)
    for moment in jax.tree.leaves(state.m) if mu_dtype is not None else ():
        if jax.dtypes.canonicalize_dtype(mu_dtype) not in (moment.dtype, moment.real.dtype):
            raise ValueError(
                f"mu_dtype is {jnp.dtype(mu_dtype).name}, but these parameters have {moment.dtype} moments, "
                "as in TensorFlow. Leave it out."
            )
    return state


def adam(
    learning_rate: ArrayLike | Schedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike | None = None,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    variant: VariantName = DEFAULT_VARIANT,
    weight_decay: ArrayLike | Schedule | None = None,
    mask: Mask = None,
    lazy: bool = False,
    nesterov: bool = False,
    amsgrad: bool = False,
    clipvalue: ArrayLike | None = None,
    clipnorm: ArrayLike | None = None,
    global_clipnorm: ArrayLike | None = None,
) -> Transformation:
    """Returns TensorFlow's Adam, in place of `optax.adam`. `tfadam.Adam` gives the equations and the options.

    The result also has `export_state(opt_state)` and `import_state(state, params)`.

    >>> optimizer = adam(0.25)
    >>> w = jnp.ones(2)
    >>> updates, state = optimizer.update(jnp.array([3.0, -4.0]), optimizer.init(w))
    >>> print(optax.apply_updates(w, updates).round(2))
    [0.75 1.25]

    Args:
        mask: Which parameters decay: a tree of booleans, a prefix of one, or a function of the parameters.
        eps_root, mu_dtype: optax's arguments. They take only TensorFlow's values: 0, and the moments' own dtype.
        lazy: It is refused, since JAX has no sparse gradients.
    """
    settings = Settings.from_arguments(locals(), beta1=b1, beta2=b2, epsilon=eps)
    if lazy:
        raise ValueError("lazy=True needs sparse gradients, which JAX does not make. Use another front end.")
    if any(isinstance(value, jax.Array) and value.dtype.itemsize == 2 for value in (b1, b2, eps)):
        raise TypeError(
            "b1, b2 or eps is a 16-bit array, which loses it: 0.999 is 1 in bfloat16. "
            "Pass hyperparam_dtype=jnp.float32 to inject_hyperparams."
        )
    if not _is_traced(eps_root) and eps_root != 0:
        raise ValueError(f"eps_root is {eps_root}, but must be 0: TensorFlow's rule adds nothing under the root.")
    if mu_dtype is not None and jnp.dtype(mu_dtype).itemsize < 4:
        raise ValueError(
            f"mu_dtype is {jnp.dtype(mu_dtype).name}, but the moments have at least 32 bits, without which the run "
            "would leave TensorFlow's. Pass jnp.float32, or None."
        )
    settings = settings.checked(_is_traced)
    settings.check_schedules()
    if _is_traced(weight_decay) and isinstance(variant, Unstated):  # only the running program knows if it is zero
        jax.debug.callback(lambda decay: Settings(weight_decay=float(decay)).check_meaning_of_decay(), weight_decay)
    return Transformation.create(settings, mask, mu_dtype=mu_dtype)


def adamw(
    learning_rate: ArrayLike | Schedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ArrayLike | Schedule = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
) -> Transformation:
    """Returns `adam` with `variant="keras"`, under the signature and the defaults of `optax.adamw`."""
    return adam(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        variant="keras",
        weight_decay=weight_decay,
        mask=mask,
        nesterov=nesterov,
    )


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)
