"""The defaults of a sparse array: its region, the error of its positions, and its band."""

from dataclasses import replace

import numpy as np

from rtacoustic.array.geometry import Geometry, select_band_hz
from rtacoustic.array.region import Region, compute_error_radius_m
from rtacoustic.config import Config
from rtacoustic.errors import InputError
from rtacoustic.multilateration.solver import Multilaterator

_MAX_CROSSING_S = 60.0
# Such sensors are surveyed by GPS, whose error does not grow with the array.
_MAX_DEFAULT_POSITION_ERROR_M = {"air": 4.0, "water": 10.0}
_MIN_FREQUENCY_HZ = {"air": 60.0, "water": 12.0}  # below it, wind and flow noise dominate
_MAX_AUDIBLE_HZ = 16_000.0


def build_region(config: Config) -> Region:
    """Return `locate.region_m`, or the sensors' mean height out to one aperture around them."""
    geometry = Geometry.from_config(config)
    if geometry.max_delay_s > _MAX_CROSSING_S:
        raise InputError(
            f"the array is {geometry.aperture_m:g} m across, which sound takes over "
            f"{_MAX_CROSSING_S:g} s to cross; check array.positions_m (metres) or positions_wgs84"
        )
    if config.array.position_error_m is None:
        error_m = min(geometry.position_error_m, _MAX_DEFAULT_POSITION_ERROR_M[config.medium.kind])
        geometry = replace(geometry, position_error_m=error_m)
    if config.locate.region_m is not None:
        return Region.from_config(config, geometry)
    positions_m, margin_m = geometry.positions_m, geometry.aperture_m
    bounds_m = np.column_stack([positions_m.min(0) - margin_m, positions_m.max(0) + margin_m])
    bounds_m[2] = geometry.centre_m[2]
    return Region(geometry, bounds_m, config.locate.height_error_m)


def select_onset_band_hz(config: Config, rate_hz: int) -> tuple[float, float]:
    """Return `locate.band_hz`, else `event.band_hz`, else a default for the medium and rate."""
    max_hz = 0.475 * rate_hz
    band_hz = select_band_hz(config, rate_hz) if config.locate.band_hz else config.event.band_hz
    if band_hz is None:
        is_audible = config.medium.kind == "air" and rate_hz <= 100_000
        band_hz = _MIN_FREQUENCY_HZ[config.medium.kind], _MAX_AUDIBLE_HZ if is_audible else max_hz
    high_hz = min(band_hz[1], max_hz)
    return min(max(band_hz[0], 5.0), 0.9 * high_hz), high_hz


def describe_site(config: Config, rate_hz: int) -> dict[str, str]:
    """Return one line of text each for the array, method, band and positions."""
    region, (low_hz, high_hz) = build_region(config), select_onset_band_hz(config, rate_hz)
    geometry, solver = region.geometry, Multilaterator(region)
    points_m = np.random.default_rng(0).uniform(
        region.bounds_m[:, 0], region.bounds_m[:, 1], (500, 3)
    )
    ranges_m = solver.compute_ranges_m(points_m)
    covariances_m2 = solver.solve_positions(ranges_m, 0 * ranges_m, points_m).covariances_m2
    best_m, median_m = np.percentile(compute_error_radius_m(covariances_m2[:, :2, :2]), [0, 50])
    extents = ", ".join(
        f"{axis} {low_m:.0f}" + f" to {high_m:.0f}" * (high_m > low_m)
        for axis, (low_m, high_m) in zip("xyz", region.bounds_m.tolist(), strict=True)
    )
    return {
        "array": f"{geometry.sensor_count} sensors, {geometry.aperture_m:.0f} m across; "
        f"sound travels at {geometry.speed_mps:.0f} m/s",
        "method": "one position for each sound, from its onsets (see locate.onsets)",
        "band": f"{low_hz:.0f} to {high_hz:.0f} Hz",
        "positions": f"within {median_m:.1f} m over half of the region ({extents} m), and "
        f"{best_m:.1f} m at best, 95% of the time",
    }
