"""Whole commands against starting TensorFlow, and against `cp`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import SHAPES, Row, arrays, compare

import tfadam

TFADAM = [sys.executable, "-m", "tfadam"]
# From a small parent, since a child's peak starts at its parent's size.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write(prefix, shapes):
    weights = {f"layer_{index}/kernel": w for index, w in enumerate(arrays(shapes))}
    squares = {name: w * w for name, w in weights.items()}
    tfadam.checkpoint.write(prefix, weights, tfadam.AdamState(weights, squares, 0.9, 0.999))
    return max(w.nbytes for w in weights.values())


def command(*words):
    return lambda: subprocess.run(words, check=True, capture_output=True)


def rows():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(folder / "small", SHAPES["small network"])
        listing = f"import tensorflow as tf; print(tf.train.list_variables({str(folder / 'small')!r}))"
        ours = command(*TFADAM, "inspect", folder / "small")
        peers = {"starting TF": command(sys.executable, "-c", listing)}
        yield from compare("command", "inspect, small file", ours, peers, {"starting TF": 10}, rounds=3)

        source = folder / "large"
        largest = write(source, SHAPES["GPT-2"])
        output = folder / "output"
        output.mkdir()
        peak = 1024 * int(subprocess.check_output([sys.executable, "-c", PEAK, *TFADAM, "inspect", source]))
        yield Row(
            "command", "inspect, 1.5 GB, peak memory", "the largest tensor", peak, largest, largest / 100e6, unit="B"
        )

        def afresh(*words):
            """Both sides first delete the last output, so that neither inherits the other's page cache."""

            def run():
                for path in output.iterdir():
                    path.unlink()
                command(*words)()

            return run

        copy = afresh("cp", "--reflink=never", f"{source}.data-00000-of-00001", output / "copy")
        for work, words in (
            ("strip, 1.5 GB", ["strip", source, output / "out", "--force"]),
            ("convert --state, 1.5 GB", ["convert", source, output / "out.safetensors", "--state", "--force"]),
        ):
            yield from compare("command", work, afresh(*TFADAM, *words), {"cp": copy}, {"cp": 0.5}, rounds=5)
            peak = 1024 * int(subprocess.check_output([sys.executable, "-c", PEAK, *TFADAM, *words]))
            yield Row("command", f"{work}, peak memory", "the largest tensor", peak, largest, floor=1, unit="B")
