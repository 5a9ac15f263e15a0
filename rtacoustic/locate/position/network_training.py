"""Training of the locator network on simulated TDOAs, and its on-disk cache."""

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rtacoustic.array.region import Region
from rtacoustic.dsp.jit import Doubles
from rtacoustic.errors import InputError
from rtacoustic.locate.position.least_squares import compute_jacobian_sign
from rtacoustic.locate.position.network import Locator, LocatorHeader
from rtacoustic.neural.fit import EpochRecord, fit_regressor
from rtacoustic.neural.options import FitOptions

log = logging.getLogger(__name__)

DEFAULT_FIT_OPTIONS = FitOptions(hidden=(9, 9, 9), optimizer="lm", epochs=150, scaling="range")
DEFAULT_POSITION_COUNT = 1000
_TRAINING_VERSION = 1  # increment when training changes, to invalidate cached models
_MAX_INPUT_COUNT = 8
_PADDING_FRACTION = 0.03  # pads the training region so that its edges are interior points


class Survey(NamedTuple):
    """Measurements from known source positions; one row per window that contained the source."""

    source_positions_m: Doubles  # (n, 3)
    paths_m: Doubles  # (n, sensors) zero-mean path differences
    recording_count: int


def train_locator(
    region: Region,
    timing_std_s: float,
    survey: Survey | None = None,
    options: FitOptions = DEFAULT_FIT_OPTIONS,
    position_count: int = DEFAULT_POSITION_COUNT,
    progress: Callable[[EpochRecord], None] | None = None,
) -> Locator:
    """Train a locator on simulated TDOAs with arrival-time noise of `timing_std_s`.

    A `survey` corrects the sensor positions and adds its rows to the training set.
    """
    configured_geometry = region.geometry
    shifts_m, lags_m = (
        np.zeros_like(configured_geometry.positions_m),
        np.zeros(configured_geometry.sensor_count),
    )
    if survey is not None:
        shifts_m, lags_m = _fit_survey(region, survey, timing_std_s)
    geometry = replace(configured_geometry, positions_m=configured_geometry.positions_m + shifts_m)
    padding_m = _PADDING_FRACTION * np.diff(region.bounds_m) * (-1, 1)
    padded_region = replace(region, geometry=geometry, bounds_m=region.bounds_m + padding_m)
    sources_m = _sample_training_positions_m(
        padded_region, timing_std_s, position_count, options.seed
    )
    noise_m = _sample_path_noise_m(padded_region, sources_m, timing_std_s, options.seed)
    # Antithetic sampling: each position gets its noise with both signs, which cancels in the fit.
    paths_m = geometry.compute_path_differences_m(sources_m)
    paths_m, sources_m = (
        np.r_[paths_m + noise_m, paths_m - noise_m],
        np.r_[sources_m, sources_m],
    )
    if survey is not None:
        paths_m, sources_m = (
            np.r_[paths_m, survey.paths_m - lags_m],
            np.r_[sources_m, survey.source_positions_m],
        )
    principal_axes = np.linalg.svd(paths_m - paths_m.mean(axis=0), full_matrices=False)[2]
    projection = principal_axes[: min(geometry.sensor_count - 1, _MAX_INPUT_COUNT)].T
    # Same memory layout as after loading, so that a cached model gives bit-identical results.
    projection = np.ascontiguousarray(projection - projection.mean(axis=0))
    # Inverse-variance weights keep poorly resolved positions from dominating the loss.
    errors_m = padded_region.compute_expected_error_m(sources_m, timing_std_s)
    weights = 1 / (errors_m + np.median(errors_m)) ** 2
    network = fit_regressor(
        paths_m @ projection,
        sources_m[:, region.free_axes],
        options,
        sample_weights=weights / weights.mean(),
        progress=progress,
    ).network
    header = LocatorHeader(
        geometry.speed_mps, timing_std_s, 0.0, survey.recording_count if survey else 0
    )
    locator = Locator(
        header,
        network,
        projection,
        configured_geometry.positions_m,
        region.bounds_m,
        shifts_m,
        lags_m,
    )
    held_out_m = _sample_training_positions_m(
        locator.apply_survey(region), timing_std_s, 500, options.seed + 1
    )
    held_out_errors_m = np.linalg.norm(
        locator.predict_positions_m(geometry.compute_path_differences_m(held_out_m)) - held_out_m,
        axis=1,
    )
    header = LocatorHeader(
        geometry.speed_mps,
        timing_std_s,
        float(np.median(held_out_errors_m)),
        header.survey_recordings,
    )
    return replace(locator, header=header)


def _sample_training_positions_m(
    region: Region, timing_std_s: float, position_count: int, seed: int
) -> Doubles:
    """Sample positions (n, 3) that the array resolves and whose TDOAs are unique."""
    sources_m = region.sample_positions_m(40 * position_count, seed)
    sources_m = np.random.default_rng(seed).permutation(sources_m[~region.is_behind(sources_m)])
    is_resolved = region.is_resolved(
        sources_m, region.compute_expected_error_m(sources_m, timing_std_s)
    )
    sources_m = sources_m[is_resolved] if is_resolved.any() else sources_m
    if region.geometry.sensor_count - 1 == region.free_axes.sum():
        jacobian_signs = compute_jacobian_sign(region, sources_m)
        sources_m = sources_m[jacobian_signs == (jacobian_signs.mean() > 0.5)]
    return np.asarray(sources_m[:position_count])


