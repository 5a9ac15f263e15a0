"""Loss functions. Scores and targets are (outputs, rows); sample weights are (rows,)."""

from typing import Protocol

import numpy as np
lazy from scipy.special import softmax

from rtacoustic.neural.arrays import Array

# Probabilities below exp(-50) would produce denormal gradients, which are slow.
_MIN_LOGIT = -50.0


class Loss(Protocol):
    """A loss function with first and second derivatives with respect to the scores."""

    def compute_loss_and_gradient(
        self, scores: Array, targets: Array, weights: Array
    ) -> tuple[float, Array]:
        """Return the weighted sum of the row losses, and its gradient (outputs, rows)."""

    def compute_hessian_factor(self, scores: Array, weights: Array) -> Array:
        """Return R (outputs, outputs, rows) such that R @ R.T is each row's Hessian."""


class CrossEntropy:
    """Cross-entropy between the softmax of the scores and targets that sum to 1."""

    def compute_loss_and_gradient(
        self, scores: Array, targets: Array, weights: Array
    ) -> tuple[float, Array]:
        shifted = scores - scores.max(axis=0)
        gradient = np.maximum(shifted, _MIN_LOGIT)
        np.exp(gradient, out=gradient)
        normalizer = gradient.sum(axis=0)
        shifted *= targets
        loss = np.log(normalizer) @ weights - (shifted @ weights).sum()
        gradient /= normalizer
        gradient -= targets
        gradient *= weights
        return float(loss), gradient

    def compute_hessian_factor(self, scores: Array, weights: Array) -> Array:
        probabilities = softmax(scores, axis=0)
        identity = np.eye(len(scores))[:, :, None]
        factor: Array = (identity - probabilities[:, None, :]) * np.sqrt(probabilities * weights)
        return factor


class SquaredError:
    """The squared error, averaged over the outputs."""

    def compute_loss_and_gradient(
        self, scores: Array, targets: Array, weights: Array
    ) -> tuple[float, Array]:
        residuals = scores - targets
        gradient = residuals * (weights * (2 / len(scores)))
        return float(np.vdot(residuals, gradient)) / 2, gradient

    def compute_hessian_factor(self, scores: Array, weights: Array) -> Array:
        factor: Array = np.eye(len(scores))[:, :, None] * np.sqrt(weights * (2 / len(scores)))
        return factor


LOSSES: dict[str, Loss] = {"softmax": CrossEntropy(), "linear": SquaredError()}
