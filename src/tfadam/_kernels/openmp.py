"""Running the CPU kernels on torch's own threads."""

import ctypes
import os
from typing import Any

import torch

from tfadam._kernels.threads import Team

_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_first_process = os.getpid()


class TorchTeam(Team):
    """torch's OpenMP threads spin between operations. A second pool would have to fight them for CPUs."""

    elements_per_thread = 1 << 15 if _parallel else Team.elements_per_thread

    def size(self) -> int:
        return torch.get_num_threads()

    def run(self, kernel: Any, job: ctypes.c_char, threads: int) -> None:
        if _parallel is None or os.getpid() != _first_process:  # OpenMP hangs in a forked child
            super().run(kernel, job, threads)
        else:
            _parallel(kernel, ctypes.byref(job), self.size(), 0)  # a smaller team would end the other threads


TEAM = TorchTeam()
