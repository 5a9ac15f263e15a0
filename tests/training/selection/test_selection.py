from itertools import islice, product

import numpy as np
import pytest
from sklearn.feature_selection import RFE
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import mutual_info_score
from sklearn.svm import LinearSVC

from rtacoustic.errors import InputError
from rtacoustic.training.selection.methods import SELECTION_METHODS, SearchOptions
from rtacoustic.training.selection.mrmr import MutualInformationEstimator, rank_mrmr
from rtacoustic.training.selection.rfe import SVM_C, rank_rfe
from rtacoustic.training.selection.sample import draw_sample
from rtacoustic.training.selection.scoring import RIDGE_ALPHA, SubsetScorer
from rtacoustic.training.selection.select import select_features
from rtacoustic.training.selection.swarm import POSITION_BOUNDS, CatSwarmOptimizer, encode_ranking

SMALL_SEARCH = SearchOptions(swarm_size=6, iteration_count=12)
INFORMATIVE_COLUMNS = {2, 5, 11}


def make_planted_dataset(row_count=300, column_count=14):
    """Return inputs of mixed scales, the sum of three columns, and groups; column 0 is constant."""
    inputs = np.random.default_rng(0).standard_normal((row_count, column_count))
    inputs[:, 0] = 4
    values = inputs[:, sorted(INFORMATIVE_COLUMNS)].sum(axis=1)
    return inputs * np.logspace(-3, 3, column_count), values, np.arange(row_count) // 5


def make_sample(inputs, targets, groups=None, max_row_count=10_000):
    groups = np.arange(len(inputs)) // 10 if groups is None else groups
    return draw_sample(inputs, targets, groups, max_row_count, np.random.default_rng(0))


@pytest.mark.parametrize("method", SELECTION_METHODS)
@pytest.mark.parametrize("continuous", [False, True])
def test_selection_finds_informative_columns(method, continuous):
    inputs, values, groups = make_planted_dataset()
    targets = (
        1000 * values if continuous else np.array(["a", "b", "c"])[np.digitize(values, [-1, 1])]
    )
    steps = []
    selected = select_features(
        method, inputs, targets, groups, progress=lambda *step: steps.append(step)
    )
    assert set(selected[:3]) == INFORMATIVE_COLUMNS
    assert len(set(selected)) == len(selected) <= 6
    assert steps == [(done + 1, len(steps)) for done in range(len(steps))]


@pytest.mark.parametrize("method", SELECTION_METHODS)
def test_selection_returns_feature_count_and_is_deterministic(method):
    inputs, values, groups = make_planted_dataset(row_count=90)
    first, second = (
        select_features(
            method, inputs, values > 0, groups, feature_count=7, search_options=SMALL_SEARCH, seed=3
        )
        for _ in range(2)
    )
    assert len(set(first)) == 7
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("method", SELECTION_METHODS)
@pytest.mark.parametrize("groups", [[0] * 6, [0, 0, 0, 1, 1, 1], [0, 1] * 3, range(6)])
@pytest.mark.parametrize("targets", [[0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 0, 1], np.arange(6.0)])
def test_selection_accepts_minimal_datasets(method, groups, targets):
    inputs = np.column_stack([np.zeros(6), targets])
    search_options = SearchOptions(swarm_size=2, iteration_count=1)
    selected = select_features(
        method, inputs, np.array(targets), np.array(groups), search_options=search_options
    )
    assert selected.tolist() in ([1], [1, 0])  # column 1 is the target; column 0 is constant


def test_mutual_information_matches_sklearn_with_bias_correction():
    inputs, values, _ = make_planted_dataset(row_count=2000)
    labels = np.digitize(values, [-1, 1])
    estimator = MutualInformationEstimator(inputs)
    information = estimator.estimate_information(labels, np.arange(14))
    assert set(np.flatnonzero(information)) == INFORMATIVE_COLUMNS
    for column in INFORMATIVE_COLUMNS:
        raw_information = mutual_info_score(estimator.levels[column], labels)
        assert information[column] == pytest.approx(
            raw_information - (12 - 1) * (3 - 1) / (2 * 2000)
        )


def test_mrmr_difference_and_quotient_forms_rank_as_defined():
    rng = np.random.default_rng(0)
    strong, medium, weak, unrelated, noise = rng.standard_normal((5, 3000))
    values = 3 * strong + 2 * medium + weak
    sample = make_sample(np.column_stack([unrelated, weak, strong, strong**3, medium]), values)
    for quotient in (False, True):
        assert rank_mrmr(sample, rng, quotient=quotient).tolist() == [2, 4, 1, 3, 0]
    # A column with high relevance that is redundant with the first: only the quotient form ranks it
    # after one with low relevance and zero redundancy.
    values = 3 * strong + 3 * medium + 1.5 * weak
    sample = make_sample(
        np.column_stack([strong + 0.5 * medium, medium + 0.2 * noise, weak]), values
    )
    assert rank_mrmr(sample, rng).tolist() == [0, 1, 2]
    assert rank_mrmr(sample, rng, quotient=True).tolist() == [0, 2, 1]


def test_rfe_ranking_matches_sklearn():
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((600, 8))
    labels = np.digitize(inputs @ rng.permutation(np.arange(1, 9)), [-6, 6])
    sample = make_sample(inputs, labels)
    reference = RFE(LinearSVC(C=SVM_C), n_features_to_select=1).fit(sample.inputs, labels)
    np.testing.assert_array_equal(rank_rfe(sample, rng), np.argsort(reference.ranking_))


