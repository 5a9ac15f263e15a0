"""HTML report for a range estimator."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from rtacoustic.training.evaluation.ranger import RANGE_TOLERANCE, RangeScores
from rtacoustic.training.reports.html import (
    BLUE,
    ORANGE,
    render_plot,
    render_section,
    render_table,
    write_page,
)

_MAX_MARKER_COUNT, _RANGE_BIN_COUNT = 3000, 6


def write_range_report(
    path: Path, title: str, summary: str, scores: RangeScores, extra_sections: Iterable[str] = ()
) -> None:
    """Write the range report to `path`; `extra_sections` follow the metric sections."""
    write_page(
        path,
        title,
        summary,
        [_render_scatter_plot(scores), _render_range_table(scores), *extra_sections],
    )


def _render_scatter_plot(scores: RangeScores) -> str:
    def draw_axes(axes: Any) -> None:
        subsample = slice(None, None, len(scores.true_ranges_m) // _MAX_MARKER_COUNT + 1)
        true_m, estimated_m = scores.true_ranges_m[subsample], scores.estimates.range_m[subsample]
        is_accepted, limits_m = (
            scores.estimates.is_valid[subsample],
            np.array([true_m.min(), true_m.max()]),
        )
        axes.fill_between(
            limits_m,
            limits_m * (1 - RANGE_TOLERANCE),
            limits_m * (1 + RANGE_TOLERANCE),
            color="#eee",
        )
        for mask, colour, label in (
            (is_accepted, BLUE, "accepted"),
            (~is_accepted, ORANGE, "rejected"),
        ):
            axes.plot(true_m[mask], estimated_m[mask], ".", ms=3, color=colour, label=label)

    note = f"One marker per window. The grey band is ±{RANGE_TOLERANCE:.0%}."
    return render_section(
        "Estimate against truth", note, render_plot(draw_axes, "true range (m)", "estimate (m)")
    )


def _render_range_table(scores: RangeScores) -> str:
    range_bins = np.array_split(
        np.argsort(scores.true_ranges_m), min(_RANGE_BIN_COUNT, len(scores.true_ranges_m))
    )
    rows = [
        (
            f"{scores.true_ranges_m[indices[0]]:.4g} to {scores.true_ranges_m[indices[-1]]:.4g}",
            len(indices),
            f"{scores.estimates.is_valid[indices].mean():.1%}",
            f"{np.mean(scores.relative_errors[indices] <= RANGE_TOLERANCE):.1%}",
            f"{scores.relative_errors[indices].mean():.1%}",
        )
        for indices in range_bins
    ]
    headings = ("Range (m)", "Windows", "Accepted", f"Within {RANGE_TOLERANCE:.0%}", "Mean error")
    return render_section(
        "By range", "Errors include rejected windows.", render_table(headings, rows)
    )