def _sample_path_noise_m(
    region: Region, sources_m: Doubles, timing_std_s: float, seed: int
) -> Doubles:
    """Sample zero-mean path noise (n, sensors) from timing and sensor position errors.

    Position noise is projected off the Jacobian's column space. That component is equivalent to
    moving the source, and would only bias every fix toward the region's centre.
    """
    geometry, rng = region.geometry, np.random.default_rng(seed)
    timing_noise, position_noise = rng.standard_normal(
        (2, len(sources_m), geometry.sensor_count, 1)
    )
    jacobian = region.geometry.compute_path_jacobian(sources_m)[..., region.free_axes]
    position_noise -= jacobian @ np.linalg.pinv(jacobian) @ position_noise
    noise_m = (
        timing_noise * timing_std_s * geometry.speed_mps
        + position_noise * geometry.position_error_m
    )
    return np.asarray(noise_m[..., 0] - noise_m.mean(axis=1))


def _fit_survey(region: Region, survey: Survey, timing_std_s: float) -> tuple[Doubles, Doubles]:
    """Fit sensor offsets (sensors, 3) and path lags (sensors,) to the survey.

    Uses ridge-regularised Gauss-Newton. Without these corrections the simulated TDOAs would
    contradict the surveyed ones.
    """
    geometry, sensor_count = region.geometry, region.geometry.sensor_count
    sources_m, position_indices = np.unique(survey.source_positions_m, axis=0, return_inverse=True)
    measured_paths_m = np.array(
        [np.median(survey.paths_m[position_indices == i], axis=0) for i in range(len(sources_m))]
    )
    rms_residual_m = np.sqrt(
        np.mean((measured_paths_m - geometry.compute_path_differences_m(sources_m)) ** 2)
    )
    prior_std_m = max(geometry.position_error_m, rms_residual_m)
    noise_std_m = max(timing_std_s * geometry.speed_mps, 0.03 * prior_std_m)
    centring_matrix = np.eye(sensor_count) - 1 / sensor_count
    corrections_m = np.zeros((sensor_count, 4))  # x, y, z and path lag
    for _ in range(4):
        offsets_m = sources_m[:, None] - geometry.positions_m - corrections_m[:, :3]
        ranges_m = np.linalg.norm(offsets_m, axis=2, keepdims=True) + 1e-9
        sensor_jacobian = np.concatenate([-offsets_m / ranges_m, np.ones_like(ranges_m)], axis=2)
        jacobian = np.einsum("mn,pnk->pmnk", centring_matrix, sensor_jacobian).reshape(
            -1, corrections_m.size
        )
        residuals_m = (measured_paths_m - ranges_m[..., 0] - corrections_m[:, 3]) @ centring_matrix
        ridge = (noise_std_m / prior_std_m) ** 2
        corrections_m += np.linalg.solve(
            jacobian.T @ jacobian + ridge * np.eye(corrections_m.size),
            jacobian.T @ residuals_m.ravel() - ridge * corrections_m.ravel(),
        ).reshape(sensor_count, 4)
    return corrections_m[:, :3], corrections_m[:, 3] - corrections_m[:, 3].mean()


def load_cached_locator(region: Region, timing_std_s: float) -> Locator | None:
    """Return the cached locator for this region and noise level, or None if missing or invalid."""
    try:
        return Locator.load(_get_cache_path(region, timing_std_s))
    except InputError, OSError, RuntimeError:  # RuntimeError: no home directory
        return None


def train_and_cache_locator(region: Region, timing_std_s: float) -> Locator:
    """Train a locator and cache it; a failure to write the cache is only logged."""
    log.info("Training the locator for this array and region, which is needed only once")
    locator = train_locator(region, timing_std_s)
    try:
        path = _get_cache_path(region, timing_std_s)
        path.parent.mkdir(parents=True, exist_ok=True)
        locator.save(path)
    except (InputError, OSError, RuntimeError) as error:
        log.info("Cannot cache the locator, so it will be retrained at the next start: %s", error)
    return locator


def _get_cache_path(region: Region, timing_std_s: float) -> Path:
    geometry = region.geometry
    cache_key = (
        (_TRAINING_VERSION, timing_std_s, region.height_error_m, region.bounds_m.tolist()),
        (geometry.positions_m.tolist(), geometry.position_error_m, geometry.facing),
        (geometry.speed_mps, geometry.speed_error_mps),
    )
    file_name = f"locator-{hashlib.sha256(repr(cache_key).encode()).hexdigest()[:16]}.safetensors"
    if service_directories := os.environ.get("CACHE_DIRECTORY"):  # set by systemd; colon-separated
        return Path(service_directories.split(":")[0], file_name)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rtacoustic", file_name)
