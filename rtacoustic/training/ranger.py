"""Range estimator training: a fit on all rows, and one per fold for calibration and scoring."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.errors import InputError
from rtacoustic.features.base import WindowFeatures
from rtacoustic.features.channel_selection import select_first_audible_channel
from rtacoustic.features.fringes import FringeFeatures
from rtacoustic.features.model_input import MIN_WINDOW_LENGTH, compute_window_length
from rtacoustic.features.registry import create_feature_set
from rtacoustic.files.audio import Recording
from rtacoustic.files.labels import Clip, read_regression_clips
from rtacoustic.neural.fit import EpochRecord, fit_classifier
from rtacoustic.neural.options import SECOND_ORDER_OPTIMIZERS, FitOptions
from rtacoustic.progress import ProgressCallback, ignore_progress
from rtacoustic.sonar.ranger import Calibration, LogRangeGrid, RangePosterior, Ranger
from rtacoustic.training.augmentation.augmenter import Augmenter
from rtacoustic.training.augmentation.ranger import (
    RangeRows,
    compute_negative_features,
    synthesize_range_rows,
)
from rtacoustic.training.datasets.examples import (
    ExampleSet,
    extract_examples,
    get_input_channels,
    get_min_rate_hz,
    open_recordings,
)
from rtacoustic.training.datasets.splits import Split, compute_row_groups, make_splits
from rtacoustic.training.evaluation.ranger import RangeScores, get_true_ranges_m
from rtacoustic.training.fitting import (
    FittedModel,
    JobProgressCallback,
    TrainingTask,
    fit_rows,
    format_selection_summary,
    map_in_threads,
)
from rtacoustic.training.options import TrainOptions

_DEFAULT_FEATURE_SET, _DEFAULT_WINDOW_S = "fringes", 2.0
_DEFAULT_FIT_OPTIONS = FitOptions(
    hidden=(256,), activation="relu", optimizer="adam", l2=2e-3, dropout=0.2, input_dropout=0.2
)
_STEP_COUNT, _MIN_EPOCH_COUNT = 1000, 4
_MAX_WINDOW_COUNT, _TARGET_ROW_COUNT, _MAX_COPY_COUNT = 8000, 10_000, 24
# A bin spans 1.5% of range, subject to the bounds on the bin count.
_LOG_BIN_WIDTH, _BIN_COUNT_RANGE, _SECOND_ORDER_BIN_COUNT = 0.015, (24, 256), 16
_MARGIN_BIN_COUNT = 3
_MIN_GROUP_COUNT = 5
_TARGET_COVERAGE, _MAX_CONFIDENCE_THRESHOLD = 0.96, 0.6
_DEFAULT_OPTIONS = TrainOptions()

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class RangeTrainingResult:
    """A trained range estimator with its cross-validation results."""

    ranger: Ranger
    scores: RangeScores  # of held-out windows
    learning_curves: Sequence[Sequence[EpochRecord]]  # per fold
    options: TrainOptions

    def format_summary(self) -> str:
        """Return the model description as text; the last line has the held-out accuracy."""
        ranger, true_ranges_m = self.ranger, self.scores.true_ranges_m
        features, layer_sizes = ranger.features, ranger.network.layout.sizes
        lines = [
            f"Ranges: {true_ranges_m.min():.0f} to {true_ranges_m.max():.0f} m, at this site only",
            f"Model: {features.rate_hz} Hz, {features.length / features.rate_hz:g} s windows, "
            f"{len(features.names)} features ({ranger.feature_set}), "
            f"a {'-'.join(map(str, layer_sizes))} network",
        ]
        if isinstance(features, FringeFeatures):
            lines.append(f"Band: {features.grid_hz[0]:.0f} to {features.grid_hz[-1]:.0f} Hz")
        if self.options.select:
            lines.append(
                format_selection_summary(self.options.select, features.names, ranger.columns)
            )
        lines.append(
            f"Cross-validation: {len(self.learning_curves)} folds of whole recordings or groups"
        )
        return "\n".join([*lines, self.scores.format_summary("Held-out accuracy")])


def train_ranger(
    data_path: Path,
    options: TrainOptions = _DEFAULT_OPTIONS,
    progress: ProgressCallback = ignore_progress,
) -> RangeTrainingResult:
    """Train on `data_path`: a CSV of `file,range_m`, or a directory with one as labels.csv."""
    clips = read_regression_clips(Path(data_path), "range_m")
    recordings = open_recordings(clips)
    rate_hz = options.rate_hz or get_min_rate_hz(recordings)
    window_s = (
        _choose_window_s(clips, recordings, rate_hz)
        if options.window_s is None
        else options.window_s
    )
    length = compute_window_length(window_s, rate_hz)
    features = create_feature_set(
        options.features or _DEFAULT_FEATURE_SET, rate_hz, length, "ranger"
    )
    log.info("Training on %d clips at %d Hz", len(clips), rate_hz)
    # The `fringes` set is augmented in the feature domain; the other sets need augmented waveforms.
    augments_waveform = options.augment and not isinstance(features, FringeFeatures)
    examples = extract_examples(
        clips,
        recordings,
        features,
        augmenter=Augmenter(rate_hz, length, options.seed, alter_spectrum=False)
        if augments_waveform
        else None,
        copy_count=options.augment,
        channels=get_input_channels(options.config, "range"),
        select_channel=select_first_audible_channel,
        max_window_count=_MAX_WINDOW_COUNT,
        seed=options.seed,
        progress=progress,
    )
    return _train_on_examples(examples, features, options, progress)


def _train_on_examples(
    examples: ExampleSet,
    features: WindowFeatures,
    options: TrainOptions,
    progress: ProgressCallback,
) -> RangeTrainingResult:
    recorded_log_ranges = np.log(get_true_ranges_m(examples))
    _validate_diversity(examples, recorded_log_ranges)
    if isinstance(features, FringeFeatures):
        features, rows = features.restrict_band(examples.features)
        examples = replace(examples, features=rows)
    examples, log_ranges = _append_synthetic_rows(examples, recorded_log_ranges, features, options)
    range_grid = _build_range_grid(log_ranges, options)
    fit_options = _choose_fit_options(features, len(log_ranges), options)
    targets = _build_soft_targets(log_ranges, range_grid)
    task = TrainingTask(
        examples.features,
        examples.is_original,
        examples.compute_row_weights(),
        compute_row_groups(examples),
        log_ranges,
        targets,
        fit_classifier,
        fit_options,
    )
    splits = make_splits(examples, seed=options.seed)[: None if options.evaluate else 1]
    if not splits:
        raise InputError("every fold shares its groups with the others; remove the fold column")

    def fit_split(split: Split, report_progress: JobProgressCallback) -> FittedModel:
        return fit_rows(task, split.train_rows, options, split.held_out_rows, report_progress)

    full_split = Split("all", np.arange(len(log_ranges)), np.arange(0))
    final_fit, *fold_fits = map_in_threads(fit_split, [full_split, *splits], progress)
    held_out_rows = [
        split.held_out_rows[examples.is_original[split.held_out_rows]] for split in splits
    ]
    probabilities = [
        fold.network.predict(examples.features[fold_rows][:, fold.columns])
        for fold, fold_rows in zip(fold_fits, held_out_rows, strict=True)
    ]
    posterior, true_log_ranges = (
        RangePosterior.from_probabilities(np.vstack(probabilities), range_grid),
        log_ranges[np.concatenate(held_out_rows)],
    )
    outlier_features = compute_negative_features(features, options.seed + 1)[:, final_fit.columns]
    outlier_posterior = RangePosterior.from_probabilities(
        final_fit.network.predict(outlier_features), range_grid
    )
    calibration = _calibrate_intervals(
        posterior, true_log_ranges, outlier_posterior, float(np.ptp(recorded_log_ranges))
    )
    feature_set_name = options.features or _DEFAULT_FEATURE_SET
    return RangeTrainingResult(
        Ranger(
            feature_set_name,
            features,
            final_fit.columns,
            final_fit.network,
            range_grid,
            calibration,
            examples.get_used_fingerprints(),
        ),
        RangeScores(np.exp(true_log_ranges), calibration.compute_estimates(posterior)),
        [fold.history for fold in fold_fits],
        options,
    )


def _choose_window_s(
    clips: Sequence[Clip], recordings: dict[Path, Recording], rate_hz: int
) -> float:
    """Return `_DEFAULT_WINDOW_S`, or the lower quartile of the clip durations if shorter."""
    durations_s = [
        min(clip.end_s or math.inf, recordings[clip.path].duration_s) - clip.start_s
        for clip in clips
    ]
    return max(
        min(_DEFAULT_WINDOW_S, float(np.quantile(durations_s, 0.25))),
        (MIN_WINDOW_LENGTH + 1) / rate_hz,
    )


def _validate_diversity(examples: ExampleSet, log_ranges: Doubles) -> None:
    if np.ptp(log_ranges) < 0.01:
        raise InputError(
            f"every recording is at {math.exp(log_ranges[0]):g} m; "
            "add recordings that span the ranges to be estimated"
        )
    if (group_count := len(np.unique(compute_row_groups(examples)))) < _MIN_GROUP_COUNT:
        raise InputError(
            f"there are {group_count} separate recordings or groups, and a ranger needs at least "
            f"{_MIN_GROUP_COUNT} to measure its own error; add more"
        )


def _append_synthetic_rows(
    examples: ExampleSet, log_ranges: Doubles, features: WindowFeatures, options: TrainOptions
) -> tuple[ExampleSet, Doubles]:
    """Return the recorded rows followed by the synthetic rows, and their log ranges."""
    recorded_count, copy_count = len(log_ranges), 0
    if isinstance(features, FringeFeatures):
        default_copy_count = min(
            max(round(_TARGET_ROW_COUNT / recorded_count) - 1, 1), _MAX_COPY_COUNT
        )
        copy_count = default_copy_count if options.augment is None else options.augment
    row_sets = [
        RangeRows(examples.features, np.arange(recorded_count), log_ranges),
        *synthesize_range_rows(features, examples.features, log_ranges, copy_count, options.seed),
    ]
    rows, parent_rows, log_ranges = map(np.concatenate, zip(*row_sets, strict=True))
    is_original = np.pad(examples.is_original, (0, len(rows) - recorded_count))
    extended = replace(examples.select_rows(parent_rows, features=rows), is_original=is_original)
    return extended, log_ranges


def _build_range_grid(log_ranges: Doubles, options: TrainOptions) -> LogRangeGrid:
    low, high = float(np.nanmin(log_ranges)), float(np.nanmax(log_ranges))
    bin_count = int(np.clip(round((high - low) / _LOG_BIN_WIDTH), *_BIN_COUNT_RANGE))
    if options.optimizer in SECOND_ORDER_OPTIMIZERS:  # cost rises with the output count
        bin_count = _SECOND_ORDER_BIN_COUNT
    bin_width = (high - low) / bin_count
    return LogRangeGrid(
        math.exp(low - _MARGIN_BIN_COUNT * bin_width),
        bin_width,
        bin_count + 1 + 2 * _MARGIN_BIN_COUNT,
    )


def _build_soft_targets(log_ranges: Doubles, range_grid: LogRangeGrid) -> Floats:
    """Return Gaussian soft labels (rows, bins + 1) over log range; the last column is no-range."""
    distances = (log_ranges[:, None] - range_grid.log_ranges) / range_grid.step
    gaussians = np.nan_to_num(np.exp(-0.5 * np.minimum(distances**2, 60)))
    return np.column_stack([gaussians, np.isnan(log_ranges)]).astype(np.float32)


def _choose_fit_options(
    features: WindowFeatures, row_count: int, options: TrainOptions
) -> FitOptions:
    if isinstance(features, FringeFeatures):
        # Without input scaling, noise-only sub-bands keep their small values.
        defaults, step_count = replace(_DEFAULT_FIT_OPTIONS, scaling="none"), _STEP_COUNT
    else:  # few non-redundant features, and a strongly nonlinear mapping to range
        defaults, step_count = (
            replace(_DEFAULT_FIT_OPTIONS, l2=1e-4, dropout=0.1, input_dropout=0.0),
            3 * _STEP_COUNT,
        )
    epoch_count = max(_MIN_EPOCH_COUNT, step_count // defaults.count_batches(row_count))
    return options.build_fit_options(
        replace(defaults, epochs=None if options.early_stopping_epochs else epoch_count)
    )


def _calibrate_intervals(
    posterior: RangePosterior,
    true_log_ranges: Doubles,
    outlier_posterior: RangePosterior,
    log_range_span: float,
) -> Calibration:
    """Threshold confidence between held-out windows and outliers; scale intervals to coverage."""
    thresholds = (
        0.8 * np.quantile(posterior.peak_probability, 0.01),
        np.quantile(outlier_posterior.peak_probability, 0.998),
    )
    min_confidence = min(float(max(thresholds)), _MAX_CONFIDENCE_THRESHOLD)
    normalized_errors = np.abs(posterior.log_range - true_log_ranges) / posterior.spread
    # Only narrow intervals are published, so coverage is measured on those.
    interval_scale = 1.0
    while interval_scale < 100:
        calibration = Calibration(interval_scale, min_confidence, log_range_span / 2)
        is_accepted = calibration.compute_estimates(posterior).is_valid
        if (
            np.sum(normalized_errors[is_accepted] <= interval_scale)
            >= _TARGET_COVERAGE * is_accepted.sum()
        ):
            break
        interval_scale *= 1.05
    return calibration
