"""Every front end and device on this machine, and what each promises."""

import functools
import importlib
import importlib.util
import platform
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tfadam._cli.verify import drivers
from tfadam._cli.verify.problems import Outcome, Problem, Recording
from tfadam._settings import Settings
from tfadam._support.ulp import ROUNDING, scaled_ulps, ulps
from tfadam._variants import BiasCorrection

_FLUSHES_AS_TENSORFLOW = platform.machine().lower() in ("x86_64", "amd64", "aarch64", "arm64")
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
# TensorFlow and JAX take pow on the device. It may be one ULP off, which 1 - beta ** t turns into hundreds at first.
ROUNDING_ON_A_DEVICE = 256


class FrontEnd(NamedTuple):
    name: str
    run: Callable[[Problem], Outcome]
    promises_bits: bool = _IS_X86
    tolerance: float = ROUNDING  # where bits are not promised
    adds_one_update: bool = False  # so that decay and a step round once instead of twice
    rounds_betas: bool = False  # to float32, before it takes 1 - beta


class Result(NamedTuple):
    ulps: float  # of the largest element
    is_identical: bool
    keeps_promise: bool


def front_ends() -> Iterator[FrontEnd]:
    yield FrontEnd("NumPy", drivers.run_numpy, promises_bits=_FLUSHES_AS_TENSORFLOW)
    if _is_installed("tensorflow"):
        yield from _tensorflow_front_ends()
    if _is_installed("torch"):
        yield from _torch_front_ends()
    if _is_installed("jax") and _is_installed("optax"):
        yield from _jax_front_ends()
    if _is_installed("keras"):
        yield from _keras_front_ends()


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _tensorflow_front_ends() -> Iterator[FrontEnd]:
    import tensorflow as tf

    run = functools.partial(drivers.run_tensorflow, mode="function", fused=False)
    yield FrontEnd("TensorFlow", run)
    if tf.config.list_physical_devices("GPU"):
        yield FrontEnd(
            "TF GPU", functools.partial(run, device="GPU"), promises_bits=False, tolerance=ROUNDING_ON_A_DEVICE
        )


def _torch_front_ends() -> Iterator[FrontEnd]:
    import torch

    yield FrontEnd("torch", drivers.run_torch, promises_bits=_FLUSHES_AS_TENSORFLOW)
    yield FrontEnd("torch ops", functools.partial(drivers.run_torch, fused=False))
    if torch.accelerator.is_available() and (device := torch.accelerator.current_accelerator()):
        run = functools.partial(drivers.run_torch, device=device.type)
        yield FrontEnd(f"torch {device.type}", run, promises_bits=False, rounds_betas=True)
        exact = functools.partial(run, fused=False)
        yield FrontEnd(f"{device.type} ops", exact, promises_bits=False)
    if torch.cuda.is_available() and _is_installed("triton"):
        yield FrontEnd("Triton", _run_triton, promises_bits=True)


def _run_triton(problem: Problem) -> Outcome:
    if problem.is_sparse:
        raise drivers.UnsupportedError
    return drivers.run_torch(problem, "cuda", fused=True)


def _jax_front_ends() -> Iterator[FrontEnd]:
    import jax

    yield FrontEnd("JAX", drivers.run_jax, adds_one_update=True)
    default_device = jax.devices()[0]
    if default_device.platform != "cpu":
        run = functools.partial(drivers.run_jax, device=default_device)
        yield FrontEnd(f"JAX {default_device.platform}", run, promises_bits=False, tolerance=ROUNDING_ON_A_DEVICE)


def _keras_front_ends() -> Iterator[FrontEnd]:
    try:
        importlib.import_module("tfadam.keras")
    except ImportError as error:
        print(f"Keras is left out: {error}", file=sys.stderr)
    else:
        yield FrontEnd("Keras", drivers.run_keras)


def check(front_end: FrontEnd, recorded: Recording) -> Result | None:
    """Replays a recording, and compares. Returns None if it has no meaning in this front end."""
    try:
        ours = front_end.run(recorded.problem).arrays()
    except drivers.UnsupportedError:
        return None
    theirs = recorded.outcome.arrays()
    is_identical = all(ulps(ours[name], theirs[name]) == 0 for name in theirs)
    distances = [scaled_ulps(ours[name], theirs[name]) for name in theirs]
    tolerance = front_end.tolerance + (bias_of_rounded_betas(recorded.problem) if front_end.rounds_betas else 0)
    is_close = all(distance <= tolerance for distance in distances)
    keeps_promise = is_identical or (is_close and not _promises_bits(front_end, recorded.problem))
    return Result(max(distances), is_identical, keeps_promise)


def bias_of_rounded_betas(problem: Problem) -> float:
    """Returns how many ULP the moments may be off if 1 - beta comes from a float32 beta, as in torch's GPU kernels."""
    if problem.is_float64 or not problem.variant.one_minus_beta_in_float64:
        return 0.0
    settings = Settings.from_arguments(problem.keywords())
    betas = (float(settings.beta1), float(settings.beta2))
    relative_bias = max(abs(beta - float(np.float32(beta))) / (1 - beta) for beta in betas)
    return relative_bias / float(np.finfo(np.float32).epsneg)


def _promises_bits(front_end: FrontEnd, problem: Problem) -> bool:
    if problem.variant.bias_correction is BiasCorrection.POW and sys.platform != "linux":
        return False  # the recordings have glibc's pow
    if front_end.adds_one_update and problem.settings.get("weight_decay"):
        return False
    return front_end.promises_bits and problem.variant.agrees_in_bits
