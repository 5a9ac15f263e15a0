"""Resilient backpropagation (RPROP): sign-based descent with a step size per parameter."""

from collections.abc import Iterator

import numpy as np

from rtacoustic.neural.arrays import Array
from rtacoustic.neural.objective import Objective
from rtacoustic.neural.options import FitOptions

INITIAL_STEP = 0.01
MIN_STEP, MAX_STEP = 1e-6, 50.0
STEP_DECREASE_FACTOR, STEP_INCREASE_FACTOR = 0.5, 1.2
HARRIS_FACTOR, HARRIS_RUN_LENGTH = 1.1, 3


def minimize_rprop(objective: Objective, parameters: Array, options: FitOptions) -> Iterator[float]:
    """Run iRprop- (Igel and Hüsken, 2000).

    A step size increases while its gradient keeps its sign. On a sign change it decreases, and that
    parameter's update is skipped.
    """
    return _run_rprop(objective, parameters, options, None)


def minimize_rprop_harris(
    objective: Objective, parameters: Array, options: FitOptions
) -> Iterator[float]:
    """Run iRprop- with Harris' rule applied in addition to its own step factors."""
    return _run_rprop(objective, parameters, options, _HarrisRule(parameters))


class _HarrisRule:
    """Increases a step size after 3 equal gradient signs in a row; decreases it after 3 changes."""

    def __init__(self, parameters: Array) -> None:
        self._previous_signs = np.zeros_like(parameters)
        self._same_sign_counts = np.zeros(len(parameters), np.int32)
        self._sign_change_counts = np.zeros(len(parameters), np.int32)

    def adjust_step_sizes(self, step_sizes: Array, signs: Array) -> None:
        sign_products = signs * self._previous_signs
        self._previous_signs = signs
        self._same_sign_counts = self._same_sign_counts * (sign_products > 0) + 1
        self._sign_change_counts = (self._sign_change_counts + 1) * (sign_products < 0)
        step_sizes[self._same_sign_counts >= HARRIS_RUN_LENGTH] *= HARRIS_FACTOR
        step_sizes[self._sign_change_counts >= HARRIS_RUN_LENGTH] /= HARRIS_FACTOR


def _run_rprop(
    objective: Objective, parameters: Array, options: FitOptions, harris_rule: _HarrisRule | None
) -> Iterator[float]:
    step_factors = np.array([STEP_DECREASE_FACTOR, 1.0, STEP_INCREASE_FACTOR], parameters.dtype)
    step_sizes = np.full_like(parameters, options.learning_rate or INITIAL_STEP)
    applied_signs = np.zeros_like(parameters)
    _, gradient = objective.compute_loss_and_gradient(parameters)
    while True:
        signs = np.sign(gradient)
        sign_products = signs * applied_signs
        step_sizes *= step_factors.take(sign_products.astype(np.intp) + 1, mode="clip")
        if harris_rule:
            harris_rule.adjust_step_sizes(step_sizes, signs)
        step_sizes.clip(MIN_STEP, MAX_STEP, out=step_sizes)
        applied_signs = signs * (sign_products >= 0)
        parameters -= applied_signs * step_sizes
        loss, gradient = objective.compute_loss_and_gradient(parameters)
        yield loss
