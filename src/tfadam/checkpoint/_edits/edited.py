"""A planned output, in each kind of file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tfadam._messages import listed
from tfadam.checkpoint import _destination, _formats
from tfadam.checkpoint._formats import Format, bundle, safetensors
from tfadam.checkpoint._formats.source import Draft, Naming
from tfadam.checkpoint._optimizers import metadata, object_based
from tfadam.checkpoint._optimizers.inventory import Findings
from tfadam.checkpoint._read import Contents
from tfadam.checkpoint._tensors import Stored


class Plan(NamedTuple):
    kind: Format
    draft: Draft
    notes: Sequence[str] = ()

    def noting(self, *sentences: str) -> "Plan":
        return self._replace(notes=[*self.notes, *sentences])


def asks_for_safetensors(destination: Path) -> bool:
    return _destination.asks_for(destination, safetensors.FORMAT)


def as_bundle(tensors: Mapping[str, Stored], graph_file: Path | None = None) -> Plan:
    return Plan(_formats.BUNDLE, Draft(tensors, graph_file=graph_file))


def as_safetensors(tensors: Mapping[str, Stored], findings: Findings) -> Plan:
    kept = {key: stored for key, stored in tensors.items() if stored.dtype in safetensors.DTYPE_CODES}
    left_out = [key for key in tensors if key not in kept and key != bundle.OBJECT_GRAPH]
    for key in left_out:
        if tensors[key].is_float:
            raise ValueError(f"safetensors has no {tensors[key].dtype}, the dtype of {key!r}.")
    plan = Plan(_formats.SAFETENSORS, Draft(kept, layout=metadata.of(findings)), findings.notes)
    return plan.noting(f"Left out, since safetensors holds only numbers: {listed(left_out)}.") if left_out else plan


def without_state(findings: Findings, kept: Mapping[str, Stored]) -> Findings:
    return Findings(
        name_based=findings.name_based,
        partitioned=findings.partitioned,
        penalties=findings.penalties,
        constraints=findings.constraints,
        is_incomplete=findings.is_incomplete,
        averages={variable: key for variable, key in findings.averages.items() if key in kept},
        variable_of={key: variable for key, variable in findings.variable_of.items() if key in kept},
    )


def weights_in_the_same_kind(contents: Contents, weights: Mapping[str, Stored]) -> Plan:
    source, findings = contents.source, contents.findings
    kind = _formats.of_source(source)
    if kind is _formats.SAFETENSORS:
        return as_safetensors(weights, without_state(findings, weights))
    if source.naming is Naming.OBJECT_GRAPH:
        return as_bundle({**weights, bundle.OBJECT_GRAPH: object_based.graph_of(source).restricted_to(weights)})
    is_custom = findings.names_custom_optimizer
    plan = Plan(kind, Draft(weights, source, dropped_groups=findings.groups, drops_compile_config=is_custom))
    return plan.noting("The model loads uncompiled, since its optimizer needs a custom class.") if is_custom else plan
