"""Per-window detection of faulty channels: NaN, dead, duplicate, noisy or clipped."""

from bisect import bisect_right
from collections.abc import Sequence
from statistics import median_high, median_low

import numpy as np
from numpy.typing import NDArray

from rtacoustic.array.profile import ArrayProfile
from rtacoustic.config.section import to_xyz
from rtacoustic.dsp.diagnosis import (
    COHERENCE_FRAME_COUNT,
    compute_channel_statistics,
    compute_max_coherence,
)
from rtacoustic.dsp.frames import make_hann_window
from rtacoustic.dsp.jit import Floats, Ints
from rtacoustic.messages.base import Message
from rtacoustic.messages.status import ChannelHealth
from rtacoustic.pipeline.sample_buffer import MAX_SAMPLE_MAGNITUDE
from rtacoustic.stage import Stage, StageContext, WindowBatch, WindowSpec

_WINDOW_S = 0.128
_FAULT_HOLD_WINDOWS = 12  # a transient fault is held this long, so that a status reports it
_MIN_STUCK_WINDOWS = 2  # constant while others have signal (dead), or a copy (duplicate)
_MIN_OUTLIER_WINDOWS = 8  # with power outside the ratios below: dead or noisy
_MIN_POWER_RATIO, _MAX_POWER_RATIO = 1e-4, 1e3  # relative to the median channel
_COHERENCE_INTERVAL_WINDOWS = 8  # between coherence checks while no channel is suspect
_MAX_NEIGHBOUR_DELAY_S = 1.5e-3  # sensors within this travel time have coherent signals
_MIN_MEDIAN_COHERENCE, _MIN_CHANNEL_COHERENCE, _MIN_INCOHERENT_COUNT = 0.6, 0.2, 2
# Static: in most frequency bins, a channel has this much more power than the median channel and is
# incoherent.
_STATIC_BIN_POWER_RATIO = 30.0
# It is looked for above these ratios of total power: with each coherence check, and in any window.
_STATIC_PERIODIC_POWER_RATIO, _STATIC_IMMEDIATE_POWER_RATIO = 1.3, 8.0


class _ChannelState:
    """The fault counters of one channel. They count consecutive windows."""

    def __init__(self) -> None:
        self.nan_until = self.clipped_until = self.static_until = self.static_count = 0
        self.constant_count = self.stuck_count = self.low_power_count = self.high_power_count = (
            self.duplicate_count
        ) = self.incoherent_count = 0
        self.incoherent_health: ChannelHealth = "noisy"  # reported at _MIN_INCOHERENT_COUNT

    def get_health(self, window_index: int) -> ChannelHealth:
        if window_index < self.nan_until:
            return "nan"
        if (
            self.stuck_count >= _MIN_STUCK_WINDOWS
            or self.constant_count >= _FAULT_HOLD_WINDOWS
            or self.low_power_count >= _MIN_OUTLIER_WINDOWS
        ):
            return "dead"
        if self.duplicate_count >= _MIN_STUCK_WINDOWS:
            return "duplicate"
        if self.high_power_count >= _MIN_OUTLIER_WINDOWS or window_index < self.static_until:
            return "noisy"
        if self.incoherent_count >= _MIN_INCOHERENT_COUNT:
            return self.incoherent_health
        return "clipped" if window_index < self.clipped_until else "ok"


