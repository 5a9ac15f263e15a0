"""Online EM for a complex angular central Gaussian mixture (cACGMM), and its Wiener filter.

The mixture is that of Ito, Araki and Nakatani (2016), with recursive statistics, a prior from each
source's steering vector, and weights that vary with time but not frequency. Class 0 is noise. A
group is LANES adjacent bins; matrices and vectors are packed as `hermitian` describes.
"""

from typing import NamedTuple

import numpy as np

from rtacoustic.dsp.jit import Complexes, Floats, Ints, kernel
from rtacoustic.dsp.lanes import LANES, load, splat, store
from rtacoustic.separation.hermitian import (
    MIN_POWER,
    factorize_cholesky,
    multiply_elementwise,
    multiply_row,
    normalize_trace,
    solve_lower,
    solve_upper,
    store_outer_product,
)

# The weight of the prior, in observed frames. With less, one class takes the sum of two stationary
# sources, which are not sparse in time.
_PRIOR_FRAME_COUNT = 50.0
_REVERBERATION_RATIO = 0.4  # of diffuse to direct power in a source's prior
_MISMATCH_RATIO = 0.02  # the same for uncorrelated power, which stands for steering error
_MIN_MIXTURE_WEIGHT = 0.01
_MIN_POSTERIOR = 1e-5  # keeps the statistics out of the slow denormal range
_SHAPE_LOADING, _FILTER_LOADING = 1e-4, 3e-5  # diagonal loading, as a fraction of the trace
# A class's covariance is scaled by (offset + posterior) / (offset + mean posterior), so that the
# filter's nulls go to the sources that are active in the bin.
_ACTIVITY_OFFSET = 0.5
_POSTFILTER_DEPTH = 0.3  # the attenuation of a bin whose posterior is 0


class MixtureState(NamedTuple):
    """The statistics of each class. Matrices have the shape (classes, groups, channels², LANES)."""

    priors: Floats  # expected shape matrices, with a trace of about 1
    shapes: Floats  # sums of posterior-weighted, normalised outer products
    covariances: Floats  # sums of posterior-weighted outer products: the spatial covariances
    mean_posteriors: Floats  # (classes, groups, LANES)
    steering_vectors: Floats  # (classes, groups, 2 · channels, LANES)


class MvdrSettings(NamedTuple):
    """The covariance that an MVDR beamformer minimises."""

    own_weight: float  # of the source's own class; the other classes have 1
    diffuse_loading: float  # as a fraction of the trace
    diagonal_loading: float  # likewise


@kernel
def steer_class(
    state: MixtureState, index: int, steering: Floats, rotation: Floats, diffuse: Floats
) -> None:
    """Set the prior of class `index` from `steering`, and rotate its statistics by `rotation`.

    Both are vectors (groups, 2 · channels, LANES); `rotation` holds the unit phasors by which the
    steering vector changed. `diffuse` is the noise coherence (groups, channels², LANES).
    """
    group_count, size = len(steering), steering.shape[1] // 2
    row_count = size * size
    matrix = np.empty((row_count, LANES), np.float32)
    for group in range(group_count):
        start = (index * group_count + group) * row_count
        for row in range(group * 2 * size, (group + 1) * 2 * size):
            store(state.steering_vectors, index * group_count * 2 * size + row, load(steering, row))
        store_outer_product(rotation, group * 2 * size, size, matrix)
        multiply_elementwise(state.shapes, start, size, matrix)
        multiply_elementwise(state.covariances, start, size, matrix)
        scale = 1.0 / store_outer_product(steering, group * 2 * size, size, matrix)
        for row in range(row_count):
            reverberation = _REVERBERATION_RATIO * load(diffuse, group * row_count + row)
            store(matrix, row, load(matrix, row) * scale + reverberation)
        normalize_trace(matrix, size, _MISMATCH_RATIO / size)
        for row in range(row_count):
            store(state.priors, start + row, load(matrix, row))


