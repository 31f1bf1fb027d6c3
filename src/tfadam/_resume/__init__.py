"""From stored tensors to a model's parameters, and the layouts between them. It knows no framework.

A front end describes its model as a `Model`: its `Layer`s, and a `ForwardPass`. `prepare_run`, `prepare_restoration`
and `write_back` do the rest. Inside, `proof` pairs layers by numbers, and `match` pairs what is left where that is
forced. This module is the whole interface.
"""

from tfadam._graph import inputs_first
from tfadam._resume.clipping import Share, clipnorm_shares
from tfadam._resume.copying import assembled, links_by_name, placed_values
from tfadam._resume.corrections import Layouts, Names
from tfadam._resume.forward_pass import ForwardPass, NotRunError, Value, user_line
from tfadam._resume.keras_extras import KerasExtras
from tfadam._resume.keras_places import place_within, places_in
from tfadam._resume.layers import ATTENTION_OUTPUT, LOOSE, RECURRENT_KIND_BY_GATES, Host, Kind, Layer, Model, Part
from tfadam._resume.layouts import (
    AS_IS,
    DEPTHWISE_AS_GROUPS,
    TRANSPOSED,
    Index,
    Layout,
    block_positions,
    channels_first,
    one_row,
    part_of,
    positions_when_channels_first,
)
from tfadam._resume.links import Link
from tfadam._resume.match import Match
from tfadam._resume.open_points import Accept, OpenPoint, Word
from tfadam._resume.order import Assumed, Chained, Position, attention_part, position_from_names
from tfadam._resume.outline import outline_of
from tfadam._resume.report import Report
from tfadam._resume.restoration import OwnOptimizer, prepare_restoration
from tfadam._resume.run import Run, RunPath, prepare_run
from tfadam._resume.snapshot import Snapshot, Undo
from tfadam._resume.variables import Place, Variable, recognise_layers
from tfadam._resume.way_back import Trained, write_back
from tfadam.checkpoint._for_resuming import Constraint, KerasLayer, LayerName, Penalty, as_call, penalty_of

__all__ = [
    "AS_IS",
    "ATTENTION_OUTPUT",
    "DEPTHWISE_AS_GROUPS",
    "LOOSE",
    "RECURRENT_KIND_BY_GATES",
    "TRANSPOSED",
    "Accept",
    "Assumed",
    "Chained",
    "Constraint",
    "ForwardPass",
    "Host",
    "Index",
    "KerasExtras",
    "KerasLayer",
    "Kind",
    "Layer",
    "LayerName",
    "Layout",
    "Layouts",
    "Link",
    "Match",
    "Model",
    "Names",
    "NotRunError",
    "OpenPoint",
    "OwnOptimizer",
    "Part",
    "Penalty",
    "Place",
    "Position",
    "Report",
    "Run",
    "RunPath",
    "Share",
    "Snapshot",
    "Trained",
    "Undo",
    "Value",
    "Variable",
    "Word",
    "as_call",
    "assembled",
    "attention_part",
    "block_positions",
    "channels_first",
    "clipnorm_shares",
    "inputs_first",
    "links_by_name",
    "one_row",
    "outline_of",
    "part_of",
    "penalty_of",
    "place_within",
    "placed_values",
    "places_in",
    "position_from_names",
    "positions_when_channels_first",
    "prepare_restoration",
    "prepare_run",
    "recognise_layers",
    "user_line",
    "write_back",
]
