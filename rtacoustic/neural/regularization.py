"""Stochastic regularisation against overfitting: dropout and mixup."""

import numpy as np

from rtacoustic.neural.arrays import Array

_MAX_MASK_OFFSET = 1 << 18


class Dropout:
    """Inverted dropout (Srivastava et al., 2014): masks of 0 and 1 / (1 - drop_probability).

    Masks are slices of one precomputed pool at random offsets, which is faster than sampling each.
    """

    def __init__(
        self, drop_probability: float, max_mask_size: int, dtype: np.dtype, rng: np.random.Generator
    ):
        self._rng = rng
        keep_mask = rng.random(max_mask_size + _MAX_MASK_OFFSET, np.float32) >= drop_probability
        self._mask_pool = (keep_mask / (1 - drop_probability)).astype(dtype)

    def sample_mask(self, shape: tuple[int, ...]) -> Array:
        """Return a mask of the 2-D `shape`, with at most `max_mask_size` elements."""
        offset = self._rng.integers(_MAX_MASK_OFFSET)
        return self._mask_pool[offset : offset + shape[0] * shape[1]].reshape(shape)


class Mixup:
    """Mixup (Zhang et al., 2018): convex combinations of row pairs in a shuffled batch.

    The mixing fractions are drawn from Beta(alpha, alpha).
    """

    def __init__(self, alpha: float, rng: np.random.Generator) -> None:
        self._alpha, self._rng = alpha, rng

    def mix_batch(
        self, inputs: Array, targets: Array, weights: Array
    ) -> tuple[Array, Array, Array]:
        """Mix `inputs` (rows, inputs), `targets` (outputs, rows) and `weights` (rows,)."""
        mix_fractions = self._rng.beta(self._alpha, self._alpha, len(weights)).astype(inputs.dtype)
        mixed_inputs = inputs[::-1] - inputs
        mixed_inputs *= mix_fractions[:, None]
        mixed_inputs += inputs
        return (
            mixed_inputs,
            targets + mix_fractions * (targets[:, ::-1] - targets),
            weights + mix_fractions * (weights[::-1] - weights),
        )
