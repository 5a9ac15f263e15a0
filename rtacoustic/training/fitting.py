"""Feature selection, PCA and parallel fitting, shared by classifier and range training."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.errors import InputError
from rtacoustic.neural.arrays import Array, iter_blocks
from rtacoustic.neural.fit import EpochRecord, FitResult
from rtacoustic.neural.layers import Network
from rtacoustic.neural.options import SECOND_ORDER_OPTIMIZERS, FitOptions
from rtacoustic.neural.scaling import Pca, fit_pca
from rtacoustic.progress import ProgressCallback
from rtacoustic.training.datasets.splits import make_grouped_splits
from rtacoustic.training.options import TrainOptions
from rtacoustic.training.selection.select import select_features

_MAX_THREAD_COUNT = 2  # each holds its own copy of the rows
_MAX_LISTED_COUNT = 30
_SELECTION_FRACTION = 0.8  # of a fit's progress bar
# The per-row cost of lm and bayes is quadratic in the weight count.
_SECOND_ORDER_INPUT_COUNT, _SECOND_ORDER_ROW_COUNT = 32, 2500

JobProgressCallback = Callable[[float], None]  # receives the completed fraction of a job


class FittedModel(NamedTuple):
    """A trained network, its input columns and its per-epoch history."""

    columns: Ints  # the network's input features; best first after selection
    network: Network
    history: list[EpochRecord]


class TrainingTask(NamedTuple):
    """Training data and fit settings. Each array has one entry per row."""

    features: Floats
    is_original: NDArray[np.bool_]  # False for an augmented or synthetic row
    weights: Doubles
    groups: Ints  # from `splits.compute_row_groups`
    selection_targets: Array  # class indices or float values, for feature selection
    targets: Array  # passed to `fit_network`
    fit_network: Callable[..., FitResult]  # `fit_classifier` or `fit_regressor`
    fit_options: FitOptions


def fit_rows(
    task: TrainingTask,
    rows: Ints,
    options: TrainOptions,
    validation_rows: Ints | None = None,
    report_progress: JobProgressCallback = lambda fraction: None,
) -> FittedModel:
    """Run feature selection, scaling, PCA and network training on `rows` only.

    `validation_rows` only provide the learning curve. Early stopping uses groups held out of `rows`
    instead.
    """
    fit_options = task.fit_options
    selection_fraction = _SELECTION_FRACTION if options.select else 0.0
    columns = _select_columns(
        task,
        rows,
        options,
        lambda done_count, total_count: report_progress(
            selection_fraction * done_count / total_count
        ),
    )
    if fit_options.early_stopping_epochs:
        rows, validation_rows = _split_for_early_stopping(task, rows, options.seed)
    if fit_options.optimizer in SECOND_ORDER_OPTIMIZERS and len(rows) > _SECOND_ORDER_ROW_COUNT:
        rows = np.random.default_rng(options.seed).choice(
            rows, _SECOND_ORDER_ROW_COUNT, replace=False
        )
    inputs = task.features[:, columns] if options.select else task.features
    if pca := _fit_required_pca(inputs, rows, fit_options):
        inputs = np.vstack([pca.transform(inputs[block]) for block in iter_blocks(len(inputs))])
    validation = None
    if validation_rows is not None and len(
        validation_rows := validation_rows[task.is_original[validation_rows]]
    ):
        validation = (inputs[validation_rows], task.targets[validation_rows])
    network, history = task.fit_network(
        inputs,
        task.targets,
        fit_options,
        row_indices=rows,
        sample_weights=task.weights,
        validation=validation,
        progress=lambda epoch: report_progress(
            selection_fraction + (1 - selection_fraction) * epoch.number / epoch.max_epochs
        ),
    )
    return FittedModel(columns, replace(network, pca=pca) if pca else network, history)


def format_selection_summary(method: str, feature_names: Sequence[str], columns: Ints) -> str:
    """Return one line that lists the highest-ranked selected features."""
    suffix = (
        f" and {len(columns) - _MAX_LISTED_COUNT} more" if len(columns) > _MAX_LISTED_COUNT else ""
    )
    return (
        f"Chosen by {method}: "
        f"{', '.join(feature_names[c] for c in columns[:_MAX_LISTED_COUNT])}{suffix}"
    )


def map_in_threads[T, R](
    function: Callable[[T, JobProgressCallback], R], jobs: Sequence[T], progress: ProgressCallback
) -> list[R]:
    """Run `function(job, report_progress)` for each job on threads, with one progress bar."""
    job_fractions, is_cancelled = [0.0] * len(jobs), False

    def run_job(index: int) -> R:
        def report_progress(fraction: float) -> None:
            if is_cancelled:
                raise InterruptedError
            job_fractions[index] = fraction
            progress("Training", sum(job_fractions), len(jobs))

        return function(jobs[index], report_progress)

    progress("Training", 0, len(jobs))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREAD_COUNT)) as pool:
        try:
            return list(pool.map(run_job, range(len(jobs))))
        finally:
            is_cancelled = True  # after an error or Ctrl-C, cancel the running fits


def _select_columns(
    task: TrainingTask, rows: Ints, options: TrainOptions, progress: Callable[[int, int], None]
) -> Ints:
    if options.select is None:
        return np.arange(task.features.shape[1])
    rows = rows[task.is_original[rows]]
    columns = select_features(
        options.select,
        task.features[rows],
        task.selection_targets[rows],
        task.groups[rows],
        feature_count=options.select_count,
        seed=options.seed,
        progress=progress,
    )
    return np.asarray(columns, np.int64)


def _split_for_early_stopping(task: TrainingTask, rows: Ints, seed: int) -> tuple[Ints, Ints]:
    strata = (
        task.selection_targets[rows]
        if task.selection_targets.dtype.kind == "i"
        else np.zeros_like(rows)
    )
    splits = make_grouped_splits(task.groups[rows], strata, seed)
    if not splits:
        raise InputError(
            "early stopping needs recordings to hold out, three or more of each class; "
            "add some, or omit --patience"
        )
    return rows[splits[0].train_rows], rows[splits[0].held_out_rows]


def _fit_required_pca(inputs: Floats, rows: Ints, options: FitOptions) -> Pca | None:
    """Return a truncated PCA if a second-order optimiser has too many inputs, else None."""
    exceeds_limit = (
        options.optimizer in SECOND_ORDER_OPTIMIZERS and inputs.shape[1] > _SECOND_ORDER_INPUT_COUNT
    )
    if options.pca_variance_fraction or not exceeds_limit:
        return None
    pca = fit_pca(inputs[rows], 1.0)
    return Pca(pca.mean, np.ascontiguousarray(pca.axes[:, :_SECOND_ORDER_INPUT_COUNT]))
