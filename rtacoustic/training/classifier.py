"""Classifier training: one fit on all rows, and one per fold for calibration and evaluation."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rtacoustic.dsp.jit import Doubles, Ints
from rtacoustic.errors import InputError
from rtacoustic.features.base import WindowFeatures
from rtacoustic.features.model_input import compute_window_length
from rtacoustic.features.registry import create_feature_set
from rtacoustic.files.labels import Clip, read_merged_clips
from rtacoustic.messages.what import UNKNOWN
from rtacoustic.neural.fit import EpochRecord, fit_classifier
from rtacoustic.neural.options import FitOptions
from rtacoustic.progress import ProgressCallback, ignore_progress
from rtacoustic.recognize.classifier import OUTLIER_OUTPUT_COUNT, Classifier, ClassScorer
from rtacoustic.recognize.event_scorer import DEFAULT_MIN_POSTERIOR, EventCalibration
from rtacoustic.recognize.open_set import OpenSetScorer
from rtacoustic.stage import WindowSpec
from rtacoustic.training.augmentation.augmenter import Augmenter
from rtacoustic.training.augmentation.event_examples import EventExamples, synthesize_event_examples
from rtacoustic.training.augmentation.outliers import OUTLIER_FAMILIES, compute_outlier_features
from rtacoustic.training.augmentation.pitch_classes import find_min_pitch_step
from rtacoustic.training.confidence import ScorerRows, calibrate_classifier
from rtacoustic.training.datasets.examples import (
    MAX_WINDOW_COUNT,
    ExampleSet,
    extract_examples,
    get_input_channels,
    get_min_rate_hz,
    open_recordings,
)
from rtacoustic.training.datasets.splits import Split, compute_row_groups, make_splits
from rtacoustic.training.datasets.windows import find_windows
from rtacoustic.training.evaluation.classifier import ClassifierEvaluation, score_clips_as_events
from rtacoustic.training.event_labels import (
    calibrate_events,
    count_event_outcomes,
    fit_event_head,
    score_noisy_events,
)
from rtacoustic.training.fitting import JobProgressCallback, TrainingTask, fit_rows, map_in_threads
from rtacoustic.training.options import TrainOptions

_DEFAULT_FEATURE_SET, _DEFAULT_WINDOW_S = "rich", 1.0
_DEFAULT_FIT_OPTIONS = FitOptions(
    hidden=(256,),
    activation="relu",
    optimizer="adam",
    learning_rate=3e-3,
    batch_size=256,
    l2=1e-3,
    dropout=0.2,
    input_dropout=0.2,
    mixup=0.4,
)
_MIN_EPOCH_COUNT, _MIN_STEP_COUNT = 13, 300
_FULL_BATCH_HIDDEN_SIZES, _FULL_BATCH_EPOCH_COUNT = (64,), 150
_REFERENCE_CLIP_COUNT = 400
_MIN_DROPOUT_FEATURE_COUNT = 100  # with fewer features, input dropout is disabled
_OUTLIER_COUNT_RANGE = (400, 4500)  # bounds on a quarter of the example row count
_OUTLIER_WEIGHTS = (0.12, 0.3)  # total weights of stationary noise and of other outliers
_EVENT_ROW_FRACTION = 0.4  # of the example row count
_MAX_CLASS_COUNT = 1000
_DEFAULT_OPTIONS = TrainOptions()

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ClassifierTrainingResult:
    """A trained classifier with its training data and cross-validation results."""

    classifier: Classifier
    evaluation: ClassifierEvaluation | None  # None if disabled or no rows could be held out
    examples: ExampleSet
    true_classes: Ints  # (rows,) class indices
    learning_curves: Sequence[Sequence[EpochRecord]]  # per fold, or of the final fit if no folds
    fold_count: int
    options: TrainOptions


def train_classifier(
    data: Path | list[Path],
    options: TrainOptions = _DEFAULT_OPTIONS,
    progress: ProgressCallback = ignore_progress,
) -> ClassifierTrainingResult:
    """Train on `data`: a directory of class directories, a CSV, or Raven or Audacity labels.

    A list of these is merged.
    """
    data_paths = data if isinstance(data, list) else [data]
    return train_on_clips(read_merged_clips([Path(path) for path in data_paths]), options, progress)


def train_on_clips(
    clips: Sequence[Clip],
    options: TrainOptions = _DEFAULT_OPTIONS,
    progress: ProgressCallback = ignore_progress,
) -> ClassifierTrainingResult:
    """Train a classifier on a list of labelled `clips`; see `train_classifier`."""
    clips = _skip_unknown_clips(clips)
    _collect_class_labels(clips)
    recordings = open_recordings(clips)
    rate_hz = options.rate_hz or get_min_rate_hz(recordings)
    length = compute_window_length(
        _DEFAULT_WINDOW_S if options.window_s is None else options.window_s, rate_hz
    )
    features = create_feature_set(options.features or _DEFAULT_FEATURE_SET, rate_hz, length)
    log.info("Training on %d clips at %d Hz", len(clips), rate_hz)
    channels, augmenter = get_input_channels(options.config, "classify"), None
    if options.augment != 0:
        pitch_step = find_min_pitch_step(
            clips, recordings, WindowSpec(rate_hz, length, length // 2), channels
        )
        augmenter = Augmenter(rate_hz, length, options.seed, pitch_step=pitch_step)
    # No local holds the examples, so their memory is freed once they are stacked with the outliers.
    return train_on_examples(
        extract_examples(
            clips,
            recordings,
            features,
            augmenter=augmenter,
            copy_count=options.augment,
            mix=True,
            channels=channels,
            seed=options.seed,
            progress=progress,
        ),
        features,
        options,
        progress,
        augmenter,
    )


def train_on_examples(
    examples: ExampleSet,
    features: WindowFeatures,
    options: TrainOptions = _DEFAULT_OPTIONS,
    progress: ProgressCallback = ignore_progress,
    augmenter: Augmenter | None = None,
) -> ClassifierTrainingResult:
    """Train a classifier on `examples` already extracted with `features`.

    With an `augmenter`, the clips are read again to train the event head.
    """
    labels = _collect_class_labels(
        [examples.clips[index] for index in np.unique(examples.clip_indices)]
    )
    class_by_label = {label: class_index for class_index, label in enumerate(labels)}
    clip_classes = np.array([class_by_label.get(clip.label, -1) for clip in examples.clips])
    true_classes = clip_classes[examples.clip_indices]
    task = _build_task(examples, clip_classes, features, options, progress)
    examples = replace(examples, features=task.features[: len(true_classes)])  # share memory
    outlier_rows = np.arange(len(true_classes), len(task.features))
    splits = _make_leak_free_splits(examples, true_classes, options.seed)
    events = augmenter and _synthesize_events(
        examples, splits, features, augmenter, options, progress
    )
    splits = splits if options.evaluate else splits[:1]
    full_split = Split("all", np.arange(len(true_classes)), np.arange(0))

    def fit_split(
        split: Split, report_progress: JobProgressCallback
    ) -> tuple[ClassScorer, list[EpochRecord]]:
        train_rows = np.append(split.train_rows, outlier_rows)
        columns, network, history = fit_rows(
            task, train_rows, options, split.held_out_rows, report_progress
        )
        rows = examples.filter_unmixed(split.train_rows)
        open_set_scorer = OpenSetScorer.fit(
            examples.features[rows], true_classes[rows], len(labels)
        )
        scorer = ClassScorer(columns, network, open_set_scorer)
        if events:
            event_rows = np.flatnonzero(np.isin(events.clip_indices, examples.clip_indices[rows]))
            head = fit_event_head(
                scorer, task, train_rows, events, event_rows, clip_classes, options.seed
            )
            scorer = replace(scorer, event_head=head)
        return scorer, history

    (scorer, history), *fold_results = map_in_threads(fit_split, [full_split, *splits], progress)
    held_out_parts = [
        ScorerRows(fold[0], split.held_out_rows)
        for fold, split in zip(fold_results, splits, strict=True)
    ]
    training_parts = [ScorerRows(scorer, examples.filter_unmixed(full_split.train_rows))]
    calibration = calibrate_classifier(
        examples, true_classes, held_out_parts or training_parts, is_held_out=bool(held_out_parts)
    )
    noisy_events = events and score_noisy_events(
        events, examples, clip_classes, held_out_parts, calibration
    )
    event_calibration = (
        calibrate_events(
            labels,
            noisy_events
            or score_clips_as_events(examples, true_classes, held_out_parts, calibration),
        )
        if held_out_parts
        else EventCalibration((DEFAULT_MIN_POSTERIOR,) * len(labels))
    )
    classifier = Classifier(
        labels,
        options.features or _DEFAULT_FEATURE_SET,
        features,
        scorer,
        calibration,
        examples.get_used_fingerprints(),
        event_calibration,
    )
    evaluation = None
    if held_out_parts and options.evaluate:
        evaluation = ClassifierEvaluation.from_scorers(
            labels, examples, true_classes, held_out_parts, calibration, classifier.event_scorer
        )
        if noisy_events:
            rates = count_event_outcomes(classifier.event_scorer, noisy_events)
            # Near outliers are easier to reject than real unheard sounds, so they are not reported.
            evaluation = replace(
                evaluation,
                noisy_events=rates._replace(other_count=0, false_count=0)
                if rates.event_count
                else None,
            )
    learning_curves = [history for _, history in fold_results] or [history]
    return ClassifierTrainingResult(
        classifier, evaluation, examples, true_classes, learning_curves, len(splits), options
    )


def _skip_unknown_clips(clips: Sequence[Clip]) -> list[Clip]:
    """Drop the clips labelled UNKNOWN, which in an export may be of any class."""
    known_clips = [clip for clip in clips if clip.label != UNKNOWN]
    if not known_clips:
        raise InputError(f"all clips are labelled '{UNKNOWN}'; give each the name of its class")
    if skipped_count := len(clips) - len(known_clips):
        log.warning(
            "skipped %d clip(s) labelled '%s'; relabel one as a class or 'background' to use it",
            *(skipped_count, UNKNOWN),
        )
    return known_clips


def _synthesize_events(
    examples: ExampleSet,
    splits: Sequence[Split],
    features: WindowFeatures,
    augmenter: Augmenter,
    options: TrainOptions,
    progress: ProgressCallback,
) -> EventExamples:
    clips = examples.clips
    clip_folds = np.full(len(clips), -1)
    for fold_index, split in enumerate(splits):
        clip_folds[examples.clip_indices[split.held_out_rows]] = fold_index
    clip_windows = find_windows(
        clips,
        open_recordings(clips),
        WindowSpec(features.rate_hz, features.length, features.length // 2),
        get_input_channels(options.config, "classify"),
        MAX_WINDOW_COUNT,
    )
    return synthesize_event_examples(
        {index: clips[index].label for index in np.unique(examples.clip_indices).tolist()},
        list(clip_windows),
        clip_folds,
        features,
        augmenter,
        row_count=round(_EVENT_ROW_FRACTION * len(examples.clip_indices)),
        seed=options.seed,
        progress=progress,
    )


def _collect_class_labels(clips: Sequence[Clip]) -> tuple[str, ...]:
    labels = tuple(sorted({clip.label for clip in clips}))
    if len(labels) < 2:
        raise InputError(
            f"all clips are labelled '{labels[0]}', and a classifier needs two classes or more; "
            "add recordings of everything else with the label 'background'"
        )
    if len(labels) > _MAX_CLASS_COUNT:
        raise InputError(
            f"there are {len(labels)} different labels, over the limit of {_MAX_CLASS_COUNT}; "
            "check that the label column names classes and not files"
        )
    return labels


def _build_task(
    examples: ExampleSet,
    clip_classes: Ints,
    features: WindowFeatures,
    options: TrainOptions,
    progress: ProgressCallback,
) -> TrainingTask:
    """Stack the example rows and the outlier rows. `clip_classes` has each clip's class index."""
    outlier_count = int(np.clip(len(examples.clip_indices) // 4, *_OUTLIER_COUNT_RANGE))
    family_indices = np.arange(outlier_count) % len(OUTLIER_FAMILIES)
    rows = np.vstack(
        [
            examples.features,
            compute_outlier_features(features, family_indices, options.seed, progress),
        ]
    )
    outlier_classes = clip_classes.max() + 1 + np.minimum(family_indices, 1)
    row_classes, interferer_classes = (
        np.append(clip_classes[indices], outlier_classes)
        for indices in (examples.clip_indices, examples.interferer_indices)
    )
    targets = np.eye(row_classes.max() + 1, dtype=np.float32)[row_classes]
    interferer_fractions = np.pad(examples.interferer_fractions, (0, outlier_count))
    targets[np.arange(len(rows)), row_classes] -= interferer_fractions
    targets[np.arange(len(rows)), interferer_classes] += interferer_fractions
    return TrainingTask(
        rows,
        np.pad(examples.is_original, (0, outlier_count)),
        _normalize_weights(
            np.append(examples.compute_row_weights(), np.ones(outlier_count)),
            row_classes,
            options.balance_classes,
        ),
        np.append(compute_row_groups(examples), np.full(outlier_count, -1)),
        row_classes,
        targets,
        fit_classifier,
        _choose_fit_options(len(rows), len(features.names), len(examples.clips), options),
    )


def _choose_fit_options(
    row_count: int, feature_count: int, clip_count: int, options: TrainOptions
) -> FitOptions:
    if feature_count < _MIN_DROPOUT_FEATURE_COUNT:
        defaults = replace(_DEFAULT_FIT_OPTIONS, input_dropout=0.0)
    else:  # many features and few clips would overfit, so increase the L2 penalty
        l2_factor = min(max(_REFERENCE_CLIP_COUNT / clip_count, 1), 10)
        defaults = replace(_DEFAULT_FIT_OPTIONS, l2=_DEFAULT_FIT_OPTIONS.l2 * l2_factor)
    if options.optimizer in (None, defaults.optimizer):
        epoch_count = max(_MIN_EPOCH_COUNT, _MIN_STEP_COUNT // defaults.count_batches(row_count))
        return options.build_fit_options(
            replace(defaults, epochs=None if options.early_stopping_epochs else epoch_count)
        )
    # The other optimisers are full-batch, so they get a smaller network and an epoch limit.
    fit_options = options.build_fit_options(replace(defaults, hidden=_FULL_BATCH_HIDDEN_SIZES))
    return replace(
        fit_options,
        epochs=fit_options.epochs
        or min(fit_options.get_max_epochs(row_count), _FULL_BATCH_EPOCH_COUNT),
    )


def _normalize_weights(weights: Doubles, row_classes: Ints, balance: bool) -> Doubles:
    """Scale `weights` so that the classes total 1 and the outliers total `_OUTLIER_WEIGHTS`."""
    totals = np.bincount(row_classes, weights)
    class_totals = totals[:-OUTLIER_OUTPUT_COUNT]
    target_totals = np.ones_like(class_totals) if balance else class_totals
    target_totals = np.append(target_totals / target_totals.sum(), _OUTLIER_WEIGHTS)
    return np.asarray(weights * (target_totals / totals)[row_classes], np.float64)


def _make_leak_free_splits(examples: ExampleSet, true_classes: Ints, seed: int) -> list[Split]:
    """Return splits with no held-out interferer in training and no untrained class held out."""
    splits = []
    for name, train_rows, held_out_rows in make_splits(examples, true_classes, seed):
        trained_classes = np.unique(true_classes[train_rows])
        scorable_rows = examples.filter_unmixed(
            held_out_rows[np.isin(true_classes[held_out_rows], trained_classes)]
        )
        if len(trained_classes) > 1 and len(scorable_rows):
            splits.append(Split(name, examples.filter_self_contained(train_rows), scorable_rows))
    return splits
