"""What `tfadam port` takes as a whole process, without torch and with its check. The two take turns.

Usage: python benchmarks/writing.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras

REPEATS = 3
COMMAND = "from tfadam._cli import main; sys.exit(main(sys.argv[1:]))"
PROGRAMS = f"import sys; sys.modules['torch'] = None; {COMMAND}", f"import sys; {COMMAND}"


def seconds_of(program, path, output):
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", program, "port", path, "-o", output, "--force"], check=True, capture_output=True
    )
    return time.perf_counter() - start


def measure(name):
    with tempfile.TemporaryDirectory() as folder:
        path, output = Path(folder, "model.keras"), Path(folder, "model.py")
        getattr(keras.applications, name)(weights=None).save(path)
        turns = [[seconds_of(program, path, output) for program in PROGRAMS] for _ in range(REPEATS)]
        lines = len(output.read_text().splitlines())
    alone, checked = map(statistics.median, zip(*turns))
    print(f"| {name} | {lines} | {alone:.1f} s | {checked:.1f} s |", flush=True)


if __name__ == "__main__":
    print("| Model | Lines | Writing alone | With the check |\n|---|--:|--:|--:|")
    for application in "MobileNetV2", "ResNet50", "EfficientNetB0":
        measure(application)
