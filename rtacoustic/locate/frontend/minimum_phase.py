"""Minimum-phase (causal) whitening, which moves echo energy into the direct-path peak.

PHAT flattens the magnitude spectrum and keeps the phase, so the loudest arrival has the highest
correlation peak. A channel's magnitude ripple also determines the minimum-phase part of the phase
that its echoes add. Dividing by magnitude and minimum phase together (homomorphic deconvolution)
cancels echoes weaker than the direct path, attenuates stronger ones, and removes pitch periodicity.
"""

import numpy as np
from scipy import fft

from rtacoustic.dsp.frames import make_hann_window
from rtacoustic.dsp.jit import Floats, Ints
from rtacoustic.locate.frontend.stft import EPSILON
from rtacoustic.locate.parameters import WHITENING
from rtacoustic.stage import WindowSpec


class MinimumPhaseWhitener:
    """Divides each channel by its own minimum-phase spectrum, computed from the real cepstrum."""

    def __init__(self, window: WindowSpec, channels: Ints) -> None:
        self._channels, length = channels, window.length
        self._fft_size = fft.next_fast_len(length, real=True)
        ramp_length = round(WHITENING.taper_fraction * length)
        self._taper = np.insert(
            make_hann_window(2 * ramp_length), ramp_length, np.ones(length - 2 * ramp_length)
        )
        lifter_length = round(WHITENING.lifter_fraction * length)
        self._lifter = 2 * np.minimum(2 * make_hann_window(2 * lifter_length)[lifter_length:], 1)
        self._lifter[0] = 1

    def whiten_window(self, buffer: Floats, offset: int) -> Floats:
        """Return the whitened window at `offset` in `buffer`; shape (channels, FFT size)."""
        samples = buffer[self._channels, offset : offset + len(self._taper)]
        samples -= samples[:, :1]  # so that a constant input gives exactly 0
        samples -= samples.mean(axis=1, keepdims=True)
        spectra = fft.rfft(samples * self._taper, self._fft_size)
        cepstra = fft.irfft(np.log(np.abs(spectra) + EPSILON), self._fft_size)
        spectra *= np.exp(-fft.rfft(cepstra[:, : len(self._lifter)] * self._lifter, self._fft_size))
        return np.asarray(fft.irfft(spectra, self._fft_size))
