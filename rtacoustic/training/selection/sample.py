"""Row subsampling and inner cross-validation folds for feature selection."""

from typing import NamedTuple

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from rtacoustic.neural.arrays import Array
from rtacoustic.neural.scaling import fit_scaling

INNER_FOLD_COUNT = 3


class SelectionSample(NamedTuple):
    """Standardised rows with their targets and inner fold indices."""

    inputs: Array  # (rows, columns), standardised
    targets: Array  # (rows,): class indices from 0, or standardised floats
    folds: Array  # (rows,): fold indices from 0

    @property
    def is_continuous(self) -> bool:
        return self.targets.dtype.kind == "f"

    @property
    def strata(self) -> Array:
        """Each row's class index; all 0 for a continuous target."""
        return np.zeros(len(self.targets), int) if self.is_continuous else self.targets

    def select_rows(self, rows: Array) -> SelectionSample:
        return SelectionSample(self.inputs[rows], self.targets[rows], self.folds[rows])

    def subsample_rows(self, max_row_count: int, rng: np.random.Generator) -> SelectionSample:
        """Return up to `max_row_count` rows in their original order, round-robin by class."""
        shuffled = rng.permutation(len(self.targets))
        class_ranks = _rank_within_labels(self.strata[shuffled])
        return self.select_rows(
            np.sort(shuffled[np.argsort(class_ranks, kind="stable")[:max_row_count]])
        )


def draw_sample(
    inputs: Array, targets: Array, groups: Array, max_row_count: int, rng: np.random.Generator
) -> SelectionSample:
    """Return up to `max_row_count` standardised rows, in folds that keep each group whole."""
    if targets.dtype.kind == "f":
        targets = fit_scaling(targets[:, None]).transform(targets[:, None])[:, 0]
    else:
        targets = np.unique(targets, return_inverse=True)[1]
    sample = SelectionSample(
        inputs, targets, np.unique(groups, return_inverse=True)[1]
    ).subsample_rows(max_row_count, rng)
    return SelectionSample(
        fit_scaling(sample.inputs).transform(sample.inputs),
        sample.targets,
        _assign_folds(sample.strata, sample.folds, rng),
    )


def _assign_folds(strata: Array, groups: Array, rng: np.random.Generator) -> Array:
    """Return a fold index per row.

    A class with a single group could not appear in both training and test rows, so its rows are
    split into consecutive runs instead.
    """
    class_counts = np.bincount(strata)
    run_indices = _rank_within_labels(strata) * INNER_FOLD_COUNT // class_counts[strata]
    is_single_group = np.array(
        [len(set(groups[strata == label])) == 1 for label in range(len(class_counts))]
    )
    split_groups = groups * INNER_FOLD_COUNT + run_indices * is_single_group[strata]
    if class_counts.max() < INNER_FOLD_COUNT or len(np.unique(split_groups)) < INNER_FOLD_COUNT:
        return np.unique(split_groups, return_inverse=True)[1] % INNER_FOLD_COUNT
    folds = np.empty(len(strata), int)
    splitter = StratifiedGroupKFold(
        INNER_FOLD_COUNT, shuffle=True, random_state=int(rng.integers(2**31))
    )
    # A class with fewer rows than folds is stratified with the most frequent class.
    strata = np.where(class_counts[strata] < INNER_FOLD_COUNT, class_counts.argmax(), strata)
    for fold, (_, rows) in enumerate(splitter.split(split_groups, strata, split_groups)):
        folds[rows] = fold
    return folds


def _rank_within_labels(labels: Array) -> Array:
    """Return, for each row, the number of preceding rows with the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks
