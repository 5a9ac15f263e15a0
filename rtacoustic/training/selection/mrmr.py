"""Minimum-redundancy maximum-relevance (mRMR) feature ranking (Peng, Long and Ding, 2005)."""

import numpy as np
from scipy.special import chdtrc, xlogy
from scipy.stats import rankdata

from rtacoustic.dsp.jit import Doubles, Ints, kernel
from rtacoustic.neural.arrays import Array
from rtacoustic.training.selection.sample import SelectionSample

MAX_LEVEL_COUNT = 12
# Independent columns have a positive sample mutual information. It is set to zero unless it is
# significant at this level, with Bonferroni correction over the columns.
SIGNIFICANCE_LEVEL = 0.01


class MutualInformationEstimator:
    """Estimates mutual information, in nats, of columns quantised into equal-frequency levels."""

    def __init__(self, inputs: Array) -> None:
        self.levels = quantise_by_rank(inputs.T)  # (columns, rows)
        self._level_counts = np.array([len(np.unique(column)) for column in self.levels])
        totals = np.arange(len(inputs) + 1.0)
        self._n_log_n = xlogy(totals, totals)

    def estimate_information(self, labels: Array, columns: Array) -> Array:
        """Return the bias-corrected information between each of `columns` and `labels` (rows,)."""
        raw_information = np.empty(len(columns))
        counts = np.empty((MAX_LEVEL_COUNT, labels.max() + 1), np.int64)
        _compute_plugin_information(
            self.levels, labels, columns, self._n_log_n, counts, raw_information
        )
        # G-test: under independence the statistic is chi-squared distributed.
        g_statistic = 2 * len(labels) * raw_information
        degrees_of_freedom = (self._level_counts[columns] - 1) * (len(np.unique(labels)) - 1)
        is_significant = (degrees_of_freedom > 0) & (
            chdtrc(degrees_of_freedom, g_statistic) < SIGNIFICANCE_LEVEL / len(self.levels)
        )
        return np.where(is_significant, (g_statistic - degrees_of_freedom) / (2 * len(labels)), 0.0)


def quantise_by_rank(values: Array) -> Ints:
    """Quantise the last axis into equal-frequency levels from 0; more rows give more levels."""
    row_count = values.shape[-1]
    level_count = min(max(round(row_count ** (1 / 3)), 2), MAX_LEVEL_COUNT)
    return np.ascontiguousarray(
        (rankdata(values, axis=-1) - 0.5) * level_count / row_count, np.int64
    )


@kernel
def _compute_plugin_information(
    levels: Ints, labels: Ints, columns: Ints, n_log_n: Doubles, counts: Ints, out: Doubles
) -> None:
    """Write H(column) + H(labels) - H(column, labels) for each of `columns` to `out`.

    `counts` is scratch space for the contingency table.
    """
    row_count = len(labels)
    for index in range(len(columns)):
        column = levels[columns[index]]
        counts[:] = 0
        for row in range(row_count):
            counts[column[row], labels[row]] += 1
        total = n_log_n[row_count]
        for level in range(counts.shape[0]):
            marginal_count = 0
            for label in range(counts.shape[1]):
                marginal_count += counts[level, label]
                total += n_log_n[counts[level, label]]
            total -= n_log_n[marginal_count]
        for label in range(counts.shape[1]):
            marginal_count = 0
            for level in range(counts.shape[0]):
                marginal_count += counts[level, label]
            total -= n_log_n[marginal_count]
        out[index] = total / row_count


def rank_mrmr(
    sample: SelectionSample, rng: np.random.Generator, *, quotient: bool = False
) -> Array:
    """Return all column indices, best first.

    Each step selects the maximum of relevance (mutual information with the target) minus redundancy
    (mean mutual information with the selected columns). The quotient form divides instead, and
    selects columns with zero redundancy first. Columns with zero relevance come last, in random
    order but with constant ones at the end.
    """
    estimator = MutualInformationEstimator(sample.inputs)
    target = quantise_by_rank(sample.targets) if sample.is_continuous else sample.targets
    relevance = estimator.estimate_information(target, np.arange(sample.inputs.shape[1]))
    remaining = np.flatnonzero(relevance > 0)
    redundancy_sums = np.zeros_like(relevance)
    ranking: list[int] = []
    while len(remaining):
        redundancy = redundancy_sums[remaining] / max(len(ranking), 1)
        if not quotient:
            scores = relevance[remaining] - redundancy
        elif redundancy.all():
            scores = relevance[remaining] / redundancy
        else:
            scores = relevance[remaining] * (redundancy == 0)
        ranking.append(remaining[scores.argmax()])
        remaining = remaining[remaining != ranking[-1]]
        redundancy_sums[remaining] += estimator.estimate_information(
            estimator.levels[ranking[-1]], remaining
        )
    irrelevant = rng.permutation(np.flatnonzero(relevance == 0))
    is_constant = np.ptp(sample.inputs[:, irrelevant], axis=0) == 0
    return np.array([*ranking, *irrelevant[~is_constant], *irrelevant[is_constant]])
