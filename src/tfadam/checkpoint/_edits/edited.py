"""A planned output, in each kind of file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tfadam._support.messages import listed
from tfadam.checkpoint import _destination, _formats, _output
from tfadam.checkpoint._formats import Format, safetensors
from tfadam.checkpoint._formats.source import Draft, Naming, Progress, Source
from tfadam.checkpoint._formats.tensorflow.object_graph import OBJECT_GRAPH
from tfadam.checkpoint._optimizers import metadata
from tfadam.checkpoint._optimizers.inventory import Inventory
from tfadam.checkpoint._read import Contents
from tfadam.checkpoint._tensors import StoredTensor


class Edited(NamedTuple):
    kind: Format
    draft: Draft
    notes: Sequence[str] = ()

    def write(self, destination: Path, source: Source, force: bool, progress: Progress) -> list[str]:
        """Writes it, without touching `source` or a folder's latest checkpoint. Returns sentences for the user."""
        notes = _output.write(
            destination, self.kind, self.draft, force=force, becomes_latest=False, protected=source, progress=progress
        )
        return [*self.notes, *notes]

    def noting(self, *sentences: str) -> "Edited":
        return self._replace(notes=[*self.notes, *sentences])


def asks_for_safetensors(destination: Path) -> bool:
    return _destination.asks_for(destination, safetensors.FORMAT)


def as_bundle(tensors: Mapping[str, StoredTensor], graph_file: Path | None = None) -> Edited:
    return Edited(_formats.BUNDLE, Draft(tensors, graph_file=graph_file))


def as_safetensors(tensors: Mapping[str, StoredTensor], inventory: Inventory) -> Edited:
    kept = {key: stored for key, stored in tensors.items() if stored.dtype in safetensors.DTYPE_CODES}
    left_out = [key for key in tensors if key not in kept and key != OBJECT_GRAPH]
    for key in left_out:
        if tensors[key].is_float:
            raise ValueError(f"safetensors has no {tensors[key].dtype}, the dtype of {key!r}.")
    result = Edited(_formats.SAFETENSORS, Draft(kept, metadata=metadata.of(inventory)), inventory.notes)
    return result.noting(f"Left out, since safetensors holds only numbers: {listed(left_out)}.") if left_out else result


def without_state(inventory: Inventory, kept: Mapping[str, StoredTensor]) -> Inventory:
    return Inventory(
        name_based=inventory.name_based,
        partitioned=inventory.partitioned,
        penalties=inventory.penalties,
        constraints=inventory.constraints,
        is_incomplete=inventory.is_incomplete,
        averages={variable: key for variable, key in inventory.averages.items() if key in kept},
        variable_of={key: variable for key, variable in inventory.variable_of.items() if key in kept},
    )


def weights_in_the_same_kind(contents: Contents, weights: Mapping[str, StoredTensor]) -> Edited:
    source, inventory = contents.source, contents.inventory
    kind = _formats.of_source(source)
    if kind is _formats.SAFETENSORS:
        return as_safetensors(weights, without_state(inventory, weights))
    if source.naming is Naming.OBJECT_GRAPH:
        return as_bundle({**weights, OBJECT_GRAPH: source.object_graph.restricted_to(weights)})
    is_custom = inventory.names_custom_optimizer
    result = Edited(kind, Draft(weights, source, dropped_groups=inventory.groups, drops_compile_config=is_custom))
    return (
        result.noting("The model loads uncompiled, since its optimizer needs a custom class.") if is_custom else result
    )
