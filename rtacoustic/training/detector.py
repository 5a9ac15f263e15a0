"""Training of a call detector from continuous recordings with labelled calls."""

import logging
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rtacoustic.errors import InputError
from rtacoustic.neural.fit import EpochRecord, FitResult, fit_classifier
from rtacoustic.neural.options import FitOptions
from rtacoustic.progress import ProgressCallback, ignore_progress
from rtacoustic.recognize.detector import Detector, merge_channels
from rtacoustic.training.datasets.annotations import (
    MARK_SPAN_ADVICE,
    AnnotatedRecording,
    read_annotations,
    warn_if_labels_stop,
)
from rtacoustic.training.datasets.examples import get_input_channels
from rtacoustic.training.detection.augmentation import simulate_noise
from rtacoustic.training.detection.rows import NO_FOLD, FrameSampler, TrainingRows
from rtacoustic.training.detection.scales import derive_layout, measure_classes
from rtacoustic.training.detection.segments import SpectrogramStore, score_frames, split_into_folds
from rtacoustic.training.detection.thresholds import ThresholdSearch
from rtacoustic.training.evaluation.events import EventEvaluation, FoundEvent
from rtacoustic.training.options import TrainOptions

MIN_CALL_COUNT = 3
MAX_CLASS_COUNT = 200
MAX_CALL_S = 600.0

