"""`rtacoustic train detector`."""

from pathlib import Path

from rtacoustic.cli._progress import show_progress
from rtacoustic.cli.train.options import get_single_path, make_training_command
from rtacoustic.training.options import TrainOptions
lazy from rtacoustic.training.detector import train_detector
lazy from rtacoustic.training.reports.events import format_detector_summary, write_detector_report


def _train_and_save_detector(
    data_paths: list[Path], model_path: Path, options: TrainOptions, report_path: Path | None
) -> None:
    """Train a detector that gives one event for each call, and print its held-out event F1.

    DATA is a directory of recordings with Audacity or Raven label files beside them, or a CSV of
    file,label,start_s,end_s. Unlabelled time is background: if only part of a recording is
    labelled, cover that part with the label 'annotated'.
    """
    with show_progress() as progress:
        training = train_detector(get_single_path(data_paths), options, progress)
    training.detector.save(model_path)
    if report_path:
        write_detector_report(report_path, model_path.name, training)
    print(f"Wrote {model_path}" + (f" and {report_path}" if report_path else ""))
    print(format_detector_summary(training))


run_detector_training = make_training_command(
    _train_and_save_detector,
    default_optimizer="rprop",
    excluded_options={"window_s", "features", "augment", "select", "select_count", "balance"},
)
