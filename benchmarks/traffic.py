"""What a step would move on a device, counted on meta tensors, which need neither a device nor memory."""

import weakref
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LARGE = 10_000  # elements

# The options of each case, and the most bytes that it may move for each parameter.
CASES = {
    "plain": ({}, 28),
    "keras with decay": ({"variant": "keras", "weight_decay": 0.01}, 36),
    "amsgrad": ({"amsgrad": True}, 36),
    "bert with decay and clipping": ({"variant": "bert", "weight_decay": 0.01, "global_clipnorm": 1.0}, 48),
}


@dataclass
class Traffic:
    bytes: int = 0
    large_operations: int = 0
    peak_temporary_bytes: int = 0


def meta_parameters(shapes, dtype=torch.float32):
    params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")) for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    return params


def dense_tensors(values):
    """Each once."""
    return list(
        {id(each): each for each in tree_leaves(values) if torch.is_tensor(each) and not each.is_sparse}.values()
    )


class Counter(TorchDispatchMode):
    """An operation reads each of its tensors once, and writes those that it changes or makes."""

    def __init__(self):
        super().__init__()
        self.traffic = Traffic()
        self.temporary_bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation.is_view:
            return result
        read = dense_tensors((args, kwargs))
        changed = [
            value
            for value, argument in zip(args, operation._schema.arguments)
            # The fused kernel declares that it may write the gradients, which it does only under a loss scale.
            if argument.alias_info and argument.alias_info.is_write and argument.name != "grads"
        ]
        made = [tensor for tensor in dense_tensors(result) if not any(tensor is each for each in read)]
        touched = [*read, *dense_tensors(changed), *made]
        self.traffic.bytes += sum(tensor.nbytes for tensor in touched)
        self.traffic.large_operations += any(tensor.numel() >= LARGE for tensor in touched)
        for tensor in made:
            self.add_temporary(tensor.nbytes)
            weakref.finalize(tensor, self.add_temporary, -tensor.nbytes)
        return result

    def add_temporary(self, size):
        self.temporary_bytes += size
        self.traffic.peak_temporary_bytes = max(self.traffic.peak_temporary_bytes, self.temporary_bytes)


def measure(optimizer):
    optimizer.step()  # the first makes the moments
    with Counter() as counter:
        optimizer.step()
    return counter.traffic
