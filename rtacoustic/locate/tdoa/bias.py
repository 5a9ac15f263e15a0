"""Correction of the TDOA bias that a nearby wall or sensor mismatch causes on a compact array.

The bias depends on frequency and, unlike noise, persists. It is therefore observable as a trend of
the arrival times with frequency that is constant from window to window.
"""

import numpy as np

from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.jit import Doubles, kernel
from rtacoustic.locate.parameters import BIAS


class TdoaBiasCorrector:
    """Keeps an inverse-variance weighted moving average of one source's frequency trend."""

    def __init__(self, geometry: Geometry) -> None:
        sensor_count = geometry.sensor_count
        # The bias of a linear array is entirely delay shrinkage.
        self._correction_gain = BIAS.correction_gain if geometry.dimension_count > 1 else 0.0
        self._mean_trend_s, self._weight = np.zeros(sensor_count), 0.0
        self._corrected_s, self._extra_covariance_s2 = (
            np.zeros(sensor_count),
            np.zeros((sensor_count, sensor_count)),
        )

    def reset_average(self) -> None:
        """Discard the averaged trend, as when the source changes."""
        self._weight = 0.0

    def correct_arrivals(
        self,
        arrivals_s: Doubles,
        covariance_s2: Doubles,
        trend_s: Doubles,
        dispersion: float,
        stationarity: float,
    ) -> tuple[Doubles, Doubles]:
        """Return one window's bias-corrected arrivals and a term to add to their covariance.

        `arrivals_s` and `trend_s` are (sensors,) and `covariance_s2` is (sensors, sensors).
        `dispersion` is the variance between bands over that expected from noise, and `stationarity`
        is 0 to 1. The next call overwrites both results.
        """
        # Walls bias the low frequencies and an enclosure the high ones. The enclosure is the
        # likelier cause for a stationary sound, or where the dispersion exceeds that of echoes.
        reflection_fraction = (1 - stationarity) * min(max(2 - dispersion / 4, 0.0), 1.0)
        self._weight = _correct_bias(
            arrivals_s, covariance_s2, trend_s, self._correction_gain * reflection_fraction,
            BIAS.residual_std + stationarity * (BIAS.stationary_residual_std - BIAS.residual_std),
            BIAS.std_fraction * dispersion**BIAS.dispersion_exponent,
            BIAS.forgetting_factor * self._weight,
            self._mean_trend_s, self._corrected_s, self._extra_covariance_s2,
        )  # fmt: skip
        return self._corrected_s, self._extra_covariance_s2


@kernel
def _correct_bias(
    arrivals_s: Doubles,
    covariance_s2: Doubles,
    trend_s: Doubles,
    correction_gain: float,
    residual_std: float,
    std_fraction: float,
    past_weight: float,
    mean_trend_s: Doubles,
    corrected_s: Doubles,
    extra_covariance_s2: Doubles,
) -> float:
    """Update `mean_trend_s`, write the last two arrays, and return the average's new weight.

    Only the trend's component orthogonal to `arrivals_s` is corrected. The parallel component only
    shrinks the delays, which `WavefrontFitter` models.
    """
    sensor_count, variance_s2, projection_s2, norm_s2 = arrivals_s.shape[0], 1e-30, 0.0, 1e-30
    shrinkage_s4 = 0.0
    for m in range(sensor_count):
        variance_s2 += covariance_s2[m, m]
        for n in range(sensor_count):
            shrinkage_s4 += arrivals_s[m] * covariance_s2[m, n] * arrivals_s[n]
    for m in range(sensor_count):
        relative_weight = past_weight * variance_s2
        mean_trend_s[m] = (relative_weight * mean_trend_s[m] + trend_s[m]) / (relative_weight + 1)
        projection_s2, norm_s2 = (
            projection_s2 + mean_trend_s[m] * arrivals_s[m],
            norm_s2 + arrivals_s[m] ** 2,
        )
    for m in range(sensor_count):
        orthogonal_trend_s = mean_trend_s[m] - projection_s2 / norm_s2 * arrivals_s[m]
        corrected_s[m] = arrivals_s[m] + correction_gain * orthogonal_trend_s
        for n in range(sensor_count):
            bias_s2 = (
                residual_std**2
                * orthogonal_trend_s
                * (mean_trend_s[n] - projection_s2 / norm_s2 * arrivals_s[n])
            )
            shrinkage_s2 = shrinkage_s4 / norm_s2 * arrivals_s[m] * arrivals_s[n] / norm_s2
            extra_covariance_s2[m, n] = bias_s2 - (1 - std_fraction**2) * (
                covariance_s2[m, n] - shrinkage_s2
            )
    return past_weight + 1 / variance_s2
