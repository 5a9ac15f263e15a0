"""Each pulse's duration, spectrum and calibrated levels."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import fft

from rtacoustic.clicks.detector import Pulses
from rtacoustic.dsp.jit import Complexes, Doubles
from rtacoustic.levels.calibration import LevelCalibration
from rtacoustic.messages.click import Click

_DURATION_POWER_RATIO = 0.1  # -10 dB
_MIN_FFT_LENGTH = 512
_OVERSAMPLING = 4  # the waveform's extremes fall between samples


@dataclass(slots=True, eq=False)
class MeasuredClick:
    """A click's message, and what trains need beside it."""

    message: Click
    peak_s: float
    peak_db: float
    exposures: Doubles  # (bins,): calibrated energy, in squared reference units times seconds
    centroid_hz: float  # this and the RMS bandwidth are of the spectrum within 10 dB of its peak
    rms_bandwidth_hz: float
    template: Complexes  # the tapered analytic signal, with the peak at its centre


class ClickMeter:
    """Measures pulses through a Tukey window that is flat over each one's duration."""

    def __init__(self, calibration: LevelCalibration, rate_hz: int, guard_length: int) -> None:
        self._rate_hz, self._guard_length = rate_hz, guard_length
        self._offsets = np.arange(-guard_length, guard_length + 1)
        self._n_fft = max(1 << len(self._offsets).bit_length(), _MIN_FFT_LENGTH)
        self.frequencies_hz: Doubles = fft.rfftfreq(self._n_fft, 1 / rate_hz)
        corrections_db = calibration.compute_corrections_db(self.frequencies_hz)
        self._corrections = (10 ** (corrections_db / 20)).astype(np.float32)
        self._gains = 10 ** (calibration.offsets_db / 20)

    def measure_clicks(
        self, analytic: Complexes, pulses: Pulses, frame_start_s: float
    ) -> list[MeasuredClick]:
        """Measure `pulses` in `analytic` (channels, samples), which starts at `frame_start_s`."""
        guard, offsets, frequencies_hz = self._guard_length, self._offsets, self.frequencies_hz
        snippets = analytic[pulses.channels[:, None], pulses.columns[:, None] + offsets]
        powers = snippets.real**2 + snippets.imag**2
        # The span with the most power above -10 dB: unlike a crossing, it bridges dips from noise.
        excess = powers - _DURATION_POWER_RATIO * powers[:, guard, None]
        before = excess[:, guard::-1].cumsum(axis=1).argmax(axis=1)
        after = excess[:, guard:].cumsum(axis=1).argmax(axis=1)
        distances = np.maximum(-before[:, None] - offsets, offsets - after[:, None])
        phases = (distances / (2 + (before + after)[:, None] / 2)).clip(0, 1).astype(np.float32)
        templates = snippets * (0.5 + 0.5 * np.cos(np.float32(np.pi) * phases))

        spectra = fft.rfft(templates.real, self._n_fft) * self._corrections[pulses.channels]
        gains = self._gains[pulses.channels]
        waveforms = fft.irfft(spectra, _OVERSAMPLING * self._n_fft)
        maxima, minima = _OVERSAMPLING * gains * (waveforms.max(axis=1), waveforms.min(axis=1))
        exposures = (spectra.real**2 + spectra.imag**2) * (
            2 * gains[:, None] ** 2 / self._n_fft / self._rate_hz
        )
        relative = exposures / exposures.max(axis=1, keepdims=True)
        weights = np.maximum(relative - 0.1, 0)
        weights /= weights.sum(axis=1, keepdims=True)
        centroids_hz = (weights * frequencies_hz).sum(axis=1)
        variances_hz2 = (weights * (frequencies_hz - centroids_hz[:, None]) ** 2).sum(axis=1)
        # The centroid of the highest lobe above -3 dB, which noise moves less than the maximum.
        lobe_ids = (relative < 0.5).cumsum(axis=1)
        peak_lobe_ids = np.take_along_axis(lobe_ids, relative.argmax(axis=1)[:, None], axis=1)
        lobes = relative * ((lobe_ids == peak_lobe_ids) & (relative >= 0.5))
        peaks_hz = (lobes * frequencies_hz).sum(axis=1) / lobes.sum(axis=1)
        bandwidths_hz = (lobes > 0).sum(axis=1) * frequencies_hz[1]

        def convert_to_s(column: int) -> float:
            return frame_start_s + int(column) / self._rate_hz

        return [
            MeasuredClick(
                Click(
                    start_s=convert_to_s(column - before[i]),
                    end_s=convert_to_s(column + after[i] + 1),
                    peak_hz=float(peaks_hz[i]),
                    bandwidth_hz=float(bandwidths_hz[i]),
                    peak_to_peak_db=20 * math.log10(maxima[i] - minima[i]),
                    snr_db=10 * math.log10(powers[i, guard] / pulses.noise_powers[i]),
                    channel=int(pulses.channels[i]) + 1,
                ),
                convert_to_s(column),
                20 * math.log10(max(maxima[i], -minima[i])),
                exposures[i],
                float(centroids_hz[i]),
                math.sqrt(variances_hz2[i]),
                templates[i],
            )
            for i, column in enumerate(pulses.columns)
        ]