def test_subset_score_matches_cross_validated_kernel_ridge():
    inputs, values, groups = make_planted_dataset()
    sample, columns = make_sample(inputs, values, groups), np.array([1, 2, 5])
    errors = []
    for fold in range(3):
        train, held_out = (
            sample.select_rows(sample.folds != fold),
            sample.select_rows(sample.folds == fold),
        )
        bias = train.targets.mean()
        regressor = KernelRidge(alpha=RIDGE_ALPHA, kernel="rbf", gamma=1 / 3)
        regressor.fit(train.inputs[:, columns], train.targets - bias)
        errors += list(regressor.predict(held_out.inputs[:, columns]) + bias - held_out.targets)
    assert SubsetScorer(sample).compute_accuracy(columns) == pytest.approx(
        1 - np.mean(np.square(errors)), abs=1e-3
    )


def test_group_identifying_columns_score_at_chance_level():
    rng = np.random.default_rng(0)
    groups = np.arange(600) // 10
    inputs, labels = rng.standard_normal((60, 6))[groups], groups % 2
    assert SubsetScorer(make_sample(inputs, labels, groups)).compute_accuracy(np.arange(6)) < 0.65
    assert (
        SubsetScorer(make_sample(inputs, labels, np.arange(600))).compute_accuracy(np.arange(6))
        > 0.95
    )


def test_single_group_class_is_split_into_consecutive_runs():
    labels = np.repeat([0, 1], 30)
    folds = make_sample(np.zeros((60, 1)), labels, labels).folds.reshape(2, 3, 10)
    assert (np.ptp(folds, axis=2) == 0).all()
    assert (np.sort(folds[:, :, 0]) == [0, 1, 2]).all()


def test_subsampling_keeps_all_rows_of_rare_class():
    labels = (np.arange(5000) < 20).astype(int)
    assert np.bincount(
        make_sample(np.zeros((5000, 1)), labels, max_row_count=100).targets
    ).tolist() == [80, 20]


@pytest.mark.parametrize("seed", range(5))
def test_swarm_fitness_is_monotonic_and_exceeds_random_search(seed):
    rng = np.random.default_rng(seed)
    expected_mask, evaluated_subsets = rng.random(40) < 0.5, []

    def compute_fitness(subset):
        evaluated_subsets.append(subset)
        return np.mean(np.isin(np.arange(40), subset) == expected_mask)

    best_subsets = list(
        islice(
            CatSwarmOptimizer(compute_fitness, (1, 40), rng).iterate_best_subsets(
                rng.uniform(*POSITION_BOUNDS, (20, 40))
            ),
            50,
        )
    )
    random_search_best = np.mean(
        (rng.random((len(evaluated_subsets), 40)) < 0.5) == expected_mask, axis=1
    ).max()
    fitness_history = [compute_fitness(subset) for subset in best_subsets]
    assert fitness_history == sorted(fitness_history)
    assert fitness_history[-1] > random_search_best


def rank_swarm_result(seed):
    """Return the rank of the swarm's subset among all 16,383 subsets; 0 is the optimum."""
    rng = np.random.default_rng(seed)
    gains, interactions = rng.normal(size=14), np.triu(rng.normal(0, 0.2, (14, 14)), 1)
    masks = np.array(list(product([0, 1], repeat=14)))[1:]
    fitnesses = masks @ gains + np.sum(masks @ interactions * masks, axis=1)
    evaluated_subsets = set()

    def compute_fitness(subset):
        evaluated_subsets.add(tuple(subset))
        return gains[subset].sum() + interactions[np.ix_(subset, subset)].sum()

    optimizer = CatSwarmOptimizer(compute_fitness, (1, 14), rng)
    *_, best_subset = islice(
        optimizer.iterate_best_subsets(rng.uniform(*POSITION_BOUNDS, (20, 14))), 50
    )
    assert len(evaluated_subsets) < len(masks) / 8
    return np.sum(fitnesses > compute_fitness(best_subset) + 1e-9)


def test_swarm_finds_optimum_of_exhaustive_search_in_most_runs():
    ranks = [rank_swarm_result(seed) for seed in range(20)]
    assert ranks.count(0) >= 15  # random search of the same size would find at most 1 in 8
    assert max(ranks) < 16  # the best 0.1%


def test_encode_ranking_selects_top_ranked_columns():
    position = encode_ranking(np.array([3, 0, 4, 1, 2]), 2)
    assert np.flatnonzero(position > 0.5).tolist() == [0, 3]


def test_invalid_arguments_raise_descriptive_errors():
    inputs, values, groups = make_planted_dataset()
    for message, method, rows, targets, feature_count in [
        ("did you mean 'svm-rfe'", "svm_rfe", inputs, values, None),
        ("from 1 to 14", "mrmr", inputs, values, 15),
        ("one target and one group per row", "mrmr", inputs, values[1:], None),
        ("NaN", "cso", inputs * np.nan, values, None),
        ("at least two", "cso", inputs, np.zeros(300, int), None),
    ]:
        with pytest.raises(InputError, match=message):
            select_features(method, rows, targets, groups, feature_count=feature_count)
