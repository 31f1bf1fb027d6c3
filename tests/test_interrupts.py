"""A step counts wholly or not at all, whenever a signal arrives."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from support import assert_same_outcome

import tfadam
from tfadam._verify.problems import Outcome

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


@pytest.mark.parametrize("front_end", [InNumpy, InTorch])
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
