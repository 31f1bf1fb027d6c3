"""What a front end supplies: the port's layers, a recorded pass, and a way to run the port itself."""

from tfadam._resume.port.filling import Link, assembled, links_by_name, placed_values
from tfadam._resume.port.forward_pass import ForwardPass, NotRunError, Value, call_the_port, user_line
from tfadam._resume.port.layers import Host, Port, PortLayer, Share
from tfadam._resume.port.snapshot import Snapshot, Undo
from tfadam._resume.port.trial import Cotangents, LayerUse, NumbersFor, TrialPass, TrialSetup

__all__ = [
    "Cotangents",
    "ForwardPass",
    "Host",
    "LayerUse",
    "Link",
    "NotRunError",
    "NumbersFor",
    "Port",
    "PortLayer",
    "Share",
    "Snapshot",
    "TrialPass",
    "TrialSetup",
    "Undo",
    "Value",
    "assembled",
    "call_the_port",
    "links_by_name",
    "placed_values",
    "user_line",
]
