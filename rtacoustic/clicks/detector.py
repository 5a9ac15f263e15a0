"""Pulse detection: a band-pass envelope and an ordered-statistic CFAR threshold."""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft

from rtacoustic.config.click import ClickSettings
from rtacoustic.dsp.jit import Complexes, Doubles, Floats, Ints, kernel
from rtacoustic.errors import InputError

_STOPBAND_DB, _KAISER_BETA = 80.0, 7.86
_REFERENCE_GUARDS = 4  # the length of each CFAR reference window, in guard intervals
_MIN_REFERENCE_CELLS = 64  # independent envelope samples in each
_MIN_FRAME_S = 0.064
_FLOOR_SAMPLE_COUNT, _FLOOR_QUANTILE = 1024, 0.2
_MIN_RELATIVE_POWER = 1e-12  # to the frame's peak; below it lies float32 rounding error


class Pulses(NamedTuple):
    """The pulses of one frame, in time order."""

    columns: Ints  # of the envelope peaks
    channels: Ints
    noise_powers: Doubles  # the mean power of the noise's envelope


class PulseDetector:
    """Finds pulses in frames that overlap by two margins, so that each is seen with its context.

    A pulse is the envelope's maximum within a guard interval, and exceeds the noise in the
    reference windows on both sides (greatest-of OS-CFAR). Longer sounds fill a reference window.
    """

    def __init__(self, settings: ClickSettings, rate_hz: int, max_delay_s: float) -> None:
        """`max_delay_s` is how much later or earlier a pulse may arrive on another channel."""
        low_hz, high_hz = settings.band_hz[0], min(settings.band_hz[1], 0.48 * rate_hz)
        if high_hz < 1.01 * low_hz:
            raise InputError(
                f"click.band_hz starts at {low_hz:g} Hz, but audio at {rate_hz} Hz is usable up to "
                f"{0.48 * rate_hz:g} Hz; lower the band or raise the sample rate"
            )
        self.band_hz = low_hz, high_hz
        taps = _design_analytic_filter(low_hz, high_hz, rate_hz)
        cell_length = rate_hz / (high_hz - low_hz)
        self.guard_length = math.ceil(max(settings.max_duration_s * rate_hz, 8 * cell_length))
        self._reference_length = max(
            _REFERENCE_GUARDS * self.guard_length, math.ceil(_MIN_REFERENCE_CELLS * cell_length)
        )
        self._reference_step = max(int(cell_length), 1)
        self.edge_length = len(taps) // 2  # of the filter's transient at either end of the audio
        self.margin_length = self.edge_length + self.guard_length + self._reference_length
        self.margin_length += math.ceil(max_delay_s * rate_hz)
        min_length = max(_MIN_FRAME_S * rate_hz, 4 * self.margin_length)
        self.frame_length = 1 << math.ceil(math.log2(min_length))
        self.hop = self.frame_length - 2 * self.margin_length
        centred_taps = np.roll(np.pad(taps, (0, self.frame_length - len(taps))), -self.edge_length)
        self._response = fft.fft(centred_taps).real[: self.frame_length // 2 + 1].astype(np.float32)
        self._threshold = 10 ** (settings.threshold_db / 10)

    def filter_frame(self, frame: Floats) -> Complexes:
        """Return the band-passed analytic signal of `frame` (channels, samples), without delay."""
        spectra = fft.rfft(frame - frame[:, :1]) * self._response
        return np.asarray(fft.ifft(spectra, self.frame_length))

    def find_pulses(self, analytic: Complexes, channels: Ints, valid_columns: range) -> Pulses:
        """Search `channels` between the margins. Only `valid_columns` hold audio."""
        signals = analytic[channels]
        powers = signals.real**2 + signals.imag**2
        step = max(len(valid_columns) // _FLOOR_SAMPLE_COUNT, 1)
        samples = powers[:, valid_columns.start : valid_columns.stop : step]
        rank = int(_FLOOR_QUANTILE * samples.shape[1])
        # The envelope power of Gaussian noise is exponentially distributed.
        floors = np.partition(samples, rank)[:, rank] / -math.log1p(-_FLOOR_QUANTILE)
        floors = np.maximum(floors, _MIN_RELATIVE_POWER * powers.max(axis=1) + 1e-24)
        powers /= floors[:, None]
        ratios = powers.max(axis=0) if len(channels) > 1 else powers[0]
        start = max(self.margin_length, valid_columns.start + self.edge_length)
        stop = min(self.frame_length - self.margin_length, valid_columns.stop - self.edge_length)
        columns = start + np.flatnonzero(ratios[start : max(stop, 0)] > self._threshold)
        columns = _select_maxima(ratios, columns, self.guard_length)
        if not len(columns):
            return Pulses(columns, columns, np.empty(0))
        rows = powers[:, columns].argmax(axis=0)
        offsets = self.guard_length + np.arange(0, self._reference_length, self._reference_step)
        cells = powers[rows[:, None, None], columns[:, None, None] + np.array([-offsets, offsets])]
        medians = np.partition(cells, len(offsets) // 2)[..., len(offsets) // 2]
        noise_ratios = np.maximum(medians.max(axis=1) / math.log(2), 1.0).astype(np.float64)
        is_pulse = ratios[columns] > self._threshold * noise_ratios
        return Pulses(
            columns[is_pulse], channels[rows[is_pulse]], (noise_ratios * floors[rows])[is_pulse]
        )


@kernel
def _select_maxima(values: Floats, indices: Ints, radius: int) -> Ints:
    """Return those of `indices` at which `values` has its maximum within `radius`."""
    maxima, count = np.empty_like(indices), 0
    for index in indices:
        for distance in range(1, radius + 1):
            if max(values[index - distance], values[index + distance]) > values[index]:
                break
        else:
            maxima[count] = index
            count += 1
    return maxima[:count]


def _design_analytic_filter(low_hz: float, high_hz: float, rate_hz: int) -> Complexes:
    """Return a Kaiser-window FIR filter with a gain of 2 in the band, at positive frequencies."""
    transition_hz = min(low_hz / 2, (high_hz - low_hz) / 2, rate_hz / 2 - high_hz)
    half_length = math.ceil((_STOPBAND_DB - 8) / 14.36 * rate_hz / transition_hz / 2)
    times_s = np.arange(-half_length, half_length + 1) / rate_hz
    lowpass = np.sinc((high_hz - low_hz) * times_s) * np.kaiser(len(times_s), _KAISER_BETA)
    carrier = np.exp(1j * np.pi * (low_hz + high_hz) * times_s)
    return np.asarray(2 * lowpass / lowpass.sum() * carrier, np.complex64)
