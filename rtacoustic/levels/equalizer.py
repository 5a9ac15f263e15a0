"""Correction of the sensors' frequency response in the time domain."""

import numpy as np
from scipy import fft

from rtacoustic.dsp.jit import Floats
from rtacoustic.levels.calibration import LevelCalibration

_FILTER_DURATION_S = 0.5  # resolves a response from about 5 Hz


class Equalizer:
    """A streaming minimum-phase FIR filter, designed by the real cepstrum, with overlap-save.

    Minimum phase adds no bulk delay, and also inverts the phase of a sensor's analogue roll-off.
    """

    def __init__(self, calibration: LevelCalibration, rate_hz: int) -> None:
        tap_count = fft.next_fast_len(round(_FILTER_DURATION_S * rate_hz), real=True)
        n_fft = 4 * tap_count
        corrections_db = calibration.compute_corrections_db(fft.rfftfreq(n_fft, 1 / rate_hz))
        cepstra = fft.irfft(corrections_db * (np.log(10) / 20))[:, : n_fft // 2]
        cepstra[:, 1:] *= 2
        self._taps = fft.irfft(np.exp(fft.rfft(cepstra, n_fft)))[:, :tap_count]
        self._transfer = np.empty((0, 0), np.complex128)
        self.reset_state()

    def reset_state(self) -> None:
        self._history: Floats | None = None

    def filter_samples(self, samples: Floats) -> Floats:
        """Return the corrected `samples`, (channels, samples), which follow the previous call's."""
        tap_count = self._taps.shape[1]
        if self._history is None:  # so that a DC offset is not a step
            self._history = np.repeat(samples.mean(axis=1, keepdims=True), tap_count, axis=1)
        padded = np.concatenate((self._history, samples), axis=1)
        self._history = padded[:, -tap_count:]
        n_fft = 2 * fft.next_fast_len((padded.shape[1] + 1) // 2, real=True)
        if self._transfer.shape[1] != n_fft // 2 + 1:
            self._transfer = fft.rfft(self._taps, n_fft)
        filtered = fft.irfft(fft.rfft(padded.astype(np.float64), n_fft) * self._transfer)
        return np.ascontiguousarray(filtered[:, tap_count : padded.shape[1]], np.float32)
