"""Energy-based activity detection: the windows of a clip that contain the labelled sound."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.errors import InputError
from rtacoustic.features.channel_selection import ChannelSelector, select_salient_channel
from rtacoustic.features.model_input import SILENCE_DB, compute_level_db
from rtacoustic.files.audio import Recording, read_audio
from rtacoustic.files.labels import Clip
from rtacoustic.messages.what import BACKGROUND, UNKNOWN
from rtacoustic.stage import WindowSpec

PAUSE_THRESHOLD_DB = 30.0  # a window this far below its clip's reference level is a pause
AMBIENT_LABELS = (BACKGROUND, UNKNOWN)  # clips without a foreground source

_WINDOWS_PER_CHUNK = 32  # bounds memory use for long recordings
_SUBFRAME_COUNT = 16  # per window; the peak level is the maximum subframe level
_MIN_PEAK_DROP_DB, _FLOOR_MARGIN_DB, _MAX_CREST_DB = 15.0, 3.0, 5.0

TimeInterval = tuple[float, float]


class AudioChunk(NamedTuple):
    """A time interval of one recording, short enough to hold in memory."""

    path: Path
    rate_hz: int
    interval_s: TimeInterval
    channels: Sequence[int] | None  # 1-based, in priority order; None for all
    select_channel: ChannelSelector

    def read_samples(self) -> Floats:
        """Return the one of `channels` that `select_channel` chooses, shape (n,).

        `channels` is ignored for a mono file.
        """
        samples, _ = read_audio(self.path, self.rate_hz, *self.interval_s)
        channel_count = samples.shape[1]
        channels = (
            self.channels if self.channels and channel_count > 1 else range(1, channel_count + 1)
        )
        if max(channels) > channel_count:
            raise InputError(
                f"{self.path} has {channel_count} channels, but the configuration selects channel "
                f"{max(channels)}; omit -c, or use recordings from that device"
            )
        candidates = np.nan_to_num(samples.T[np.array(channels) - 1], posinf=0, neginf=0)
        return np.ascontiguousarray(candidates[self.select_channel(candidates)])


class ClipWindows(NamedTuple):
    """The active windows of one clip: neither silence nor pauses."""

    fingerprint: int  # hash of the audio
    chunks: list[AudioChunk]
    chunk_indices: Ints  # (windows,) index into `chunks`
    start_indices: Ints  # (windows,) first sample within the chunk
    level_db: Doubles  # (windows,)

    def draw_subset(self, window_count: int, rng: np.random.Generator) -> ClipWindows:
        """Return a random subset of up to `window_count` windows."""
        return self.select_windows(np.sort(rng.permutation(len(self.start_indices))[:window_count]))

    def select_windows(self, selected: Ints | slice) -> ClipWindows:
        return self._replace(
            chunk_indices=self.chunk_indices[selected],
            start_indices=self.start_indices[selected],
            level_db=self.level_db[selected],
        )

    def read_windows(self) -> Iterator[tuple[Floats, int, float]]:
        """Yield (chunk samples, start index in the chunk, start time in the file) per window."""
        for chunk_index in np.unique(self.chunk_indices).tolist():
            chunk = self.chunks[chunk_index]
            samples = chunk.read_samples()
            for start in self.start_indices[self.chunk_indices == chunk_index].tolist():
                yield samples, start, chunk.interval_s[0] + start / chunk.rate_hz


def find_windows(
    clips: Sequence[Clip],
    recordings: dict[Path, Recording],
    window_spec: WindowSpec,
    channels: Sequence[int] | None,
    max_window_count: int | None,
    select_channel: ChannelSelector = select_salient_channel,
) -> Iterator[ClipWindows]:
    """Yield each clip's active windows; subsample long clips to about `max_window_count` in all."""
    window_s, hop_s = (
        window_spec.length / window_spec.rate_hz,
        window_spec.hop / window_spec.rate_hz,
    )
    # No window spans a gap in a recording.
    intervals_by_clip = [
        recordings[clip.path].get_recorded_intervals(*interval_s)
        for clip, interval_s in zip(
            clips, _compute_clip_intervals(clips, recordings, window_s), strict=True
        )
    ]
    window_counts = [
        [max(int((end_s - start_s - window_s) / hop_s) + 1, 1) for start_s, end_s in intervals_s]
        for intervals_s in intervals_by_clip
    ]
    window_limit = _compute_window_limit(list(map(sum, window_counts)), max_window_count)
    chunk_s = (_WINDOWS_PER_CHUNK - 0.99) * hop_s + window_s
    for clip, intervals_s, counts in zip(clips, intervals_by_clip, window_counts, strict=True):
        chunk_bounds_s = [
            (start_s + index * _WINDOWS_PER_CHUNK * hop_s, end_s)
            for (start_s, end_s), window_count in zip(intervals_s, counts, strict=True)
            for index in range(-(-window_count // _WINDOWS_PER_CHUNK))
        ]
        used_count = len(chunk_bounds_s)
        if sum(counts) > window_limit:
            mean_window_count = _WINDOWS_PER_CHUNK if len(counts) == 1 else sum(counts) / used_count
            used_count = math.ceil(window_limit / mean_window_count)
        used_indices = np.linspace(0, len(chunk_bounds_s) - 1, used_count).round().astype(int)
        chunks = [
            AudioChunk(
                clip.path,
                window_spec.rate_hz,
                (start_s, min(start_s + chunk_s, end_s)),
                clip.channels or channels,
                select_channel,
            )
            for start_s, end_s in (chunk_bounds_s[index] for index in used_indices)
        ]
        yield _find_active_windows(chunks, window_spec, keep_pauses=clip.label in AMBIENT_LABELS)


def _find_active_windows(
    chunks: list[AudioChunk], window_spec: WindowSpec, keep_pauses: bool
) -> ClipWindows:
    digest, measurements = hashlib.sha256(), []
    for chunk_index, chunk in enumerate(chunks):
        samples = chunk.read_samples()
        digest.update(samples.tobytes())
        for start in range(0, max(len(samples) - window_spec.length, 0) + 1, window_spec.hop):
            window = samples[start : start + window_spec.length]
            measurements.append(
                (chunk_index, start, compute_level_db(window), compute_peak_db(window))
            )
    chunk_indices, starts, levels_db, peaks_db = map(np.array, zip(*measurements, strict=True))
    is_active = levels_db > SILENCE_DB
    if is_active.any() and not keep_pauses:
        is_active[is_active] = ~_detect_pauses(levels_db[is_active], peaks_db[is_active])
    fingerprint = int.from_bytes(digest.digest()[:7])
    return ClipWindows(
        fingerprint, chunks, chunk_indices[is_active], starts[is_active], levels_db[is_active]
    )


def compute_peak_db(samples: Floats) -> float:
    """Return the level of the loudest of `_SUBFRAME_COUNT` subframes, in dB re full scale."""
    subframe_length = max(len(samples) // _SUBFRAME_COUNT, 1)
    subframes = (samples - samples.mean())[
        : len(samples) // subframe_length * subframe_length
    ].reshape(-1, subframe_length)
    return float(10 * np.log10(np.vecdot(subframes, subframes).max() / subframe_length + 1e-30))


def _detect_pauses(levels_db: Doubles, peaks_db: Doubles) -> NDArray[np.bool_]:
    """Return a mask of windows far below the reference level or containing only the noise floor.

    The reference is the 95th percentile, since the top 5% may be only microphone handling noise.
    """
    reference_db, reference_peak_db = (
        np.sort(values_db)[-1 - len(values_db) // 20] for values_db in (levels_db, peaks_db)
    )
    is_noise = (
        (peaks_db < reference_peak_db - _MIN_PEAK_DROP_DB)
        & (peaks_db < levels_db + _MAX_CREST_DB)
        & (levels_db < np.quantile(levels_db, 0.1) + _FLOOR_MARGIN_DB)
    )
    is_pause: NDArray[np.bool_] = is_noise | (levels_db < reference_db - PAUSE_THRESHOLD_DB)
    return is_pause


def _compute_clip_intervals(
    clips: Sequence[Clip], recordings: dict[Path, Recording], window_s: float
) -> list[TimeInterval]:
    """Return each clip's (start_s, end_s), padding short ones to `window_s` with adjacent audio."""
    indices_by_path = defaultdict(list)
    for index, clip in enumerate(clips):
        indices_by_path[clip.path].append(index)
    intervals_s = np.array(
        [(clip.start_s, np.inf if clip.end_s is None else clip.end_s) for clip in clips]
    )
    for path, indices in indices_by_path.items():
        duration_s = recordings[path].duration_s
        starts_s, ends_s = np.minimum(intervals_s[indices], duration_s).T
        for index, start_s, end_s in zip(indices, starts_s, ends_s, strict=True):
            if end_s - start_s < window_s:
                min_start_s = min(ends_s.max(where=starts_s < start_s, initial=0), start_s)
                max_end_s = max(starts_s.min(where=ends_s > end_s, initial=duration_s), end_s)
                # A point label inside a longer label has no unlabelled audio around it.
                if max_end_s - min_start_s < window_s / _SUBFRAME_COUNT:
                    min_start_s, max_end_s = 0, duration_s
                padded_start_s = max(
                    min_start_s, min((start_s + end_s - window_s) / 2, max_end_s - window_s)
                )
                intervals_s[index] = padded_start_s, min(max_end_s, padded_start_s + window_s)
            else:
                intervals_s[index] = start_s, end_s
    return [(start_s, end_s) for start_s, end_s in intervals_s.tolist()]


def _compute_window_limit(window_counts: Sequence[int], max_total_count: int | None) -> int:
    """Return the per-clip window limit that gives about `max_total_count` windows in total."""
    limit = max(window_counts)
    while (
        max_total_count
        and limit > _WINDOWS_PER_CHUNK
        and sum(min(count, limit) for count in window_counts) > max_total_count
    ):
        limit = int(limit * 0.9)
    return limit
