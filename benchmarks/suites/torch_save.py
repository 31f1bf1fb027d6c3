"""`tfadam.torch.save` of 1 GB, against `resume` of the same checkpoint."""

import itertools
import tempfile
from pathlib import Path

import torch
from harness import arrays, compare

import tfadam

WIDTHS = [4096, 5120, 4352, 5376, 3328]


def rows():
    shapes = list(itertools.pairwise(WIDTHS))
    weights = {f"layer{number}/kernel": array for number, array in enumerate(arrays(shapes))}
    model = torch.nn.Sequential(*(torch.nn.Linear(*shape, bias=False) for shape in shapes))
    with tempfile.TemporaryDirectory() as folder:
        like = Path(folder, "like")
        tfadam.checkpoint.write(like, weights, tfadam.AdamState(weights, weights, 0.9**4, 0.999**4))
        resume = lambda: tfadam.torch.resume(model, like, lr=0.001, accept="assumed")
        optimizer = resume()
        save = lambda: tfadam.torch.save(model, optimizer, Path(folder, "back/model"), like=like, force=True)
        yield from compare("command", "tfadam.torch.save, 1 GB", save, {"resume": resume}, {"resume": 0.7})
