"""Full-batch gradient descent: plain, with momentum, and with an adaptive learning rate."""

from collections.abc import Iterator

import numpy as np

from rtacoustic.neural.arrays import Array
from rtacoustic.neural.objective import Objective
from rtacoustic.neural.options import FitOptions

DEFAULT_LEARNING_RATE = 0.1
MOMENTUM = 0.9
RATE_INCREASE_FACTOR, RATE_DECREASE_FACTOR = 1.05, 0.7


def minimize_gradient_descent(
    objective: Objective, parameters: Array, options: FitOptions
) -> Iterator[float]:
    """Run gradient descent with a fixed learning rate."""
    return _run_descent(objective, parameters, options.learning_rate or DEFAULT_LEARNING_RATE, 0.0)


def minimize_with_momentum(
    objective: Objective, parameters: Array, options: FitOptions
) -> Iterator[float]:
    """Run gradient descent with classical (heavy-ball) momentum."""
    return _run_descent(
        objective, parameters, options.learning_rate or DEFAULT_LEARNING_RATE, MOMENTUM
    )


def _run_descent(
    objective: Objective, parameters: Array, learning_rate: float, momentum_factor: float
) -> Iterator[float]:
    step = np.zeros_like(parameters)
    _, gradient = objective.compute_loss_and_gradient(parameters)
    while True:
        step = momentum_factor * step - learning_rate * gradient
        parameters += step
        loss, gradient = objective.compute_loss_and_gradient(parameters)
        yield loss


def minimize_with_adaptive_rate(
    objective: Objective, parameters: Array, options: FitOptions
) -> Iterator[float]:
    """Run momentum descent with an adaptive learning rate ("bold driver").

    The rate increases after a step that lowers the loss. Any other step is rejected, and the rate
    decreases.
    """
    learning_rate = options.learning_rate or DEFAULT_LEARNING_RATE
    step = np.zeros_like(parameters)
    loss, gradient = objective.compute_loss_and_gradient(parameters)
    while True:
        step = MOMENTUM * step - learning_rate * gradient
        new_loss, new_gradient = objective.compute_loss_and_gradient(parameters + step)
        if new_loss < loss:
            learning_rate *= RATE_INCREASE_FACTOR
            parameters += step
            loss, gradient = new_loss, new_gradient
        else:
            learning_rate *= RATE_DECREASE_FACTOR
            step[:] = 0
        yield loss
