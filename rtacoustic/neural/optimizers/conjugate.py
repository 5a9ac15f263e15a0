"""Nonlinear conjugate gradient: Fletcher-Reeves, and Møller's scaled conjugate gradient."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np

from rtacoustic.neural.arrays import Array
from rtacoustic.neural.objective import Objective
from rtacoustic.neural.options import FitOptions

# Strong Wolfe conditions: the sufficient-decrease (c1) and curvature (c2) constants.
WOLFE_DECREASE, WOLFE_CURVATURE = 1e-4, 0.1
MAX_LINE_SEARCH_TRIALS = 20
# Powell's criterion: restart when successive gradients are this far from orthogonal.
RESTART_THRESHOLD = 0.2
INITIAL_DAMPING, MAX_DAMPING = 1e-6, 1e20


def minimize_fletcher_reeves(
    objective: Objective, parameters: Array, options: FitOptions
) -> Iterator[float]:
    """Run Fletcher-Reeves conjugate gradient with a Wolfe line search and Powell restarts."""
    loss, gradient = objective.compute_loss_and_gradient(parameters)
    direction, loss_decrease = -gradient, loss / 10
    while (slope := float(gradient @ direction)) < 0:
        step_length, new_loss, new_gradient = _search_line(
            objective, parameters, direction, loss, slope, -2 * loss_decrease / slope
        )
        if not new_loss < loss:
            return
        parameters += step_length * direction
        direction = (
            float(new_gradient @ new_gradient) / float(gradient @ gradient) * direction
            - new_gradient
        )
        if (
            abs(new_gradient @ gradient) > RESTART_THRESHOLD * (new_gradient @ new_gradient)
            or new_gradient @ direction >= 0
        ):
            direction = -new_gradient
        loss_decrease, loss, gradient = loss - new_loss, new_loss, new_gradient
        yield loss


def _search_line(
    objective: Objective,
    parameters: Array,
    direction: Array,
    loss: float,
    slope: float,
    step_length: float,
) -> tuple[float, float, Array]:
    """Return the step length, loss and gradient near the minimum along `direction`."""
    low, low_slope, high, high_slope = 0.0, slope, math.inf, math.nan
    best = (0.0, loss, direction)
    for _ in range(MAX_LINE_SEARCH_TRIALS):
        new_loss, gradient = objective.compute_loss_and_gradient(
            parameters + step_length * direction
        )
        new_slope = float(gradient @ direction)
        improved = new_loss <= min(best[1], loss + WOLFE_DECREASE * step_length * slope)
        if improved:
            best = (step_length, new_loss, gradient)
            if abs(new_slope) <= -WOLFE_CURVATURE * slope:
                break
        if improved and new_slope < 0:
            low, low_slope = step_length, new_slope
        else:
            high, high_slope = step_length, new_slope
        if high == math.inf:
            step_length *= 3
        else:  # secant estimate of the slope's zero crossing
            fraction = low_slope / (low_slope - high_slope) if high_slope > 0 else 0.5
            step_length = low + min(max(fraction, 0.1), 0.9) * (high - low)
    return best


def minimize_scaled_conjugate_gradient(
    objective: Objective, parameters: Array, options: FitOptions
) -> Iterator[float]:
    """Run scaled conjugate gradient (Møller, 1993).

    A damped finite-difference estimate of the curvature sets the step length, without a line
    search.
    """
    probe_length = math.sqrt(np.finfo(parameters.dtype).eps) * 10
    loss, gradient = objective.compute_loss_and_gradient(parameters)
    direction, damping = -gradient, INITIAL_DAMPING
    for epoch in count(1):
        squared_norm, descent_rate = float(direction @ direction), -float(gradient @ direction)
        if squared_norm == 0 or descent_rate == 0:
            return
        probe_step = probe_length / math.sqrt(squared_norm)
        _, probe_gradient = objective.compute_loss_and_gradient(parameters + probe_step * direction)
        curvature = float((probe_gradient - gradient) @ direction) / probe_step
        if curvature + damping * squared_norm <= 0:
            damping = -2 * curvature / squared_norm
        while True:
            damped_curvature = curvature + damping * squared_norm
            step_length = descent_rate / damped_curvature
            new_loss, new_gradient = objective.compute_loss_and_gradient(
                parameters + step_length * direction
            )
            # Actual loss decrease divided by the decrease that the quadratic model predicts.
            gain_ratio = 2 * (loss - new_loss) / (step_length * descent_rate)
            if gain_ratio >= 0.75:
                damping = max(damping / 4, 1e-15)
            elif not gain_ratio >= 0.25:
                damping += (
                    damped_curvature / squared_norm * (1 - gain_ratio if gain_ratio > -100 else 100)
                )
            if gain_ratio > 0:
                break
            if damping > MAX_DAMPING:
                return
        parameters += step_length * direction
        beta = (
            float(new_gradient @ (new_gradient - gradient)) / descent_rate
            if epoch % len(parameters)
            else 0.0
        )
        loss, gradient, direction = new_loss, new_gradient, beta * direction - new_gradient
        yield loss
