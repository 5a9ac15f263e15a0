"""Text summaries of training and evaluation metrics."""

lazy from scipy.stats import binomtest

from rtacoustic.training.classifier import ClassifierTrainingResult
from rtacoustic.training.datasets.splits import get_predefined_folds
from rtacoustic.training.evaluation.classifier import UNSEEN_CLASS, ClassifierEvaluation
from rtacoustic.training.event_labels import EventRates
from rtacoustic.training.fitting import format_selection_summary


def format_training_summary(training: ClassifierTrainingResult) -> str:
    """Return the model description as text; the last line has the held-out accuracy."""
    classifier, evaluation = training.classifier, training.evaluation
    layout, feature_names = classifier.scorer.network.layout, classifier.features.names
    hidden_sizes = "+".join(map(str, layout.sizes[1:-1]))
    lines = [
        f"Classes: {', '.join(classifier.labels)}",
        f"Model: {classifier.rate_hz} Hz, {classifier.length / classifier.rate_hz:g} s windows, "
        f"{len(feature_names)} {classifier.feature_set} features, "
        f"a network of {layout.sizes[0]} inputs and {hidden_sizes} hidden units",
    ]
    if training.options.select:
        lines.append(
            format_selection_summary(
                training.options.select, feature_names, classifier.scorer.columns
            )
        )
    if evaluation is None:
        lines.append(
            "No held-out accuracy: a recording or a group is never split, so each class needs "
            "at least two. Record more, on another day or at another site."
        )
        return "\n".join(lines)
    scored_labels = {clip.label for clip in evaluation.scored_clips}
    if unscored_labels := [label for label in classifier.labels if label not in scored_labels]:
        lines.append(
            f"Trained but not scored (needs a second recording): {', '.join(unscored_labels)}"
        )
    fold_source = (
        "from the fold column" if get_predefined_folds(training.examples) else "of whole recordings"
    )
    lines.append(f"Cross-validation: {training.fold_count} folds {fold_source}")
    return "\n".join([*lines, format_evaluation_summary(evaluation, "Held-out accuracy")])


def _format_event_rates(rates: EventRates) -> str:
    parts = []
    if rates.event_count:
        parts.append(
            f"{rates.correct_count / rates.event_count:.1%} of {rates.event_count} keep the "
            f"correct label, and {rates.wrong_count / rates.event_count:.1%} get a wrong one"
        )
    if rates.other_count:
        parts.append(
            f"{rates.false_count / rates.other_count:.1%} of {rates.other_count} other sounds "
            "get a false label"
        )
    return "; ".join(parts)


def format_evaluation_summary(evaluation: ClassifierEvaluation, title: str = "Accuracy") -> str:
    """Return the metrics with rejection as text; the last line has the accuracy without it."""
    lines = []
    is_unseen = evaluation.windows.true_classes == UNSEEN_CLASS
    if is_unseen.any():
        clip_classes = zip(evaluation.scored_clips, evaluation.clips.true_classes, strict=True)
        labels = sorted(
            {clip.label for clip, true_class in clip_classes if true_class == UNSEEN_CLASS}
        )
        lines.append(
            f"Classes that the model lacks ({', '.join(labels)}): "
            f"{evaluation.windows.is_unknown[is_unseen].mean():.1%} of their windows are unknown"
        )
    for name, rates in (
        ("Events", evaluation.events),
        ("Events in noise at 0 to 20 dB SNR", evaluation.noisy_events),
    ):
        if rates:
            lines.append(f"{name}: {_format_event_rates(rates)}")
    if is_unseen.all():
        return "\n".join(
            [*lines, f"No accuracy: the model has only {', '.join(evaluation.labels)}"]
        )
    clips, windows = (
        evaluation.clips.filter_known_classes(),
        evaluation.windows.filter_known_classes(),
    )
    is_accepted = ~windows.is_unknown
    low, high = binomtest(int(clips.is_correct.sum()), len(clips.true_classes)).proportion_ci(
        method="wilson"
    )
    lines += [
        f"Calibration error: {windows.compute_calibration_error():.1%}",
        f"With rejection: {is_accepted.mean():.1%} of windows keep a label"
        + (
            f", and {windows.is_correct[is_accepted].mean():.1%} of those are correct"
            if is_accepted.any()
            else ""
        )
        + f"; {(clips.is_correct & ~clips.is_unknown).mean():.1%} of clips are correct, counting "
        "unknown as incorrect",
        f"{title}: {evaluation.accuracy:.1%} of {len(clips.true_classes)} clips "
        f"(95% interval {100 * low:.0f} to {100 * high:.0f}), "
        f"{windows.is_correct.mean():.1%} of {len(windows.true_classes)} windows, "
        "without rejection",
    ]
    return "\n".join(lines)
