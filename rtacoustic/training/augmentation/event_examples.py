"""Short events in the user's own background noise, of the classes and of near outliers.

A near outlier is a class's own clip, reversed or shifted by an octave or more. It differs from the
class far less than a synthetic outlier does, so it gives the class a tighter boundary.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
lazy from scipy.signal import resample_poly

from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.features.model_input import FeatureSet, remove_dc
from rtacoustic.messages.what import BACKGROUND
from rtacoustic.progress import ProgressCallback
from rtacoustic.training.augmentation.augmenter import Augmenter, generate_coloured_noise
from rtacoustic.training.augmentation.outliers import OUTLIER_FAMILIES, OutlierGenerator
from rtacoustic.training.datasets.windows import ClipWindows, compute_peak_db
from rtacoustic.training.feature_pool import map_in_processes

EventKind = Literal["original", "augmented", "shifted", "reversed", "synthetic"]

_CLASS_KINDS: tuple[EventKind, ...] = ("original", "augmented")
_OUTLIER_KINDS: tuple[EventKind, ...] = ("shifted", "reversed", "synthetic")
_RESAMPLING_RATIOS = ((1, 2), (2, 1), (1, 3), (3, 1), (2, 5), (5, 2))
_MAX_WINDOW_COUNT = 8  # of one event
_SNR_RANGE_DB, _MIN_WINDOW_SNR_DB = (0.0, 20.0), -3.0
_MAX_NOISE_SOURCE_COUNT, _NOISE_BANK_SAMPLE_COUNT = 4, 8_000_000
_COLOURED_NOISE_PROBABILITY = 0.2  # used always if there are no `background` clips


class EventExamples(NamedTuple):
    """Feature rows, grouped into events. Each array has one entry per row."""

    features: Floats
    event_indices: Ints
    clip_indices: Ints
    is_outlier: Ints  # 1 for a near or synthetic outlier, 0 for the clip's own class
    level_db: Doubles  # of the window in its clip


class _PlannedEvent(NamedTuple):
    clip_index: int
    kind: EventKind
    windows: ClipWindows


def synthesize_event_examples(
    labels_by_clip: dict[int, str],
    clip_windows: Sequence[ClipWindows],
    clip_folds: Ints,
    features: FeatureSet,
    augmenter: Augmenter,
    *,
    row_count: int,
    seed: int,
    progress: ProgressCallback,
) -> EventExamples:
    """Return about `row_count` rows, made from the clips whose indices are in `labels_by_clip`.

    An event's noise comes from clips with the same entry in `clip_folds`, so no held-out audio is
    mixed into a row that trains.
    """
    rng = np.random.default_rng([seed, row_count])
    events = _plan_events(labels_by_clip, clip_windows, row_count, rng)
    background_indices = [index for index, label in labels_by_clip.items() if label == BACKGROUND]
    noise_banks: dict[int, list[Floats]] = {}
    for index, noise in _read_noises(background_indices, clip_windows, features.length, rng):
        noise_banks.setdefault(clip_folds[index], []).append(noise)
    renderer = _EventRenderer(features, augmenter, seed)
    windows = (
        window
        for event in events
        for window in renderer.render_event(
            event, noise_banks.get(clip_folds[event.clip_index], [])
        )
    )
    window_counts = [len(event.windows.level_db) for event in events]
    rows = np.empty((sum(window_counts), len(features.names)), np.float32)
    for row, values in enumerate(map_in_processes(features, windows, len(rows), len(rows))):
        progress("Generating events", row, len(rows))
        rows[row] = values
    return EventExamples(
        rows,
        np.repeat(np.arange(len(events)), window_counts),
        np.repeat([event.clip_index for event in events], window_counts),
        np.repeat([int(event.kind in _OUTLIER_KINDS) for event in events], window_counts),
        np.concatenate([event.windows.level_db for event in events]),
    )


def _plan_events(
    labels_by_clip: dict[int, str],
    clip_windows: Sequence[ClipWindows],
    row_count: int,
    rng: np.random.Generator,
) -> list[_PlannedEvent]:
    """Return events of every kind from the clips in turn, until they have `row_count` windows."""
    pairs = [
        (index, kind)
        for index, label in labels_by_clip.items()
        for kind in _CLASS_KINDS + (() if label == BACKGROUND else _OUTLIER_KINDS)
    ]
    events = []
    for pair_index in itertools.cycle(rng.permutation(len(pairs))):
        clip_index, kind = pairs[pair_index]
        windows = clip_windows[clip_index]
        first = rng.integers(max(len(windows.level_db) - _MAX_WINDOW_COUNT, 0) + 1)
        windows = windows.select_windows(slice(first, first + _MAX_WINDOW_COUNT))
        events.append(_PlannedEvent(clip_index, kind, windows))
        row_count -= len(windows.level_db)
        if row_count <= 0:
            break
    return events


def _read_noises(
    clip_indices: list[int],
    clip_windows: Sequence[ClipWindows],
    length: int,
    rng: np.random.Generator,
) -> list[tuple[int, Floats]]:
    """Return (clip index, unit-RMS window) for the half of a sample with the lower crest factor."""
    bank_size = _NOISE_BANK_SAMPLE_COUNT // length
    noises = [
        (index, _normalize_window(np.resize(samples[start : start + length], length)))
        for index in rng.permutation(clip_indices)[:bank_size].tolist()
        for samples, start, _ in clip_windows[index]
        .draw_subset(max(bank_size // len(clip_indices), 1), rng)
        .read_windows()
    ]
    return sorted(noises, key=lambda item: compute_peak_db(item[1]))[: (len(noises) + 1) // 2]


def _normalize_window(samples: Floats) -> Floats:
    centred, level_db = remove_dc(np.asarray(samples, np.float32))
    return centred * np.float32(10 ** (-max(level_db, -300) / 20))


class _EventRenderer:
    """Renders the windows of planned events, each `features.length` samples long."""

    def __init__(self, features: FeatureSet, augmenter: Augmenter, seed: int) -> None:
        self._length, self._augmenter = features.length, augmenter
        self._rng = np.random.default_rng([seed, 1 << 33])
        self._outliers = OutlierGenerator(features.rate_hz, features.length, seed + 1)

    def render_event(self, event: _PlannedEvent, noise_bank: list[Floats]) -> Iterator[Floats]:
        rng, levels_db = self._rng, event.windows.level_db
        noise_db = 10 * np.log10(np.mean(10 ** (levels_db / 10))) - rng.uniform(*_SNR_RANGE_DB)
        snrs_db = np.maximum(levels_db - noise_db, _MIN_WINDOW_SNR_DB)
        ratio = _RESAMPLING_RATIOS[rng.integers(len(_RESAMPLING_RATIOS))]
        for (samples, start, _), snr_db in zip(event.windows.read_windows(), snrs_db, strict=True):
            window = self._transform_window(samples, start, event.kind, ratio)
            window = _normalize_window(window) * np.float32(10 ** (snr_db / 20))
            mixture = self._draw_noise(noise_bank)
            offset = rng.integers(self._length - len(window) + 1)
            mixture[offset : offset + len(window)] += window
            yield mixture

    def _transform_window(
        self, samples: Floats, start: int, kind: EventKind, ratio: tuple[int, int]
    ) -> Floats:
        window = samples[start : start + self._length]
        match kind:
            case "original":
                return window
            case "augmented":
                return self._augmenter.augment_window(samples, start, self._rng)
            case "reversed":
                return window[::-1]
            case "synthetic":
                family_index = int(self._rng.integers(1, len(OUTLIER_FAMILIES)))
                return self._outliers.generate_window(family_index)
            case "shifted":
                source_length = self._length * ratio[1] // ratio[0]
                first = start + int(np.abs(window).argmax() - self._rng.random() * source_length)
                first = max(min(first, len(samples) - source_length), 0)
                shifted: Floats = resample_poly(samples[first : first + source_length], *ratio)
                return shifted[: self._length]

    def _draw_noise(self, noise_bank: list[Floats]) -> Floats:
        rng = self._rng
        if not noise_bank or rng.random() < _COLOURED_NOISE_PROBABILITY:
            return generate_coloured_noise(self._length, rng)
        indices = rng.integers(len(noise_bank), size=rng.integers(_MAX_NOISE_SOURCE_COUNT) + 1)
        return _normalize_window(np.sum([noise_bank[index] for index in indices], axis=0))
