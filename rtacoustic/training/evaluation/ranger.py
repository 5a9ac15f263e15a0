"""Metrics of a range estimator, and evaluation of its model file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles
from rtacoustic.features.channel_selection import select_first_audible_channel
from rtacoustic.files.labels import read_regression_clips
from rtacoustic.progress import ProgressCallback, ignore_progress
from rtacoustic.sonar.ranger import RangeEstimates, Ranger
from rtacoustic.training.datasets.examples import (
    ExampleSet,
    extract_test_examples,
    get_input_channels,
)

RANGE_TOLERANCE = 0.1


@dataclass(frozen=True, eq=False)
class RangeScores:
    """True ranges and their estimates, with one array entry per window."""

    true_ranges_m: Doubles
    estimates: RangeEstimates

    @property
    def relative_errors(self) -> Doubles:
        """Absolute error as a fraction of the true range, including rejected windows."""
        relative_errors: Doubles = np.abs(self.estimates.range_m / self.true_ranges_m - 1)
        return relative_errors

    @property
    def accuracy(self) -> float:
        """Fraction of all windows whose point estimate is within `RANGE_TOLERANCE`."""
        return float(np.mean(self.relative_errors <= RANGE_TOLERANCE))

    @property
    def coverage(self) -> float:
        """Fraction of the accepted intervals that contain the true range."""
        _, low_m, high_m, is_accepted = self.estimates
        is_covered = (low_m <= self.true_ranges_m) & (self.true_ranges_m <= high_m)
        return float(is_covered[is_accepted].sum() / max(int(is_accepted.sum()), 1))

    def format_summary(self, title: str = "Accuracy") -> str:
        """Return the metrics as text: accepted windows first, all windows on the last line."""
        range_m, _, high_m, is_accepted = self.estimates
        lines = [f"Accepted: {is_accepted.mean():.1%} of windows; the rest give no estimate"]
        if is_accepted.any():
            relative_errors = self.relative_errors[is_accepted]
            lines += [
                f"Accepted estimates: {np.mean(relative_errors <= RANGE_TOLERANCE):.1%} "
                f"within {RANGE_TOLERANCE:.0%}, mean error {relative_errors.mean():.1%}",
                f"Intervals: median ±{np.median((high_m / range_m)[is_accepted]) - 1:.1%}, "
                f"and {self.coverage:.1%} contain the true range",
            ]
        lines.append(
            f"{title}: {self.accuracy:.1%} of {len(is_accepted)} windows "
            f"within {RANGE_TOLERANCE:.0%}, "
            f"mean error {self.relative_errors.mean():.1%}, including rejected windows"
        )
        return "\n".join(lines)


def get_true_ranges_m(examples: ExampleSet) -> Doubles:
    """Return the labelled range of each row, shape (rows,)."""
    ranges_m: Doubles = np.array([clip.value for clip in examples.clips], float)[
        examples.clip_indices
    ]
    return ranges_m


def evaluate_ranger(
    model_path: Path,
    data_path: Path,
    config: Config | None = None,
    progress: ProgressCallback = ignore_progress,
) -> RangeScores:
    """Evaluate a model file on a CSV of `file,range_m`."""
    ranger = Ranger.load(model_path)
    clips = read_regression_clips(data_path, "range_m")
    channels = get_input_channels(config, "range")
    examples = extract_test_examples(
        clips,
        model_path,
        ranger.features,
        ranger.training_fingerprints,
        channels,
        progress,
        select_first_audible_channel,
    )
    return RangeScores(get_true_ranges_m(examples), ranger.predict_ranges(examples.features))
