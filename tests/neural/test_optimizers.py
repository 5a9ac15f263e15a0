"""Check each optimiser's updates against a reference, or its result against a known minimum."""

import numpy as np
import pytest
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge
from sklearn.neural_network._stochastic_optimizers import AdamOptimizer, SGDOptimizer

from rtacoustic.neural.fit import fit_classifier, fit_regressor
from rtacoustic.neural.layers import NetworkLayout
from rtacoustic.neural.objective import Objective
from rtacoustic.neural.optimizers import adam, descent, rprop
from rtacoustic.neural.options import OPTIMIZERS, FitOptions

rng = np.random.default_rng(0)
INPUTS = rng.standard_normal((200, 4))
VALUES = INPUTS @ [1.0, -2.0, 0.0, 0.5] + 3 + rng.standard_normal(200)
LABELS = np.digitize(VALUES, [2, 4])


def make_problem():
    layout = NetworkLayout((4, 5, 3), "tanh", "softmax")
    inputs = np.column_stack([INPUTS, np.ones(200)])
    objective = Objective(layout, inputs, np.eye(3)[LABELS], np.full(200, 1 / 200), l2=0.01)
    return objective, layout.initialize_parameters(np.random.default_rng(1))


@pytest.mark.parametrize(
    ("optimizer", "make_reference"),
    [
        (
            descent.minimize_gradient_descent,
            lambda p: SGDOptimizer(p, 0.05, momentum=0, nesterov=False),
        ),
        (
            descent.minimize_with_momentum,
            lambda p: SGDOptimizer(p, 0.05, momentum=0.9, nesterov=False),
        ),
        # scikit-learn adds its epsilon before the bias correction, hence the tolerance.
        (adam.minimize_adam, lambda p: AdamOptimizer(p, 0.05, epsilon=1e-9)),
    ],
)
def test_updates_match_scikit_learn(optimizer, make_reference):
    objective, parameters = make_problem()
    reference_parameters = [parameters.copy()]
    reference_optimizer = make_reference(reference_parameters)
    epoch_losses = optimizer(
        objective, parameters, FitOptions(learning_rate=0.05, batch_size=200, anneal=False)
    )
    for _ in range(40):
        next(epoch_losses)
        reference_optimizer.update_params(
            reference_parameters, [objective.compute_loss_and_gradient(reference_parameters[0])[1]]
        )
        np.testing.assert_allclose(parameters, reference_parameters[0], atol=2e-5)


class ScalarRprop:
    """Scalar reference implementation of iRprop- (Igel and Hüsken) with Harris' rule."""

    def __init__(self, harris_factor):
        self.harris_factor, self.step, self.previous_gradient, self.signs = (
            harris_factor,
            0.01,
            0.0,
            [],
        )

    def compute_update(self, gradient):
        self.signs.append(np.sign(gradient))
        if self.previous_gradient * gradient > 0:
            self.step *= 1.2
        elif self.previous_gradient * gradient < 0:
            self.step *= 0.5
            gradient = 0.0
        if self.signs[-3:] in ([1, 1, 1], [-1, -1, -1]):
            self.step *= self.harris_factor
        elif self.signs[-4:] in ([1, -1, 1, -1], [-1, 1, -1, 1]):
            self.step /= self.harris_factor
        self.step, self.previous_gradient = min(max(self.step, 1e-6), 50), gradient
        return -np.sign(gradient) * self.step


@pytest.mark.parametrize(
    ("optimizer", "harris_factor"),
    [(rprop.minimize_rprop, 1), (rprop.minimize_rprop_harris, rprop.HARRIS_FACTOR)],
)
def test_rprop_updates_match_the_published_rule(optimizer, harris_factor):
    objective, parameters = make_problem()
    reference_parameters, references = (
        parameters.copy(),
        [ScalarRprop(harris_factor) for _ in parameters],
    )
    epoch_losses = optimizer(objective, parameters, FitOptions())
    for _ in range(150):
        next(epoch_losses)
        gradient = objective.compute_loss_and_gradient(reference_parameters)[1]
        reference_parameters += [
            reference.compute_update(derivative)
            for reference, derivative in zip(references, gradient, strict=True)
        ]
        np.testing.assert_allclose(parameters, reference_parameters, atol=1e-9)


def make_convex_options(optimizer):
    return FitOptions(hidden=(), optimizer=optimizer, l2=0.1, scaling="none", epochs=1500)


@pytest.mark.parametrize("optimizer", sorted(set(OPTIMIZERS) - {"bayes", "adam"}))
def test_optimizer_converges_to_ridge_and_logistic_regression_solutions(optimizer):
    ridge = Ridge(alpha=0.1 * 200 / 2).fit(INPUTS, VALUES)
    network = fit_regressor(INPUTS, VALUES, make_convex_options(optimizer)).network
    np.testing.assert_allclose(network.predict(INPUTS)[:, 0], ridge.predict(INPUTS), atol=0.01)

    logistic = LogisticRegression(C=1 / (0.1 * 200), tol=1e-8).fit(INPUTS, LABELS)
    network = fit_classifier(INPUTS, LABELS, make_convex_options(optimizer)).network
    np.testing.assert_allclose(network.predict(INPUTS), logistic.predict_proba(INPUTS), atol=0.01)


def test_bayesian_regularization_matches_bayesian_ridge():
    inputs = rng.standard_normal((60, 30))
    inputs -= inputs.mean(axis=0)
    values = inputs @ rng.normal(0, 0.2, 30) + rng.standard_normal(60)
    expected = BayesianRidge(tol=1e-8).fit(inputs, values).coef_
    network = fit_regressor(inputs, values, make_convex_options("bayes")).network
    np.testing.assert_allclose(network.parameters[:-1], expected, atol=0.002)
    assert np.abs(Ridge(alpha=1e-9).fit(inputs, values).coef_ - expected).max() > 0.1


@pytest.mark.parametrize("optimizer", ["cgf", "scg", "lm"])
def test_curvature_methods_converge_monotonically_on_a_quadratic(optimizer):
    ill_conditioned = INPUTS * [1, 10, 0.3, 3]
    options = FitOptions(hidden=(), optimizer=optimizer, scaling="none", dtype="float64", epochs=40)
    losses = [
        e.loss
        for e in fit_regressor(ill_conditioned, ill_conditioned @ np.ones(4) + 1, options).history
    ]
    assert losses[-1] < 1e-8
    assert losses == sorted(losses, reverse=True)


def test_adaptive_descent_recovers_from_an_excessive_learning_rate():
    options = FitOptions(hidden=(5,), optimizer="adaptive", learning_rate=1e4)
    assert fit_regressor(INPUTS, VALUES, options).history[-1].loss < 0.2


def test_levenberg_marquardt_fits_a_smooth_function_to_high_precision():
    def make_dataset(seed):
        inputs = np.random.default_rng(seed).uniform(-1, 1, (300, 2))
        return inputs, np.column_stack([np.sin(inputs.sum(axis=1)), inputs.prod(axis=1)])

    options = FitOptions(hidden=(7, 7), optimizer="lm", scaling="range", epochs=200)
    fit = fit_regressor(*make_dataset(0), options, validation=make_dataset(1))
    assert fit.history[-1].validation_loss < 1e-9
