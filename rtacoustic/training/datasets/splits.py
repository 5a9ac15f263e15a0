"""Cross-validation splits that keep each recording and each group in one fold."""

import logging
import warnings
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
lazy from sklearn.model_selection import StratifiedGroupKFold

from rtacoustic.dsp.jit import Ints
from rtacoustic.training.datasets.examples import ExampleSet

MAX_FOLD_COUNT = 5

log = logging.getLogger(__name__)


class Split(NamedTuple):
    """Row indices of one split. `held_out_rows` includes augmented copies; score only originals."""

    name: str
    train_rows: Ints
    held_out_rows: Ints


def compute_row_groups(examples: ExampleSet) -> Ints:
    """Return a group index per row, shared by rows with the same file, `group` or fingerprint."""
    node_indices: dict[object, int] = {}
    edges = np.array(
        [
            (clip_index, len(examples.clips) + node_indices.setdefault(key, len(node_indices)))
            for clip_index in np.unique(examples.clip_indices)
            for clip in [examples.clips[clip_index]]
            for key in (clip.path.resolve(), clip.group, int(examples.fingerprints[clip_index]))
            if key is not None
        ]
    )
    node_count = len(examples.clips) + len(node_indices)
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(node_count, node_count))
    groups: Ints = connected_components(graph, directed=False)[1][examples.clip_indices].astype(
        np.int64
    )
    return groups


def get_predefined_folds(examples: ExampleSet) -> list[str]:
    """Return the distinct values of the `fold` column, or [] if there are fewer than two."""
    folds = {examples.clips[index].fold for index in np.unique(examples.clip_indices)}
    names = sorted((fold for fold in folds if fold), key=lambda fold: (len(fold), fold))
    return names if len(names) > 1 else []


def make_splits(examples: ExampleSet, strata: Ints | None = None, seed: int = 0) -> list[Split]:
    """Split by the `fold` column, or else into up to five folds stratified by `strata` (rows,).

    The list is empty if no rows can be held out.
    """
    groups = compute_row_groups(examples)
    fold_names = get_predefined_folds(examples)
    if not fold_names:
        return make_grouped_splits(
            groups, np.zeros_like(groups) if strata is None else strata, seed
        )
    row_folds = np.array([clip.fold or "" for clip in examples.clips])[examples.clip_indices]
    splits, leaking_clips = [], set()
    for name in fold_names:
        is_related = np.isin(groups, groups[row_folds == name])
        leaking_clips |= set(examples.clip_indices[is_related & (row_folds != name)])
        splits.append(Split(name, np.flatnonzero(~is_related), np.flatnonzero(row_folds == name)))
    if leaking_clips:
        log.warning(
            "%d clip(s), such as %s, share a group or a recording with another fold; "
            "they are excluded from training while that fold is scored",
            len(leaking_clips),
            examples.clips[min(leaking_clips)].path,
        )
    return [split for split in splits if len(split.train_rows)]


def make_grouped_splits(groups: Ints, strata: Ints, seed: int) -> list[Split]:
    """Return up to five stratified group splits, ignoring strata that have only one group.

    A group that has only such strata is always in the training rows.
    """
    pairs = np.unique(np.column_stack([groups, strata]), axis=0)
    pairs = pairs[np.bincount(pairs[:, 1])[pairs[:, 1]] > 1]
    if not len(pairs):
        return []
    fold_count = min(MAX_FOLD_COUNT, int(np.bincount(pairs[:, 1]).max()))
    splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed % 2**32)
    with warnings.catch_warnings(action="ignore"):  # warns if a stratum has too few groups
        held_out_groups = [
            pairs[test_indices, 0]
            for _, test_indices in splitter.split(pairs, pairs[:, 1], pairs[:, 0])
        ]
    masks = [np.isin(groups, fold_groups) for fold_groups in held_out_groups if len(fold_groups)]
    return [
        Split(str(fold_number), np.flatnonzero(~mask), np.flatnonzero(mask))
        for fold_number, mask in enumerate(masks, start=1)
    ]
