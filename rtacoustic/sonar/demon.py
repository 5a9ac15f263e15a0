"""DEMON (detection of envelope modulation on noise): the broadband envelope spectrum."""

from collections import deque
from itertools import combinations, pairwise

import numpy as np

from rtacoustic.dsp.envelope import compute_band_envelope, compute_modulation_spectrum
from rtacoustic.dsp.frames import make_vorbis_ramp
from rtacoustic.dsp.jit import Complexes, Floats
from rtacoustic.features.background import estimate_background
from rtacoustic.sonar import lofar

HISTORY_S = 14
_ENVELOPE_RATE_HZ = 512
_N_FFT = 16 * _ENVELOPE_RATE_HZ
STEP_HZ = _ENVELOPE_RATE_HZ / _N_FFT
_BIN_COUNT = round(200 / STEP_HZ) + 1
_BACKGROUND_HALF_WIDTH = round(3 / STEP_HZ)
_MAX_OCTAVE_COUNT, _MIN_EDGE_BIN = 7, 160
_MAX_NOISE_PROMINENCE = 8.0


class DemonAnalyser:
    """Keeps one power envelope per octave, since the modulation may be in any of them."""

    def __init__(self, bin_count: int) -> None:
        edges = [bin_count >> shift for shift in range(_MAX_OCTAVE_COUNT, -1, -1)]
        self._octaves = list(pairwise(edge for edge in edges if edge >= _MIN_EDGE_BIN))
        octave_count = len(self._octaves)
        samples_per_point = [
            -((first - end) // (2 * _ENVELOPE_RATE_HZ)) for first, end in self._octaves
        ]
        self._samples_per_point = np.array(samples_per_point, np.float32)[:, None]
        self._octave_ranges = [
            (first, end)
            for first, end in combinations(range(octave_count + 1), 2)
            if first == 0 or end == octave_count or end - first == 2
        ]
        bandwidths = [
            self._octaves[end - 1][1] - self._octaves[first][0]
            for first, end in self._octave_ranges
        ]
        self._bandwidths_bins = np.array(bandwidths, np.float32)[:, None]
        self._history: deque[Floats] = deque(maxlen=HISTORY_S)
        self._overlap: Floats | None = None

    @property
    def duration_s(self) -> int:
        return len(self._history)

    def process_spectrum(self, spectrum: Complexes) -> None:
        """Overlap-add the octave envelopes of a spectrum from `LofarAnalyser.process_frame`.

        The frame taper is power-complementary, so the overlapping powers sum with constant gain.
        """
        powers = np.array(
            [
                compute_band_envelope(spectrum, *bin_range, 2 * _ENVELOPE_RATE_HZ)
                for bin_range in self._octaves
            ]
        )
        powers /= self._samples_per_point
        if self._overlap is not None:
            self._history.append(self._overlap + powers[:, :_ENVELOPE_RATE_HZ])
        self._overlap = powers[:, _ENVELOPE_RATE_HZ:]

    def compute_spectrum(self) -> tuple[Floats, Floats]:
        """Return the modulation power and its ratio to the background, each (bins,) from 0 Hz.

        Both come from the range of octaves with the strongest modulation lines.
        """
        if not self._history:
            return np.ones(_BIN_COUNT, np.float32), np.ones(_BIN_COUNT, np.float32)
        octave_powers = np.hstack(self._history)
        band_powers = np.array(
            [octave_powers[first:end].sum(axis=0) for first, end in self._octave_ranges]
        )
        # Whitened noise has unit power per bin. The offset masks leakage from pure tones.
        envelopes = np.sqrt(band_powers + self._bandwidths_bins / 10)
        # Clip transients, which would otherwise dominate seconds of steady modulation.
        np.minimum(envelopes, 3 * envelopes.mean(axis=1, keepdims=True), out=envelopes)
        ramp = make_vorbis_ramp(octave_powers.shape[1] // 3)
        taper = np.concatenate((ramp, np.ones(octave_powers.shape[1] - 2 * len(ramp)), ramp[::-1]))
        powers = compute_modulation_spectrum(envelopes, _N_FFT, taper.astype(np.float32))[
            :, :_BIN_COUNT
        ]
        # Noise alone has a modulation power of 1 / (bandwidth · time), which bounds the background
        # from below.
        noise_floors = 0.5 / (self._bandwidths_bins * lofar.STEP_HZ * self.duration_s)
        powers += noise_floors / 1000
        half_width = _BACKGROUND_HALF_WIDTH * max(1, HISTORY_S // (2 * self.duration_s))
        prominences = powers / np.maximum(
            [estimate_background(power, half_width) for power in powers], noise_floors
        )
        line_scores = np.log(
            np.maximum(prominences[:, round(1 / STEP_HZ) :] / _MAX_NOISE_PROMINENCE, 1)
        )
        best_band = int(line_scores.sum(axis=1).argmax())
        return powers[best_band], prominences[best_band]
