"""Onset picking on each sensor: an STA/LTA trigger in octave bands, timed by the AIC picker.

The trigger is that of Allen (1978), and the picker that of Maeda (1985), here on band powers.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d, uniform_filter1d
from scipy.signal import butter, sosfilt

from rtacoustic.dsp.jit import Doubles, Floats

_FRAME_S = 0.002
# (STA, LTA) durations: one scale for impulses, and one for faint or slowly rising calls.
_SCALES_S = ((0.008, 0.064), (0.128, 0.768))
_MIN_STA_CYCLES, _MIN_LTA_RATIO = 6.0, 4  # time-bandwidth product of an STA; LTA over STA
_MAX_STA_S, _MAX_LTA_S = 0.4, 1.6
_NONSTATIONARY_VARIANCE = 0.04  # of log(STA / LTA) in real noise, beyond its sampling variance
_MIN_TRIGGER_SCORE = 28.0  # the sum over bands of squared z-scores
_MIN_POWER = 1e-14
_MIN_SEPARATION_S = 0.03
_MAX_SPLICE_DB, _SPLICE_FRAME_COUNT = 18.0, 10
_MIN_STD_FRACTION = 0.25  # of the STA duration


@dataclass(eq=False)
class Onset:
    """The arrival of a sound at one sensor."""

    sensor: int
    time_s: float
    std_s: float
    strength_db: float  # the rise in level, in the bands that rise
    total_rise_db: float  # over all bands: small if an ongoing sound only changed frequency
    band: int  # with the largest rise
    peak_powers: Doubles  # (bands,)
    centroid: float  # the mean band index, weighted by the amplitude that the sound adds
    is_located: bool = False

    def compute_loss_db(self, other: Onset) -> float:
        """Return how much weaker this is than `other`, in its own band."""
        return 10 * math.log10(other.peak_powers[self.band] / self.peak_powers[self.band])


class OnsetPicker:
    """Finds onsets in consecutive blocks. Digital silence counts as missing audio."""

    def __init__(self, rate_hz: int, band_hz: tuple[float, float], sensor_count: int) -> None:
        band_count = max(round(math.log2(band_hz[1] / band_hz[0])), 1)
        edges_hz = np.geomspace(*band_hz, band_count + 1)
        self._filters = [
            butter(2, edges_hz[k : k + 2], "bandpass", fs=rate_hz, output="sos")
            for k in range(band_count)
        ]
        self._hop = round(_FRAME_S * rate_hz)
        self._frame_s = frame_s = self._hop / rate_hz
        widths_hz, scales_s = np.diff(edges_hz), np.array(_SCALES_S)
        sta_s = np.clip(_MIN_STA_CYCLES / widths_hz, scales_s[:, :1], _MAX_STA_S)
        lta_s = np.clip(_MIN_LTA_RATIO * sta_s, scales_s[:, 1:], _MAX_LTA_S)
        # These are (scales, bands).
        self._sta_counts, self._lta_counts = np.round([sta_s / frame_s, lta_s / frame_s]).astype(
            int
        )
        self._log_ratio_stds = np.sqrt(
            (1 / sta_s + 1 / lta_s) / widths_hz + _NONSTATIONARY_VARIANCE
        )
        self._reach = reach = int(self._sta_counts.max())
        self._past_count, self._future_count = int(self._lta_counts.max()) + 2 * reach, 3 * reach
        self._sensor_count = sensor_count
        self.reset_state()

    def reset_state(self) -> None:
        shape = (self._sensor_count, len(self._filters))
        self._filter_states = np.zeros((shape[1], 2, shape[0], 2))
        self._offsets: Doubles | None = None
        self._remainder = np.zeros((shape[0], 0))
        self._powers = np.zeros((*shape, self._past_count))  # 0 where audio is missing
        self._first_frame = -self._past_count
        self._held: list[Onset] = []  # until no duplicate can follow
        self._recent: list[Onset] = []

    @property
    def complete_s(self) -> float:
        """Every onset before this time, counted from the first sample, has been returned."""
        return (self._first_frame + self._past_count - self._reach) * self._frame_s

    def process_samples(self, samples: Floats, *, is_last: bool = False) -> list[Onset]:
        """Add `samples` (sensors, samples) and return new onsets, timed from the first sample."""
        padding = np.zeros((*self._powers.shape[:2], self._future_count * is_last))
        self._powers = np.concatenate(
            [self._powers, self._compute_powers(samples), padding], axis=2
        )
        frame_count = self._powers.shape[2] - self._past_count - self._future_count
        if frame_count > 0:
            self._pick_onsets(frame_count)
            self._powers = self._powers[..., frame_count:]
            self._first_frame += frame_count
        until_s = math.inf if is_last else self.complete_s
        onsets = [onset for onset in self._held if onset.time_s < until_s]
        self._held = [onset for onset in self._held if onset.time_s >= until_s]
        self._recent = [o for o in (*self._recent, *onsets) if o.time_s > self.complete_s - 2]
        return [replace(onset) for onset in onsets]

    def _compute_powers(self, samples: Floats) -> Doubles:
        """Return the mean power in each band and whole frame; shape (sensors, bands, frames)."""
        joined = np.concatenate([self._remainder, samples], axis=1)
        frame_count = joined.shape[1] // self._hop
        signal, self._remainder = np.split(joined, [frame_count * self._hop], axis=1)
        shape = (len(signal), frame_count, self._hop)
        powers = np.zeros((len(signal), len(self._filters), frame_count))
        if not frame_count:
            return powers
        if self._offsets is None:  # a DC offset would be a step at the first sample
            self._offsets = signal[:, :1]
        centred = signal - self._offsets + 1e-20  # the constant prevents slow subnormal numbers
        for band, sections in enumerate(self._filters):
            filtered, self._filter_states[band] = sosfilt(
                sections, centred, zi=self._filter_states[band]
            )
            powers[:, band] = np.vecdot(filtered.reshape(shape), filtered.reshape(shape))
        has_audio = signal.reshape(shape).any(axis=2)
        return np.asarray((powers / self._hop + _MIN_POWER) * has_audio[:, None])

    def _pick_onsets(self, frame_count: int) -> None:
        powers, reach = self._fill_missing_frames(), self._reach
        sums = np.cumulative_sum(powers, axis=2, include_initial=True)
        start, stop = self._past_count - reach, self._past_count + frame_count + reach
        for scale, stds in enumerate(self._log_ratio_stds):
            sta, lta = np.empty((2, *powers.shape[:2], stop - start))
            counts = zip(self._sta_counts[scale], self._lta_counts[scale], strict=True)
            for band, (short, long) in enumerate(counts):
                row = sums[:, band]
                sta[:, band] = (row[:, start + short : stop + short] - row[:, start:stop]) / short
                lta[:, band] = (row[:, start:stop] - row[:, start - long : stop - long]) / long
            lta = np.maximum(lta, _MIN_POWER)
            band_scores = (np.log(np.maximum(sta / lta, 1)) / stds[:, None]) ** 2
            scores = band_scores.sum(axis=1)
            radius = max(self._sta_counts[scale].min(), round(_MIN_SEPARATION_S / self._frame_s))
            is_peak = (scores > _MIN_TRIGGER_SCORE) & (
                scores == maximum_filter1d(scores, 2 * radius + 1)
            )
            for sensor, index in np.argwhere(is_peak[:, reach:-reach]).tolist():
                at_peak = (sensor, slice(None), index + reach)
                onset = self._measure_onset(
                    sensor, powers[sensor], self._past_count + index,
                    self._sta_counts[scale], band_scores[at_peak], lta[at_peak],
                )  # fmt: skip
                if not self._is_splice(onset):
                    self._hold_onset(onset)

    def _hold_onset(self, onset: Onset) -> None:
        """Keep the sharpest of the onsets that several bands and scales give for one arrival."""
        duplicates = [other for other in self._held if _is_same_onset(onset, other)]
        if all(onset.std_s < other.std_s / 2 for other in duplicates) and not any(
            _is_same_onset(onset, other) for other in self._recent
        ):
            self._held = [*(other for other in self._held if other not in duplicates), onset]

    def _is_continuous(self, has_audio: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return False where the frames (..., frames) are too few to be more than a gated sound."""
        return np.asarray(has_audio.sum(axis=-1) > 0.9 * self._future_count)

    def _is_splice(self, onset: Onset) -> bool:
        """Return True if `onset` is only the click at which continuous audio starts or stops."""
        has_audio = self._powers[onset.sensor, 0] > 0
        frame = round(onset.time_s / self._frame_s)
        index = frame - self._first_frame
        return frame < _SPLICE_FRAME_COUNT or bool(
            onset.strength_db < _MAX_SPLICE_DB
            and not has_audio[index - _SPLICE_FRAME_COUNT : index + _SPLICE_FRAME_COUNT].all()
            and self._is_continuous(has_audio)
        )

    def _fill_missing_frames(self) -> Doubles:
        """Return the powers with the median in place of missing audio, whose end is no onset."""
        is_missing = self._powers[:, 0] == 0
        powers = self._powers.copy() if is_missing.any() else self._powers
        for sensor in np.flatnonzero(is_missing.any(axis=1) & self._is_continuous(~is_missing)):
            smoothed = uniform_filter1d(powers[sensor][:, ~is_missing[sensor]], 8)
            powers[sensor][:, is_missing[sensor]] = np.median(smoothed, axis=1, keepdims=True)
        return powers

    def _measure_onset(
        self,
        sensor: int,
        powers: Doubles,
        index: int,
        sta_counts: Doubles,
        band_scores: Doubles,
        lta: Doubles,
    ) -> Onset:
        """Time the onset near frame `index` of `powers` (bands, frames)."""
        weights, band = band_scores / band_scores.sum(), int(band_scores.argmax())
        span = round(float(weights @ sta_counts))
        start = index - 2 * span - 4
        envelope = (weights / lta) @ powers[:, start : index + span + 1]
        index = start + _find_change_point(envelope[: max(envelope.argmax() + 2, span + 6)])
        index = max(index, self._past_count - self._reach)
        following = uniform_filter1d(powers[:, index : index + 2 * span], max(span // 4, 1))
        rise = (weights / lta) @ following
        rise_count = int(np.argmax(rise >= min(rise.max() / 2, 30)))
        # A call may keep rising: its peak comes before the first fall of 6 dB.
        later = uniform_filter1d(powers[:, index : index + self._reach], max(span // 4, 4))
        levels = (weights / lta) @ later
        has_fallen = np.append(levels < np.maximum.accumulate(levels) / 4, True)
        peak_powers = np.maximum(later[:, : has_fallen.argmax()].max(axis=1), following.max(axis=1))
        # Each band's power above its noise, so that the rise does not depend on the noise's colour.
        floor = np.partition(powers[:, ::8], powers.shape[1] // 24)[:, powers.shape[1] // 24]
        previous = np.maximum(powers[:, index - span : index].mean(axis=1) - 4 * floor, 0)
        excess = np.maximum(powers[:, index : index + span].mean(axis=1) - 4 * floor, 0)
        min_power = floor[band] + _MIN_POWER
        amplitudes = np.sqrt(np.maximum(peak_powers - 3 * lta, 0)) + _MIN_POWER
        return Onset(
            sensor=sensor,
            time_s=(self._first_frame + index) * self._frame_s,
            std_s=max(rise_count, _MIN_STD_FRACTION * span) * self._frame_s,
            strength_db=10 * math.log10(max(float(rise.max()), 1)),
            total_rise_db=10
            * math.log10((excess.sum() + min_power) / (previous.sum() + min_power)),
            band=band,
            peak_powers=peak_powers + _MIN_POWER,
            centroid=float(np.average(np.arange(len(lta)), weights=amplitudes)),
        )


def _find_change_point(powers: Doubles) -> int:
    """Return the index of the rise that minimises the AIC of two stationary segments."""
    sums, counts = np.cumsum(powers), np.arange(1, len(powers))
    before, after = sums[:-1] / counts, (sums[-1] - sums[:-1]) / counts[::-1]
    aic = counts * np.log(before + 1e-9) + counts[::-1] * np.log(after + 1e-9)
    return int(np.where(after > before, aic, np.inf).argmin()) + 1


def _is_same_onset(first: Onset, second: Onset) -> bool:
    tolerance_s = max(_MIN_SEPARATION_S, 3 * first.std_s, 3 * second.std_s)
    return first.sensor == second.sensor and abs(first.time_s - second.time_s) < tolerance_s
