"""HTML reports for classifiers and locators."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from rtacoustic.training.classifier import ClassifierTrainingResult
from rtacoustic.training.evaluation.classifier import UNSEEN_CLASS, ClassifierEvaluation
from rtacoustic.training.evaluation.events import EventEvaluation
from rtacoustic.training.evaluation.locator import RecordingFixErrors, format_fix_summary
from rtacoustic.training.reports.events import (
    CLIP_METRICS_NOTE,
    format_event_summary,
    render_event_sections,
)
from rtacoustic.training.reports.html import (
    BLUE,
    ORANGE,
    ShadedCell,
    render_learning_curve,
    render_plot,
    render_section,
    render_table,
    write_page,
)
from rtacoustic.training.reports.summary import format_evaluation_summary, format_training_summary

_WORST_CLIP_COUNT, _TOP_FEATURE_COUNT = 15, 20


def write_training_report(path: Path, title: str, training: ClassifierTrainingResult) -> None:
    """Write the held-out metrics, the learning curves and the feature ranking to `path`."""
    sections = _render_metric_sections(training.evaluation) if training.evaluation else []
    sections += [render_learning_curve(training.learning_curves), _render_feature_ranking(training)]
    write_page(path, title, format_training_summary(training), sections)


def write_evaluation_report(
    path: Path, title: str, evaluation: ClassifierEvaluation, events: EventEvaluation | None = None
) -> None:
    """Write the evaluation summary and metrics to `path`, after those of `events`."""
    sections = (
        _render_metric_sections(evaluation)
        if len(evaluation.clips.filter_known_classes().true_classes)
        else []
    )
    summary = format_evaluation_summary(evaluation)
    if events:
        summary = "\n".join(
            [format_event_summary(events, by_class=False), CLIP_METRICS_NOTE, summary]
        )
        sections = render_event_sections(events) + sections
    write_page(path, title, summary, sections)


def write_fix_report(path: Path, title: str, scores: list[RecordingFixErrors]) -> None:
    """Write each recording's fix count and median position error to `path`."""
    rows = [
        [
            name,
            len(errors_m),
            *(f"{np.median(m):.3f}" if len(m) else "–" for m in (errors_m, error_bounds_m)),
        ]
        for name, errors_m, error_bounds_m in scores
    ]
    body = render_table(["Recording", "Fixes", "Error (m)", "Error bar (m)"], rows)
    write_page(
        path,
        title,
        format_fix_summary(scores),
        [render_section("Positions", "Medians of the fixes.", body)],
    )


def _render_metric_sections(evaluation: ClassifierEvaluation) -> list[str]:
    return [
        render(evaluation)
        for render in (
            _render_confusion_matrix,
            _render_precision_recall,
            _render_worst_clips,
            _render_reliability_diagram,
        )
    ]


def _render_confusion_matrix(evaluation: ClassifierEvaluation) -> str:
    rows = []
    for true_class, (label, counts) in enumerate(
        zip(evaluation.labels, evaluation.compute_confusion_matrix(), strict=True)
    ):
        intensities = np.sqrt(counts / max(counts.sum(), 1))
        cells = [
            ShadedCell(
                str(count or ""),
                BLUE if predicted == true_class else ORANGE,
                intensities[predicted],
            )
            for predicted, count in enumerate(counts)
        ]
        rows.append([label, *cells])
    note = "Clip counts. Rows are true classes and columns are predicted classes."
    return render_section(
        "Confusion matrix", note, render_table(["", *evaluation.labels], rows, grid=True)
    )


