"""`compile` reads the kernel's PTX; a device name compares it there with the CPU kernel."""

import itertools
import json
import re
import sys

import ml_dtypes
import numpy as np
import scenarios
import torch
import triton
from support import assert_same_outcome
from triton.backends.compiler import GPUTarget

from tfadam._backends.torch import dispatch
from tfadam._backends.torch.executors import triton_batch, triton_kernel
from tfadam._cli.verify.drivers import run_numpy, run_torch
from tfadam._cli.verify.problems import Problem
from tfadam._settings import Settings
from tfadam._variants import VARIANTS

FORBIDDEN = re.compile(r"\b(fma|mad)\.\S*f(32|64)|\.approx|div\.full|\b(add|sub|mul)\.f(32|64)")


def ptx(settings, dtype, **options):
    number = "*fp64" if dtype == torch.float64 else "*fp32"
    fixed = triton_batch.constants(settings.options(), dtype, dtype, rows=148, is_aligned=True)
    signature = {"table": "*i64", "row_count": "i32", "scalars": number, "scales": number}
    # What Triton does with the constants whenever a compile hook is set, as profilers and torch.compile set one.
    json.dumps([value for value in fixed.values() if not isinstance(value, triton.language.dtype)])
    source = triton.compiler.ASTSource(triton_kernel.kernel, signature | dict.fromkeys(fixed, "constexpr"), fixed)
    return triton.compile(source, GPUTarget("cuda", 90, 32), triton_kernel.COMPILER_OPTIONS | options).asm["ptx"]


def compiles():
    options = {"weight_decay": 0.1, "nesterov": True, "amsgrad": True, "clipvalue": 1.0, "maximize": True}
    dtypes = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
    for variant, dtype in zip(VARIANTS, itertools.cycle(dtypes)):
        code = ptx(Settings(variant=variant, **options), dtype)
        assert not FORBIDDEN.search(code), FORBIDDEN.search(code)
        assert "div.rn." in code and "sqrt.rn." in code
    assert "ld.global.v4" in ptx(Settings(), torch.float32)
    assert FORBIDDEN.search(ptx(Settings(), torch.float32, enable_fp_fusion=True))


def agrees_with_the_cpu(device):
    dispatch.runs_triton = lambda tensor: True
    compiled = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details)
    shapes = {str(n): (n,) for n in (1, 1024, 0, 2500, 1023)}
    problems = [scenarios.problem(shapes, dtype, steps=4) for dtype in ("float32", np.float16, ml_dtypes.bfloat16)]
    # Products on either side of the smallest normal number, and every kind of bit pattern.
    near = np.float32(np.finfo("f").tiny / 0.7) * (1 + np.arange(-50, 50, dtype="f") * np.finfo("f").eps)
    problems.append(Problem({"w": near}, [{"w": near}], {"beta1": 0.3}))
    w, *gradients = np.random.default_rng(0).integers(0, 2**32, (4, 3000), np.uint32).view("f")
    problems.append(Problem({"w": w}, [{"w": g} for g in gradients], {"amsgrad": True, "weight_decay": 0.1}))
    for problem in problems:
        assert_same_outcome(run_torch(problem, device, fused=True), run_numpy(problem))
    assert compiled or device == "cpu"  # the interpreter compiles nothing


if sys.argv[1] == "compile":
    compiles()
else:
    agrees_with_the_cpu(sys.argv[1])
print("ok")
