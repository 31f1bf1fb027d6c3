"""The open points that come from how the run trained: other optimizers, changed gradients, averages, frozen layers."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tfadam._model import StoredModel
from tfadam._model.weights.groups import Kind
from tfadam._resume.open_points import OpenPoint, Word, misfit_error
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.port import Port
from tfadam._resume.port.filling import links_by_name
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


def of_the_loss(stored: StoredModel) -> Iterator[OpenPoint]:
    for output, term in stored.loss.terms.items() if stored.loss else ():
        if term.is_in_doubt:
            yield OpenPoint(
                Word.LOSS,
                f"TensorFlow 2.4 gave {term.function} what goes into the {output.op.name} of {output.name!r}, and "
                "2.3 what comes out. Both write this version of the file. Accept this if your loss does as the run's.",
            )


def trained_otherwise(contents: Contents, pairing: Pairing) -> dict[str, str]:
    """Returns, by stored key, what trained a weight of the model apart from any Adam."""
    inventory = contents.inventory
    keys = [link.key for link in pairing.links if link.role not in STATISTICS]
    others = {key: inventory.trained_otherwise[key] for key in keys if key in inventory.trained_otherwise}
    if inventory.other_optimizers and not inventory.name_based:  # such a file does not always tell whose they are
        of_any_adam = {key for each in contents.optimizers for key in each.m}
        others |= {key: " or ".join(inventory.other_optimizers) for key in keys if key not in of_any_adam}
    return others


def of_other_optimizers(contents: Contents, pairing: Pairing, state: StoredAdam | None) -> Iterator[OpenPoint]:
    keys_by_rule = defaultdict(list)
    for key, rule in trained_otherwise(contents, pairing).items():
        keys_by_rule[rule].append(key)
    for rule, keys in keys_by_rule.items():
        yield OpenPoint(
            Word.OPTIMIZER,
            f"{listed(keys, 4)} had another of the optimizers, {rule}, which tfadam does not reproduce. "
            "Adam trains them in its place.",
        )
    for other in contents.optimizers if state else ():
        is_another = state is not None and record_of(other).slots is not record_of(state).slots
        if is_another and (keys := [link.key for link in pairing.links if link.key in other.m]):
            yield OpenPoint(
                Word.OPTIMIZER,
                f"The run had several optimizers, and {other.name!r} trained {listed(dict.fromkeys(keys), 4)}. "
                "It stays behind, and what it alone trained is frozen.",
            )


def untrained(contents: Contents, stored: StoredModel, pairing: Pairing, state: StoredAdam | None) -> set[str]:
    """Returns the names of the weights that the run did not train."""
    frozen = {each.name for each in pairing.fixed}
    links = [link for link in pairing.links if link.role not in STATISTICS]
    if state is None or not state.m:
        return frozen | {
            link.name for link in links if link.key in stored.weights and not stored.weights[link.key].trainable
        }
    trained = state.m.keys() | trained_otherwise(contents, pairing).keys()
    for name, own in links_by_name(links).items():
        are_trained = {link.key in trained for link in own}
        if len(are_trained) > 1 or len({link.key in state.m for link in own}) > 1:
            problem = f"only some of {listed(link.key for link in own)} were trained, but {name!r} holds them all"
            raise misfit_error(contents.source.path, [problem])
        if are_trained == {False}:
            frozen.add(name)
    return frozen


def of_untrainable_weights(port: Port, pairing: Pairing, state: StoredAdam) -> Iterator[OpenPoint]:
    if idle := dict.fromkeys(
        link.name for link in pairing.links if link.key in state.m and link.name in port.untrainable
    ):
        yield OpenPoint(
            Word.LAYERS, f"The run trained {listed(idle, 4)}, which the model does not. Make them trainable."
        )


def of_padding_rows(
    stored: StoredModel, port: Port, pairing: Pairing, frozen: Collection[str], compared: Collection[str]
) -> Iterator[OpenPoint]:
    """Yields the point for a table whose gradient numbers could not compare, as in a file with no architecture."""
    masked = {
        weight.key for layer in stored.layers if layer.settings.get("mask_zero") for weight in layer.weights.values()
    }
    in_doubt = {link.name for link in pairing.links if link.key not in compared and link.key not in masked} - set(
        frozen
    )
    for layer in port.layers:
        if layer.padding_row is not None and layer.tensor_names()[0] in in_doubt:
            text = (
                f"{layer.name!r} has a padding_idx, whose row gets no gradient. In TensorFlow it does, so leave it out."
            )
            yield OpenPoint(Word.LAYERS, text)


def of_embeddings(port: Port, pairing: Pairing, state: StoredAdam, settings: Settings) -> Iterator[OpenPoint]:
    """Yields the points about tables with dense gradients.

    A sparse gradient is more than a way to store one: lazy steps and clipping both see its slices.
    """
    keys_by_name = {name: links[0].key for name, links in links_by_name(pairing.links).items()}
    dense_tables = {
        layer.name: key
        for layer in port.layers
        if layer.has_dense_gradients and (key := keys_by_name.get(layer.tensor_names()[0])) and key in state.m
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
    is_clipping = any(getattr(settings, limit) is not None for limit in CLIP_LIMITS)
    if is_clipping and record_of(state).clips_summed_rows:
        if sparse_tables := [layer.name for layer in port.layers if layer.has_dense_gradients is False]:
            text = f"The run summed repeated rows before it clipped. Give {listed(sparse_tables, 4)} sparse=False."
            yield OpenPoint(Word.GRADIENTS, text)
    elif clipped and is_clipping:
        exception = "" if has_graph else " Accept this if its lookup was a product with one-hot rows, as on a TPU."
        yield OpenPoint(
            Word.GRADIENTS,
            "The run clipped the rows of a sparse gradient before it summed repeated ones. "
            f"Give {listed(clipped, 4)} sparse=True to do the same.{exception}",
        )


def of_keras_3(contents: Contents, stored: StoredModel, pairing: Pairing, state: StoredAdam) -> Iterator[OpenPoint]:
    """Yields the point about the tables that Keras 3's own Adam trained. Ours, which stores powers, sums first."""
    is_from_keras_3 = contents.source.is_from_keras_3
    if state.settings["variant"] != "keras" or record_of(state).powers or is_from_keras_3 is False:
        return
    of_tables = {key for group in stored.groups if group.kind is Kind.EMBEDDING for key in group.tensor_names()}
    tables = [
        link.name
        for link in pairing.links
        if link.key in state.m and (link.role == "embeddings" or link.key in of_tables)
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
