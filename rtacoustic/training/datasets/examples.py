"""Feature extraction from labelled recordings: one row per window and per augmented copy."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.errors import InputError
from rtacoustic.features.channel_selection import ChannelSelector, select_salient_channel
from rtacoustic.features.model_input import FeatureSet, warn_if_rate_too_low
from rtacoustic.files.audio import Recording
from rtacoustic.files.labels import Clip
from rtacoustic.progress import ProgressCallback, ignore_progress
from rtacoustic.stage import WindowSpec
from rtacoustic.training.augmentation.augmenter import Augmenter
from rtacoustic.training.augmentation.mixing import InterferenceMixer
from rtacoustic.training.datasets.windows import ClipWindows, find_windows
from rtacoustic.training.feature_pool import map_in_processes

MAX_WINDOW_COUNT = 20_000
_TARGET_ROW_COUNT, _REFERENCE_LENGTH = 25_000, 16_000  # longer windows get fewer rows
_BASE_COPY_LIMIT, _SMALL_WINDOW_COUNT = 16, 250  # the limit rises below this window count

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ExampleSet:
    """Feature rows with their provenance. Silent clips have no rows.

    Every array except `fingerprints` has one entry per row.
    """

    clips: Sequence[Clip]
    fingerprints: Ints  # (clips,) hash of the audio; duplicate files have equal values
    features: Floats  # (rows, features)
    clip_indices: Ints  # index into `clips`
    is_original: NDArray[np.bool_]  # False for an augmented copy
    start_s: Doubles  # window start in its recording
    level_db: Doubles  # window level before augmentation, dBFS
    interferer_indices: Ints  # the clip mixed into the row; the row's own clip if unmixed
    interferer_fractions: Doubles  # target probability of the interferer's class

    def get_used_fingerprints(self) -> Ints:
        """Return the fingerprints of the clips that have rows."""
        return np.unique(self.fingerprints[self.clip_indices])

    def select_rows(self, rows: Ints, features: Floats | None = None) -> Self:
        """Return the subset `rows`, with `features` replacing their feature values if given."""
        return replace(
            self,
            features=self.features[rows] if features is None else features,
            **{field.name: getattr(self, field.name)[rows] for field in fields(self)[3:]},
        )

    def filter_self_contained(self, rows: Ints) -> Ints:
        """Return the `rows` whose interferer, if any, is a clip that is also in `rows`."""
        return rows[np.isin(self.interferer_indices[rows], self.clip_indices[rows])]

    def filter_unmixed(self, rows: Ints) -> Ints:
        """Return the `rows` that have no interferer."""
        is_mixed: NDArray[np.bool_] = self.interferer_indices[rows] != self.clip_indices[rows]
        return rows[~is_mixed]

    def compute_row_weights(self) -> Doubles:
        """Weight rows so that a clip totals sqrt(row count), as its windows are correlated."""
        return np.asarray(np.bincount(self.clip_indices)[self.clip_indices] ** -0.5, np.float64)


def open_recordings(clips: Sequence[Clip]) -> dict[Path, Recording]:
    """Open each clip's recording; raise one InputError that lists the invalid files and labels."""
    recordings, error_messages = {}, []
    for path in dict.fromkeys(clip.path for clip in clips):
        try:
            recordings[path] = Recording(path)
        except InputError as error:
            error_messages.append(str(error))
    error_messages += [
        f"{clip.path} lasts {recordings[clip.path].duration_s:.2f} s, "
        f"but a label starts at {clip.start_s:g} s"
        for clip in clips
        if clip.path in recordings and clip.start_s >= recordings[clip.path].duration_s
    ]
    error_messages += [
        f"{clip.path} has a gap at {clip.start_s:g} s, where a label starts and ends"
        for clip in clips
        if (recording := recordings.get(clip.path))
        and clip.end_s is not None
        and clip.start_s < recording.duration_s
        and not recording.get_recorded_intervals(clip.start_s, clip.end_s + 1 / recording.rate_hz)
    ]
    error_messages += [
        message
        for clip in clips
        if clip.path in recordings and (message := check_clip_channels(clip, recordings[clip.path]))
    ]
    if error_messages:
        overflow_lines = (
            [f"and {len(error_messages) - 10} more"] if len(error_messages) > 10 else []
        )
        raise InputError(
            "\n  ".join(
                ["repair or remove these recordings first:", *error_messages[:10], *overflow_lines]
            )
        )
    return recordings


