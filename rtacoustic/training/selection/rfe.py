"""SVM-RFE: recursive feature elimination with a linear SVM (Guyon et al., 2002)."""

import numpy as np
from sklearn.svm import LinearSVC, LinearSVR

from rtacoustic.neural.arrays import Array
from rtacoustic.training.selection.sample import SelectionSample

SVM_C = 0.1  # inverse regularisation strength
# Above this column count, each step removes a fraction of the excess; below it, one column.
SINGLE_STEP_COUNT = 32
ELIMINATION_FRACTION = 0.25
_MAX_ROW_COUNT = 1500


def rank_rfe(sample: SelectionSample, rng: np.random.Generator) -> Array:
    """Return all column indices, best first, by repeatedly removing the least squared weight."""
    sample = sample.subsample_rows(_MAX_ROW_COUNT, rng)
    ranking = np.arange(sample.inputs.shape[1])
    remaining_count = len(ranking)
    while remaining_count > 1 and np.ptp(sample.targets) > 0:
        importances = _compute_squared_weights(sample, ranking[:remaining_count])
        ranking[:remaining_count] = ranking[np.argsort(-importances, kind="stable")]
        remaining_count -= max(
            1, round(ELIMINATION_FRACTION * (remaining_count - SINGLE_STEP_COUNT))
        )
    return ranking


def _compute_squared_weights(sample: SelectionSample, columns: Array) -> Array:
    """Return each column's squared weight, summed over the one-vs-rest classifiers."""
    # The ranking converges long before the weights do, so the tolerance is loose.
    settings = {"C": SVM_C, "dual": False, "tol": 1e-2}
    if sample.is_continuous:
        svm = LinearSVR(loss="squared_epsilon_insensitive", epsilon=0.1, **settings)
    else:
        svm = LinearSVC(**settings)
    svm.fit(sample.inputs[:, columns], sample.targets)
    importances: Array = np.square(np.atleast_2d(svm.coef_)).sum(axis=0)
    return importances
