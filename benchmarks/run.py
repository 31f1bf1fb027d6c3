"""Run the benchmarks, print a Markdown table, and draw a chart.

Each suite gets a process. Inside it, tfadam and its peers take turns.
"""

import argparse
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SUITES = sorted(path.stem for path in Path(__file__).with_name("suites").glob("*.py"))


def measure(suite):
    return list(importlib.import_module(f"suites.{suite}").rows())


def amount(value, unit):
    if unit == "B":
        return f"{value / 1e6:,.0f} MB"
    scale, name = (1e6, "µs") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{value * scale:.3g} {name}"


def line(row):
    floor = "" if row.floor is None else f"{row.floor:g}{' **missed**' * (row.ratio < row.floor)}"
    cells = (*row[:3], amount(row.ours, row.unit), amount(row.theirs, row.unit), f"{row.ratio:.2f}", floor)
    return f"| {' | '.join(cells)} |"


def draw(rows, path):
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.unit == "s" and "itself" not in row.peer and "budget" not in row.peer][::-1]
    axes = Figure((9, 1 + 0.22 * len(rows)), layout="constrained").subplots()
    colours = ["#2a78b5" if row.ratio >= 1 else "#d1622b" for row in rows]
    bars = axes.barh(range(len(rows)), [row.ratio - 1 for row in rows], left=1, color=colours)
    axes.bar_label(bars, [f"{row.ratio:.2f}" for row in rows], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{row.front_end}: {row.work} / {row.peer}" for row in rows], fontsize=8)
    axes.set(xscale="log", xlabel="peer's time / tfadam's time (right of 1, tfadam is faster)", ylim=(-1, len(rows)))
    axes.set_xlim(min(row.ratio for row in rows) / 2, max(row.ratio for row in rows) * 3)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"some of: {', '.join(SUITES)}")
    parser.add_argument("--chart", default="benchmarks.png", help="where to save the chart")
    arguments, rows = parser.parse_args(), []
    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "KERAS_BACKEND": "tensorflow"}
    print("| Front end | Work | Against | tfadam | Peer | Ratio | Floor |\n|---|---|---|--:|--:|--:|--:|")
    for suite in arguments.suites:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for row in process.submit(measure, suite).result():
                rows.append(row)
                print(line(row), flush=True)
    if any(row.unit == "s" and "itself" not in row.peer for row in rows):
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
