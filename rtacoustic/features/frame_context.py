"""The detector's streaming features: band levels above the noise floor, pooled around a frame."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rtacoustic.config.section import NonNegative, SampleRateHz
from rtacoustic.dsp.frames import make_hann_window
from rtacoustic.dsp.jit import Floats, Ints

VERSION = 1
STEPS_PER_DB = 3  # of the SNR spectrogram, which therefore saturates at 85 dB

_FLOOR_QUANTILE = 0.2
_FLOOR_SAMPLE_COUNT = 96  # frames of the history that the quantile is taken from
_FLOOR_UPDATES_PER_HISTORY = 24
_QUANTILE_BIAS_DB = 5.0  # from that quantile to the median of noise in a band of one bin
_MAX_FLOOR_RANGE_DB = 60.0  # a band emptied by a codec or a resampler has no usable floor

type SnrFrames = NDArray[np.uint8]  # (frames, bands) or (frames, channels, bands)
_FrameCount = Annotated[int, Meta(ge=1, le=1 << 20)]


class FrameLayout(Struct, frozen=True, forbid_unknown_fields=True):
    """The time and frequency scales of a detector, which training derives from the labels."""

    rate_hz: SampleRateHz
    frame_length: Annotated[int, Meta(ge=16, le=1 << 21)]  # samples
    hop: Annotated[int, Meta(ge=1, le=1 << 20)]
    edges_hz: Annotated[tuple[NonNegative, ...], Meta(min_length=3, max_length=514)]
    # Pool i averages the frames from context_edges[i] up to context_edges[i + 1], relative to the
    # scored frame.
    context_edges: Annotated[
        tuple[Annotated[int, Meta(ge=-(1 << 20), le=1 << 20)], ...], Meta(min_length=2)
    ]
    floor_frame_count: _FrameCount  # the history of the noise floor
    warm_up_frame_count: _FrameCount  # the first frames of a stream share one floor

    def __post_init__(self) -> None:
        for edges in (self.edges_hz, self.context_edges):
            if np.any(np.diff(edges) <= 0):
                raise ValueError("edges_hz and context_edges must increase")
        if not self.context_edges[0] <= 0 < self.context_edges[-1] or self.hop > self.frame_length:
            raise ValueError("context_edges must enclose 0, and hop must not exceed frame_length")

    @property
    def hop_s(self) -> float:
        return self.hop / self.rate_hz

    @property
    def band_count(self) -> int:
        return len(self.edges_hz) - 2

    @property
    def feature_count(self) -> int:
        return (len(self.context_edges) - 1) * self.band_count

    @property
    def past_frame_count(self) -> int:
        return -self.context_edges[0]

    @property
    def future_frame_count(self) -> int:
        return self.context_edges[-1] - 1

    def get_time_s(self, frame_index: float) -> float:
        """Return the start of the hop-long interval at the centre of a frame."""
        return (frame_index * self.hop + (self.frame_length - self.hop) / 2) / self.rate_hz

    def get_frame_index(self, time_s: float) -> float:
        """Return the fractional frame index at `time_s`: the inverse of `get_time_s`."""
        return (time_s - self.get_time_s(0)) / self.hop_s


class _RunningFloor:
    """A causal running quantile of each band's level on one channel."""

    def __init__(self, layout: FrameLayout, bias_db: Floats) -> None:
        self._history_db = np.zeros((layout.floor_frame_count, layout.band_count), np.float32)
        self._bias_db = self._floor_db = bias_db
        self._frame_count = self._next_update = 0

    def subtract_floor(self, levels_db: Floats, shared_count: int) -> Floats:
        """Return `levels_db` (frames, bands) above the floor.

        The first `shared_count` frames get one floor, computed from all of them.
        """
        snr_db, start = np.empty_like(levels_db), 0
        while start < len(levels_db):
            is_update_due = self._frame_count >= self._next_update
            count = max(shared_count, 1) if is_update_due else self._next_update - self._frame_count
            frames_db = levels_db[start : start + count]
            indices = (self._frame_count + np.arange(len(frames_db))) % len(self._history_db)
            self._history_db[indices] = frames_db
            self._frame_count += len(frames_db)
            if is_update_due:
                self._update_floor()
            snr_db[start : start + count] = frames_db - self._floor_db
            start, shared_count = start + count, 0
        return snr_db

    def _update_floor(self) -> None:
        count = min(self._frame_count, len(self._history_db))
        sample_db = np.sort(self._history_db[: count : -(-count // _FLOOR_SAMPLE_COUNT)], axis=0)
        floor_db = sample_db[int(_FLOOR_QUANTILE * len(sample_db))] + self._bias_db
        self._floor_db = np.maximum(floor_db, np.quantile(floor_db, 0.75) - _MAX_FLOOR_RANGE_DB)
        interval = min(count // 4, len(self._history_db) // _FLOOR_UPDATES_PER_HISTORY)
        self._next_update = self._frame_count + interval


class SnrSpectrogram:
    """Converts a stream to band levels above each channel's noise floor, independent of gain.

    Digital silence has an SNR of 0 and leaves the floor unchanged.
    """

    def __init__(self, layout: FrameLayout, channel_count: int) -> None:
        self._layout = layout
        self._taper = make_hann_window(layout.frame_length)
        bins_hz, edges_hz = (
            np.fft.rfftfreq(layout.frame_length, 1 / layout.rate_hz),
            layout.edges_hz,
        )
        filters = np.array(
            [np.interp(bins_hz, edges_hz[i : i + 3], (0, 1, 0)) for i in range(layout.band_count)],
            np.float32,
        )
        bin_counts = np.maximum(filters.sum(axis=1), 1)
        self._filters = np.ascontiguousarray(filters.T / bin_counts)
        bias_db = (_QUANTILE_BIAS_DB / np.sqrt(bin_counts)).astype(np.float32)
        self._floors = [_RunningFloor(layout, bias_db) for _ in range(channel_count)]
        self._pending_db = np.zeros((0, channel_count, layout.band_count), np.float32)
        self._warm_up_count = layout.warm_up_frame_count  # 0 once the first frames are returned

    def process_samples(self, samples: Floats, is_last: bool = False) -> SnrFrames:
        """Return the next (frames, channels, bands), in steps of 1 / STEPS_PER_DB dB.

        `samples` (channels, samples) starts at the next frame; a partial last frame is ignored.
        """
        levels_db = np.concatenate([self._pending_db, self._compute_levels_db(samples)])
        if len(levels_db) < self._warm_up_count and not is_last:
            self._pending_db, levels_db = levels_db, levels_db[:0]
            return levels_db.astype(np.uint8)
        snr_db = np.zeros_like(levels_db)
        for channel_index, floor in enumerate(self._floors):
            has_signal = ~np.isnan(levels_db[:, channel_index, 0])
            snr_db[has_signal, channel_index] = floor.subtract_floor(
                levels_db[has_signal, channel_index], int(has_signal[: self._warm_up_count].sum())
            )
        self._pending_db, self._warm_up_count = self._pending_db[:0], 0
        snr: SnrFrames = (snr_db * STEPS_PER_DB + 0.5).clip(0, 255).astype(np.uint8)
        return snr

    def _compute_levels_db(self, samples: Floats) -> Floats:
        """Return (frames, channels, bands); NaN where half of a frame is constant."""
        length = self._layout.frame_length
        if samples.shape[1] < length:
            return self._pending_db[:0]
        frames = sliding_window_view(samples, length, axis=1)[:, :: self._layout.hop]
        differs = frames != frames[..., length // 2, None]
        has_signal = differs[..., : length // 2].any(axis=2) & differs[..., length // 2 :].any(
            axis=2
        )
        spectra = np.fft.rfft((frames - frames.mean(axis=2, keepdims=True)) * self._taper)
        power = (spectra.real**2 + spectra.imag**2) @ self._filters
        levels_db: Floats = 10 * np.log10(power + np.float32(1e-30))
        levels_db[~has_signal] = np.nan
        return levels_db.swapaxes(0, 1)


def pool_context(snr: SnrFrames, frame_indices: Ints, context_edges: Ints) -> Floats:
    """Return the mean SNR in dB of each pool, (frame_indices, pools, ...).

    `context_edges` is (pools + 1,) or (frame_indices, pools + 1). Frames outside `snr` count as 0.
    """
    sums = np.zeros((len(snr) + 1, *snr.shape[1:]), np.int32)
    np.cumsum(snr, axis=0, out=sums[1:])
    edge_sums = sums.take(frame_indices[:, None] + context_edges, axis=0, mode="clip")
    scale = (1 / (STEPS_PER_DB * np.diff(context_edges))).astype(np.float32)
    pooled_db: Floats = (edge_sums[:, 1:] - edge_sums[:, :-1]).astype(np.float32)
    pooled_db *= scale.reshape(scale.shape + (1,) * (snr.ndim - 1))
    return pooled_db


def compress_features(pooled_db: Floats) -> Floats:
    """Return the network's input rows for `pooled_db` (rows, pools, bands)."""
    rows: Floats = np.log1p(pooled_db * np.float32(0.25)).reshape(
        -1, math.prod(pooled_db.shape[1:])
    )
    return rows
