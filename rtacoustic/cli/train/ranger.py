"""`rtacoustic train ranger`."""

import logging
from pathlib import Path

from rtacoustic.cli._progress import show_progress
from rtacoustic.cli.train.options import get_single_path, make_training_command
from rtacoustic.training.options import TrainOptions
lazy from rtacoustic.training.ranger import train_ranger
lazy from rtacoustic.training.reports.html import render_learning_curve
lazy from rtacoustic.training.reports.ranger import write_range_report

_MIN_ACCURACY = 0.8

logger = logging.getLogger(__name__)


def _train_and_save_ranger(
    data_paths: list[Path], model_path: Path, options: TrainOptions, report_path: Path | None
) -> None:
    """Train a single-hydrophone range estimator, and print its held-out accuracy.

    DATA is a CSV of file,range_m with optional group, fold, start_s and end_s, or a directory that
    contains one as labels.csv. The model is specific to the site and sensor depth of the
    recordings.
    """
    with show_progress() as progress:
        training = train_ranger(get_single_path(data_paths), options, progress)
    training.ranger.save(model_path)
    if report_path:
        curve_section = render_learning_curve(training.learning_curves)
        write_range_report(
            report_path,
            model_path.name,
            training.format_summary(),
            training.scores,
            [curve_section],
        )
    if training.scores.accuracy < _MIN_ACCURACY:
        logger.warning(
            "this ranger is often wrong on held-out recordings; it needs several hundred "
            "recordings of broadband sources, from one site and spread over the ranges"
        )
    print(f"Wrote {model_path}" + (f" and {report_path}" if report_path else ""))
    print(training.format_summary())


run_ranger_training = make_training_command(
    _train_and_save_ranger, "fringes (the default), timbre, mfcc or rich."
)
