"""Every front end and device on this machine, against every recording."""

import functools
import importlib.util
import platform
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfadam._verify import drivers
from tfadam._verify.problems import BY_ROUNDING, ROUNDING, Outcome, Problem, Recording, scaled_ulps, ulps

RECORDED = [
    "tf1", "tf1-float64", "tf1-sparse",
    "contrib-lazy-sparse-float32", "contrib-nadam-sparse-float32", "contrib-adamw-dense-float32",
    "keras", "keras-options", "keras-sparse", "keras-legacy", "bert-decay", "transformers-decay",
]  # fmt: skip
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


class FrontEnd(NamedTuple):
    name: str
    run: Callable[[Problem], Outcome]
    promises_bits: bool = _IS_X86
    adds_one_update: bool = False  # so that decay and a step round once instead of twice


class Result(NamedTuple):
    ulps: float  # of the largest element; 0 only if every bit agrees
    is_identical: bool
    keeps_promise: bool


def front_ends() -> Iterator[FrontEnd]:
    def installed(*modules: str) -> bool:
        return all(map(importlib.util.find_spec, modules))

    yield FrontEnd("NumPy", drivers.run_numpy)
    if installed("tensorflow"):
        import tensorflow as tf

        yield FrontEnd("TensorFlow", functools.partial(drivers.run_tensorflow, mode="function"))
        if tf.config.list_physical_devices("GPU"):
            yield FrontEnd("TF GPU", functools.partial(drivers.run_tensorflow, mode="function", device="GPU"), False)
    if installed("torch"):
        import torch

        yield FrontEnd("torch", drivers.run_torch)
        yield FrontEnd("torch ops", functools.partial(drivers.run_torch, fused=False))
        if torch.accelerator.is_available() and (device := torch.accelerator.current_accelerator()):
            yield FrontEnd(f"torch {device.type}", functools.partial(drivers.run_torch, device=device.type), False)
        if torch.cuda.is_available() and installed("triton"):
            yield FrontEnd("Triton", _run_triton, True)
    if installed("jax", "optax"):
        import jax

        yield FrontEnd("JAX", drivers.run_jax, adds_one_update=True)
        if (accelerator := jax.devices()[0]).platform != "cpu":
            yield FrontEnd(f"JAX {accelerator.platform}", functools.partial(drivers.run_jax, device=accelerator), False)
    if installed("keras"):
        try:
            import tfadam.keras  # noqa: F401
        except ImportError as error:
            print(f"Keras is left out: {error}", file=sys.stderr)
        else:
            yield FrontEnd("Keras", drivers.run_keras)


def _run_triton(problem: Problem) -> Outcome:
    if problem.is_sparse:
        raise drivers.UnsupportedError
    return drivers.run_torch(problem, "cuda", fused=True)


def check(front_end: FrontEnd, recorded: Recording) -> Result | None:
    """None if the recording has no meaning in this front end."""
    try:
        ours, settings = front_end.run(recorded.problem).arrays(), recorded.problem.settings
    except drivers.UnsupportedError:
        return None
    pairs = [(ours[name], theirs) for name, theirs in recorded.outcome.arrays().items()]
    is_identical = not any(ulps(*pair) for pair in pairs)
    distances = [scaled_ulps(*pair) for pair in pairs]
    variant = settings.get("variant", "tf1")
    needs_bits = (
        front_end.promises_bits
        and variant not in BY_ROUNDING
        and (variant == "tf1" or sys.platform == "linux")  # the others were recorded with glibc's pow
        and not (front_end.adds_one_update and settings.get("weight_decay"))
    )
    is_close = all(distance <= ROUNDING for distance in distances)
    return Result(max(distances), is_identical, is_identical or (is_close and not needs_bits))
