"""Event labels in training: the event head, and its calibration on held-out events."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logit
lazy from sklearn.linear_model import LogisticRegression

from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.messages.what import BACKGROUND
from rtacoustic.neural.arrays import iter_blocks
from rtacoustic.neural.fit import fit_classifier
from rtacoustic.neural.layers import Network
from rtacoustic.neural.options import FitOptions
from rtacoustic.recognize.classifier import Calibration, ClassScorer
from rtacoustic.recognize.event_scorer import (
    DEFAULT_MIN_POSTERIOR,
    EventCalibration,
    EventScorer,
    find_best_foreground_class,
)
from rtacoustic.training.augmentation.event_examples import EventExamples
from rtacoustic.training.confidence import ScorerRows
from rtacoustic.training.datasets.examples import ExampleSet
from rtacoustic.training.fitting import TrainingTask

_MIN_EPOCH_COUNT, _MIN_STEP_COUNT, _BATCH_SIZE = 8, 300, 256
_EVENT_OUTLIER_WEIGHT = 0.3  # the total; the classes total 1
_REJECTION_RATE, _MAX_CLASS_REJECTION_RATE = 0.07, 0.25  # of held-out events in noise
# Below the lower limit, false labels rise steeply. The upper one leaves a margin for another site.
_MIN_POSTERIOR_RANGE = (0.38, 0.6)


class ScoredEvents(NamedTuple):
    """Each event's true class index (negative for none) and mean posterior (events, outputs)."""

    true_classes: Ints
    posteriors: Doubles


class EventRates(NamedTuple):
    """The outcome of the events of foreground classes, and of all other events."""

    event_count: int
    correct_count: int
    wrong_count: int  # with another foreground label
    other_count: int
    false_count: int  # other events that get a foreground label


def fit_event_head(
    scorer: ClassScorer,
    task: TrainingTask,
    rows: Ints,
    events: EventExamples,
    event_rows: Ints,
    clip_classes: Ints,
    seed: int,
) -> Network:
    """Fit a small network on the hidden layer of `scorer`, to `task`'s `rows` and `event_rows`."""
    output_count = task.targets.shape[1]
    is_outlier = events.is_outlier[event_rows] > 0
    event_classes = np.where(
        is_outlier, output_count - 1, clip_classes[events.clip_indices[event_rows]]
    )
    row_classes = np.append(task.selection_targets[rows], event_classes)
    # Event rows take the mean weight of their class, whose total stays as it was.
    totals = np.bincount(task.selection_targets[rows], task.weights[rows], output_count)
    counts = np.bincount(task.selection_targets[rows], minlength=output_count)
    weights = np.append(task.weights[rows], (totals / np.maximum(counts, 1))[event_classes])
    weights[len(rows) :][is_outlier] = 0
    weights *= (totals / (np.bincount(row_classes, weights, output_count) + 1e-30))[row_classes]
    weights[len(rows) :][is_outlier] = (
        _EVENT_OUTLIER_WEIGHT * totals[:-2].sum() / max(int(is_outlier.sum()), 1)
    )
    hidden = np.vstack(
        [
            scorer.network.forward(features[indices[block]][:, scorer.columns])[1]
            for features, indices in ((task.features, rows), (events.features, event_rows))
            for block in iter_blocks(len(indices))
        ]
    )
    options = FitOptions(
        hidden=(128,),
        activation="relu",
        optimizer="adam",
        learning_rate=3e-3,
        batch_size=_BATCH_SIZE,
        epochs=max(
            _MIN_EPOCH_COUNT, _MIN_STEP_COUNT * _BATCH_SIZE // max(len(hidden), _BATCH_SIZE)
        ),
        l2=1e-3,
        dropout=0.2,
        input_dropout=0.1 if hidden.shape[1] > 100 else 0.0,
        mixup=0.4,
        seed=seed,
    )
    targets = np.vstack([task.targets[rows], np.eye(output_count, dtype=np.float32)[event_classes]])
    return fit_classifier(hidden, targets, options, sample_weights=weights)[0]


