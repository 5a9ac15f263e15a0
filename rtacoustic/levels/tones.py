"""Detection of the steady tones of acoustic calibrators and of recorders' self-tests."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import fft

from rtacoustic.dsp.frames import make_hann_window
from rtacoustic.dsp.jit import Floats

_FRAME_S = 0.05
_MIN_FREQUENCY_HZ = 100.0  # wind, flow noise and DC lie below
_LOBE_OFFSETS = np.arange(-3, 4)  # bins that hold 99.99% of a Hann-windowed tone
_MIN_POWER_FRACTION = 0.5
_MAX_STEP_DB, _MAX_STEP_HZ = 0.2, 2.0  # between frames; animals' whistles vary more


class Tone(NamedTuple):
    start_s: float
    end_s: float
    frequency_hz: float
    level_db: float  # re full scale, without the noise at other frequencies


class ToneAnalyser:
    """The spectrogram of mono `samples`, in 50 ms frames without overlap."""

    def __init__(self, samples: Floats, rate_hz: int) -> None:
        length = round(_FRAME_S * rate_hz)
        self._frame_s, window = length / rate_hz, make_hann_window(length)
        frames = samples[: len(samples) // length * length].reshape(-1, length)
        spectra = fft.rfft((frames - frames.mean(axis=1, keepdims=True)) * window)
        self._powers = np.square(np.abs(spectra)) * np.float32(2 / (length * (window @ window)))

    def find_tones(self, min_duration_s: float) -> list[Tone]:
        """Return the runs of frames that one tone of constant frequency and level dominates."""
        powers, first_bin = self._powers, round(_MIN_FREQUENCY_HZ * self._frame_s)
        peak_bins = first_bin + powers[:, first_bin:].argmax(axis=1)
        lobe_bins = np.minimum(peak_bins[:, None] + _LOBE_OFFSETS, powers.shape[1] - 1)
        lobes = np.take_along_axis(powers, lobe_bins, axis=1).astype(np.float64) + 1e-30
        tone_powers = lobes.sum(axis=1)
        frequencies_hz = (lobes * lobe_bins).sum(axis=1) / tone_powers / self._frame_s
        levels_db = 10 * np.log10(tone_powers)
        is_tonal = tone_powers > _MIN_POWER_FRACTION * powers[:, first_bin:].sum(axis=1) + 1e-20
        is_continued = (
            (is_tonal[1:] & is_tonal[:-1])
            & (np.abs(np.diff(levels_db)) <= _MAX_STEP_DB)
            & (np.abs(np.diff(frequencies_hz)) <= _MAX_STEP_HZ)
        )
        boundaries = [0, *(np.flatnonzero(~is_continued) + 1).tolist(), len(powers)]
        return [
            Tone(
                start * self._frame_s,
                stop * self._frame_s,
                float(np.median(frequencies_hz[start:stop])),
                float(np.median(levels_db[start:stop])),
            )
            for start, stop in pairwise(boundaries)
            if stop - start >= round(min_duration_s / _FRAME_S)
        ]

    def measure_level_db(self, frequency_hz: float, start_s: float) -> float:
        """Return the median level near `frequency_hz`, in dB re full scale, from `start_s` on."""
        centre_bin = round(frequency_hz * self._frame_s)
        bins = np.minimum(centre_bin + _LOBE_OFFSETS, self._powers.shape[1] - 1)
        powers = self._powers[round(start_s / self._frame_s) :, bins].sum(axis=1)
        return float(10 * np.log10(np.median(powers) + 1e-30))
