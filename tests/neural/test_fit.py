import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from rtacoustic.errors import InputError
from rtacoustic.neural.fit import fit_classifier, fit_regressor
from rtacoustic.neural.options import OPTIMIZERS, FitOptions


def make_radial_dataset(row_count, seed):
    """Return badly scaled 2-D points, an affine function of their radius, and a radius class."""
    points = np.random.default_rng(seed).uniform(-1, 1, (row_count, 2))
    radius = np.hypot(*points.T)
    return points * [1e-4, 300] + [0.01, -5000], 1000 + 50 * radius, (radius > 0.8).astype(int)


INPUTS, VALUES, LABELS = make_radial_dataset(400, 0)
TEST_INPUTS, TEST_VALUES, TEST_LABELS = make_radial_dataset(400, 1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer_generalizes_in_classification_and_regression(optimizer):
    options = FitOptions(hidden=(10,), optimizer=optimizer)
    probabilities = fit_classifier(INPUTS, LABELS, options).network.predict(TEST_INPUTS)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert np.mean(probabilities.argmax(axis=1) == TEST_LABELS) > 0.9
    values = fit_regressor(INPUTS, VALUES, options).network.predict(TEST_INPUTS)[:, 0]
    assert np.sqrt(np.mean((values - TEST_VALUES) ** 2)) < 0.25 * TEST_VALUES.std()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_constant_inputs_predict_the_constant_target(optimizer):
    options = FitOptions(hidden=(3,), optimizer=optimizer, epochs=30, pca_variance_fraction=0.9)
    for inputs in (np.ones((1, 2)), np.zeros((5, 2))):
        network = fit_regressor(inputs, np.full(len(inputs), 7.0), options).network
        np.testing.assert_allclose(network.predict(INPUTS), 7)
        network = fit_classifier(inputs, np.zeros(len(inputs), int), options, class_count=2).network
        assert (network.predict(INPUTS)[:, 0] > 0.5).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("pca_variance_fraction", [None, 0.9])
def test_row_output_is_independent_of_batch(dtype, pca_variance_fraction):
    inputs = np.random.default_rng(0).standard_normal((70, 333)).astype(np.float32)
    options = FitOptions(
        hidden=(129, 17), epochs=2, dtype=dtype, pca_variance_fraction=pca_variance_fraction
    )
    network = fit_classifier(inputs, np.arange(70) % 11, options).network

    def compute_outputs(rows):
        return np.hstack([*network.forward(rows), network.predict(rows)])

    full_batch_outputs = compute_outputs(inputs)
    assert full_batch_outputs.shape == (70, 11 + 17 + 11)
    assert network.parameters.dtype == dtype
    for batch_size in (1, 3, 16):
        batch_outputs = [
            compute_outputs(inputs[start : start + batch_size])
            for start in range(0, 70, batch_size)
        ]
        np.testing.assert_array_equal(np.concatenate(batch_outputs), full_batch_outputs)
    np.testing.assert_array_equal(compute_outputs(np.asfortranarray(inputs)), full_batch_outputs)
    assert network.predict(inputs[:0]).shape == (0, 11)


def test_fit_is_deterministic_per_seed():
    options = FitOptions(optimizer="adam", epochs=3, dropout=0.2, input_dropout=0.1, mixup=0.4)
    first, repeated, other = (
        fit_classifier(INPUTS, LABELS, replace(options, seed=seed)).network.parameters
        for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_class_priors_follow_sample_weights_soft_labels_and_row_indices():
    inputs, labels = np.zeros((10, 1)), np.array([0] * 9 + [1])

    def fit_probabilities(targets, sample_weights=None, row_indices=None):
        fit = fit_classifier(
            inputs,
            targets,
            FitOptions(hidden=()),
            sample_weights=sample_weights,
            row_indices=row_indices,
        )
        return fit.network.predict(inputs[:1])[0]

    assert fit_probabilities(labels) == pytest.approx([0.9, 0.1], abs=1e-3)
    assert fit_probabilities(labels, row_indices=np.array([0, 9])) == pytest.approx(
        [0.5, 0.5], abs=1e-3
    )
    assert fit_probabilities(labels, np.where(labels, 27, 1)) == pytest.approx(
        [0.25, 0.75], abs=1e-3
    )
    assert fit_probabilities(np.tile([2, 3, 5], (10, 1))) == pytest.approx(
        [0.2, 0.3, 0.5], abs=1e-3
    )


def test_row_indices_match_training_on_a_copied_subset():
    options, row_indices = (
        FitOptions(hidden=(4,), epochs=5, pca_variance_fraction=0.99),
        np.arange(0, 400, 3),
    )
    indexed_network = fit_regressor(INPUTS, VALUES, options, row_indices=row_indices).network
    copied_network = fit_regressor(INPUTS[row_indices], VALUES[row_indices], options).network
    np.testing.assert_array_equal(
        indexed_network.predict(TEST_INPUTS), copied_network.predict(TEST_INPUTS)
    )


def test_early_stopping_returns_the_best_epoch():
    noisy_labels = np.where(np.arange(400) % 5 == 0, 1 - LABELS, LABELS)
    reported_epochs = []
    network, history = fit_classifier(
        INPUTS[:100],
        noisy_labels[:100],
        FitOptions(epochs=2000, early_stopping_epochs=40),
        validation=(TEST_INPUTS, TEST_LABELS),
        progress=reported_epochs.append,
    )
    best = min(history, key=lambda epoch: epoch.validation_loss)
    assert reported_epochs == history
    assert [(e.number, e.max_epochs) for e in history] == [
        (n + 1, 2000) for n in range(best.number + 40)
    ]
    probabilities = network.predict(TEST_INPUTS)
    loss = -np.log(probabilities[range(400), TEST_LABELS]).mean()
    assert loss == pytest.approx(best.validation_loss, rel=1e-4)
    accuracy = np.mean(probabilities.argmax(axis=1) == TEST_LABELS)
    assert accuracy == pytest.approx(best.validation_accuracy, abs=1e-4)


def test_fit_stops_at_goal_and_warm_start_lowers_the_loss():
    options = FitOptions(hidden=(8,), optimizer="lm", goal=0.01)
    initial_network, history = fit_regressor(INPUTS, VALUES, options)
    assert history[-1].loss <= 0.01 < history[-2].loss
    initial_parameters = initial_network.parameters.copy()
    resumed_fit = fit_regressor(
        INPUTS, VALUES, replace(options, goal=0, epochs=1), initial_network=initial_network
    )
    assert resumed_fit.history[0].loss < history[-1].loss
    np.testing.assert_array_equal(initial_network.parameters, initial_parameters)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "sgd"}, "'sgd'.*one of gd, momentum"),
        ({"hidden": (4, 0)}, "hidden"),
        ({"hidden": (5000, 5000)}, "over the limit"),
        ({"epochs": 0}, "epochs"),
        ({"seed": -1}, "seed"),
        ({"l2": float("nan")}, "l2"),
        ({"pca_variance_fraction": 85}, "such as 0.85"),
        ({"dropout": 1}, "dropout"),
        ({"dropout": 0.2, "optimizer": "scg"}, "0 with scg"),
        ({"early_stopping_epochs": 3}, "needs validation rows"),
        ({"hidden": (100, 100), "optimizer": "lm"}, "too slow.*10,501 weights.*adam"),
        ({"hidden": (100, 100), "optimizer": "bayes"}, "bayes would be too slow"),
        ({"optimizer": "gd", "learning_rate": 100}, "diverged"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        fit_regressor(INPUTS, VALUES, FitOptions(**options))


@pytest.mark.parametrize(
    ("inputs", "labels", "keyword_arguments", "message"),
    [
        (INPUTS[:0], LABELS[:0], {}, "at least one row"),
        (INPUTS, LABELS[1:], {}, "a target for each"),
        (np.array([[0, 1], [2, np.nan]]), np.arange(2), {}, "nan in row 1, column 1"),
        (INPUTS, LABELS - 1, {}, "class number"),
        (INPUTS, LABELS, {"sample_weights": np.zeros(400)}, "not all zero"),
        (INPUTS, LABELS, {"validation": (INPUTS[:, :1], LABELS)}, "rows of 2 inputs"),
    ],
)
def test_invalid_training_data_raises_input_error(inputs, labels, keyword_arguments, message):
    with pytest.raises(InputError, match=message):
        fit_classifier(inputs, labels, FitOptions(), **keyword_arguments)


def test_model_file_imports_neither_numba_nor_scipy():
    code = "import sys, rtacoustic.neural.model_file; print({'numba', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
