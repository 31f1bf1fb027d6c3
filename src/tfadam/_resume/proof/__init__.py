"""Pairing by numbers: the stored graph and the model run side by side, and a layer's partner is the one that agrees."""

from tfadam._resume.proof.prover import Proof, Question, prove

__all__ = ["Proof", "Question", "prove"]
