"""Taking a step, so that on the CPU kernel it counts wholly or not at all."""

from collections.abc import Callable, Sequence

import torch

from tfadam._backends.torch import compat, norms
from tfadam._backends.torch.dispatch import GroupStep
from tfadam._support import interrupts
from tfadam._support.interrupts import NativeCall


def take(steps: Sequence[GroupStep], advance_clocks: list[NativeCall]) -> None:
    """Moves the weights and moments of every group, and then makes the calls that count the step."""
    updates = []
    for step, scales in zip(steps, norms.scales(steps)):
        compat.increment_versions(step.weights)  # kernels write behind autograd's back
        for task in step.tasks:
            updates.append((task, step, task.scale(step.settings, scales)))

    calls = []
    for task, step, scale in updates:
        if (call := task.native_call(step.settings, step.clock, scale)) is None:
            break
        calls.append(call)
    else:
        interrupts.at_once(calls + advance_clocks)
        return

    def in_python() -> None:
        for task, step, scale in updates:
            task.apply(step.settings, step.clock, scale)
        interrupts.at_once(advance_clocks)

    if all(task.is_for_the_cpu_kernel for task, _, _ in updates):
        run_whole(in_python)
    else:  # other work needs this thread's streams
        in_python()


def run_whole(work: Callable[[], object]) -> None:
    """Runs Python code on the CPU where no signal can come between, in the calling thread's modes."""
    is_inference, threads = torch.is_inference_mode_enabled(), torch.get_num_threads()

    def in_those_modes() -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with torch.inference_mode(is_inference), torch.no_grad():
            work()

    interrupts.aside(in_those_modes)
