"""A step counts wholly or not at all, whenever a signal arrives."""

import copy
import os
import signal
import threading
import time

import numpy as np
import pytest
from support import assert_same_outcome, python

import tfadam
from tfadam._cli.verify.problems import Outcome

SIZE = 1 << 20


class InNumpy:
    def __init__(self):
        self.weights = {"contiguous": np.ones(SIZE, np.float32), "strided": np.ones(SIZE, np.float32)[::8]}
        self.gradients = {name: np.ones_like(w) for name, w in self.weights.items()}
        self.optimizer = tfadam.Adam(self.weights)

    def step(self):
        self.optimizer.step(self.gradients)

    def outcome(self):
        return Outcome(self.weights, self.optimizer.export_state())


class InTorch:
    def __init__(self):
        import torch

        self.params = {name: torch.ones(SIZE // 4) for name in "abc"}
        for param in self.params.values():
            param.grad = torch.ones_like(param)
        self.optimizer = tfadam.torch.Adam([{"params": [item]} for item in self.params.items()])
        self.step = self.optimizer.step

    def outcome(self):
        assert len({group["step"] for group in self.optimizer.param_groups}) == 1
        return Outcome({name: param.numpy() for name, param in self.params.items()}, self.optimizer.export_state())


class InTorchWithASparseGradient(InTorch):
    def __init__(self):
        super().__init__()
        self.params["b"].grad = self.params["b"].grad.where(self.params["b"].cumsum(0) < 9, 0).to_sparse()


@pytest.mark.parametrize("front_end", [InNumpy, InTorch, InTorchWithASparseGradient])
def test_ctrl_c_never_tears_a_step(front_end):
    interrupted, undisturbed = front_end(), front_end()
    interrupted.step()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for attempt in range(20):
            timer = threading.Timer(0.002 + attempt / 5000, os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                deadline = time.monotonic() + 10
                while time.monotonic() < deadline:
                    interrupted.step()
            timer.join()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    for _ in range(interrupted.outcome().state.step):
        undisturbed.step()
    assert_same_outcome(interrupted.outcome(), undisturbed.outcome())


@pytest.mark.parametrize("front_end", [InNumpy, InTorch, InTorchWithASparseGradient])
def test_a_handler_that_saves_sees_only_whole_steps(front_end):
    running, undisturbed = front_end(), front_end()
    running.step()
    saved = []
    previous = signal.signal(signal.SIGUSR2, lambda *_: saved.append(copy.deepcopy(running.outcome())))
    try:
        for attempt in range(10):
            timer = threading.Timer(0.001 + attempt / 5000, os.kill, (os.getpid(), signal.SIGUSR2))
            timer.start()
            while len(saved) <= attempt:
                running.step()
            timer.join()
    finally:
        signal.signal(signal.SIGUSR2, previous)
    for outcome in saved:
        while undisturbed.outcome().state.step < outcome.state.step:
            undisturbed.step()
        assert_same_outcome(outcome, undisturbed.outcome())


def test_a_step_leaves_faulthandlers_dump_in_place():
    code = """
import faulthandler, os, signal, sys, numpy as np, tfadam
signal.signal(signal.SIGTERM, lambda *_: None)
faulthandler.register(signal.SIGTERM, sys.stdout, chain=True)
tfadam.Adam([np.ones(3)]).step([np.ones(3)])
os.kill(os.getpid(), signal.SIGTERM)
"""
    assert "most recent call first" in python(code=code)