@kernel
def separate_frame(
    state: MixtureState,
    spectra: Complexes,
    references: Ints,
    band_groups: tuple[int, int],
    decay: float,
    mvdr: MvdrSettings | None,
) -> Complexes:
    """Update `state` with `spectra` (channels, bins), and return (sources, bins).

    Each source is estimated as channel `references[source]` receives it. The mixture weights come
    from the groups in `band_groups`, and the statistics are multiplied by `decay`. With `mvdr`,
    a beamformer replaces the Wiener filter, and the reference is the array's centre.
    """
    size, bin_count = spectra.shape
    group_count = state.priors.shape[1]
    observations = np.zeros((group_count, 2 * size, LANES), np.float32)
    for channel in range(size):
        for k in range(bin_count):
            observations[k // LANES, 2 * channel, k % LANES] = spectra[channel, k].real
            observations[k // LANES, 2 * channel + 1, k % LANES] = spectra[channel, k].imag
    posteriors, quadratic_forms = _compute_likelihoods(state, observations)
    _convert_to_posteriors(posteriors, band_groups)
    _update_statistics(state, observations, posteriors, quadratic_forms, decay)
    if mvdr is None:
        estimates = _apply_wiener_filter(state, observations, posteriors, references)
    else:
        estimates = _apply_mvdr(state, observations, mvdr)
    output = np.empty((len(references), bin_count), np.complex64)
    for source in range(len(references)):
        for k in range(bin_count):
            output[source, k] = complex(
                estimates[source, k // LANES, 0, k % LANES],
                estimates[source, k // LANES, 1, k % LANES],
            )
    return output


@kernel
def _compute_likelihoods(state: MixtureState, observations: Floats) -> tuple[Floats, Floats]:
    """Return the cACG density 1 / (det B · (zᴴ B⁻¹ z)ᴹ), z = x / |x|, and xᴴ B⁻¹ x.

    Both have the shape (classes, groups, LANES).
    """
    class_count, group_count, row_count, _ = state.priors.shape
    size, shapes, priors = observations.shape[1] // 2, state.shapes, state.priors
    likelihoods = np.empty((class_count, group_count, LANES), np.float32)
    quadratic_forms = np.empty_like(likelihoods)
    shape = np.empty((row_count, LANES), np.float32)
    whitened = np.empty((2 * size, LANES), np.float32)
    for group in range(group_count):
        power = splat(MIN_POWER)
        for row in range(group * 2 * size, (group + 1) * 2 * size):
            power += load(observations, row) * load(observations, row)
        for index in range(class_count):
            cell = index * group_count + group
            for row in range(row_count):
                prior = _PRIOR_FRAME_COUNT * load(priors, cell * row_count + row)
                store(shape, row, load(shapes, cell * row_count + row) + prior)
            normalize_trace(shape, size, _SHAPE_LOADING)
            factorize_cholesky(shape, size)
            # With unit trace, xᴴ B⁻¹ x is at least |x|².
            form = max(solve_lower(shape, size, observations, group * 2 * size, whitened), power)
            likelihood, ratio = splat(1.0), power / form
            for i in range(size):
                likelihood *= load(shape, i * size + i) * load(shape, i * size + i) * ratio
            store(likelihoods, cell, likelihood)
            store(quadratic_forms, cell, form)
    return likelihoods, quadratic_forms


@kernel
def _convert_to_posteriors(likelihoods: Floats, band_groups: tuple[int, int]) -> None:
    """Apply Bayes' rule in place, with one EM step for this frame's mixture weights."""
    class_count, group_count, _ = likelihoods.shape
    _normalize_classes(likelihoods)
    for index in range(class_count):
        weight = likelihoods[index, band_groups[0] : band_groups[1]].mean() + _MIN_MIXTURE_WEIGHT
        for cell in range(index * group_count, (index + 1) * group_count):
            store(likelihoods, cell, load(likelihoods, cell) * weight)
    _normalize_classes(likelihoods)


@kernel
def _normalize_classes(values: Floats) -> None:
    class_count, group_count, _ = values.shape
    for group in range(group_count):
        total = splat(MIN_POWER)
        for index in range(class_count):
            total += load(values, index * group_count + group)
        for index in range(class_count):
            cell = index * group_count + group
            store(values, cell, max(load(values, cell) / total, _MIN_POSTERIOR))


@kernel
def _update_statistics(
    state: MixtureState,
    observations: Floats,
    posteriors: Floats,
    quadratic_forms: Floats,
    decay: float,
) -> None:
    """Run the recursive M-step."""
    class_count, group_count, row_count, _ = state.priors.shape
    size, (_, shapes, covariances, mean_posteriors, _) = observations.shape[1] // 2, state
    outer_product = np.empty((row_count, LANES), np.float32)
    for group in range(group_count):
        store_outer_product(observations, group * 2 * size, size, outer_product)
        for index in range(class_count):
            cell = index * group_count + group
            posterior = load(posteriors, cell)
            shape_weight = posterior * size / load(quadratic_forms, cell)
            mean_posterior = load(mean_posteriors, cell) * decay + posterior * (1 - decay)
            store(mean_posteriors, cell, mean_posterior)
            for row in range(row_count):
                product, target = load(outer_product, row), cell * row_count + row
                store(shapes, target, load(shapes, target) * decay + shape_weight * product)
                store(covariances, target, load(covariances, target) * decay + posterior * product)


@kernel
def _apply_wiener_filter(
    state: MixtureState,
    observations: Floats,
    posteriors: Floats,
    references: Ints,
) -> Floats:
    """Return the multichannel Wiener filter's Φₖ (Σ Φ)⁻¹ x; shape (sources, groups, 2, LANES)."""
    class_count, group_count, row_count, _ = state.priors.shape
    size, (_, _, covariances, mean_posteriors, _) = observations.shape[1] // 2, state
    estimates = np.empty((class_count - 1, group_count, 2, LANES), np.float32)
    total = np.empty((row_count, LANES), np.float32)
    activities = np.empty((class_count, LANES), np.float32)
    solution = np.empty((2 * size, LANES), np.float32)
    for group in range(group_count):
        for row in range(row_count):
            store(total, row, splat(0.0))
        for index in range(class_count):
            cell = index * group_count + group
            activity = (_ACTIVITY_OFFSET + load(posteriors, cell)) / (
                _ACTIVITY_OFFSET + load(mean_posteriors, cell)
            )
            store(activities, index, activity)
            for row in range(row_count):
                covariance = activity * load(covariances, cell * row_count + row)
                store(total, row, load(total, row) + covariance)
        scale = normalize_trace(total, size, _FILTER_LOADING)
        factorize_cholesky(total, size)
        solve_lower(total, size, observations, group * 2 * size, solution)
        solve_upper(total, size, solution)
        for index in range(1, class_count):
            cell = index * group_count + group
            real, imag = multiply_row(
                covariances, cell * row_count, size, references[index - 1], solution
            )
            postfilter = 1.0 - _POSTFILTER_DEPTH * (1.0 - load(posteriors, cell))
            gain = load(activities, index) * scale * postfilter
            store(estimates, 2 * (cell - group_count), real * gain)
            store(estimates, 2 * (cell - group_count) + 1, imag * gain)
    return estimates


@kernel
def _apply_mvdr(state: MixtureState, observations: Floats, settings: MvdrSettings) -> Floats:
    """Return the MVDR beamformer's dᴴ R⁻¹ x / dᴴ R⁻¹ d; shape (sources, groups, 2, LANES)."""
    class_count, group_count, row_count, _ = state.priors.shape
    size, (priors, _, covariances, _, steering_vectors) = observations.shape[1] // 2, state
    estimates = np.empty((class_count - 1, group_count, 2, LANES), np.float32)
    matrix = np.empty((row_count, LANES), np.float32)
    d, x = np.empty((2 * size, LANES), np.float32), np.empty((2 * size, LANES), np.float32)
    for cell in range(group_count, class_count * group_count):
        group = cell % group_count
        for row in range(row_count):
            element = splat(0.0)
            for other in range(group, class_count * group_count, group_count):
                weight = settings.own_weight if other == cell else 1.0
                element += weight * load(covariances, other * row_count + row)
            store(matrix, row, element)
        normalize_trace(matrix, size, settings.diagonal_loading)
        for row in range(row_count):
            diffuse = settings.diffuse_loading * load(priors, group * row_count + row)
            store(matrix, row, load(matrix, row) + diffuse)
        factorize_cholesky(matrix, size)
        norm = solve_lower(matrix, size, steering_vectors, cell * 2 * size, d)
        solve_lower(matrix, size, observations, group * 2 * size, x)
        real, imag = splat(0.0), splat(0.0)
        for row in range(0, 2 * size, 2):
            real += load(d, row) * load(x, row) + load(d, row + 1) * load(x, row + 1)
            imag += load(d, row) * load(x, row + 1) - load(d, row + 1) * load(x, row)
        store(estimates, 2 * (cell - group_count), real / norm)
        store(estimates, 2 * (cell - group_count) + 1, imag / norm)
    return estimates
