"""One interval above the noise floor, and the frames that belong to it."""

import math

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.jit import Doubles, Floats, kernel
from rtacoustic.events.spectrogram import Block

MIN_PAUSE_S = 0.3  # of inactivity, after which a sound has stopped for now

_RELEASE_RATIO = 0.4  # of the onset threshold
_ENVELOPE_DECAY_DB_PER_S = 1.0
# The last frames of a block may be the start of another sound, so they join the envelope later.
_ENVELOPE_LAG_FRAMES = 2
_NESTED_DECAY_S = 0.1  # for a nested sound to fall from its own threshold to the one beneath
# A continuous sound has been active this long, or for less if its level is constant.
_MIN_CONTINUOUS_S, _MIN_CONSTANT_S, _MIN_DUTY_CYCLE = 1.0, 0.2, 0.8
_MIN_CONSTANT_FRACTION = 0.6  # mean over peak power
# An impulse has a short attack and a short equivalent duration (energy over peak power). The next
# impulse after the given interval is another event, although their reverberation joins them.
_MAX_ATTACK_S, _MAX_IMPULSE_S, _MIN_IMPULSE_INTERVAL_S = 0.06, 0.09, 0.25
_MIN_IMPULSE_RISE, _MIN_IMPULSE_FRACTION = 8.0, 1e-3  # over the decay; of the last peak


class Segment:
    """Keeps the floor from before its onset, so it lasts as long as its sound.

    Arrays are (channels, bands).
    """

    def __init__(
        self, start_s: float, floor: Floats, threshold: Floats, max_gap_s: float, hop_s: float
    ) -> None:
        self.start_s, self.end_s = start_s, -math.inf  # the end is that of the last active frame
        self.floor, self.threshold, self.max_gap_s = floor, threshold, max_gap_s
        self.resumed_s = start_s  # after the latest pause
        self.is_open = True
        self.is_active: NDArray[np.bool_] = np.zeros(0, bool)  # (frames,) of the latest block
        self.is_continuous = False
        self.last_onset_s = -math.inf  # over the running floor
        self.envelope = np.zeros_like(floor)  # the sound's decaying peak power
        self.recent_powers = floor.copy()  # its mean power in the latest block
        self._hop_s, self._active_s = hop_s, 0.0
        self._template = np.zeros_like(floor)  # its distribution over channels and bands
        self._lagged_peaks = np.zeros_like(floor)
        self._max_steady_ratio = 0.0  # of the running floor over `threshold`
        # Of the power relative to `threshold`, summed over channels and bands.
        self._energy_s = self._peak_power = self._peak_s = self._final_power = 0.0

    def compute_mean_ratio(self, powers: Floats, reference: Floats) -> float:
        """Return `powers` over `reference`, averaged where this sound is."""
        return _compute_mean_ratio(powers, reference, self._template)

    def add_block(self, block: Block, powers: Floats, floor: Floats, above: Segment | None) -> None:
        """Find the active frames. The sound's shape is learned only with no segment `above`."""
        times_s = block.times_s
        first_frame = int(np.searchsorted(times_s, self.start_s))
        if above is None:
            self._learn_block(block, powers, first_frame)
        else:
            self._lagged_peaks[:] = 0
            if block.start_s - self.end_s > self._hop_s:  # it had stopped, so that is not it
                first_frame = int(np.searchsorted(times_s, above.end_s + _NESTED_DECAY_S))
        # A lasting sound ends halfway down in decibels, as the background may rise meanwhile.
        steady_ratio = self.compute_mean_ratio(floor, self.threshold)
        self._max_steady_ratio = max(self._max_steady_ratio, steady_ratio)
        floor_ratio = self.compute_mean_ratio(self.floor, self.threshold)
        release = max(_RELEASE_RATIO, math.sqrt(self._max_steady_ratio * floor_ratio))
        self.is_active = np.zeros(len(times_s), bool)
        active_count, last_frame = _find_active_frames(
            powers, self.threshold, self._template, first_frame, release,
            math.inf if above else release / _RELEASE_RATIO, self.is_active,
        )  # fmt: skip
        if active_count:
            first_s = float(times_s[self.is_active.argmax()])
            if first_s - self.end_s > MIN_PAUSE_S:
                self.resumed_s = first_s
            self._active_s += active_count * self._hop_s
            self.end_s = min(float(times_s[last_frame]) + self._hop_s, block.end_s)

    def find_next_impulse(self, block: Block, powers: Floats) -> float | None:
        """Return the time at which another sound starts, if this segment is an impulse."""
        if (
            self._peak_s - self.start_s > _MAX_ATTACK_S
            or self._energy_s > _MAX_IMPULSE_S * self._peak_power
        ):
            return None
        frame_powers = np.zeros(len(powers))
        _sum_excess(powers, self.threshold, 0, frame_powers)
        min_power = max(
            _MIN_IMPULSE_RISE * self._final_power, _MIN_IMPULSE_FRACTION * self._peak_power, 1.0
        )
        is_next = frame_powers > min_power
        is_next &= block.times_s > self._peak_s + _MIN_IMPULSE_INTERVAL_S
        return float(block.times_s[is_next.argmax()]) if is_next.any() else None

    def _learn_block(self, block: Block, powers: Floats, first_frame: int) -> None:
        is_constant = self._energy_s > _MIN_CONSTANT_FRACTION * self._active_s * self._peak_power
        self.is_continuous = self._active_s > max(
            _MIN_CONSTANT_S if is_constant else _MIN_CONTINUOUS_S,
            _MIN_DUTY_CYCLE * (block.start_s - self.start_s),
        )
        frame_powers = np.zeros(len(powers))
        _sum_excess(powers, self.threshold, first_frame, frame_powers)
        decay = 10 ** (-_ENVELOPE_DECAY_DB_PER_S * (block.end_s - block.start_s) / 10)
        _update_shape(
            powers, self.threshold, frame_powers, decay, self._template, self.envelope,
            self._lagged_peaks, self.recent_powers,
        )  # fmt: skip
        totals: list[float] = frame_powers.tolist()
        self._energy_s += sum(totals) * self._hop_s
        self._final_power = max(totals[-4:-1], default=0.0)
        if (peak := max(totals)) > self._peak_power:
            self._peak_power, self._peak_s = peak, float(block.times_s[totals.index(peak)])


