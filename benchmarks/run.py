"""Run the benchmarks, print a Markdown table, and draw a chart.

Each suite gets a process. Inside it, tfadam and its peers take turns. A ratio that is below the floor
which the project holds itself to is named after the table, so that a slowdown is noticed.
"""

import argparse
import importlib
import multiprocessing
import os
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SUITES = sorted(path.stem for path in Path(__file__).with_name("suites").glob("*.py"))


def measure(suite):
    return list(importlib.import_module(f"suites.{suite}").rows())


def amount(value, unit):
    if unit == "B":
        return f"{value / 1e6:,.0f} MB"
    if unit == "B/parameter":
        return f"{value:.0f} B"
    if value < 1e-3:
        return f"{value * 1e6:.3g} µs"
    return f"{value * 1e3:.3g} ms" if value < 1 else f"{value:.3g} s"


def line(row):
    measured = (amount(row.ours, row.unit), amount(row.theirs, row.unit), f"{row.ratio:.2f}")
    return f"| {' | '.join((row.front_end, row.work, row.peer, *measured))} |"


def against_the_strongest_peer(rows):
    """By front end, one row for each kind of work."""
    hardest = defaultdict(dict)
    for row in sorted(rows, key=lambda row: -row.ratio):
        if row.unit == "s" and row.is_like_for_like and row.front_end != "command":
            hardest[row.front_end][row.work] = row
    return {front_end: list(hardest[front_end].values()) for front_end in sorted(hardest, key=str.lower)}


def draw(groups, path):
    from matplotlib.figure import Figure

    heights = [len(rows) + 0.6 for rows in groups.values()]
    figure = Figure((8, 0.6 + 0.29 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, height_ratios=heights, squeeze=False).ravel()
    for axes, (front_end, rows) in zip(panels, groups.items()):
        colours = ["#2a78b5" if row.ratio >= 1 else "#d1622b" for row in rows]
        bars = axes.barh(range(len(rows)), [row.ratio - 1 for row in rows], left=1, color=colours)
        axes.bar_label(bars, [f"{row.ratio:.2f}" for row in rows], padding=3, fontsize=8)
        axes.set_yticks(range(len(rows)), [f"{row.work} / {row.peer}" for row in rows], fontsize=8)
        axes.set_title(front_end, loc="left", fontsize=9, fontweight="bold")
        axes.set(xscale="log", xlim=(0.07, 60), ylim=(len(rows) - 0.4, -0.6))
        axes.axvline(1, color="black", linewidth=0.8)
    panels[-1].set_xticks([0.1, 0.2, 0.5, 1, 2, 5, 10, 20], ["0.1", "0.2", "0.5", "1", "2", "5", "10", "20"])
    panels[-1].xaxis.set_minor_formatter("")
    panels[-1].set_xlabel("strongest peer's time / tfadam's time\n(right of 1, tfadam is faster)")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"some of: {', '.join(SUITES)}")
    parser.add_argument("--chart", default="benchmarks.png", help="where to save the chart")
    arguments = parser.parse_args()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    print("| Front end | Work | Against | tfadam | Peer | Ratio |\n|---|---|---|--:|--:|--:|")
    rows = []
    for suite in arguments.suites:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for row in process.submit(measure, suite).result():
                rows.append(row)
                print(line(row), flush=True)
    for row in rows:
        if row.floor is not None and row.ratio < row.floor:
            print(
                f"Below its floor of {row.floor:.3g}: {row.front_end}, {row.work}, against {row.peer}.", file=sys.stderr
            )
    if groups := against_the_strongest_peer(rows):
        draw(groups, arguments.chart)


if __name__ == "__main__":
    main()