_DEFAULT_FIT_OPTIONS = FitOptions(
    hidden=(64,),
    activation="relu",
    optimizer="rprop",
    epochs=70,
    l2=5e-3,
    dropout=0.2,
    input_dropout=0.3,
    learning_rate=0.002,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class DetectorTrainingResult:
    detector: Detector  # trained on all the data
    evaluation: EventEvaluation  # cross-validated
    is_validated_by_recording: bool  # False if the folds are time spans of the same recordings
    learning_curves: list[list[EpochRecord]]  # one for each fold


def train_detector(
    data_path: Path,
    options: TrainOptions | None = None,
    progress: ProgressCallback = ignore_progress,
) -> DetectorTrainingResult:
    """Train a frame-level network, and choose its decoding parameters by cross-validation."""
    options = options or TrainOptions()
    fit_options = options.build_fit_options(_DEFAULT_FIT_OPTIONS)
    recordings = [entry for entry in read_annotations(data_path, MAX_CALL_S) if entry.spans]
    _validate_calls(data_path, recordings)
    warn_if_labels_stop(recordings)
    scales = measure_classes(recordings)
    rate_hz = options.rate_hz or min(entry.recording.rate_hz for entry in recordings)
    layout = derive_layout(recordings, scales, rate_hz)

    def fit_network(
        rows: TrainingRows, step: str, fit_options: FitOptions, held_out_fold: int | None = None
    ) -> FitResult:
        is_held_out = rows.folds == held_out_fold
        validation_rows = np.flatnonzero(is_held_out)[
            :: 1 if fit_options.early_stopping_epochs else 8
        ]
        return fit_classifier(
            rows.features,
            rows.targets,
            fit_options if is_held_out.any() else replace(fit_options, early_stopping_epochs=None),
            class_count=1 + len(scales),
            row_indices=np.flatnonzero(~is_held_out),
            validation=(rows.features[validation_rows], rows.targets[validation_rows])
            if is_held_out.any()
            else None,
            progress=lambda epoch: progress(step, epoch.number, epoch.max_epochs),
        )

    with tempfile.TemporaryFile() as spool_file:
        store = SpectrogramStore(layout, spool_file)
        store.add_recordings(recordings, get_input_channels(options.config, "detect"), progress)
        segments, is_by_recording = split_into_folds(recordings, store)
        if len({segment.fold for segment in segments if segment.calls}) < 2:
            raise InputError(
                f"the calls in {data_path} overlap or are too short to hold any out for "
                "validation; label more separate calls"
            )
        rng = np.random.default_rng(options.seed)
        sampler = FrameSampler(store, segments, scales, rng)
        rows = sampler.draw_rows()
        if not rows.features[rows.targets > 0].any():
            raise InputError(f"every call in {data_path} is silent; check the input channel")
        if sampler.is_mining_useful:
            network = fit_network(rows, "Training a first network", fit_options).network
            sampler.mine_hard_negatives(network, progress)
            del rows
            rows = sampler.draw_rows()
        search, learning_curves = ThresholdSearch(layout, scales), []
        folds = sorted({*rows.folds.tolist()} - {NO_FOLD})
        for number, fold in enumerate(folds, 1):
            step = f"fold {number} of {len(folds)}"
            network, history = fit_network(rows, f"Training {step}", fit_options, fold)
            learning_curves.append(history)
            noise = simulate_noise(layout, rng)
            search.add_noise(score_frames(network, layout, noise, np.arange(len(noise)))[:, 0])
            held_out_segments = [segment for segment in segments if segment.fold == fold]
            for index, segment in enumerate(held_out_segments):
                progress(f"Scoring {step}", index, len(held_out_segments))
                search.add_segment(segment, merge_channels(store.score_segment(segment, network)))
    frame_threshold, classes, evaluation = search.select_decoding(recordings)
    _warn_if_calls_lack_labels(evaluation)
    if patience := fit_options.early_stopping_epochs:
        epoch_count = round(float(np.median([len(curve) for curve in learning_curves]))) - patience
        fit_options = replace(fit_options, epochs=max(epoch_count, 1))
    network = fit_network(rows, "Training on all the data", fit_options).network
    fingerprints = np.unique([entry.fingerprint for entry in recordings])
    detector = Detector(layout, network, classes, frame_threshold, fingerprints)
    return DetectorTrainingResult(detector, evaluation, is_by_recording, learning_curves)


def _validate_calls(data_path: Path, recordings: Sequence[AnnotatedRecording]) -> None:
    counts = Counter(call.label for entry in recordings for call in entry.calls)
    if counts.total() < MIN_CALL_COUNT:
        raise InputError(
            f"{data_path} has {counts.total()} labelled call(s); label at least {MIN_CALL_COUNT}, "
            "and preferably 20 of each class"
        )
    if len(counts) > MAX_CLASS_COUNT or max(counts.values()) == 1:
        raise InputError(
            f"{data_path} has {len(counts)} different labels for {counts.total()} calls; give "
            f"the calls of one class the same label, with at most {MAX_CLASS_COUNT} classes"
        )
    if rare_labels := sorted(label for label, count in counts.items() if count < MIN_CALL_COUNT):
        log.warning(
            "fewer than %d calls are labelled %s; check the spelling, or label more",
            *(MIN_CALL_COUNT, ", ".join(map(repr, rare_labels))),
        )


def _warn_if_calls_lack_labels(evaluation: EventEvaluation) -> None:
    """Warn if a recording has many held-out events as confident as true ones, but no label."""
    confidences = [scored.event.confidence for scored in evaluation.events if scored.call]
    if not confidences:
        return
    min_confidence = np.quantile(confidences, 0.25)
    false_events: dict[Path, list[FoundEvent]] = defaultdict(list)
    for path, event, call in evaluation.events:
        if not call and event.confidence >= min_confidence:
            false_events[path].append(event)
    for entry in evaluation.recordings:
        starts_s = [
            event.start_s
            for event in false_events[entry.recording.path]
            if not any(c.start_s < event.end_s and event.start_s < c.end_s for c in entry.calls)
        ]
        if len(starts_s) >= max(5, len(entry.calls) / 3):
            log.warning(
                "%s looks partly labelled: %d confident events have no label, such as at %s s. "
                "If they are calls, %s",
                entry.recording.path,
                len(starts_s),
                ", ".join(f"{start_s:.2f}" for start_s in sorted(starts_s[:3])),
                MARK_SPAN_ADVICE,
            )
