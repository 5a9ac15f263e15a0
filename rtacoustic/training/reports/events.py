"""Text summaries and HTML reports of event-level metrics, for `evaluate` and `train detector`."""

from pathlib import Path
from typing import Any

import numpy as np

from rtacoustic.training.detector import DetectorTrainingResult
from rtacoustic.training.evaluation.events import MIN_OVERLAP, EventEvaluation, EventMetrics
lazy from rtacoustic.training.reports.html import (
    BLUE,
    ORANGE,
    render_learning_curve,
    render_plot,
    render_section,
    render_table,
    write_page,
)

CLIP_METRICS_NOTE = (
    "The figures below are for clips cut at the labelled times, and do not predict `analyze`. "
    "For one event for each call, use `train detector`"
)

_LISTED_ERROR_COUNT = 20
_TABLE_THRESHOLDS = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
_METRIC_HEADINGS = ("Calls", "Events", "Precision", "Recall", "F1", "False events an hour")


def _format_cells(metrics: EventMetrics) -> list[str]:
    """Return one text for each of `_METRIC_HEADINGS`."""
    return [
        str(metrics.call_count),
        str(metrics.event_count),
        *(
            "n/a" if value is None else f"{value:.3f}"
            for value in (metrics.precision, metrics.recall)
        ),
        f"{metrics.f1:.3f}",
        f"{metrics.false_events_per_hour:.1f}",
    ]


def _format_metrics(metrics: EventMetrics) -> str:
    calls, events, precision, recall, f1, false_rate = _format_cells(metrics)
    return (
        f"F1 {f1}, precision {precision}, recall {recall}, {false_rate} false events an hour "
        f"({events} events for {calls} calls)"
    )


def format_event_summary(
    evaluation: EventEvaluation, title: str = "Events", *, by_class: bool = True
) -> str:
    """Return the metrics as text; the last line pools all classes."""
    totals = evaluation.compute_metrics()
    lines = [
        f"Annotated: {totals.annotated_s / 60:.1f} min in {len(evaluation.recordings)} "
        "recording(s). An event is correct if it has a call's label, and an intersection over "
        f"union above {MIN_OVERLAP} with it"
    ]
    if evaluation.other_labels:
        labels = ", ".join(evaluation.other_labels)
        lines.append(f"Counted as background, since the model lacks them: {labels}")
    if by_class and len(evaluation.labels) > 1:
        lines += [
            f"  {label}: {_format_metrics(evaluation.compute_metrics(label))}"
            for label in evaluation.labels
        ]
    return "\n".join([*lines, f"{title}: {_format_metrics(totals)}"])


def format_detector_summary(training: DetectorTrainingResult, *, by_class: bool = True) -> str:
    """Return the model description as text; the last line has the held-out event metrics."""
    detector, layout = training.detector, training.detector.layout
    sizes = detector.network.layout.sizes
    fold_source = (
        "whole recordings"
        if training.is_validated_by_recording
        else "time spans of the same recordings, so expect a lower score on new ones"
    )
    lines = [
        f"Classes: {', '.join(detector.labels)}",
        f"Model: {layout.rate_hz} Hz, a frame every {1000 * layout.hop_s:.3g} ms, context from "
        f"{layout.past_frame_count * layout.hop_s:.3g} s before it to "
        f"{layout.future_frame_count * layout.hop_s:.3g} s after it, "
        f"a network of {sizes[0]} inputs and {'+'.join(map(str, sizes[1:-1]))} hidden units",
        f"Decoding: min_confidence {detector.classes[0].min_confidence:g}; "
        f"a call is reported within {detector.max_latency_s:.2f} s",
        f"Cross-validation: {len(training.learning_curves)} folds of {fold_source}",
        format_event_summary(training.evaluation, "Held-out events", by_class=by_class),
    ]
    return "\n".join(lines)


def write_event_report(path: Path, title: str, evaluation: EventEvaluation) -> None:
    summary = format_event_summary(evaluation, by_class=False)
    write_page(path, title, summary, render_event_sections(evaluation))


def write_detector_report(path: Path, title: str, training: DetectorTrainingResult) -> None:
    sections = render_event_sections(training.evaluation)
    sections.append(render_learning_curve(training.learning_curves))
    write_page(path, title, format_detector_summary(training, by_class=False), sections)


def render_event_sections(evaluation: EventEvaluation) -> list[str]:
    """Return the sections for the classes, the threshold curve and the errors."""
    class_rows = [
        [label, *_format_cells(evaluation.compute_metrics(label))] for label in evaluation.labels
    ]
    false_events = sorted(
        (scored for scored in evaluation.events if not scored.call),
        key=lambda scored: -scored.event.confidence,
    )
    false_rows = [
        [
            path.name,
            f"{event.start_s:.3f}",
            f"{event.end_s:.3f}",
            event.label,
            f"{event.confidence:.3f}",
        ]
        for path, event, _ in false_events[:_LISTED_ERROR_COUNT]
    ]
    missed_calls = evaluation.find_missed_calls()
    missed_rows = [
        [path.name, f"{call.start_s:.3f}", f"{call.end_s:.3f}", call.label]
        for path, call in missed_calls[:_LISTED_ERROR_COUNT]
    ]
    error_headings = ["Recording", "Start (s)", "End (s)", "Label"]
    sections = [
        render_section(
            "Events by class",
            "With the thresholds in use.",
            render_table(["Class", *_METRIC_HEADINGS], class_rows),
        ),
        _render_threshold_curve(evaluation),
    ]
    if false_rows:
        note = f"The most confident of {len(false_events)}. Some may be calls that lack a label."
        body = render_table([*error_headings, "Confidence"], false_rows)
        sections.append(render_section("False events", note, body))
    if missed_rows:
        note = f"The first {len(missed_rows)} of {len(missed_calls)}."
        sections.append(
            render_section("Missed calls", note, render_table(error_headings, missed_rows))
        )
    return sections


def _render_threshold_curve(evaluation: EventEvaluation) -> str:
    thresholds = np.linspace(0, 1, 401)
    curve = evaluation.compute_threshold_curve(thresholds)

    def draw_axes(axes: Any) -> None:
        for name, colour in (("precision", BLUE), ("recall", ORANGE), ("f1", "black")):
            values = np.array([getattr(metrics, name) for metrics in curve], float)
            axes.plot(thresholds, values, color=colour, label=name.capitalize())
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)

    table_curve = evaluation.compute_threshold_curve(_TABLE_THRESHOLDS)
    rows = [
        [threshold, *_format_cells(metrics)[1:]]
        for threshold, metrics in zip(_TABLE_THRESHOLDS, table_curve, strict=True)
    ]
    body = render_plot(draw_axes, "min_confidence", "score")
    body += render_table(["min_confidence", *_METRIC_HEADINGS[1:]], rows)
    note = (
        "All classes, with one threshold. Set it with event.min_confidence in the configuration, "
        "or with analyze --min-confidence."
    )
    return render_section("Threshold curve", note, body)
