"""Two gloo processes against one. Both see the same batch, so averaging leaves gradients exact."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import assert_same_outcome
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tfadam._backends.torch import tensors
from tfadam._cli.verify.problems import Outcome
from tfadam.torch import Adam

OPTIONS = {"lr": 0.01, "weight_decay": 0.01, "variant": "tf1"}


def network():
    """Five rows split unevenly; a single row leaves one shard empty."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))


def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.eye(4)).sub(1).square().sum().backward()
        optimizer.step()


def weights(model):
    return {str(i): tensors.whole_array(p) for i, p in enumerate(model.parameters())}


def run(wrap=lambda model: model, steps=6, **options):
    model = wrap(network())
    optimizer = Adam(model.parameters(), **OPTIONS, **options)
    train(model, optimizer, steps)
    return model, optimizer


def outcome(model, optimizer):
    return Outcome(weights(model), optimizer.export_state())


def ddp(folder):
    wrap = lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True)
    assert_same_outcome(outcome(*run(wrap)), outcome(*run()))


def zero(folder):
    def make(model):
        first, *rest = model.parameters()  # one process gets nothing of the first group
        return ZeroRedundancyOptimizer([{"params": [first]}, {"params": rest}], Adam, **OPTIONS)

    model = DistributedDataParallel(network())
    train(model, optimizer := make(model))
    optimizer.consolidate_state_dict()
    saved = [copy.deepcopy(optimizer.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    (resumed := make(model)).load_state_dict(saved[0])
    train(model, resumed)
    torch.testing.assert_close(weights(model), weights(run()[0]), rtol=0, atol=0)
    with pytest.raises(ValueError, match="clip_grad_norm_"):
        ZeroRedundancyOptimizer(model.parameters(), Adam, global_clipnorm=1.0)


def fsdp(folder):
    for fused in None, False:
        assert_same_outcome(outcome(*run(fully_shard, fused=fused)), outcome(*run()))
    model, optimizer = run(fully_shard, 3)
    optimizer.reset()
    optimizer.import_state(run(steps=3)[1].export_state())
    train(model, optimizer)
    assert_same_outcome(outcome(model, optimizer), outcome(*run()))


def fsdp_clipping(folder):
    for options in {"global_clipnorm": 0.1}, {"clipnorm": 0.1}, {"global_clipnorm": 0.1, "fused": False}:
        assert_same_outcome(outcome(*run(fully_shard, **options)), outcome(*run(**options)), tolerance=4)


def distributed_checkpoint(folder):
    for steps, flatten in (0, False), (3, False), (3, True):
        options, path = StateDictOptions(flatten_optimizer_state_dict=flatten), f"{folder}/{steps}{flatten}"
        dcp.save(dict(zip("mo", get_state_dict(*run(fully_shard, steps), options=options))), checkpoint_id=path)
        model, optimizer = run(fully_shard, 0)
        saved = dict(zip("mo", get_state_dict(model, optimizer, options=options)))
        dcp.load(saved, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"], options=options)
        train(model, optimizer, 6 - steps)
        assert_same_outcome(outcome(model, optimizer), outcome(*run()))


def worker(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    for check in ddp, zero, fsdp, fsdp_clipping, distributed_checkpoint:
        check(folder)
        if rank == 0:
            print(check.__name__, flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(worker, (sys.argv[1],), nprocs=2)
