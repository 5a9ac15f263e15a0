"""`rtacoustic evaluate`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._progress import show_progress
from rtacoustic.cli.train.options import ChannelConfigOption, ReportOption
from rtacoustic.config import Config
from rtacoustic.errors import InputError
from rtacoustic.files.output_names import check_output_path
lazy from rtacoustic.config import load_config
lazy from rtacoustic.files.labels import read_labelled_clips
lazy from rtacoustic.neural.model_file import read_model_kind
lazy from rtacoustic.training.evaluation.classifier import evaluate_classifier
lazy from rtacoustic.training.evaluation.events import evaluate_events
lazy from rtacoustic.training.evaluation.locator import evaluate_locator, format_fix_summary
lazy from rtacoustic.training.evaluation.ranger import evaluate_ranger
lazy from rtacoustic.training.reports.classifier import write_evaluation_report, write_fix_report
lazy from rtacoustic.training.reports.events import (
    CLIP_METRICS_NOTE,
    format_event_summary,
    write_event_report,
)
lazy from rtacoustic.training.reports.ranger import write_range_report
lazy from rtacoustic.training.reports.summary import format_evaluation_summary

logger = logging.getLogger(__name__)


def evaluate_model(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="Model file from `train`.")],
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="Labelled recordings, as for `train`.")
    ],
    report: ReportOption = None,
    config_path: ChannelConfigOption = None,
) -> None:
    """Evaluate a model on labelled test recordings.

    Recordings annotated with time spans give event precision, recall, F1 and false events an
    hour, from the pipeline of `analyze` with the settings of -c.

    A locator requires -c, and a CSV of file,x_m,y_m[,z_m].
    """
    if report:
        check_output_path(report, "report", [model, data, config_path])
    run_evaluation = {
        "classifier": _evaluate_classifier,
        "detector": _evaluate_detector,
        "ranger": _evaluate_ranger,
        "locator": _evaluate_locator,
    }[read_model_kind(model)]
    run_evaluation(model, data, load_config(config_path) if config_path else None, report)


def _evaluate_classifier(
    model_path: Path, data_path: Path, config: Config | None, report_path: Path | None
) -> None:
    with show_progress() as progress:
        evaluation = evaluate_classifier(model_path, data_path, config, progress)
        events = None
        if any(clip.end_s is not None for clip in read_labelled_clips(data_path)):
            try:
                events = evaluate_events(
                    model_path, data_path, config, progress, with_curve=report_path is not None
                )
            except InputError as error:  # such as a point label, which is valid for a clip
                logger.warning("no event metrics: %s", error)
    if events:
        print(format_event_summary(events))
        print(CLIP_METRICS_NOTE)
    print(format_evaluation_summary(evaluation))
    if report_path:
        title = f"{model_path.name} on {data_path.name}"
        write_evaluation_report(report_path, title, evaluation, events)


def _evaluate_detector(
    model_path: Path, data_path: Path, config: Config | None, report_path: Path | None
) -> None:
    with show_progress() as progress:
        evaluation = evaluate_events(
            model_path, data_path, config, progress, with_curve=report_path is not None
        )
    print(format_event_summary(evaluation))
    if report_path:
        write_event_report(report_path, f"{model_path.name} on {data_path.name}", evaluation)


def _evaluate_ranger(
    model_path: Path, data_path: Path, config: Config | None, report_path: Path | None
) -> None:
    with show_progress() as progress:
        scores = evaluate_ranger(model_path, data_path, config, progress)
    print(scores.format_summary())
    if report_path:
        write_range_report(
            report_path, f"{model_path.name} on {data_path.name}", scores.format_summary(), scores
        )


def _evaluate_locator(
    model_path: Path, data_path: Path, config: Config | None, report_path: Path | None
) -> None:
    if config is None:
        raise InputError(f"{model_path} is a locator; add -c with the configuration of its array")
    with show_progress() as progress:
        scores = evaluate_locator(model_path, data_path, config, progress)
    print(format_fix_summary(scores))
    if report_path:
        write_fix_report(report_path, f"{model_path.name} on {data_path.name}", scores)
