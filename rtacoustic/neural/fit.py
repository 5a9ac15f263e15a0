"""Network training: input validation, preprocessing, the epoch loop and early stopping."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rtacoustic.errors import InputError
from rtacoustic.neural.arrays import Array, iter_blocks
from rtacoustic.neural.layers import Network, NetworkLayout, OutputKind
from rtacoustic.neural.objective import Objective
from rtacoustic.neural.optimizers import adam, conjugate, descent, marquardt, rprop
from rtacoustic.neural.options import MAX_PARAMETERS, FitOptions
from rtacoustic.neural.scaling import fit_pca, fit_scaling

_OPTIMIZERS: dict[str, Callable[[Objective, Array, FitOptions], Iterator[float]]] = {
    "gd": descent.minimize_gradient_descent,
    "momentum": descent.minimize_with_momentum,
    "adaptive": descent.minimize_with_adaptive_rate,
    "rprop": rprop.minimize_rprop,
    "rprop-harris": rprop.minimize_rprop_harris,
    "cgf": conjugate.minimize_fletcher_reeves,
    "scg": conjugate.minimize_scaled_conjugate_gradient,
    "lm": marquardt.minimize_levenberg_marquardt,
    "bayes": marquardt.minimize_with_bayesian_regularization,
    "adam": adam.minimize_adam,
}


class EpochRecord(NamedTuple):
    """One point of a learning curve. Losses are cross-entropy, or MSE in scaled units."""

    number: int  # from 1
    max_epochs: int  # upper bound on the epoch count
    loss: float  # on the training set, with the L2 penalty and dropout
    validation_loss: float | None
    validation_accuracy: float | None  # 0 to 1; None for regression
    cpu_time_s: float  # cumulative CPU time in the optimiser


class FitResult(NamedTuple):
    """A trained network and its learning curve."""

    network: Network
    history: list[EpochRecord]


class _Dataset(NamedTuple):
    inputs: Array  # (rows, inputs), raw
    targets: Array  # (rows, outputs), raw values or class probabilities
    sample_weights: Array  # (rows,)
    row_indices: Array  # indices of the rows to use


EpochCallback = Callable[[EpochRecord], None]


def fit_classifier(
    inputs: Array,
    targets: Array,
    options: FitOptions,
    *,
    class_count: int | None = None,
    row_indices: Array | None = None,
    sample_weights: Array | None = None,
    validation: tuple[Array, Array] | None = None,
    initial_network: Network | None = None,
    progress: EpochCallback | None = None,
) -> FitResult:
    """Train a softmax network on raw `inputs` (rows, columns).

    `targets` holds class indices (rows,) below `class_count`, or soft labels (rows, classes).
    `row_indices` selects the training rows without copying them, and `sample_weights` (rows,)
    weights their losses. `validation` is (inputs, targets), evaluated after every epoch; with
    `options.early_stopping_epochs`, the parameters of the best validation epoch are returned.
    `initial_network` is a warm start, whose layout and scaling are kept.
    """
    if targets.ndim == 2:
        class_count = targets.shape[1]
    class_count = class_count or (
        initial_network.output_count if initial_network else int(targets.max(initial=0)) + 1
    )
    validation_set = (
        _validate_dataset(validation[0], _to_class_probabilities(validation[1], class_count))
        if validation
        else None
    )
    training_set = _validate_dataset(
        inputs, _to_class_probabilities(targets, class_count), sample_weights, row_indices
    )
    return _fit_network("softmax", training_set, validation_set, options, initial_network, progress)


def fit_regressor(
    inputs: Array,
    targets: Array,
    options: FitOptions,
    *,
    row_indices: Array | None = None,
    sample_weights: Array | None = None,
    validation: tuple[Array, Array] | None = None,
    initial_network: Network | None = None,
    progress: EpochCallback | None = None,
) -> FitResult:
    """Train a network with linear outputs on raw `targets` (rows, outputs) or (rows,).

    The other arguments are those of `fit_classifier`.
    """
    validation_set = _validate_dataset(*validation) if validation else None
    training_set = _validate_dataset(inputs, targets, sample_weights, row_indices)
    return _fit_network("linear", training_set, validation_set, options, initial_network, progress)


def _to_class_probabilities(targets: Array, class_count: int) -> Array:
    """Convert class indices or soft labels to rows that sum to 1, (rows, class_count)."""
    if targets.ndim == 1:
        targets = targets[:, None] == np.arange(class_count)
    row_sums = targets.sum(axis=1, keepdims=True)
    if not ((row_sums > 0).all() and (targets >= 0).all()):
        raise InputError(
            f"each target must be a class number from 0 to {class_count - 1}, "
            "or class probabilities that are not negative and not all zero"
        )
    probabilities: Array = targets / row_sums
    return probabilities


def _validate_dataset(
    inputs: Array,
    targets: Array,
    sample_weights: Array | None = None,
    row_indices: Array | None = None,
) -> _Dataset:
    targets = targets[:, None] if targets.ndim == 1 else targets
    if inputs.ndim != 2 or targets.ndim != 2 or len(inputs) != len(targets) or not inputs.size:
        raise InputError(
            f"cannot train on inputs of shape {inputs.shape} and targets of shape "
            f"{targets.shape}: give at least one row of inputs, and a target for each"
        )
    for name, values in (("inputs", inputs), ("targets", targets)):
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0]
            raise InputError(
                f"the training {name} hold {values[row, column]} in row {row}, column {column}: "
                "give only finite numbers"
            )
    sample_weights = np.ones(len(inputs)) if sample_weights is None else sample_weights
    if (
        sample_weights.shape != (len(inputs),)
        or sample_weights.min() < 0
        or not 0 < sample_weights.sum() < math.inf
    ):
        raise InputError("give one sample weight per row: finite, not negative and not all zero")
    return _Dataset(
        inputs,
        targets,
        sample_weights,
        np.arange(len(inputs)) if row_indices is None else row_indices,
    )


def _fit_network(
    output_kind: OutputKind,
    training_set: _Dataset,
    validation_set: _Dataset | None,
    options: FitOptions,
    initial_network: Network | None,
    progress: EpochCallback | None,
) -> FitResult:
    if options.early_stopping_epochs and validation_set is None:
        raise InputError("early_stopping_epochs needs validation rows: give some, or omit it")
    rng = np.random.default_rng(options.seed)
    network = initial_network or _initialize_network(output_kind, training_set, options, rng)
    network = replace(network, parameters=network.parameters.astype(options.precision))
    objective = _build_objective(network, output_kind, training_set, options.l2)
    objective.enable_stochastic_regularization(options, rng)
    validation_objective = (
        _build_objective(network, output_kind, validation_set, 0.0) if validation_set else None
    )
    # A rejected trial step may overflow; `_run_epochs` reports real divergence.
    with np.errstate(over="ignore", invalid="ignore"):
        return FitResult(
            network,
            _run_epochs(objective, validation_objective, network.parameters, options, progress),
        )


def _initialize_network(
    output_kind: OutputKind, dataset: _Dataset, options: FitOptions, rng: np.random.Generator
) -> Network:
    inputs = dataset.inputs[dataset.row_indices]
    pca = fit_pca(inputs, options.pca_variance_fraction) if options.pca_variance_fraction else None
    projected = pca.transform(inputs) if pca else inputs
    sizes = (projected.shape[1], *map(int, options.hidden), dataset.targets.shape[1])
    layout = NetworkLayout(sizes, options.activation, output_kind)
    if layout.parameter_count > MAX_PARAMETERS:
        raise InputError(
            f"a {'-'.join(map(str, sizes))} network has {layout.parameter_count:,} weights, "
            f"over the limit of {MAX_PARAMETERS:,}: use fewer hidden units"
        )
    return Network(
        layout,
        layout.initialize_parameters(rng),
        pca,
        fit_scaling(projected, options.scaling),
        fit_scaling(
            dataset.targets[dataset.row_indices],
            options.scaling if output_kind == "linear" else "none",
        ),
    )


def _build_objective(
    network: Network, output_kind: OutputKind, dataset: _Dataset, l2: float
) -> Objective:
    layout, dtype = network.layout, network.parameters.dtype
    if (layout.output, network.output_count) != (output_kind, dataset.targets.shape[1]):
        raise InputError(
            f"the network has {network.output_count} {layout.output} outputs, "
            f"but the targets need {dataset.targets.shape[1]} {output_kind} outputs"
        )
    inputs = np.ones((len(dataset.row_indices), layout.sizes[0] + 1), dtype)
    for block in iter_blocks(len(inputs)):
        inputs[block, :-1] = network.preprocess_inputs(dataset.inputs[dataset.row_indices[block]])
    targets = network.output_scaling.transform(dataset.targets[dataset.row_indices]).astype(dtype)
    sample_weights = dataset.sample_weights[dataset.row_indices]
    return Objective(
        layout, inputs, targets, (sample_weights / sample_weights.sum()).astype(dtype), l2
    )


def _run_epochs(
    objective: Objective,
    validation_objective: Objective | None,
    parameters: Array,
    options: FitOptions,
    progress: EpochCallback | None,
) -> list[EpochRecord]:
    """Optimise `parameters` in place and return the learning curve."""
    history: list[EpochRecord] = []
    max_epochs = options.get_max_epochs(objective.row_count)
    best_parameters, best_epoch, best_loss = parameters, 0, math.inf
    cpu_time_s, resumed_at_s = 0.0, time.process_time()
    epoch_losses = _OPTIMIZERS[options.optimizer](objective, parameters, options)
    for epoch, loss in zip(range(1, max_epochs + 1), epoch_losses, strict=False):
        cpu_time_s += time.process_time() - resumed_at_s
        if not math.isfinite(loss):
            raise InputError(
                f"training with {options.optimizer} diverged in epoch {epoch}: "
                "use a lower learning rate, or an optimizer that sets its own, such as rprop"
            )
        validation_loss, accuracy = (
            validation_objective.evaluate_metrics(parameters)
            if validation_objective
            else (None, None)
        )
        history.append(EpochRecord(epoch, max_epochs, loss, validation_loss, accuracy, cpu_time_s))
        if progress:
            progress(history[-1])
        if (
            options.early_stopping_epochs
            and validation_loss is not None
            and validation_loss < best_loss
        ):
            best_parameters, best_epoch, best_loss = parameters.copy(), epoch, validation_loss
        if loss <= options.goal or epoch - best_epoch >= (
            options.early_stopping_epochs or math.inf
        ):
            break
        resumed_at_s = time.process_time()
    parameters[:] = best_parameters
    return history
