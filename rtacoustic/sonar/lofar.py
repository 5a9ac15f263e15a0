"""LOFAR (low-frequency analysis and recording): stationary tonals in 0.5 Hz bins."""

from collections import deque

import numpy as np
from scipy import fft

from rtacoustic.dsp.frames import make_vorbis_ramp
from rtacoustic.dsp.jit import Complexes, Doubles, Floats, Ints
from rtacoustic.features.background import compute_moving_average, estimate_background
from rtacoustic.sonar.lines import compute_detection_threshold, find_lines, interpolate_peaks

STEP_HZ = 0.5  # 2 s frames with a 1 s hop

_MAX_RATE_FRACTION, _MAX_HZ, _MIN_HZ = 0.47, 48_000, 3.0
_AVERAGE_FRAME_COUNT, _DISPLAY_FRAME_COUNT = 9, 3
_BACKGROUND_BINS, _FLANK_BINS, _FRINGE_BINS = 48, 16, 96
_LINE_FALSE_ALARM_RATE = 1e-3  # bound on false lines per spectrum, over the whole band
_FRINGE_FALSE_ALARM_RATE = 1e-5  # bound per interference maximum
_OVERLAP_EFFICIENCY = 0.85  # effective independent averages per overlapping frame
_RELATIVE_FLOOR = 1e-9  # re the strongest bin; below it lie only rounding and distortion
_LEAKAGE_BOUND = 1e-2  # re the mean power around a line; exceeds the taper's leakage
_MAX_TONAL_COUNT = 32


class LofarAnalyser:
    """Averages power spectra over 10 s, normalising each frame so that none dominates."""

    def __init__(self, rate_hz: int) -> None:
        self.bin_count = int(min(_MAX_RATE_FRACTION * rate_hz, _MAX_HZ) / STEP_HZ)
        ramp = make_vorbis_ramp(rate_hz)
        self._taper = np.concatenate((ramp, ramp[::-1])) / np.float32(rate_hz)
        self._powers: deque[Floats] = deque(maxlen=_AVERAGE_FRAME_COUNT)
        self._levels: deque[float] = deque(maxlen=_AVERAGE_FRAME_COUNT)
        self._mean_power: Floats = np.ones(self.bin_count, np.float32)
        self._background = self._mean_power

    def process_frame(self, frame: Floats) -> Complexes:
        """Add a 2 s `frame`; return its whitened spectrum, (bin_count,), with tonals zeroed."""
        spectrum: Complexes = fft.rfft((frame - frame.mean()) * self._taper)[: self.bin_count]
        power = np.square(np.abs(spectrum))
        power += np.float32(_RELATIVE_FLOOR * power.max() + 1e-25)
        # Normalise by the geometric mean, or the noise of one loud frame would give false lines.
        self._levels.append(float(np.exp(np.log(power[::4]).mean())))
        self._powers.append(np.divide(power, self._levels[-1], dtype=np.float32))
        self._mean_power = np.mean(self._powers, axis=0) * np.float32(np.mean(self._levels))
        self._background = estimate_background(self._mean_power, _BACKGROUND_BINS)
        # Two tonals beat at their difference frequency, which DEMON would report as a propeller.
        is_broadband = (
            self._mean_power < np.float32(self._compute_threshold(0.01)) * self._background
        )
        is_broadband[1:-1] &= is_broadband[:-2] & is_broadband[2:]
        leakage = np.float32(_LEAKAGE_BOUND) * compute_moving_average(
            self._mean_power, _BACKGROUND_BINS
        )
        spectrum *= is_broadband / np.sqrt(self._background + leakage)
        return spectrum

    def find_tonals(self) -> tuple[Doubles, Floats]:
        """Return the tonal frequencies in Hz, ascending, and their power-to-background ratios."""
        prominence, false_alarm_probability = (
            self._mean_power / self._background,
            _LINE_FALSE_ALARM_RATE / self.bin_count,
        )
        bins = find_lines(
            self._mean_power,
            prominence,
            self._compute_threshold(false_alarm_probability),
            _FLANK_BINS,
        )
        bins = bins[prominence[bins] > _compute_fringe_thresholds(prominence, bins)]
        bins = np.sort(bins[bins * STEP_HZ >= _MIN_HZ][:_MAX_TONAL_COUNT])
        return interpolate_peaks(self._mean_power, bins) * STEP_HZ, prominence[bins]

    def compute_display_spectrum(self, max_hz: float) -> Floats:
        """Return the power-to-background ratio of the last 4 s, from 0 Hz to `max_hz`."""
        recent_powers = [power[: int(max_hz / STEP_HZ) + 1] for power in self._powers][
            -_DISPLAY_FRAME_COUNT:
        ]
        mean_power: Floats = np.mean(recent_powers, axis=0)
        return mean_power / estimate_background(mean_power, _BACKGROUND_BINS)

    def _compute_threshold(self, false_alarm_probability: float) -> float:
        return compute_detection_threshold(
            _OVERLAP_EFFICIENCY * len(self._powers), false_alarm_probability
        )


def _compute_fringe_thresholds(prominence: Floats, bins: Ints) -> Doubles:
    """Return a prominence threshold for each of `bins`, from the depth of nearby minima.

    Multipath adds stationary interference fringes to a spectrum, which averaging does not reduce.
    """
    neighbour_bins = np.abs(bins[:, None] + np.arange(-_FRINGE_BINS, _FRINGE_BINS + 1))
    lower_quantile, median = np.quantile(
        prominence[neighbour_bins.clip(max=len(prominence) - 1)], (0.16, 0.5), axis=1
    )
    # The number of averaged white-noise frames that would give the same spread.
    effective_counts = np.maximum(np.log(median / lower_quantile + 0.01) ** -2, 1)
    return np.array(
        [
            compute_detection_threshold(frame_count, _FRINGE_FALSE_ALARM_RATE)
            for frame_count in effective_counts.tolist()
        ]
    )
