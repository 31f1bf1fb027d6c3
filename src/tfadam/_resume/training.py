"""The open points that come from how the run trained: other optimizers, changed gradients, averages, frozen layers."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tfadam._resume import copying
from tfadam._resume.layers import Kind, Model
from tfadam._resume.match import Match
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.stored_layers import layers_in
from tfadam._settings import CLIP_LIMITS, Settings
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import STATISTICS, Contents, StoredAdam, Topic, record_of

_AS_PLAIN_ADAM = "tfadam goes on as plain Adam."
_POINT_OF_TOPIC = {
    Topic.CLASS: (Word.OPTIMIZER, _AS_PLAIN_ADAM),
    Topic.WRAPPER: (Word.OPTIMIZER, _AS_PLAIN_ADAM),
    Topic.OWN_OPTIONS: (Word.OPTIMIZER, _AS_PLAIN_ADAM),
    Topic.REPEATED: (Word.OPTIMIZER, ""),
    Topic.GRADIENTS: (Word.GRADIENTS, "Do the same to the gradients before each step."),
    Topic.AVERAGES: (Word.AVERAGES, "They stay behind. `tfadam convert --ema` writes averages as the weights."),
    Topic.ACCUMULATION: (Word.AVERAGES, "Average as many in your loop; an unfinished sum stays behind."),
    Topic.PAIRING: (Word.ORDER, "Then pass what tfadam.checkpoint.read returns."),
    Topic.OLD_METADATA: (Word.ASSUMED, ""),
}

# BERT slices the one and multiplies the other by one-hot rows.
_DENSE_IN_BERT = ("position_embeddings", "token_type_embeddings")


def of_the_optimizer(state: StoredAdam, reproduced: Collection[Topic]) -> Iterator[OpenPoint]:
    for topic, sentence in record_of(state).unsupported.items():
        if topic in _POINT_OF_TOPIC and topic not in reproduced:
            word, remedy = _POINT_OF_TOPIC[topic]
            yield OpenPoint(word, f"{sentence} {remedy}".strip())


def of_the_file(contents: Contents) -> Iterator[OpenPoint]:
    if contents.inventory.is_incomplete and contents.optimizers:
        yield OpenPoint(
            Word.ASSUMED,
            "An earlier tfadam converted this file, and left out any regularizer, constraint or change to the "
            "gradients, so there are taken to be none. Resume from the original, or convert it again.",
        )


def trained_otherwise(contents: Contents, matched: Match) -> dict[str, str]:
    """Returns, by stored key, what trained a weight of the model apart from any Adam."""
    inventory = contents.inventory
    keys = [link.key for link in matched.links if link.role not in STATISTICS]
    others = {key: inventory.trained_otherwise[key] for key in keys if key in inventory.trained_otherwise}
    if inventory.other_optimizers and not inventory.name_based:  # such a file does not always tell whose they are
        of_any_adam = {key for each in contents.optimizers for key in each.m}
        others |= {key: " or ".join(inventory.other_optimizers) for key in keys if key not in of_any_adam}
    return others


def of_other_optimizers(contents: Contents, matched: Match, state: StoredAdam | None) -> Iterator[OpenPoint]:
    keys_by_rule = defaultdict(list)
    for key, rule in trained_otherwise(contents, matched).items():
        keys_by_rule[rule].append(key)
    for rule, keys in keys_by_rule.items():
        yield OpenPoint(
            Word.OPTIMIZER,
            f"{listed(keys, 4)} had another of the optimizers, {rule}, which tfadam does not reproduce. "
            "Adam trains them in its place.",
        )
    for other in contents.optimizers if state else ():
        is_another = state is not None and record_of(other).slots is not record_of(state).slots
        if is_another and (keys := [link.key for link in matched.links if link.key in other.m]):
            yield OpenPoint(
                Word.OPTIMIZER,
                f"The run had several optimizers, and {other.name!r} trained {listed(dict.fromkeys(keys), 4)}. "
                "It stays behind, and what it alone trained is frozen.",
            )


def of_frozen_layers(
    model: Model, trained: Collection[str], frozen: Collection[str], settings: Settings
) -> Iterator[OpenPoint]:
    if idle := [name for name in trained if name in model.untrainable]:
        yield OpenPoint(
            Word.LAYERS, f"The run trained {listed(idle, 4)}, which the model does not. Make them trainable."
        )
    norms = [
        layer.name
        for layer in model.layers
        if layer.kind is Kind.BATCH_NORM
        and not layer.traits.get("stops_when_frozen")
        and (weights := [part.name for role in ("gamma", "beta") for part in layer.parts.get(role, ())])
        and all(name in frozen for name in weights)
    ]
    if norms and settings.variant.startswith("keras"):
        yield OpenPoint(
            Word.LAYERS,
            f"Keras runs a frozen batch norm on its moving statistics, also in training. Keep {listed(norms, 4)} in "
            "eval(), or on their running averages.",
        )


def of_embeddings(model: Model, matched: Match, state: StoredAdam, settings: Settings) -> Iterator[OpenPoint]:
    """Yields the points about tables with dense gradients.

    A sparse gradient is more than a way to store one: lazy steps and clipping both see its slices.
    """
    keys_by_name = {name: links[0].key for name, links in copying.links_by_name(matched.links).items()}
    dense_tables = {
        layer.name: key
        for layer in model.layers
        if layer.traits.get("sparse") is False and (key := keys_by_name.get(layer.tensor_names()[0])) and key in state.m
    }
    if dense_tables and settings.lazy:
        yield OpenPoint(
            None,
            f"The run was lazy, but {listed(dense_tables, 4)} has dense gradients, which would move every row. "
            "Build it with sparse=True, or pass lazy=False.",
        )
    # Only a TensorFlow 1 graph can show that a lookup's gradient was dense.
    has_graph = settings.variant == "tf1" and "epsilon" not in state.assumed
    sparse = record_of(state).sparse_variables
    if settings.variant == "bert":
        dense_tables = {name: key for name, key in dense_tables.items() if not key.endswith(_DENSE_IN_BERT)}
    clipped = [name for name, key in dense_tables.items() if key in sparse or not has_graph]
    if clipped and any(getattr(settings, limit) is not None for limit in CLIP_LIMITS):
        exception = "" if has_graph else " Accept this if its lookup was a product with one-hot rows, as on a TPU."
        yield OpenPoint(
            Word.GRADIENTS,
            "The run clipped the rows of a sparse gradient before it summed repeated ones. "
            f"Give {listed(clipped, 4)} sparse=True to do the same.{exception}",
        )


def of_keras_3(contents: Contents, matched: Match, state: StoredAdam) -> Iterator[OpenPoint]:
    """Yields the point about the tables that Keras 3's own Adam trained. Ours, which stores powers, sums first."""
    is_from_keras_3 = contents.source.is_from_keras_3
    if state.settings["variant"] != "keras" or record_of(state).powers or is_from_keras_3 is False:
        return
    stored = {key for layer in layers_in(contents) if layer.kind is Kind.EMBEDDING for key in layer.tensor_names()}
    tables = [
        link.name for link in matched.links if link.key in state.m and (link.role == "embeddings" or link.key in stored)
    ]
    if tables:
        yield OpenPoint(
            Word.GRADIENTS,
            f"Keras 3 {'trained' if is_from_keras_3 else 'may have trained'} {listed(tables, 4)}. On TensorFlow it "
            "squares the repeated rows of an embedding's gradient before it sums them, and tfadam sums them first. "
            "The file does not show the backend: with JAX or torch, or if no batch repeats an id, nothing differs.",
        )


def reproduced_by_keras(state: StoredAdam, given: Mapping[str, Any]) -> list[Topic]:
    """Returns what a Keras optimizer carries on, given its options in the file or from the caller."""
    adam = record_of(state)
    options = adam.keras_options | dict(given)
    topics = []
    if options.get("use_ema") or (adam.unidentified and options.get("gradient_accumulation_steps")):
        topics.append(Topic.AVERAGES)
    if options.get("gradient_accumulation_steps"):
        topics.append(Topic.ACCUMULATION)
    return topics
