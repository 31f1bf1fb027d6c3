"""From a checkpoint and a port to a plan and a report. It knows no framework.

A front end describes its model as a `port.Port`, and calls one of the four functions here.
"""

from tfadam._resume.copy.report import Report
from tfadam._resume.copy.transfer import Transfer
from tfadam._resume.open_points import Accept
from tfadam._resume.optimizer.keras_extras import KerasExtras
from tfadam._resume.pairing.corrections import Layouts, Names
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.restoration import OwnOptimizer, prepare_restoration
from tfadam._resume.run import Run, RunPath, prepare_run, prepare_weights
from tfadam._resume.saving import Trained, write_back

__all__ = [
    "Accept",
    "KerasExtras",
    "Layouts",
    "Names",
    "OwnOptimizer",
    "Pairing",
    "Report",
    "Run",
    "RunPath",
    "Trained",
    "Transfer",
    "prepare_restoration",
    "prepare_run",
    "prepare_weights",
    "write_back",
]
