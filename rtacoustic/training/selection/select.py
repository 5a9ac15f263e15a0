"""Common entry point of the feature selection methods."""

from collections.abc import Callable
from functools import partial
from itertools import count as counter
from itertools import islice

import numpy as np

from rtacoustic.errors import InputError, suggest_name
from rtacoustic.neural.arrays import Array
from rtacoustic.training.selection.methods import SELECTION_METHODS, SearchOptions
from rtacoustic.training.selection.mrmr import rank_mrmr
from rtacoustic.training.selection.rfe import rank_rfe
from rtacoustic.training.selection.sample import SelectionSample, draw_sample
from rtacoustic.training.selection.scoring import SubsetScorer
from rtacoustic.training.selection.swarm import POSITION_BOUNDS, CatSwarmOptimizer, encode_ranking

# Larger data sets are subsampled to these row counts, which bounds the run time.
MAX_RANKING_ROW_COUNT = 3000
MAX_SCORING_ROW_COUNT = 900
CANDIDATE_SIZE_COUNT = 40

RankingFunction = Callable[[SelectionSample, np.random.Generator], Array]

_RANKING_FUNCTIONS: dict[str, RankingFunction] = {
    "mrmr": rank_mrmr,
    "mrmr-quotient": partial(rank_mrmr, quotient=True),
    "svm-rfe": rank_rfe,
    "svm-rfe-cso": rank_rfe,
}
_SWARM_METHODS = ("cso", "svm-rfe-cso")
_DEFAULT_SEARCH_OPTIONS = SearchOptions()


def select_features(
    method: str,
    inputs: Array,
    targets: Array,
    groups: Array,
    *,
    feature_count: int | None = None,
    search_options: SearchOptions = _DEFAULT_SEARCH_OPTIONS,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> Array:
    """Return the selected columns of `inputs` (rows, columns), best first; use training rows only.

    `targets` (rows,) are classes, or continuous if they are floats. Rows with the same value of
    `groups` (rows,) stay on one side of every inner split. Without `feature_count`,
    cross-validation chooses the subset size. `progress` receives the completed and total step
    counts.
    """
    _validate_arguments(method, inputs, targets, groups, feature_count)
    rng = np.random.default_rng(seed)
    sample = draw_sample(inputs, targets, groups, MAX_RANKING_ROW_COUNT, rng)
    scorer = SubsetScorer(sample.subsample_rows(MAX_SCORING_ROW_COUNT, rng))
    rank_columns, column_count = _RANKING_FUNCTIONS.get(method), inputs.shape[1]
    ranking_count = 0 if rank_columns is None else 1 if feature_count else 1 + len(scorer.folds)
    step_count, step_counter = (
        ranking_count + search_options.iteration_count * (method in _SWARM_METHODS),
        counter(1),
    )

    def report_step() -> None:
        if progress:
            progress(next(step_counter), step_count)

    initial_positions = rng.uniform(*POSITION_BOUNDS, (search_options.swarm_size, column_count))
    max_size = feature_count or column_count
    if rank_columns:
        ranking = rank_columns(sample, rng)
        report_step()
        sizes = (
            [feature_count]
            if feature_count
            else _rank_subset_sizes(rank_columns, sample, scorer, search_options, rng, report_step)
        )
        max_size = sizes[0]
        if method not in _SWARM_METHODS:
            return ranking[:max_size]
        # Seed half of the swarm with the best ranking prefixes; the best size is the upper bound.
        for cat_index, size in enumerate(
            [n for n in sizes if n <= max_size][: (search_options.swarm_size + 1) // 2]
        ):
            initial_positions[cat_index] = encode_ranking(ranking, size)

    def compute_fitness(subset: Array) -> float:
        return search_options.compute_fitness(
            scorer.compute_accuracy(subset), len(subset) / column_count
        )

    for best_subset in islice(
        CatSwarmOptimizer(
            compute_fitness, (feature_count or 1, max_size), rng
        ).iterate_best_subsets(initial_positions),
        search_options.iteration_count,
    ):
        selected = best_subset
        report_step()
    # The swarm returns an unordered subset, so SVM-RFE ranks it.
    ordered: Array = selected[rank_rfe(sample._replace(inputs=sample.inputs[:, selected]), rng)]
    return ordered


def _rank_subset_sizes(
    rank_columns: RankingFunction,
    sample: SelectionSample,
    scorer: SubsetScorer,
    search_options: SearchOptions,
    rng: np.random.Generator,
    report_step: Callable[[], None],
) -> list[int]:
    """Return candidate subset sizes in descending order of fitness.

    Each fold is scored on a ranking computed without it. Otherwise selection bias would favour the
    first few columns, and too few would be kept.
    """
    column_count = sample.inputs.shape[1]
    size_grid = np.linspace(1, np.sqrt(column_count), CANDIDATE_SIZE_COUNT) ** 2
    sizes = np.unique(size_grid.round().astype(int)).tolist()
    accuracy_by_size = dict.fromkeys(sizes, 0.0)
    for fold in scorer.folds:
        ranking = rank_columns(sample.select_rows(sample.folds != fold), rng)
        for size in sizes:
            accuracy_by_size[size] += scorer.score_fold(ranking[:size], fold)
        report_step()
    return sorted(
        sizes,
        key=lambda size: (
            -search_options.compute_fitness(accuracy_by_size[size], size / column_count)
        ),
    )


def _validate_arguments(
    method: str, inputs: Array, targets: Array, groups: Array, feature_count: int | None
) -> None:
    if method not in SELECTION_METHODS:
        raise InputError(
            f"there is no selection method '{method}': {suggest_name(method, SELECTION_METHODS)}"
        )
    if inputs.ndim != 2 or not targets.shape == groups.shape == inputs.shape[:1]:
        raise InputError(
            f"cannot select from inputs of shape {inputs.shape} with targets {targets.shape} and "
            f"groups {groups.shape}: give one target and one group per row"
        )
    if not np.isfinite(inputs).all() or (
        targets.dtype.kind == "f" and not np.isfinite(targets).all()
    ):
        raise InputError("cannot select features among NaN or infinite values: remove those rows")
    _, target_counts = np.unique(targets, return_counts=True)
    if (
        len(target_counts) < 2
        or len(targets) < 6
        or (targets.dtype.kind != "f" and target_counts.max() < 2)
    ):
        raise InputError(
            f"cannot select features from {len(targets)} rows with {len(target_counts)} different "
            "targets: give at least two distinct targets, with several rows each"
        )
    if feature_count is not None and not 1 <= feature_count <= inputs.shape[1]:
        raise InputError(
            f"cannot keep {feature_count} features: choose from 1 to {inputs.shape[1]}"
        )
