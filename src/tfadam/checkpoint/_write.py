"""`write`: weights and state under the names that TensorFlow looks for."""

import itertools
import os
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt

from tfadam import _state
from tfadam._settings import as_tensorflow_reads
from tfadam._state import AdamState
from tfadam.checkpoint import _destination, _formats, _output, _tensors
from tfadam.checkpoint._formats.source import Draft, Naming
from tfadam.checkpoint._formats.tensorflow.object_graph import OBJECT_GRAPH, VARIABLE_SUFFIX, ObjectGraph
from tfadam.checkpoint._optimizers.inventory import AdamRecord
from tfadam.checkpoint._read import Contents, StoredAdam, contents_of, is_from_a_file, record_of
from tfadam.checkpoint._tensors import StoredTensor, Tensors


def write(
    prefix: str | os.PathLike[str],
    weights: Mapping[str, npt.ArrayLike],
    state: AdamState | Sequence[AdamState] | None = None,
    *,
    like: StoredAdam | Sequence[StoredAdam] | None = None,
    force: bool = False,
) -> None:
    """Writes a bundle that TensorFlow restores into the training program.

    It is name-based, for a `Saver`, unless the weights come from an object-based checkpoint.

    >>> import tfadam
    >>> weights = {"w": np.ones(2, np.float32)}
    >>> optimizer = tfadam.Adam(weights)
    >>> optimizer.step({"w": [3.0, -4.0]})
    >>> write("out/model.ckpt", weights, optimizer.export_state())
    >>> sorted(tfadam.checkpoint.read("out/model.ckpt").tensors)
    ['beta1_power', 'beta2_power', 'w', 'w/Adam', 'w/Adam_1']

    Args:
        weights: Arrays by variable name. Include all that the graph has, such as `global_step`.
        state: That of each optimizer, in the order of their creation. Moments take their variable's dtype.
            AMSGrad's are refused, since TensorFlow 1 has no slot for them.
        like: The stored optimizer, or one for each state, whose names to use. Without it they are
            `w/Adam`, `w/Adam_1` and `beta1_power`, which a graph with scopes does not find.
        force: Replace a checkpoint at `prefix`, and remove a `.meta` of another run there.
    """
    destination = _destination.parse_destination(prefix)
    states = _as_list(state)
    likes = _as_list(like)
    if likes and len(likes) != len(states):
        raise ValueError(f"like has {len(likes)} optimizers for {len(states)} states. Give one for each.")
    if not_text := [name for name in weights if not isinstance(name, str)]:
        raise TypeError(f"the weights are keyed by {not_text[0]!r}, but names must be str.")
    tensors = _tensors.as_stored(weights)
    templates = [each if is_from_a_file(each) else None for each in likes or states]
    files = [contents_of(each) if each else None for each in templates]
    object_graph = _object_graph(weights, tensors, files)

    for each, template, file in zip(states, templates, files):
        if template and file and (file.inventory.name_based or file.source.naming is Naming.OBJECT_GRAPH):
            _check_variant(each, record_of(template).settings["variant"])
            add_under_stored_names(tensors, each, file, record_of(template))
        elif object_graph is None:
            _check_variant(each, "tf1")
            add_under_default_names(tensors, each)
        else:
            raise ValueError("the object graph has no place for this state. Pass the stored optimizer as like.")
    if object_graph is not None:
        tensors[OBJECT_GRAPH] = _restricted(object_graph, tensors, destination)
    source = next((file.source for file in files if file), None)
    _output.write(destination, _formats.BUNDLE, Draft(tensors), force=force, becomes_latest=True, origin=source)


def write_like(prefix: Path, tensors: Mapping[str, StoredTensor], like: Contents, force: bool) -> None:
    """Writes a bundle as the latest in its folder, with the `.meta` of `like`, which it never changes."""
    draft = Draft(tensors, graph_file=like.source.meta_file)
    _output.write(prefix, _formats.BUNDLE, draft, force=force, becomes_latest=True, protected=like.source)


def _as_list(states: AdamState | Sequence[AdamState] | None) -> list[AdamState]:
    if states is None:
        return []
    return [states] if isinstance(states, AdamState) else list(states)


def _object_graph(
    weights: Mapping[str, npt.ArrayLike], tensors: dict[str, StoredTensor], files: Sequence[Contents | None]
) -> StoredTensor | None:
    """Returns the object graph that the weights need, if they need one.

    Without its graph, `tf.train.Checkpoint` would restore nothing, and say nothing.
    """
    candidates = [tensors.get(OBJECT_GRAPH), _tensors.object_graph_of(weights)]
    candidates += [file.source.tensors.get(OBJECT_GRAPH) for file in files if file]
    graph = next((each for each in candidates if each is not None), None)
    if graph is None and not isinstance(weights, Tensors) and any(key.endswith(VARIABLE_SUFFIX) for key in tensors):
        raise ValueError(
            "the weights come from an object-based checkpoint, but its object graph is missing. "
            f"Add ck.tensors[{OBJECT_GRAPH!r}] to them under that key."
        )
    return graph


