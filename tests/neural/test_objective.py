"""Check the objective's derivatives against finite differences."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from rtacoustic.neural.layers import NetworkLayout
from rtacoustic.neural.objective import Objective
from rtacoustic.neural.options import FitOptions
from rtacoustic.neural.regularization import Dropout, Mixup

LAYOUTS = [
    NetworkLayout(sizes, activation, output)
    for sizes, activation in [((3, 4, 5, 3), "tanh"), ((3, 6, 3), "relu"), ((3, 3), "tanh")]
    for output in ("softmax", "linear")
]
parametrize_layouts = pytest.mark.parametrize("layout", LAYOUTS, ids=str)


def make_problem(layout, row_count=40):
    rng = np.random.default_rng(0)
    inputs = np.column_stack(
        [rng.standard_normal((row_count, layout.sizes[0])), np.ones(row_count)]
    )
    targets = rng.dirichlet(np.ones(layout.sizes[-1]), row_count)
    dataset = inputs, targets, rng.dirichlet(np.ones(row_count))
    return dataset, rng.normal(0, 0.6, layout.parameter_count)


def compute_reference_scores(layout, parameters, inputs):
    activations = inputs[:, :-1]
    *hidden_layers, output_layer = layout.split_layers(parameters)
    for layer in hidden_layers:
        preactivations = activations @ layer[:-1] + layer[-1]
        activations = (
            np.tanh(preactivations) if layout.activation == "tanh" else preactivations.clip(0)
        )
    return activations @ output_layer[:-1] + output_layer[-1]


def compute_central_differences(function, parameters, step=1e-6):
    offsets = step * np.eye(len(parameters))
    return (
        np.array(
            [function(parameters + offset) - function(parameters - offset) for offset in offsets]
        )
        / 2
        / step
    )


def compute_score_hessians(layout, scores):
    identity = np.eye(scores.shape[1])
    if layout.output == "linear":
        return np.tile(2 * identity / len(identity), (len(scores), 1, 1))
    probabilities = softmax(scores, axis=1)
    return probabilities[:, :, None] * (identity - probabilities[:, None, :])


@parametrize_layouts
@pytest.mark.parametrize("row_count", [40, 9000])
def test_loss_and_gradient_match_reference(layout, row_count):
    (inputs, targets, weights), parameters = make_problem(layout, row_count)
    objective = Objective(layout, inputs, targets, weights, l2=0.3)

    def compute_reference_loss(parameters):
        scores = compute_reference_scores(layout, parameters, inputs)
        if layout.output == "softmax":
            losses = -(targets * log_softmax(scores, axis=1)).sum(axis=1)
        else:
            losses = np.square(scores - targets).mean(axis=1)
        return weights @ losses + 0.15 * sum(
            (w[:-1] ** 2).sum() for w in layout.split_layers(parameters)
        )

    loss, gradient = objective.compute_loss_and_gradient(parameters)
    assert loss == pytest.approx(compute_reference_loss(parameters))
    assert objective.compute_loss(parameters) == pytest.approx(loss)
    np.testing.assert_allclose(
        gradient, compute_central_differences(compute_reference_loss, parameters, 1e-7), atol=1e-6
    )


@parametrize_layouts
def test_gradient_with_dropout_and_mixup_matches_finite_differences(layout):
    dataset, parameters = make_problem(layout)

    def compute_regularized_gradient(parameters):
        objective = Objective(layout, *dataset)
        options = FitOptions(dropout=0.3, input_dropout=0.2, mixup=0.4)
        objective.enable_stochastic_regularization(options, np.random.default_rng(1))
        return objective.compute_loss_and_gradient(parameters, np.arange(5, 25))

    loss, gradient = compute_regularized_gradient(parameters)
    assert loss != pytest.approx(
        Objective(layout, *dataset).compute_loss_and_gradient(parameters, np.arange(5, 25))[0]
    )
    np.testing.assert_allclose(
        gradient,
        compute_central_differences(lambda p: compute_regularized_gradient(p)[0], parameters),
        atol=1e-7,
    )


def test_mini_batch_gradients_average_to_the_full_gradient():
    dataset, parameters = make_problem(LAYOUTS[0])
    objective = Objective(LAYOUTS[0], *dataset, l2=0.1)
    batch_gradients = [
        objective.compute_loss_and_gradient(parameters, batch_indices)[1]
        for batch_indices in np.arange(40).reshape(4, 10)
    ]
    np.testing.assert_allclose(
        np.mean(batch_gradients, axis=0), objective.compute_loss_and_gradient(parameters)[1]
    )


@parametrize_layouts
def test_gauss_newton_matrix_and_second_derivative_match_finite_differences(layout):
    (inputs, targets, weights), parameters = make_problem(layout, row_count=600)
    objective = Objective(layout, inputs, targets, weights)

    def compute_scores(parameters):
        return compute_reference_scores(layout, parameters, inputs)

    jacobian = compute_central_differences(compute_scores, parameters)
    weighted_jacobian = np.einsum(
        "prk,r,rkl->prl",
        jacobian,
        weights,
        compute_score_hessians(layout, compute_scores(parameters)),
    )
    expected = np.einsum("prl,qrl->pq", weighted_jacobian, jacobian)
    np.testing.assert_allclose(
        objective.compute_gauss_newton_matrix(parameters), expected, atol=1e-7
    )

    direction = np.random.default_rng(2).standard_normal(len(parameters))
    step = 1e-5 * direction
    second_derivative = (
        compute_scores(parameters + step)
        - 2 * compute_scores(parameters)
        + compute_scores(parameters - step)
    ) / 1e-10
    expected = np.einsum("prl,rl->p", weighted_jacobian, second_derivative)
    np.testing.assert_allclose(
        objective.project_second_derivative(parameters, direction), expected, atol=1e-4
    )


def test_gauss_newton_memory_is_independent_of_row_count():
    layout = NetworkLayout((3, 7, 7, 7, 2), "tanh", "linear")

    def measure_peak_bytes(row_count):
        dataset, parameters = make_problem(layout, row_count)
        objective = Objective(layout, *dataset)
        tracemalloc.start()
        objective.compute_gauss_newton_matrix(parameters)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(20_480) < 1.1 * measure_peak_bytes(2048)


def test_dropout_masks_have_the_expected_rate_and_unit_mean():
    dropout = Dropout(0.25, 10_000, np.dtype("float32"), np.random.default_rng(0))
    first, second = dropout.sample_mask((100, 100)), dropout.sample_mask((100, 100))
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.02)
    assert first.mean() == pytest.approx(1, abs=0.03)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05


def test_mixup_uses_the_same_fractions_for_inputs_targets_and_weights():
    values = np.arange(100.0)
    mixup = Mixup(0.4, np.random.default_rng(0))
    inputs, targets, weights = mixup.mix_batch(values[:, None], values[None], values)
    np.testing.assert_allclose(inputs[:, 0], targets[0])
    np.testing.assert_allclose(inputs[:, 0], weights)
    assert np.mean(inputs[:, 0] % 1 != 0) > 0.9
