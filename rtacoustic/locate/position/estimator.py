"""Position from TDOAs: by the network if its output is plausible, otherwise by least squares."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from rtacoustic.array.geometry import Geometry
from rtacoustic.array.region import Region
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles, Ints
from rtacoustic.locate.doa.estimator import SourceEstimate
from rtacoustic.locate.parameters import POSITION
from rtacoustic.locate.position.least_squares import PositionSolution, WeightedLeastSquaresSolver
from rtacoustic.locate.position.network import Locator
from rtacoustic.locate.position.network_training import load_cached_locator, train_and_cache_locator

_MAX_CACHED_SOLVERS = 8


class PositionEstimate(NamedTuple):
    """A source position (3,), its 95% error radius and the method that produced it."""

    point_m: Doubles
    error_m: float
    method: Literal["network", "geometry"]
    least_squares_solution: PositionSolution  # independent of whether the network is trained yet


class PositionEstimator:
    """Estimates source positions with the locator network or weighted least squares.

    With either method, least squares determines whether a fix exists, and its error.
    """

    def __init__(self, config: Config, geometry: Geometry, timing_std_s: float) -> None:
        locate_config, self._timing_std_s = config.locate, timing_std_s
        configured_locator = (
            None if locate_config.model is None else Locator.load(locate_config.model)
        )
        if configured_locator is not None and locate_config.region_m is None:
            oriented_geometry = replace(
                geometry, region_centre_m=configured_locator.bounds_m.mean(axis=1)
            )
            self.region = Region(
                oriented_geometry, configured_locator.bounds_m, locate_config.height_error_m
            )
        else:
            self.region = Region.from_config(config, geometry)
        self._lags_s = np.zeros(geometry.sensor_count)
        if configured_locator is not None and locate_config.model is not None:
            configured_locator.require_compatible(self.region, locate_config.model)
            self._lags_s = configured_locator.lags_m / geometry.speed_mps
        self.region.require_resolvable(timing_std_s)
        self._surveyed_region = (
            self.region
            if configured_locator is None
            else configured_locator.apply_survey(self.region)
        )
        self._estimates_model_error = config.array.position_error_m is None
        self._uses_network = locate_config.method == "network"
        self._locator = None
        if self._uses_network:
            self._locator = configured_locator or load_cached_locator(self.region, timing_std_s)
        self._solvers: dict[bytes, WeightedLeastSquaresSolver] = {}

    @property
    def needs_training(self) -> bool:
        return self._uses_network and self._locator is None

    def train_network(self) -> None:
        """Train and cache the locator network.

        Safe to run while another thread calls `estimate_position`, which uses least squares until
        training completes.
        """
        self._locator = train_and_cache_locator(self.region, self._timing_std_s)

    def estimate_position(self, source: SourceEstimate, channels: Ints) -> PositionEstimate | None:
        """Return the position of `source`, measured on `channels`, or None if unreliable."""
        if source.is_aliased or source.may_be_reverberation:
            return None
        arrivals_s = source.arrivals_s - self._lags_s[channels]
        solution = self._get_solver(channels).solve_position(arrivals_s, source.covariance_s2)
        if solution is None:
            return None
        locator, geometry = self._locator, self.region.geometry
        if locator is not None and len(channels) == geometry.sensor_count:
            point_m = self.region.clip_to_bounds(
                locator.predict_positions_m(arrivals_s[None] * geometry.speed_mps)[0]
            )
            discrepancy_m = float(np.linalg.norm(point_m - solution.point_m))
            # The network's output is arbitrary for TDOAs outside its training distribution.
            if discrepancy_m <= solution.error_m + 3 * locator.header.median_error_m:
                return PositionEstimate(
                    point_m,
                    float(
                        np.hypot(
                            solution.error_m, POSITION.network_discrepancy_gain * discrepancy_m
                        )
                    ),
                    "network",
                    solution,
                )
        return PositionEstimate(*solution, "geometry", solution)

    def _get_solver(self, channels: Ints) -> WeightedLeastSquaresSolver:
        key = channels.tobytes()
        if key not in self._solvers:
            if len(self._solvers) == _MAX_CACHED_SOLVERS:
                self._solvers.clear()
            geometry = self._surveyed_region.geometry.select_sensors(channels)
            self._solvers[key] = WeightedLeastSquaresSolver(
                replace(self._surveyed_region, geometry=geometry),
                estimates_model_error=self._estimates_model_error,
            )
        return self._solvers[key]