def score_events(
    scorer: ClassScorer,
    calibration: Calibration,
    features: Floats,
    level_db: Doubles,
    event_indices: Ints,
    true_classes: Ints,
) -> ScoredEvents:
    """Average the posterior over each event's rows, weighted by amplitude as in the event stage."""
    posteriors = np.vstack(
        [
            scorer.compute_event_posteriors(scorer(features[block]), calibration, level_db[block])
            for block in iter_blocks(len(features))
        ]
    )
    _, first_rows, indices = np.unique(event_indices, return_index=True, return_inverse=True)
    weights = 10 ** (level_db / 20)
    sums = np.array([np.bincount(indices, weights * column) for column in posteriors.T])
    return ScoredEvents(true_classes[first_rows], (sums / np.bincount(indices, weights)).T)


def score_noisy_events(
    events: EventExamples,
    examples: ExampleSet,
    clip_classes: Ints,
    parts: Sequence[ScorerRows],
    calibration: Calibration,
) -> ScoredEvents | None:
    """Score the `events` made from each part's clips with its scorer; None if there are none."""
    true_classes = np.where(events.is_outlier, -1, clip_classes[events.clip_indices])
    scored_parts = [
        score_events(
            scorer,
            calibration,
            events.features[mask],
            events.level_db[mask],
            events.event_indices[mask],
            true_classes[mask],
        )
        for scorer, rows in parts
        if (mask := np.isin(events.clip_indices, examples.clip_indices[rows])).any()
    ]
    return concatenate_events(scored_parts) if scored_parts else None


def concatenate_events(parts: Sequence[ScoredEvents]) -> ScoredEvents:
    return ScoredEvents(*map(np.concatenate, zip(*parts, strict=True)))


def calibrate_events(labels: tuple[str, ...], events: ScoredEvents) -> EventCalibration:
    """Choose thresholds and fit Platt scaling (Platt, 1999) on held-out `events`.

    All classes share one threshold, which minimises false labels at a given recall, except a class
    that would lose more than `_MAX_CLASS_REJECTION_RATE` of its events to it.
    """
    predicted = np.array([find_best_foreground_class(labels, row) for row in events.posteriors])
    posteriors = events.posteriors[np.arange(len(predicted)), predicted]
    is_correct = predicted == events.true_classes
    if not is_correct.any():
        return EventCalibration((DEFAULT_MIN_POSTERIOR,) * len(labels))
    thresholds = np.full(len(labels), np.quantile(posteriors[is_correct], _REJECTION_RATE))
    for class_index in np.unique(predicted[is_correct]):
        class_posteriors = posteriors[is_correct & (predicted == class_index)]
        class_threshold = np.quantile(class_posteriors, _MAX_CLASS_REJECTION_RATE)
        thresholds[class_index] = min(thresholds[class_index], class_threshold)
    min_posteriors = tuple(thresholds.clip(*_MIN_POSTERIOR_RANGE).tolist())
    if is_correct.all():
        return EventCalibration(min_posteriors)
    log_odds = logit(posteriors.clip(1e-3, 1 - 1e-3))
    regression = LogisticRegression().fit(log_odds[:, None], is_correct)
    slope, intercept = float(regression.coef_[0, 0]), float(regression.intercept_[0])
    return EventCalibration(min_posteriors, *((slope, intercept) if slope > 0 else ()))


def count_event_outcomes(scorer: EventScorer, events: ScoredEvents) -> EventRates:
    """Label `events` with the model's own thresholds, as the event stage does."""
    results = map(scorer.score_event, events.posteriors)
    predicted = np.array(
        [
            scorer.labels.index(label)
            if label != BACKGROUND and confidence >= scorer.get_min_confidence(label)
            else -1
            for label, confidence in results
        ]
    )
    is_target = np.array([k >= 0 and scorer.labels[k] != BACKGROUND for k in events.true_classes])
    is_labelled, is_correct = predicted >= 0, predicted == events.true_classes
    masks = (is_target, is_target & is_correct, is_target & is_labelled & ~is_correct)
    return EventRates(*(int(mask.sum()) for mask in (*masks, ~is_target, ~is_target & is_labelled)))
