"""Pairing by numbers: the stored graph and the model run side by side, and a layer's partner is the one that agrees."""

from tfadam._resume.proof.attempts import Question
from tfadam._resume.proof.prover import prove
from tfadam._resume.proof.result import Proof

__all__ = ["Proof", "Question", "prove"]