class HealthStage(Stage):
    """Runs before every other stage, and provides the healthy channel mask of their windows."""

    topics = ()

    def __init__(self, context: StageContext) -> None:
        length = round(_WINDOW_S * context.sample_rate)
        self.window = WindowSpec(context.sample_rate, length, length)
        self.states: list[ChannelHealth] = ["ok"] * context.channel_count
        # Power is comparable only within one array, not across a recorder's unrelated inputs.
        self._is_array = len(context.config.array.positions_m or ()) > 1
        self._is_array &= not ArrayProfile.is_sparse(context.config)  # each has its own noise
        self._neighbour_pairs = _find_neighbour_pairs(context)
        self._paired_channels: list[int] = sorted(set(self._neighbour_pairs.ravel().tolist()))
        self._taper = make_hann_window(1 << (length // COHERENCE_FRAME_COUNT).bit_length() - 1)
        self._statistics = np.zeros((context.channel_count, 4))
        self._coherence = np.zeros(context.channel_count)
        self._reset_state()

    def _reset_state(self) -> None:
        self._channel_states = [_ChannelState() for _ in self.states]
        self._invalid_channels: dict[int, set[int]] = {}  # by window index
        self._mask_times_s = [-np.inf]
        self._masks = [np.ones((1, len(self.states)), np.bool_)]
        self._previous_states: list[ChannelHealth] = ["ok"] * len(self.states)

    def record_invalid_samples(self, first_sample: int, samples: Floats) -> None:
        """Record the windows where `samples` (samples, channels) are NaN or out of range."""
        rows, channels = np.nonzero(~(np.abs(samples) <= MAX_SAMPLE_MAGNITUDE))
        channel_count = len(self.states)
        for key in np.unique(
            (first_sample + rows) // self.window.hop * channel_count + channels
        ).tolist():
            self._invalid_channels.setdefault(key // channel_count, set()).add(key % channel_count)

    def get_healthy_mask(self, ends_s: Sequence[float]) -> NDArray[np.bool_]:
        """Return the (times, channels) mask in effect at `ends_s`. No row is all False."""
        if ends_s[0] >= self._mask_times_s[-1]:
            return self._masks[-1].repeat(len(ends_s), axis=0)
        return np.concatenate(
            [self._masks[bisect_right(self._mask_times_s, t) - 1] for t in ends_s]
        )

    def discard_masks_before(self, time_s: float) -> None:
        """Discard the masks that were superseded by `time_s`."""
        while len(self._mask_times_s) > 1 and self._mask_times_s[1] <= time_s:
            del self._mask_times_s[0], self._masks[0]

    def process(self, batch: WindowBatch) -> Sequence[Message]:
        for i in range(batch.window_count):
            window_index, start = batch.first_window_index + i, batch.offset + i * self.window.hop
            compute_channel_statistics(batch.buffer, start, self.window.length, self._statistics)
            variances = self._check_channel_statistics(window_index)
            if self._is_array:
                self._check_relative_power(variances)
            is_due = window_index < 4 or window_index % _COHERENCE_INTERVAL_WINDOWS == 0
            if len(self._paired_channels) > 2:
                samples = batch.buffer[:, start : start + self.window.length]
                self._check_static(window_index, samples, variances, is_due=is_due)
            has_suspect = any(
                0 < channel.incoherent_count < _MIN_INCOHERENT_COUNT
                for channel in self._channel_states
            )
            if len(self._paired_channels) > 2 and (is_due or has_suspect):
                compute_max_coherence(
                    batch.buffer,
                    start,
                    self._taper,
                    self._statistics,
                    self._neighbour_pairs,
                    self._coherence,
                )
                self._check_neighbour_coherence(variances)
            self.states = [channel.get_health(window_index) for channel in self._channel_states]
            if self.states != self._previous_states:
                self._previous_states = self.states
                # A clipped transient still gives a valid DOA, so clipped channels stay in use.
                mask = np.array([[state in ("ok", "clipped") for state in self.states]])
                self._masks.append(mask if mask.any() else ~mask)
                self._mask_times_s.append(batch.get_times_s(i)[1])
        return ()

    def finish(self, tail: WindowBatch) -> Sequence[Message]:
        self._reset_state()
        return ()

    def _check_channel_statistics(self, window_index: int) -> list[float]:
        """Update the NaN, constant, duplicate and clipping counters. Return the variances."""
        rows = self._statistics.tolist()
        variances = [row[1] for row in rows]
        has_signal = any(variances)
        for channel_index in self._invalid_channels.pop(window_index, ()):
            self._channel_states[channel_index].nan_until = window_index + _FAULT_HOLD_WINDOWS
        for channel_index, (channel, row) in enumerate(
            zip(self._channel_states, rows, strict=True)
        ):
            _, variance, peak, clipped_fraction = row
            if variance:
                channel.constant_count = channel.stuck_count = 0
                channel.duplicate_count = (
                    channel.duplicate_count + 1 if rows.index(row) < channel_index else 0
                )
            else:
                channel.constant_count = channel.constant_count + 1 if not has_signal else 0
                channel.stuck_count += has_signal
            if variance and clipped_fraction > (0.001 if peak >= 0.999 else 0.05):
                channel.clipped_until = window_index + _FAULT_HOLD_WINDOWS
        return variances

    def _check_relative_power(self, variances: list[float]) -> None:
        nonzero_variances = [variance for variance in variances if variance] or [0.0]
        # With two channels either could be the outlier; median_high trusts the stronger one.
        min_variance, max_variance = (
            median_high(nonzero_variances) * _MIN_POWER_RATIO,
            median_high(nonzero_variances) * _MAX_POWER_RATIO,
        )
        for channel, variance in zip(self._channel_states, variances, strict=True):
            channel.low_power_count = (
                channel.low_power_count + 1 if 0 < variance < min_variance else 0
            )
            channel.high_power_count = (
                channel.high_power_count + 1 if variance > max_variance else 0
            )

    def _check_static(
        self, window_index: int, samples: Floats, variances: list[float], *, is_due: bool
    ) -> None:
        """Flag a channel with broadband noise of its own, even if sound is louder in some bins."""
        median_variance = median_high(variances[index] for index in self._paired_channels)
        for channel_index in self._paired_channels:
            channel = self._channel_states[channel_index]
            is_flagged = window_index < channel.static_until
            min_ratio = _STATIC_PERIODIC_POWER_RATIO if is_due else _STATIC_IMMEDIATE_POWER_RATIO
            has_static = (
                median_variance > 0
                and (
                    is_flagged
                    or channel.static_count > 0
                    or variances[channel_index] > min_ratio * median_variance
                )
                and _detect_static(
                    samples[self._paired_channels],
                    self._paired_channels.index(channel_index),
                    self._taper,
                )
            )
            channel.static_count = channel.static_count + 1 if has_static else 0
            if has_static and (is_flagged or channel.static_count >= _MIN_INCOHERENT_COUNT):
                channel.static_until = window_index + _FAULT_HOLD_WINDOWS

    def _check_neighbour_coherence(self, variances: list[float]) -> None:
        """Flag a channel that is incoherent with its neighbours while most are coherent."""
        coherences = self._coherence.tolist()
        median_coherence = median_high(
            coherences[channel_index] for channel_index in self._paired_channels
        )
        if median_coherence < _MIN_MEDIAN_COHERENCE:  # inconclusive: no common signal
            for channel in self._channel_states:
                channel.incoherent_count *= channel.incoherent_count >= _MIN_INCOHERENT_COUNT
            return
        for channel_index in self._paired_channels:
            channel = self._channel_states[channel_index]
            channel.incoherent_count = (
                channel.incoherent_count + 1
                if coherences[channel_index] < _MIN_CHANNEL_COHERENCE
                else 0
            )
            if channel.incoherent_count == _MIN_INCOHERENT_COUNT:
                channel.incoherent_health = (
                    "dead" if variances[channel_index] < median_low(variances) / 30 else "noisy"
                )


def _detect_static(samples: Floats, row: int, taper: Floats) -> bool:
    """Return True if channel `row` of `samples` (channels, n) has static in most frequency bins."""
    frames = samples[:, : COHERENCE_FRAME_COUNT * len(taper)].reshape(len(samples), -1, len(taper))
    spectra = np.fft.rfft(frames * taper)[..., 2:].astype(complex)  # above DC leakage
    powers = np.sum(np.abs(spectra) ** 2, axis=1) + 1e-100
    coherences = np.abs(np.sum(spectra * spectra[row].conj(), axis=1)) ** 2 / powers / powers[row]
    is_static = (np.delete(coherences, row, axis=0).max(axis=0) < _MIN_MEDIAN_COHERENCE / 2) & (
        powers[row] > _STATIC_BIN_POWER_RATIO * np.sort(powers, axis=0)[len(powers) // 2]
    )
    return bool(is_static.mean() > 0.5)


def _find_neighbour_pairs(context: StageContext) -> Ints:
    """Return (pairs, 2): each sensor with up to three nearest within `_MAX_NEIGHBOUR_DELAY_S`."""
    positions_m = np.array([to_xyz(point) for point in context.config.array.positions_m or ()])
    pairs: set[tuple[int, int]] = set()
    for channel_index, position_m in enumerate(positions_m):
        delays_s = (
            np.linalg.norm(positions_m - position_m, axis=1) / context.config.medium.speed_mps
        )
        nearest = [
            k for k in np.argsort(delays_s)[:4].tolist() if delays_s[k] < _MAX_NEIGHBOUR_DELAY_S
        ]
        pairs.update(
            (min(channel_index, k), max(channel_index, k)) for k in nearest if k != channel_index
        )
    return np.array(sorted(pairs), np.int64).reshape(-1, 2)
