"""Which weights do not decay: whole names, or the patterns that the old program had."""

import re
from collections.abc import Collection

from tfadam._model.weights import in_files, variables
from tfadam._resume.open_points import misfit_error
from tfadam._resume.optimizer.settings import EXCLUSIONS
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.port import Port
from tfadam._resume.port.filling import links_by_name
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import Contents, Naming, h5_weights, variable_groups

OF_BERT = ("LayerNorm", "layer_norm", "bias")


def not_decayed(
    contents: Contents, pairing: Pairing, port: Port, entries: Collection[str], are_given: bool
) -> set[str]:
    """Returns names in the model. An entry is a stored key, a name in the model, or else a pattern."""
    names = {port.aliases.get(entry, entry) for entry in entries} & port.shapes.keys()
    keys = set(entries) & contents.source.tensors.keys()
    patterns = [entry for entry in entries if entry not in keys and port.aliases.get(entry, entry) not in names]
    if patterns and are_given:
        written = _names_as_written(contents)
        keys |= {key for key, name in written.items() if any(_is_in(pattern, name) for pattern in patterns)}
        if not names and keys.isdisjoint(link.key for link in pairing.links):
            raise ValueError(
                f"{EXCLUSIONS} has {listed(patterns)}, which no weight's name contains. The run's variables had names "
                f"such as {listed(dict.fromkeys(written.values()), 3)}. Nothing was changed."
            )
    for name, links in links_by_name(pairing.links).items():
        if len({link.key in keys for link in links}) > 1 and name not in names:
            problem = f"only some of {listed(link.key for link in links)} decay, but {name!r} holds them all"
            raise misfit_error(contents.source.path, [problem])
    return names | {link.name for link in pairing.links if link.key in keys}


def _is_in(pattern: str, name: str) -> bool:
    try:
        return re.search(pattern, name) is not None
    except re.error:
        return pattern in name


def _names_as_written(contents: Contents) -> dict[str, str]:
    """Returns, by key, the name that the run's optimizer saw. In Keras 3 that is "bias", without its layer."""
    source = contents.source
    weights = in_files.variables_in(contents)
    is_keras_3 = source.is_from_keras_3
    if source.naming is Naming.OBJECT_GRAPH:
        full_names = source.object_graph.full_names
        names = {each.name: f"{full_names.get(each.name, each.name)}:0" for each in weights}
    elif source.naming is Naming.KERAS_H5:
        names = {each.key: each.name for each in h5_weights(source)}
    elif variable_groups(source.tensors):
        is_keras_3 = is_keras_3 is not False
        names = {each.name: "/".join((*each.place.path, f"{variables.role_of(each)}:0")) for each in weights}
    else:
        names = {each.name: f"{each.name}:0" for each in weights}
    return {key: name.removesuffix(":0").rpartition("/")[2] for key, name in names.items()} if is_keras_3 else names
