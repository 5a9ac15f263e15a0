"""Adam (Kingma and Ba, 2015) on shuffled mini-batches."""

import math
from collections.abc import Iterator

import numpy as np

from rtacoustic.dsp.jit import kernel
from rtacoustic.neural.arrays import Array, iter_blocks
from rtacoustic.neural.objective import Objective
from rtacoustic.neural.options import FitOptions

# Each weight changes by about the learning rate per step, so narrow layers need a higher rate.
MIN_DEFAULT_RATE, UNIT_WIDTH_RATE = 0.002, 0.04
BETA_1, BETA_2 = 0.9, 0.999
EPSILON = 1e-8
# An inactive unit's weights and moments decay to denormals, which are slow, unless flushed.
_FLUSH_THRESHOLD = 1e-15


def minimize_adam(objective: Objective, parameters: Array, options: FitOptions) -> Iterator[float]:
    """Run Adam with optional cosine annealing; yield each epoch's mean mini-batch loss."""
    rng = np.random.default_rng([options.seed, 1])
    first_moment, second_moment = np.zeros_like(parameters), np.zeros_like(parameters)
    total_step_count = options.get_max_epochs(objective.row_count) * options.count_batches(
        objective.row_count
    )
    default_rate = max(MIN_DEFAULT_RATE, UNIT_WIDTH_RATE / math.sqrt(max(objective.layout.sizes)))
    step_number = 0
    while True:
        permutation, loss_sum = rng.permutation(objective.row_count), 0.0
        for block in iter_blocks(objective.row_count, options.batch_size):
            loss, gradient = objective.compute_loss_and_gradient(parameters, permutation[block])
            loss_sum += loss * (block.stop - block.start)
            learning_rate = options.learning_rate or default_rate
            if options.anneal:
                learning_rate *= (1 + math.cos(math.pi * step_number / total_step_count)) / 2
            step_number += 1
            _apply_adam_update(
                parameters, gradient, first_moment, second_moment, learning_rate, step_number
            )
        yield loss_sum / objective.row_count


@kernel
def _apply_adam_update(
    parameters: Array,
    gradient: Array,
    first_moment: Array,
    second_moment: Array,
    learning_rate: float,
    step_number: int,
) -> None:
    """Apply Adam update `step_number` (from 1) in place; all arrays are (parameters,)."""
    scalar_type = parameters.dtype.type  # float64 constants would halve the SIMD width
    first_gain, second_gain = scalar_type(1 - BETA_1), scalar_type(1 - BETA_2)
    corrected_rate = scalar_type(learning_rate / (1 - BETA_1**step_number))
    second_correction = scalar_type(1 / (1 - BETA_2**step_number))
    epsilon, flush_threshold, zero = (
        scalar_type(EPSILON),
        scalar_type(_FLUSH_THRESHOLD),
        scalar_type(0),
    )
    for i in range(len(parameters)):
        new_first_moment = first_moment[i] + first_gain * (gradient[i] - first_moment[i])
        new_second_moment = second_moment[i] + second_gain * (
            gradient[i] * gradient[i] - second_moment[i]
        )
        denominator = math.sqrt(new_second_moment * second_correction) + epsilon
        new_parameter = parameters[i] - corrected_rate * new_first_moment / denominator
        first_moment[i] = new_first_moment if abs(new_first_moment) > flush_threshold else zero
        second_moment[i] = max(new_second_moment, flush_threshold * flush_threshold)
        parameters[i] = zero if abs(new_parameter) < flush_threshold else new_parameter
