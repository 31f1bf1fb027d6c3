"""Replaces a file of problems, which the calling test has just written, with their outcomes."""

import pickle
import sys
from pathlib import Path

from tfadam._cli.verify import drivers


def run_interpreted_kernel(problem):
    from triton.runtime.interpreter import InterpretedFunction

    from tfadam._backends.torch import dispatch

    # A launch sets Triton's interpreter up. Doing so again for each call inside the kernel takes most of the time.
    InterpretedFunction.__call__ = lambda function, *arguments, **keywords: function.rewrite()(*arguments, **keywords)
    dispatch.runs_triton = lambda tensor: True
    return drivers.run_torch(problem, fused=True)


run = run_interpreted_kernel if sys.argv[1] == "cuda kernel" else drivers.run_keras
file = Path(sys.argv[2])
file.write_bytes(pickle.dumps([run(problem) for problem in pickle.loads(file.read_bytes())]))
assert ("tfadam._backends.torch.executors.triton_kernel" in sys.modules) == (sys.argv[1] == "cuda kernel")
