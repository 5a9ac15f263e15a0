"""Linear algebra on small matrices in kernels, where a LAPACK call's overhead would dominate."""

import numpy as np

from rtacoustic.dsp.jit import Doubles, kernel


@kernel
def invert_in_place(matrix: Doubles) -> bool:
    """Invert a positive definite `matrix` (n, n) in place by Gauss-Jordan elimination.

    Return False, leaving `matrix` partly overwritten, if a pivot is not positive.
    """
    size = matrix.shape[0]
    for i in range(size):
        pivot = matrix[i, i]
        if not pivot > 0:
            return False
        matrix[i, i] = 1.0
        for k in range(size):
            matrix[i, k] /= pivot
        for j in range(size):
            if j != i:
                factor, matrix[j, i] = matrix[j, i], 0.0
                for k in range(size):
                    matrix[j, k] -= factor * matrix[i, k]
    return True


@kernel
def compute_path_weights(
    arrivals_s: Doubles,
    covariance_s2: Doubles,
    speed_mps: float,
    speed_error_mps: float,
    position_error_m: float,
    weights: Doubles,
) -> None:
    """Write the generalised least-squares weights of the path lengths `arrivals_s * speed_mps`.

    The path covariance C is the sum of the timing, sound speed and sensor position errors.
    `weights` (sensors, sensors), in 1/m², becomes C⁻¹ - C⁻¹11ᵀC⁻¹ / (1ᵀC⁻¹1), which is invariant to
    an offset common to all paths. `arrivals_s` is (sensors,), `covariance_s2` is (sensors,
    sensors), and the two errors are standard deviations.
    """
    sensor_count = arrivals_s.shape[0]
    for m in range(sensor_count):
        for n in range(sensor_count):
            timing_covariance_m2 = covariance_s2[m, n] * speed_mps**2
            weights[m, n] = (
                timing_covariance_m2 + arrivals_s[m] * arrivals_s[n] * speed_error_mps**2
            )
        weights[m, m] += position_error_m**2 + 1e-12
    invert_in_place(weights)
    row_sums, grand_sum = np.zeros(sensor_count), 0.0
    for m in range(sensor_count):
        for n in range(sensor_count):
            row_sums[m] += weights[m, n]
            grand_sum += weights[m, n]
    for m in range(sensor_count):
        for n in range(sensor_count):
            weights[m, n] -= row_sums[m] * row_sums[n] / grand_sum
