"""Replaces a file of problems, which the calling test has just written, with their outcomes."""

import pickle
import sys
from pathlib import Path

from tfadam._verify import drivers


def run_interpreted_kernel(problem):
    from tfadam._backends.torch import dispatch

    dispatch.runs_triton = lambda tensor: True
    return drivers.run_torch(problem, fused=True)


run = run_interpreted_kernel if sys.argv[1] == "cuda kernel" else drivers.run_keras
file = Path(sys.argv[2])
file.write_bytes(pickle.dumps([run(problem) for problem in pickle.loads(file.read_bytes())]))
assert ("tfadam._backends.torch.triton_kernel" in sys.modules) == (sys.argv[1] == "cuda kernel")