def check_clip_channels(clip: Clip, recording: Recording) -> str | None:
    """Return an error message if `clip` names a channel that `recording` lacks."""
    if clip.channels and max(clip.channels) > recording.channel_count:
        return (
            f"{clip.location or clip.path}: the label is on channel {max(clip.channels)}, but "
            f"{clip.path.name} has {recording.channel_count}"
        )
    return None


def get_min_rate_hz(recordings: dict[Path, Recording]) -> int:
    """Return the lowest sample rate, whose full bandwidth every recording covers."""
    return min(recording.rate_hz for recording in recordings.values())


def get_input_channels(config: Config | None, section: str) -> tuple[int, ...] | None:
    """Return the candidate device channels (1-based) of `section`'s model, in priority order."""
    if config is None:
        return None
    device_channels, model_channel = config.input.channels, getattr(config, section).channel
    if model_channel is None:
        return tuple(device_channels) if device_channels else None
    if device_channels and model_channel > len(device_channels):
        raise InputError(
            f"{section}.channel is {model_channel}, but input.channels has {len(device_channels)}"
        )
    return (device_channels[model_channel - 1] if device_channels else model_channel,)


def extract_examples(
    clips: Sequence[Clip],
    recordings: dict[Path, Recording],
    features: FeatureSet,
    *,
    augmenter: Augmenter | None = None,
    copy_count: int | None = None,
    mix: bool = False,
    channels: Sequence[int] | None = None,
    select_channel: ChannelSelector = select_salient_channel,
    max_window_count: int | None = MAX_WINDOW_COUNT,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> ExampleSet:
    """Compute the features of every active window, with 50% overlap.

    `augmenter` adds `copy_count` augmented copies per window (None: more for smaller data sets);
    with `mix`, some copies contain a second class. Above `max_window_count`, the longest clips are
    subsampled uniformly. `channels` is the result of `get_input_channels`.
    """
    window_spec = WindowSpec(features.rate_hz, features.length, features.length // 2)
    clip_windows: list[ClipWindows] = []
    for windows in find_windows(
        clips, recordings, window_spec, channels, max_window_count, select_channel
    ):
        clip_windows.append(windows)
        progress("Reading recordings", len(clip_windows), len(clips))
    window_counts = np.array([len(windows.start_indices) for windows in clip_windows])
    silent_paths = [
        clip.path
        for clip, window_count in zip(clips, window_counts, strict=True)
        if not window_count
    ]
    if not window_counts.any():
        raise InputError(
            f"every recording is silent, such as {silent_paths[0]}; check the input channel"
        )
    if silent_paths:
        log.warning("skipped %d silent clip(s), such as %s", len(silent_paths), silent_paths[0])
    if copy_count is None:
        copy_count = _choose_copy_count(int(window_counts.sum()), features.length)
    rows_per_window = 1 + copy_count if augmenter else 1
    rows = np.empty((window_counts.sum() * rows_per_window, len(features.names)), np.float32)
    clip_indices = np.repeat(np.arange(len(clips)), window_counts * rows_per_window)
    interferer_indices, interferer_fractions = clip_indices.copy(), np.zeros(len(clip_indices))
    mixer = InterferenceMixer(clips, clip_windows, augmenter, seed) if augmenter and mix else None
    starts_s: list[float] = []
    progress("Computing features", 0, len(rows))
    compute_rows = partial(_compute_clip_rows, features, augmenter, mixer, rows_per_window, seed)
    for clip_rows in map_in_processes(
        compute_rows, enumerate(clip_windows), len(clip_windows), len(rows)
    ):
        row_slice = slice(
            len(starts_s) * rows_per_window,
            len(starts_s) * rows_per_window + len(clip_rows.features),
        )
        rows[row_slice], interferer_indices[row_slice], interferer_fractions[row_slice] = (
            clip_rows.features,
            clip_rows.interferer_indices,
            clip_rows.interferer_fractions,
        )
        starts_s += clip_rows.starts_s
        progress("Computing features", row_slice.stop, len(rows))
    return ExampleSet(
        clips,
        fingerprints=np.array([windows.fingerprint for windows in clip_windows]),
        features=rows,
        clip_indices=clip_indices,
        is_original=np.arange(len(rows)) % rows_per_window == 0,
        start_s=np.repeat(starts_s, rows_per_window),
        level_db=np.repeat(
            np.concatenate([windows.level_db for windows in clip_windows]), rows_per_window
        ),
        interferer_indices=interferer_indices,
        interferer_fractions=interferer_fractions,
    )


class _ClipRows(NamedTuple):
    features: Floats
    interferer_indices: Ints
    interferer_fractions: Doubles
    starts_s: list[float]  # one per window


def _compute_clip_rows(
    features: FeatureSet,
    augmenter: Augmenter | None,
    mixer: InterferenceMixer | None,
    rows_per_window: int,
    seed: int,
    indexed_windows: tuple[int, ClipWindows],
) -> _ClipRows:
    clip_index, windows = indexed_windows
    rng, row_count = (
        np.random.default_rng([seed, clip_index]),
        len(windows.start_indices) * rows_per_window,
    )
    rows = np.empty((row_count, len(features.names)), np.float32)
    interferer_indices, interferer_fractions, starts_s = (
        np.full(row_count, clip_index),
        np.zeros(row_count),
        [],
    )
    for window_index, (samples, start, start_s) in enumerate(windows.read_windows()):
        first_row = window_index * rows_per_window
        rows[first_row] = features(samples[start : start + features.length])
        for row in range(first_row + 1, first_row + rows_per_window):
            assert augmenter
            augmented = augmenter.augment_window(samples, start, rng)
            if mixer:
                augmented, interferer_indices[row], interferer_fractions[row] = mixer.mix_window(
                    augmented, clip_index, rng
                )
            rows[row] = features(augmented)
        starts_s.append(start_s)
    return _ClipRows(rows, interferer_indices, interferer_fractions, starts_s)


def extract_test_examples(
    clips: Sequence[Clip],
    model_path: Path,
    features: FeatureSet,
    training_fingerprints: Ints,
    channels: Sequence[int] | None,
    progress: ProgressCallback,
    select_channel: ChannelSelector = select_salient_channel,
) -> ExampleSet:
    """Extract every window of `clips`; warn if any clip is in `training_fingerprints`."""
    recordings = open_recordings(clips)
    warn_if_rate_too_low(model_path, features.rate_hz, get_min_rate_hz(recordings))
    examples = extract_examples(
        clips,
        recordings,
        features,
        channels=channels,
        select_channel=select_channel,
        max_window_count=None,
        progress=progress,
    )
    if overlap_count := np.count_nonzero(np.isin(examples.fingerprints, training_fingerprints)):
        log.warning(
            "the model was trained on %d of these %d clips, so the score is optimistic",
            *(overlap_count, len(clips)),
        )
    return examples


def _choose_copy_count(window_count: int, length: int) -> int:
    target_row_count = _TARGET_ROW_COUNT * min(_REFERENCE_LENGTH / length, 1) ** 0.5
    max_copy_count = _BASE_COPY_LIMIT * max(_SMALL_WINDOW_COUNT / window_count, 1) ** 0.7
    return max(int(min(target_row_count / window_count - 1, max_copy_count)), 1)
