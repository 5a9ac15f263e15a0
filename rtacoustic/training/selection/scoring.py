"""Cross-validated accuracy of a feature subset."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from rtacoustic.neural.arrays import Array
from rtacoustic.training.selection.sample import SelectionSample

RIDGE_ALPHA = 0.1  # the inverse of an SVM's C
_MAX_EXPONENT = 12.0  # kernel values are floored at exp(-12) to avoid slow denormal products


class SubsetScorer:
    """Cross-validates a least-squares SVM (kernel ridge regression) with an RBF kernel.

    Each fold costs one Cholesky factorisation, for all classes or a continuous target, so a swarm
    can evaluate thousands of subsets.
    """

    def __init__(self, sample: SelectionSample) -> None:
        sample = sample.select_rows(np.argsort(sample.folds, kind="stable"))
        self._sample = sample
        self._columns = np.ascontiguousarray(sample.inputs.T, np.float32)
        targets = sample.targets[:, None]
        if not sample.is_continuous:
            targets = targets == np.unique(targets)
        self._targets = targets.astype(np.float32)
        self.folds = [int(fold) for fold in np.unique(sample.folds)]

    def compute_accuracy(self, columns: Array) -> float:
        """Return the held-out accuracy using `columns`, or R² for a continuous target."""
        gram = self._compute_gram_matrix(columns)
        return sum(self._score_held_out(gram, fold) for fold in self.folds)

    def score_fold(self, columns: Array, fold: int) -> float:
        """Return the term that `fold` contributes to `compute_accuracy`."""
        return self._score_held_out(self._compute_gram_matrix(columns), fold)

    def _compute_gram_matrix(self, columns: Array) -> Array:
        """Return the RBF kernel exp(-mean squared difference) of all rows; (rows, rows)."""
        points = self._columns[columns] * np.float32((2 / len(columns)) ** 0.5)
        exponent: Array = points.T @ points.copy()  # the copy selects GEMM, faster than SYRK here
        half_norms = exponent.diagonal() / 2
        exponent -= half_norms
        exponent -= half_norms[:, None]
        np.exp(exponent.clip(-_MAX_EXPONENT, 0, out=exponent), out=exponent)
        return exponent

    def _score_held_out(self, gram: Array, fold: int) -> float:
        start, stop = np.searchsorted(self._sample.folds, [fold, fold + 1])
        held_out = slice(start, stop)
        train_gram = np.delete(gram, held_out, axis=0)
        system, targets = (
            np.delete(train_gram, held_out, axis=1),
            np.delete(self._targets, held_out, axis=0),
        )
        system.flat[:: len(system) + 1] += RIDGE_ALPHA
        bias = targets.mean(axis=0)
        factor = cho_factor(system.T, lower=True, overwrite_a=True, check_finite=False)
        predictions = (
            train_gram[:, held_out].T @ cho_solve(factor, targets - bias, check_finite=False) + bias
        )
        if self._sample.is_continuous:
            row_scores = 1 - np.square(predictions - self._targets[held_out])
        else:
            row_scores = predictions.argmax(axis=1) == self._targets[held_out].argmax(axis=1)
        return float(row_scores.sum()) / len(gram)
