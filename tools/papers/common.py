"""Command-line options, tables and plots shared by the paper reproductions."""

import argparse
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

from rtacoustic.errors import InputError


def run_experiment(main, description, default_run_count, *, uses_recordings=True):
    """Parse the command line and call `main(arguments)` on one thread."""
    parser = argparse.ArgumentParser(description=description)
    if uses_recordings:
        parser.add_argument("--data", type=Path, help="the directory of public recordings")
    parser.add_argument(
        "--runs",
        type=int,
        default=default_run_count,
        help=f"number of seeds (default {default_run_count})",
    )
    parser.add_argument("--plot", type=Path, help="write the plot to this image file")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    if uses_recordings and arguments.data is None:
        print("No --data given: the sounds are synthetic.\n")
    try:
        with threadpool_limits(1):
            main(arguments)
    except InputError as error:
        parser.exit(2, f"{error}\n")


def print_table(headings, rows):
    """Print a Markdown table, flushing each row as `rows` yields it."""
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def format_percent(fractions):
    """Format the mean and standard deviation of `fractions` as percentages."""
    return f"{100 * np.mean(fractions):.1f} ± {100 * np.std(fractions):.1f}"


@contextmanager
def create_panels(path, panel_count):
    """Yield `panel_count` axes in a row; on exit, save the figure to `path` if it is given."""
    figure = Figure(figsize=(3.4 * panel_count, 2.9), layout="constrained")
    yield figure.subplots(1, panel_count)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize="small")
    if path:
        figure.savefig(path, dpi=90)
