"""A constant-velocity Kalman filter for one coordinate of a moving source."""

import math

from rtacoustic.array.angles import wrap_angle_deg

_INITIAL_RATE_STD_DEG_PER_S = 25.0  # prior standard deviation of the angular rate
_RATE_WALK_STD_DEG_PER_S = 6.0  # standard deviation of the rate's change over 1 s
_MIN_MEASUREMENT_STD_DEG = 0.7


class ConstantVelocityKalmanFilter:
    """A Kalman filter with state (`value`, `rate`) for one angle or Cartesian coordinate.

    `units_per_deg` is the change in the coordinate that subtends one degree at the array. `error`
    is a 95% measurement error. If `is_circular`, innovations wrap to [-180, 180).
    """

    __slots__ = (
        "_covariance",
        "_rate_variance",
        "error",
        "is_circular",
        "rate",
        "units_per_deg",
        "value",
        "variance",
    )

    def __init__(self, value: float, error: float, units_per_deg: float, is_circular: bool) -> None:
        self.value, self.rate, self.error, self.units_per_deg, self.is_circular = (
            value,
            0.0,
            error,
            units_per_deg,
            is_circular,
        )
        self.variance, self._covariance = self._compute_measurement_variance(error), 0.0
        self._rate_variance = (_INITIAL_RATE_STD_DEG_PER_S * units_per_deg) ** 2

    def _compute_measurement_variance(self, error: float) -> float:
        """Return the variance of a measurement whose 95% error is `error`."""
        return (error / 2) ** 2 + (_MIN_MEASUREMENT_STD_DEG * self.units_per_deg) ** 2

    def predict(self, step_s: float, rate_decay: float) -> None:
        """Propagate the state by `step_s`, multiplying the rate by `rate_decay` (0 to 1)."""
        process_noise = (_RATE_WALK_STD_DEG_PER_S * self.units_per_deg) ** 2 * step_s
        self.value += self.rate * step_s
        self.rate *= rate_decay
        self.variance += step_s * (
            2 * self._covariance + step_s * (self._rate_variance + process_noise / 3)
        )
        self._covariance = rate_decay * (
            self._covariance + step_s * (self._rate_variance + process_noise / 2)
        )
        self._rate_variance = rate_decay * rate_decay * self._rate_variance + process_noise

    def compute_innovation(self, measurement: float, error: float) -> tuple[float, float]:
        """Return the innovation (measurement minus prediction) and its variance."""
        innovation = measurement - self.value
        return (
            wrap_angle_deg(innovation) if self.is_circular else innovation,
            self.variance + self._compute_measurement_variance(error),
        )

    def update(self, measurement: float, error: float) -> None:
        """Correct the state with a measurement whose 95% error is `error`."""
        innovation, innovation_variance = self.compute_innovation(measurement, error)
        # Downweight outliers beyond three standard deviations.
        innovation_variance = max(innovation_variance, innovation * innovation / 9)
        gain, rate_gain = (
            self.variance / innovation_variance,
            self._covariance / innovation_variance,
        )
        self.value += gain * innovation
        self.rate += rate_gain * innovation
        self.error += gain * (error - self.error)
        self._rate_variance -= rate_gain * self._covariance
        self._covariance *= 1 - gain
        self.variance *= 1 - gain

    def clamp_value(self, min_value: float, max_value: float) -> None:
        """Limit `value` to a range; at either limit, the rate becomes 0."""
        if not min_value <= self.value <= max_value:
            self.value, self.rate = min(max(self.value, min_value), max_value), 0.0

    @property
    def error_bound(self) -> float:
        """The 95% error; never below the measurement error, which is correlated across windows."""
        return max(self.error, 2 * math.sqrt(self.variance))
