"""Arrival times by generalised cross-correlation (GCC) with the sound at its clearest sensor.

The weighting is the smoothed coherence transform (SCOT) of the template, limited to the
frequencies at which it exceeds the noise (Knapp and Carter 1976).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d
from scipy.signal import find_peaks

from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.multilateration.history import BlockHistory

MAX_TEMPLATE_S = 1.0
_MIN_TEMPLATE_S = 0.032
_SMOOTHING_BIN_COUNT = 9
_MIN_POWER_RATIO = 4.0  # of the template over the noise, in a frequency bin that is used
_MAX_WHITENING_RATIO = 30.0
_MIN_CORRELATION = 0.6  # enough for an impulse, which has too few samples to be significant
_MIN_LOG_ODDS = 6.0
_DIRECT_PEAK_FRACTION = 0.7  # an earlier peak this high is the direct path of a stronger echo


class Match(NamedTuple):
    time_s: float  # of the template's onset
    std_s: float
    correlation: float
    is_significant: bool  # unrelated sounds would hardly correlate so well


class Template:
    """The waveform that follows an onset."""

    def __init__(
        self,
        history: BlockHistory,
        sensor: int,
        onset_s: float,
        std_s: float,
        band_hz: tuple[float, float],
    ) -> None:
        self._history, rate_hz = history, history.rate_hz
        self._lead = lead = round(min(2 * std_s, MAX_TEMPLATE_S / 4) * rate_hz)
        start, max_length = round(onset_s * rate_hz) - lead, round(MAX_TEMPLATE_S * rate_hz)
        noise, samples = history.get_samples(sensor, start - max_length, 2 * max_length).reshape(
            2, -1
        )
        length = max(round(_MIN_TEMPLATE_S * rate_hz), 4 * lead)
        self._length = length = self._measure_length(samples, noise, length, band_hz)
        self._samples = samples[:length] - samples[:length].mean()
        self._frequencies_hz = frequencies_hz = fft.rfftfreq(length, 1 / rate_hz)
        powers, noise_powers = (
            uniform_filter1d(np.abs(fft.rfft(x - x.mean())) ** 2.0, _SMOOTHING_BIN_COUNT)
            for x in (self._samples, noise[-length:])
        )
        is_used = (powers > _MIN_POWER_RATIO * noise_powers) & (
            (frequencies_hz >= band_hz[0]) & (frequencies_hz <= band_hz[1])
        )
        min_power = (powers * is_used).max() / _MAX_WHITENING_RATIO + 1e-30
        self._gains = is_used / np.sqrt(np.maximum(powers, min_power))
        self._bandwidth_hz = _count_effective(powers * self._gains**2) * rate_hz / length

    def _measure_length(
        self, samples: Floats, noise: Floats, min_length: int, band_hz: tuple[float, float]
    ) -> int:
        """Return the sample count until the sound's power has fallen to a tenth of its peak."""
        frame_length = max(round(0.008 * self._history.rate_hz), 32)
        taper = np.hanning(frame_length)
        powers, noise_powers = (
            np.abs(fft.rfft(x[len(x) % frame_length :].reshape(-1, frame_length) * taper)) ** 2
            for x in (samples, noise)
        )
        frequencies_hz = fft.rfftfreq(frame_length, 1 / self._history.rate_hz)
        weights = (frequencies_hz <= band_hz[1]) / (noise_powers.mean(axis=0) + 1e-12)
        excess = uniform_filter1d(np.maximum(powers * weights - _MIN_POWER_RATIO, 0).sum(axis=1), 2)
        has_ended = excess < 0.1 * np.maximum.accumulate(excess)
        has_ended[: min_length // frame_length] = False
        return int(has_ended.argmax() + 1) * frame_length if has_ended.any() else len(samples)

    def find_match(self, sensor: int, expected_s: float, tolerance_s: float) -> Match | None:
        """Return the arrival at `sensor` within `tolerance_s` of `expected_s`, if it correlates."""
        rate_hz, length = self._history.rate_hz, self._length
        radius = math.ceil(tolerance_s * rate_hz)
        start, lag_count = round(expected_s * rate_hz) - radius, 2 * radius + 1
        samples = self._history.get_samples(sensor, start - self._lead, length + lag_count)
        if not (samples.any() and self._bandwidth_hz):
            return None
        n_fft = fft.next_fast_len(len(samples), real=True)
        gains = np.interp(fft.rfftfreq(n_fft, 1 / rate_hz), self._frequencies_hz, self._gains**2)
        template, segment = (fft.rfft(x - x.mean(), n_fft) for x in (self._samples, samples))
        # The magnitude of the analytic signal: an envelope has no cycle ambiguity.
        cross_spectrum = segment * template.conj() * gains.astype(np.float32)
        envelope = np.abs(fft.ifft(cross_spectrum, n_fft)[:lag_count])
        peaks, shape = find_peaks(
            envelope, _DIRECT_PEAK_FRACTION * envelope.max(), prominence=envelope.max() / 4,
            width=0, rel_height=0.2,
        )  # fmt: skip
        if not len(peaks):
            return None
        lag = int(peaks[0])
        first, second = (
            fft.ifft(fft.rfft(x) * self._gains, length)
            for x in (self._samples, samples[lag:][:length])
        )
        first_powers, second_powers = np.abs(first) ** 2, np.abs(second) ** 2 + 1e-100
        energy_product = first_powers.sum() * second_powers.sum()
        correlation = min(float(abs(np.vdot(first, second)) / np.sqrt(energy_product)), 0.999)
        # The number of independent samples, which is about 1 if both signals are impulses.
        duration = energy_product / (first_powers @ second_powers)
        sample_count = self._bandwidth_hz * float(duration) / rate_hz
        log_odds = -sample_count / 2 * math.log(1 - correlation**2)
        is_significant = log_odds > _MIN_LOG_ODDS + math.log1p(
            self._bandwidth_hz * lag_count / rate_hz
        )
        if not is_significant and correlation < _MIN_CORRELATION:
            return None
        std_s = max(float(shape["widths"][0]) / 2, 0.5) / rate_hz
        return Match((start + lag) / rate_hz, std_s, correlation, is_significant)


def _count_effective(weights: Doubles) -> float:
    """Return Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0
