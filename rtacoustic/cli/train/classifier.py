"""`rtacoustic train classifier`."""

from pathlib import Path

from rtacoustic.cli._progress import show_progress
from rtacoustic.cli.train.options import make_training_command
from rtacoustic.training.options import TrainOptions
lazy from rtacoustic.training.classifier import train_classifier
lazy from rtacoustic.training.reports.classifier import write_training_report
lazy from rtacoustic.training.reports.events import CLIP_METRICS_NOTE
lazy from rtacoustic.training.reports.summary import format_training_summary


def _train_and_save_classifier(
    data_paths: list[Path], model_path: Path, options: TrainOptions, report_path: Path | None
) -> None:
    """Train a sound classifier, and print its accuracy on held-out recordings.

    DATA is a directory with one subdirectory per class; a CSV of file,label with optional group,
    fold, start_s and end_s; or recordings with Raven or Audacity label files beside them.
    Several are merged, such as the original data and the output of `events --training`.
    """
    with show_progress() as progress:
        training = train_classifier(data_paths, options, progress)
    training.classifier.save(model_path)
    if report_path:
        write_training_report(report_path, model_path.name, training)
    print(f"Wrote {model_path}" + (f" and {report_path}" if report_path else ""))
    if any(clip.end_s is not None for clip in training.examples.clips):
        print(f"{CLIP_METRICS_NOTE}. `evaluate` scores either model's events.")
    print(format_training_summary(training))


run_classifier_training = make_training_command(
    _train_and_save_classifier, "rich (the default), mfcc (30 means) or timbre."
)