@kernel
def _compute_mean_ratio(powers: Floats, reference: Floats, template: Floats) -> float:
    total, weight = 0.0, 1e-30
    for m, band in np.ndindex(template.shape):
        if template[m, band] > 0 and math.isfinite(powers[m, band]):
            total += float(template[m, band] * powers[m, band] / reference[m, band])
            weight += float(template[m, band])
    return total / weight


@kernel
def _sum_excess(powers: Floats, threshold: Floats, first_frame: int, sums: Doubles) -> None:
    """Add each frame's power above the release level, relative to `threshold`, to `sums`."""
    for t in range(first_frame, powers.shape[0]):
        for m, band in np.ndindex(threshold.shape):
            sums[t] += max(powers[t, m, band] / threshold[m, band] - _RELEASE_RATIO, 0.0)


@kernel
def _update_shape(
    powers: Floats,
    threshold: Floats,
    frame_powers: Doubles,
    decay: float,
    template: Floats,
    envelope: Floats,
    lagged_peaks: Floats,
    mean_powers: Floats,
) -> None:
    """Add the frames to `template`, each with about the same weight, and to `envelope`."""
    frame_count = powers.shape[0]
    settled_count = max(frame_count - _ENVELOPE_LAG_FRAMES, 1)
    for m, band in np.ndindex(threshold.shape):
        peak, total, lagged = max(decay * envelope[m, band], lagged_peaks[m, band]), 0.0, 0.0
        for t in range(frame_count):
            power = powers[t, m, band]
            if frame_powers[t] > 0:
                excess = max(power / threshold[m, band] - _RELEASE_RATIO, 0.0)
                template[m, band] += excess / (frame_powers[t] + 1)
            if t < settled_count:
                peak, total = max(peak, power), total + power
            else:
                lagged = max(lagged, power)
        envelope[m, band], lagged_peaks[m, band] = peak, lagged
        mean_powers[m, band] = total / settled_count


@kernel
def _find_active_frames(
    powers: Floats,
    threshold: Floats,
    template: Floats,
    first_frame: int,
    min_mean_ratio: float,
    min_peak_ratio: float,
    is_active: NDArray[np.bool_],
) -> tuple[int, int]:
    """Mark the frames that exceed a ratio over `threshold`; return their count and the last.

    The mean is weighted by `template`, a matched filter, so it fluctuates less than any one band.
    """
    active_count = last_frame = 0
    for t in range(first_frame, powers.shape[0]):
        margin = peak_ratio = 0.0
        for m, band in np.ndindex(threshold.shape):
            ratio = powers[t, m, band] / threshold[m, band]
            margin += template[m, band] * (ratio - min_mean_ratio)
            peak_ratio = max(peak_ratio, ratio)
        if margin > 0 or peak_ratio > min_peak_ratio:
            is_active[t], active_count, last_frame = True, active_count + 1, t
    return active_count, last_frame
