import numpy as np
import pytest

from rtacoustic.tracking.kalman import ConstantVelocityKalmanFilter

STEP_S, ERROR_DEG = 0.128, 4.0


def test_filter_matches_matrix_form_of_kalman_equations():
    kalman = ConstantVelocityKalmanFilter(10, ERROR_DEG, 1, is_circular=False)
    measurement_variance = (ERROR_DEG / 2) ** 2 + 0.7**2
    state, covariance = np.array([10.0, 0]), np.diag([measurement_variance, 25**2])
    transition = np.array([[1, STEP_S], [0, 1]])
    process_noise = 6**2 * np.array([[STEP_S**3 / 3, STEP_S**2 / 2], [STEP_S**2 / 2, STEP_S]])
    for measurement in 10 + np.arange(1, 41) + np.random.default_rng(0).normal(size=40):
        state = transition @ state
        covariance = transition @ covariance @ transition.T + process_noise
        gain = covariance[0] / (covariance[0, 0] + measurement_variance)
        state += gain * (measurement - state[0])
        covariance -= np.outer(gain, covariance[0])
        kalman.predict(STEP_S, rate_decay=1)
        kalman.update(measurement, ERROR_DEG)
        assert (kalman.value, kalman.rate, kalman.variance) == pytest.approx(
            (*state, covariance[0, 0])
        )


def test_circular_filter_tracks_constant_rate_through_360_degrees():
    kalman = ConstantVelocityKalmanFilter(340, ERROR_DEG, 1, is_circular=True)
    for step in range(1, 41):
        kalman.predict(STEP_S, rate_decay=1)
        kalman.update((340 + step) % 360, ERROR_DEG)
    assert (kalman.value % 360, kalman.rate) == pytest.approx((20, 1 / STEP_S), abs=0.01)


def test_outlier_moves_estimate_less_than_measurement_error():
    kalman = ConstantVelocityKalmanFilter(50, ERROR_DEG, 1, is_circular=True)
    for measurement in [50] * 20 + [140]:
        kalman.predict(STEP_S, rate_decay=1)
        kalman.update(measurement, ERROR_DEG)
    assert 50 < kalman.value < 50 + ERROR_DEG