def _restricted(object_graph: StoredTensor, tensors: dict[str, StoredTensor], prefix: Path) -> StoredTensor:
    graph = ObjectGraph(object_graph, tensors, prefix)
    if unknown := [key for key in tensors if key not in graph.full_names and key.endswith(VARIABLE_SUFFIX)]:
        raise ValueError(f"the object graph does not lead to {unknown[0]!r}, so TensorFlow would not restore it.")
    if not graph.full_names:
        raise ValueError("the object graph leads to none of the weights. Keep their keys, or leave the graph out.")
    return graph.restricted_to(tensors)


def add_under_default_names(tensors: dict[str, StoredTensor], state: AdamState) -> None:
    """Adds the state as `tf.train.AdamOptimizer` names it in a graph without scopes."""
    if state.vhat is not None:
        raise ValueError("TensorFlow's AdamOptimizer has no AMSGrad. Set state.vhat to None to drop it.")
    for variable, moments in _moments_by_variable(tensors, state).items():
        for moment in moments.values():
            tensors[unused(f"{variable}/Adam", tensors)] = moment
    for name, power in zip(("beta1_power", "beta2_power"), _powers(state)):
        tensors[unused(name, tensors)] = _tensors.in_memory(power)


def add_under_stored_names(
    tensors: dict[str, StoredTensor], state: AdamState, like: Contents, adam: AdamRecord
) -> None:
    """Adds the state under the keys that this optimizer has in `like`."""
    source, inventory = like.source, like.inventory
    written = {}
    for variable, moments in _moments_by_variable(tensors, state).items():
        keys = adam.slots.get(variable)
        if keys is None and not (inventory.name_based and adam.powers):
            raise ValueError(f"{adam.name!r} has no slots for {variable!r} in {source.path}. Leave its moments out.")
        if ("vhat" in moments) != bool(keys and keys.vhat):
            raise ValueError(f"of the state and {adam.name!r}, only one has AMSGrad. Make state.vhat agree with it.")
        for slot, moment in moments.items():
            key = getattr(keys, slot) if keys else unused(f"{variable}/Adam", tensors)
            tensors[key] = written[key] = moment
    tensors |= {key: written[first] for key, first in inventory.repeated_slots.items() if first in written}

    # What the optimizer keeps beside its moments, such as its learning rate, stays as it was.
    other_slots = {key for each in inventory.optimizers for keys in each.slots.values() for key in keys.all()}
    if not adam.powers or source.naming is Naming.OBJECT_GRAPH:
        for key in sorted(inventory.state - other_slots - tensors.keys()):
            tensors[key] = source.tensors[key]
    if adam.powers:
        for key, power in zip(adam.powers, _powers(state)):
            tensors[key] = _tensors.cast(_tensors.in_memory(power), source.tensors[key].dtype)
    if adam.counter:
        if state.step is None:
            raise ValueError(f"{adam.name!r} needs the count. Set state.step to the number of steps taken.")
        tensors[adam.counter] = _tensors.in_memory(np.array(state.step, source.tensors[adam.counter].dtype))


def _moments_by_variable(weights: Mapping[str, StoredTensor], state: AdamState) -> dict[str, dict[str, StoredTensor]]:
    slots = {slot: _tensors.as_stored(moments) for slot, moments in _state.slots_of(state).items()}
    by_variable = {}
    for variable in dict.fromkeys(itertools.chain(*slots.values())):
        holders = {"the weights": weights} | {f"state.{slot}": moments for slot, moments in slots.items()}
        shapes = {name: held[variable].shape if variable in held else None for name, held in holders.items()}
        if len(set(shapes.values())) > 1:
            raise ValueError(
                f"{variable!r} has shape {', '.join(f'{shape} in {name}' for name, shape in shapes.items())}. "
                "Key them all by TensorFlow's names, in TensorFlow's layout."
            )
        by_variable[variable] = {slot: _tensors.cast(slots[slot][variable], weights[variable].dtype) for slot in slots}
    return by_variable


def _powers(state: AdamState) -> list[npt.ArrayLike]:
    if state.beta1_power is None or state.beta2_power is None:
        raise ValueError("the state has no powers, since its betas are unknown. Read it with betas.")
    return [as_tensorflow_reads(state.beta1_power), as_tensorflow_reads(state.beta2_power)]


def _check_variant(state: AdamState, stored_variant: str) -> None:
    variant = state.settings.get("variant") if isinstance(state, StoredAdam) else _state.exporting_variant(state)
    if variant not in (None, stored_variant):
        raise ValueError(
            f"the state is of the variant {variant!r}, but the bundle would read as {stored_variant!r}, whose rule "
            "differs. Pass as like an optimizer from a bundle that the run's own program wrote, or keep the run in "
            "its framework's own file, or convert its checkpoint to NAME.safetensors with --state. To change the rule "
            f"on purpose, import the state into an optimizer with variant={stored_variant!r}, and export it from "
            "there. Nothing was written."
        )


def unused(name: str, taken: Container[str]) -> str:
    """Returns `name`, numbered as TensorFlow numbers a name that is taken."""
    numbered = (f"{name}_{number}" for number in itertools.count(1))
    return next(key for key in itertools.chain([name], numbered) if key not in taken)
