"""Levenberg-Marquardt with geodesic acceleration, and Bayesian regularisation based on it."""

from collections.abc import Iterator

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotri, dpotrs

from rtacoustic.errors import InputError
from rtacoustic.neural.arrays import Array
from rtacoustic.neural.objective import Objective
from rtacoustic.neural.options import FitOptions

INITIAL_DAMPING, MIN_DAMPING, MAX_DAMPING = 1e-2, 1e-20, 1e10
DAMPING_INCREASE, DAMPING_DECREASE = 2.0, 3.0
# A step is rejected if the norm of its acceleration exceeds this fraction of its velocity's.
MAX_ACCELERATION_RATIO = 0.75

MAX_PARAMETERS = 4000
MAX_MULTIPLICATIONS_PER_EPOCH = 2e11  # several seconds on one core


def minimize_levenberg_marquardt(
    objective: Objective, parameters: Array, options: FitOptions
) -> Iterator[float]:
    """Run Levenberg-Marquardt with geodesic acceleration (Transtrum and Sethna, 2012)."""
    _check_problem_size(objective, options)
    solver = _LevenbergMarquardtSolver(objective, parameters)
    while (loss := solver.take_step(objective.compute_gauss_newton_matrix(parameters))) is not None:
        yield loss


def minimize_with_bayesian_regularization(
    objective: Objective, parameters: Array, options: FitOptions
) -> Iterator[float]:
    """Run Levenberg-Marquardt, re-estimating `l2` after every step from MacKay's evidence.

    Yields the loss without the penalty, because `l2` changes between epochs.
    """
    _check_problem_size(objective, options)
    solver = _LevenbergMarquardtSolver(objective, parameters)
    objective.l2 = 1e-2 / objective.row_count
    gauss_newton = objective.compute_gauss_newton_matrix(parameters)
    while (loss := solver.take_step(gauss_newton)) is not None:
        loss -= objective.compute_penalty(parameters)
        yield loss
        gauss_newton = objective.compute_gauss_newton_matrix(parameters)
        objective.l2 = _estimate_l2(objective, parameters, gauss_newton, loss)


def _check_problem_size(objective: Objective, options: FitOptions) -> None:
    layout = objective.layout
    multiplication_count = objective.row_count * layout.sizes[-1] * layout.parameter_count**2 / 2
    if (
        layout.parameter_count > MAX_PARAMETERS
        or multiplication_count > MAX_MULTIPLICATIONS_PER_EPOCH
    ):
        feasible_parameter_count = (
            2 * MAX_MULTIPLICATIONS_PER_EPOCH / (objective.row_count * layout.sizes[-1])
        ) ** 0.5
        raise InputError(
            f"the optimizer {options.optimizer} would be too slow for a "
            f"{'-'.join(map(str, layout.sizes))} network of {layout.parameter_count:,} weights; on "
            f"{objective.row_count:,} rows its limit is "
            f"{min(int(feasible_parameter_count), MAX_PARAMETERS):,}. Use "
            "fewer hidden units or inputs (PCA, feature selection), or adam, rprop or scg"
        )


class _LevenbergMarquardtSolver:
    """Takes one accepted step per call, and keeps the damping factor between calls."""

    def __init__(self, objective: Objective, parameters: Array) -> None:
        self._objective, self._parameters = objective, parameters
        self._damping = INITIAL_DAMPING

    def take_step(self, gauss_newton: Array) -> float | None:
        """Update the parameters; return the new loss, or None if no step lowers it."""
        loss, gradient = self._objective.compute_loss_and_gradient(self._parameters)
        while self._damping < MAX_DAMPING:
            step = self._propose_step(gauss_newton, gradient)
            new_loss = (
                loss if step is None else self._objective.compute_loss(self._parameters + step)
            )
            if step is not None and new_loss < loss:
                self._parameters += step
                self._damping = max(self._damping / DAMPING_DECREASE, MIN_DAMPING)
                return new_loss
            self._damping *= DAMPING_INCREASE
        return None

    def _propose_step(self, gauss_newton: Array, gradient: Array) -> Array | None:
        objective = self._objective
        factor = _compute_cholesky(
            gauss_newton, self._damping + objective.l2 * objective.penalty_mask
        )
        if factor is None:
            return None
        velocity: Array = dpotrs(factor, -gradient, lower=True)[0]
        acceleration: Array = dpotrs(
            factor, -objective.project_second_derivative(self._parameters, velocity), lower=True
        )[0]
        if np.linalg.norm(acceleration) > MAX_ACCELERATION_RATIO * np.linalg.norm(velocity):
            return None
        return velocity + acceleration / 2


def _compute_cholesky(matrix: Array, diagonal: Array) -> Array | None:
    """Return the lower factor of `matrix + diag(diagonal)`; None if numerically indefinite."""
    damped_matrix = matrix.copy()
    damped_matrix.flat[:: len(damped_matrix) + 1] += diagonal
    factor, lapack_info = dpotrf(damped_matrix.T, lower=True, overwrite_a=True, clean=False)
    return None if lapack_info else np.asarray(factor)


def _estimate_l2(
    objective: Objective, parameters: Array, gauss_newton: Array, loss: float
) -> float:
    """Return `l2` after one evidence iteration, from the effective number of parameters."""
    factor = _compute_cholesky(gauss_newton, np.full(len(parameters), objective.l2))
    weight_square_sum = float(objective.penalty_mask @ np.square(parameters))
    if factor is None or weight_square_sum == 0:
        return objective.l2
    variances = dpotri(factor, lower=True)[0].diagonal()
    effective_parameter_count = max(
        float(objective.penalty_mask @ (1 - objective.l2 * variances)), 1.0
    )
    if objective.layout.output == "softmax":
        return effective_parameter_count / (objective.row_count * weight_square_sum)
    residual_dof = max(
        objective.row_count * objective.layout.sizes[-1] - effective_parameter_count, 1.0
    )
    return max(
        2 * loss * effective_parameter_count / (residual_dof * weight_square_sum), MIN_DAMPING
    )