def _render_precision_recall(evaluation: ClassifierEvaluation) -> str:
    counts, windows = evaluation.compute_confusion_matrix(), evaluation.windows
    rows = []
    for class_index, label in enumerate(evaluation.labels):
        correct_count, is_unknown = (
            counts[class_index, class_index],
            windows.is_unknown[windows.true_classes == class_index],
        )
        precision, recall = (
            _format_ratio(correct_count, int(counts[:, class_index].sum())),
            _format_ratio(correct_count, counts[class_index].sum()),
        )
        rows.append(
            [
                label,
                counts[class_index].sum(),
                precision,
                recall,
                _format_ratio(is_unknown.sum(), len(is_unknown)),
            ]
        )
    note = (
        "Precision is the fraction of a label's predictions that are correct; recall is the "
        "fraction of a class's clips that are predicted correctly. Both are without rejection."
    )
    headings = ["Class", "Clips", "Precision", "Recall", "Windows unknown"]
    return render_section("Precision and recall", note, render_table(headings, rows))


def _render_worst_clips(evaluation: ClassifierEvaluation) -> str:
    true_classes, probabilities, is_unknown = evaluation.clips
    true_probabilities = probabilities[np.arange(len(true_classes)), true_classes]
    common_directory = os.path.commonpath(
        [clip.path.absolute().parent for clip in evaluation.scored_clips]
    )
    rows = []
    for index in [i for i in true_probabilities.argsort() if true_classes[i] != UNSEEN_CLASS][
        :_WORST_CLIP_COUNT
    ]:
        clip, predicted = evaluation.scored_clips[index], probabilities[index].argmax()
        name = str(clip.path.absolute().relative_to(common_directory))
        rows.append(
            [
                name + (f" at {clip.start_s:.2f} s" if clip.start_s else ""),
                f"{clip.label} ({true_probabilities[index]:.0%})",
                f"{evaluation.labels[predicted]} ({probabilities[index, predicted]:.0%})",
                "yes" if is_unknown[index] else "",
            ]
        )
    note = "Clips with the lowest probability for their label. Check them for labelling errors."
    return render_section(
        "Worst clips", note, render_table(["Clip", "Label", "Predicted", "Unknown"], rows)
    )


def _render_reliability_diagram(evaluation: ClassifierEvaluation) -> str:
    confidence, accuracy, bin_fractions = (
        evaluation.windows.filter_known_classes().compute_reliability()
    )

    def draw_axes(axes: Any) -> None:
        axes.plot([0, 1], [0, 1], color="#aab", linestyle="--", label="ideal")
        axes.scatter(confidence, accuracy, s=15 + 400 * bin_fractions, color=BLUE, clip_on=False)

    note = "Windows binned by confidence; marker size increases with the window count."
    return render_section("Calibration", note, render_plot(draw_axes, "confidence", "accuracy"))


def _render_feature_ranking(training: ClassifierTrainingResult) -> str:
    names, method = training.classifier.features.names, training.options.select
    eta_squared = _compute_eta_squared(training)
    if method:
        ranking = training.classifier.scorer.columns
        note = f"The {len(ranking)} of {len(names)} features selected by {method}, best first."
    else:
        ranking = np.argsort(-eta_squared)[:_TOP_FEATURE_COUNT]
        note = f"All {len(names)} features are used. These best separate the classes individually."
    rows = [
        [rank, names[column], ShadedCell(f"{eta_squared[column]:.0%}", BLUE, eta_squared[column])]
        for rank, column in enumerate(ranking, start=1)
    ]
    headings = ["Rank", "Feature", "Variance due to class"]
    return render_section("Feature ranking", note, render_table(headings, rows))


def _compute_eta_squared(training: ClassifierTrainingResult) -> np.ndarray[Any, Any]:
    """Return each feature's ratio of between-class variance to total variance."""
    is_original = training.examples.is_original
    features, true_classes = (
        training.examples.features[is_original],
        training.true_classes[is_original],
    )
    within_variance = sum(
        np.var(features[true_classes == k], axis=0) * np.mean(true_classes == k)
        for k in set(true_classes)
    )
    total_variance = features.var(axis=0)
    eta_squared: np.ndarray[Any, Any] = (total_variance - within_variance) / (total_variance + 1e-9)
    return eta_squared


def _format_ratio(count: int, total_count: int) -> str:
    return f"{count / total_count:.0%}" if total_count else "–"
