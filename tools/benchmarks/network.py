"""Benchmarks of the optimisers against torch and scipy, with equal initial weights and data."""

import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import least_squares
from threadpoolctl import threadpool_limits

from rtacoustic.neural.fit import fit_classifier, fit_regressor
from rtacoustic.neural.options import FitOptions
from tools.papers.bp_tdoa_position import BEST_OPTIONS, ROOM_SIZE_M, generate_exact_examples

REPEAT_COUNT = 3
TARGET_RMSE_M = 0.2e-3  # over the training positions
TARGET_MSE = (TARGET_RMSE_M / (ROOM_SIZE_M / 2)) ** 2 / 2
MAX_EVALUATIONS = 3000


def run_benchmarks() -> list[tuple[str, float, str, float]]:
    """Return (case, rtacoustic seconds, baseline name, baseline seconds), in single-thread CPU
    time.
    """
    torch.set_num_threads(1)
    with threadpool_limits(1):
        return [_benchmark_rprop(), _benchmark_adam(), _benchmark_levenberg_marquardt()]


def _time_call(function):
    start_s = time.process_time()
    result = function()
    return time.process_time() - start_s, result


def _create_initial_network(fit, inputs, targets, options):
    """Return the seeded initial weights and fitted scaling, using a negligible step size."""
    frozen_options = replace(options, optimizer="gd", epochs=1, learning_rate=1e-30)
    return fit(inputs, targets, frozen_options).network


def _compare_with_torch(row_count, feature_count, class_count, options, make_optimizer):
    """Return the minimum seconds per epoch of rtacoustic and of torch.

    The rtacoustic time includes input validation and scaling.
    """
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((row_count, feature_count), np.float32)
    labels = np.argmax(
        inputs[:, :class_count] + rng.standard_normal((row_count, class_count)), axis=1
    )
    initial_network = _create_initial_network(fit_classifier, inputs, labels, options)
    scaled_inputs, label_tensor = (
        torch.tensor(initial_network.preprocess_inputs(inputs)),
        torch.tensor(labels),
    )

    def run_baseline():
        layers = initial_network.layout.split_layers(initial_network.parameters)
        linear = [torch.nn.Linear(len(layer) - 1, layer.shape[1]) for layer in layers]
        for module, layer in zip(linear, layers, strict=True):
            module.weight.data = torch.tensor(layer[:-1].T.copy())
            module.bias.data = torch.tensor(layer[-1])
        model = torch.nn.Sequential(linear[0], torch.nn.Tanh(), linear[1])
        optimizer = make_optimizer(model.parameters())
        for _ in range(options.epochs):
            shuffled = options.optimizer == "adam"
            for batch in torch.randperm(row_count).split(options.batch_size) if shuffled else [...]:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(
                    model(scaled_inputs[batch]), label_tensor[batch]
                ).backward()
                optimizer.step()
        return torch.nn.functional.cross_entropy(model(scaled_inputs), label_tensor).item()

    def run_rtacoustic():
        return fit_classifier(inputs, labels, options, initial_network=initial_network).network

    torch.manual_seed(0)
    rtacoustic_s, network = min(
        (_time_call(run_rtacoustic) for _ in range(REPEAT_COUNT)), key=lambda run: run[0]
    )
    baseline_s, baseline_loss = min(_time_call(run_baseline) for _ in range(REPEAT_COUNT))
    rtacoustic_loss = -np.log(network.predict(inputs)[range(row_count), labels]).mean()
    np.testing.assert_allclose(rtacoustic_loss, baseline_loss, rtol=0.05)
    return rtacoustic_s / options.epochs, baseline_s / options.epochs


def _benchmark_rprop():
    rtacoustic_s, baseline_s = _compare_with_torch(
        6400, 11, 4, FitOptions(hidden=(13,), epochs=300), torch.optim.Rprop
    )
    return "An RPROP epoch, 11-13-4, 6,400 rows", rtacoustic_s, "torch Rprop", baseline_s


def _benchmark_adam():
    options = FitOptions(optimizer="adam", epochs=10, learning_rate=1e-4, anneal=False)
    rtacoustic_s, baseline_s = _compare_with_torch(
        10_000, 400, 10, options, lambda weights: torch.optim.Adam(weights, 1e-4, fused=True)
    )
    return "An Adam epoch, 400-128-10, 10,000 rows", rtacoustic_s, "torch Adam, fused", baseline_s


class _TargetReachedError(Exception):
    """Stops scipy's least_squares, which has no target-loss criterion."""


def _fit_with_scipy(initial_network, inputs, targets, method):
    """Fit with scipy and an analytic Jacobian; returns the last MSE."""
    inputs, targets = (
        initial_network.preprocess_inputs(inputs),
        initial_network.output_scaling.transform(targets),
    )
    mse = np.inf

    def run_forward_pass(parameters):
        layers, activations = initial_network.layout.split_layers(parameters), [inputs]
        for layer in layers[:-1]:
            activations.append(np.tanh(activations[-1] @ layer[:-1] + layer[-1]))
        return layers, activations

    def compute_residuals(parameters):
        nonlocal mse
        layers, activations = run_forward_pass(parameters)
        errors = (activations[-1] @ layers[-1][:-1] + layers[-1][-1] - targets).ravel()
        mse = np.mean(errors**2)
        if mse <= TARGET_MSE:
            raise _TargetReachedError
        return errors

    def compute_jacobian(parameters):
        layers, activations = run_forward_pass(parameters)
        delta, blocks = np.tile(np.eye(2), (len(inputs), 1, 1)), []
        for layer, activation in zip(layers[::-1], activations[::-1], strict=True):
            weight_gradients = activation[:, None, :, None] * delta[:, :, None, :]
            blocks = [
                weight_gradients.reshape(targets.size, -1),
                delta.reshape(targets.size, -1),
                *blocks,
            ]
            delta = delta @ layer[:-1].T * (1 - activation**2)[:, None]
        return np.hstack(blocks)

    tolerances = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    with suppress(_TargetReachedError):
        least_squares(
            compute_residuals,
            initial_network.parameters,
            compute_jacobian,
            method=method,
            x_scale=1.0,  # Jacobian column scaling is no faster on this problem
            max_nfev=MAX_EVALUATIONS,
            **tolerances,
        )
    return mse


def _time_levenberg_marquardt(seed):
    """Return the seconds to reach TARGET_MSE: rtacoustic, and the faster of scipy's lm and trf."""
    inputs, targets = generate_exact_examples(400, seed)
    options = replace(BEST_OPTIONS, goal=TARGET_MSE, seed=seed)
    initial_network = _create_initial_network(fit_regressor, inputs, targets, options)
    rtacoustic_s, fit = _time_call(
        lambda: fit_regressor(inputs, targets, options, initial_network=initial_network)
    )
    errors_m = np.linalg.norm(fit.network.predict(inputs) - targets, axis=1)
    np.testing.assert_array_less(np.sqrt(np.mean(errors_m**2)), TARGET_RMSE_M)
    runs = [
        _time_call(lambda m=m: _fit_with_scipy(initial_network, inputs, targets, m))
        for m in ("lm", "trf")
    ]
    return rtacoustic_s, min(elapsed_s for elapsed_s, mse in runs if mse <= TARGET_MSE)


def _benchmark_levenberg_marquardt():
    rtacoustic_s, baseline_s = np.mean(
        [_time_levenberg_marquardt(seed) for seed in range(REPEAT_COUNT)], axis=0
    ).tolist()
    return (
        "Levenberg-Marquardt to 0.2 mm, 3-7-7-7-2",
        rtacoustic_s,
        "scipy least_squares",
        baseline_s,
    )
