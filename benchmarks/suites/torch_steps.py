"""`tfadam.torch.Adam` against torch's optimizers, DeepSpeed's if it is installed, and the memory limit."""

import importlib.util
import random

import torch
from harness import SHAPES, TABLE, AfterUntimed, arrays, batches, compare, cycling, memory_limit

from tfadam.torch import Adam


def parameters(shapes, device="cpu"):
    params = [torch.nn.Parameter(torch.from_numpy(w).to(device)) for w in arrays(shapes)]
    for param, g in zip(params, arrays(shapes, 1)):
        param.grad = torch.from_numpy(g).to(device)
    return params


def table_step(optimizer_class, **options):
    table = torch.nn.Parameter(torch.from_numpy(*arrays([TABLE])))
    optimizer = optimizer_class([table], **options)

    def step(gradient):
        table.grad = gradient
        optimizer.step()

    gradients = [
        (torch.sparse_coo_tensor(torch.tensor(i)[None], torch.tensor(x), TABLE, check_invariants=True),)
        for x, i in batches()
    ]
    return cycling(step, gradients)


def step_on_a_new_half(optimizer_class, **options):
    """As under stochastic depth. The time includes setting the gradients, on both sides."""
    params = parameters([(64, 64)] * 200)
    optimizer, gradients, pick = optimizer_class(params, **options), [param.grad for param in params], random.Random(0)
    optimizer.step()

    def step(chosen):
        for number, (param, gradient) in enumerate(zip(params, gradients)):
            param.grad = gradient if number in chosen else None
        optimizer.step()

    return cycling(step, [(set(pick.sample(range(200), 100)),) for _ in range(64)])


def iteration(optimizer_class, width, **options):
    """Forward, backward and step, where our threads meet torch's."""
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    model, inputs, targets = torch.nn.Sequential(*layers), torch.randn(32, width), torch.randn(32, width)
    optimizer = optimizer_class(model.parameters(), 1e-6, **options)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return step


def between_backward_passes(optimizer_class, depth, **options):
    """`zero_grad` and `step` as a loop meets them: on new gradients, and after other work has filled the caches."""
    model = torch.nn.Sequential(*(torch.nn.Linear(48, 48) for _ in range(depth)))
    optimizer, inputs = optimizer_class(model.parameters(), 1e-6, **options), torch.randn(32, 48)

    def step():
        optimizer.step()
        optimizer.zero_grad()

    return AfterUntimed(lambda: model(inputs).square().mean().backward(), step)


def rows_in_a_loop():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for depth, floor in (6, 1.6), (40, 2):
        ours = between_backward_passes(Adam, depth)
        peers = {"fused Adam": between_backward_passes(torch.optim.Adam, depth, fused=True)}
        yield from compare("torch", f"{depth} layers, between backward passes", ours, peers, {"fused Adam": floor})
    torch.set_num_threads(threads)


def rows():
    yield from rows_in_a_loop()
    for work, floor in ("small network", 2), ("500 tensors", 2), ("one tensor of 1M", 1), ("GPT-2", 0.95):
        shapes = SHAPES[work]
        paths = {"fused Adam": {"fused": True}, "foreach Adam": {"foreach": True}, "default Adam": {}}
        peers = {name: torch.optim.Adam(parameters(shapes), **options).step for name, options in paths.items()}
        if importlib.util.find_spec("deepspeed"):
            from deepspeed.ops.adam import DeepSpeedCPUAdam

            peers["DeepSpeed"] = DeepSpeedCPUAdam(parameters(shapes)).step
        if work == "GPT-2":
            peers["memory limit"] = memory_limit(shapes, torch.get_num_threads())
        floors = {"fused Adam": floor, "DeepSpeed": floor if floor <= 1 else None, "memory limit": 0.9}
        yield from compare("torch", work, Adam(parameters(shapes)).step, peers, floors)
        del peers

    params, peer = parameters(SHAPES["GPT-2"]), "clip_grad_norm_, fused Adam"
    fused, ours = torch.optim.Adam(params, fused=True), Adam(parameters(SHAPES["GPT-2"]), global_clipnorm=1.0)
    theirs = lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), fused.step())
    yield from compare("torch", "GPT-2, global clipping", ours.step, {peer: theirs}, {peer: 1.35})

    peers = {"fused Adam": step_on_a_new_half(torch.optim.Adam, fused=True)}
    yield from compare(
        "torch", "200 tensors, a new half with gradients", step_on_a_new_half(Adam), peers, {"fused Adam": 1.5}
    )

    sparse = {"SparseAdam": table_step(torch.optim.SparseAdam)}
    yield from compare("torch", "lazy table", table_step(Adam, lazy=True), sparse, {"SparseAdam": 3})
    for width in 64, 256, 1024:
        peers = {"fused Adam": iteration(torch.optim.Adam, width, fused=True)}
        yield from compare("torch", f"whole iteration, width {width}", iteration(Adam, width), peers, {"fused Adam": 1})
