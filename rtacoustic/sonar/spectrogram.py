"""Spectrogram rows for display."""

import math

import numpy as np

from rtacoustic.dsp.fft import rfft_rows
from rtacoustic.dsp.frames import extract_tapered_frames, make_hann_window
from rtacoustic.dsp.jit import Floats
from rtacoustic.stage import WindowSpec

_ROW_DURATION_S, _BATCH_DURATION_S = 0.032, 0.128


def convert_to_db(power: Floats) -> Floats:
    """Convert `power` to dB. The result is finite for zero power."""
    levels_db: Floats = 10 * np.log10(power + np.float32(1e-25))
    return levels_db


class Spectrogram:
    """Computes about 30 rows per second, of at most 513 bins, at any sample rate."""

    def __init__(self, rate_hz: int) -> None:
        n_fft = min(max(1 << round(math.log2(_ROW_DURATION_S * rate_hz)), 256), 1024)
        self._hop, self._taper = n_fft // 2, make_hann_window(n_fft)
        self._frames_per_row = max(1, round(_ROW_DURATION_S * rate_hz / self._hop))
        row_length = self._frames_per_row * self._hop
        batch_length = max(1, round(_BATCH_DURATION_S * rate_hz / row_length)) * row_length
        self.window = WindowSpec(rate_hz, batch_length + self._hop, batch_length)
        self.step_hz = rate_hz / n_fft
        self.bins_hz = self.step_hz * np.arange(self._hop + 1.0)
        self._psd_scale = np.float32(2 / (rate_hz * np.square(self._taper).sum()))

    def compute_psd(self, samples: Floats) -> Floats:
        """Return the power spectral density per Hz, (rows, bins), of one mono window."""
        frames = extract_tapered_frames(samples - samples.mean(), self._taper, self._hop)
        spectra = np.empty((len(frames), self._hop + 1), np.complex64)
        rfft_rows(frames, spectra)
        power = np.square(np.abs(spectra)).reshape(-1, self._frames_per_row, self._hop + 1)
        return np.asarray(power.mean(axis=1) * self._psd_scale)
