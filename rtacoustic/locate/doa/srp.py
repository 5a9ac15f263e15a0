"""Coarse search by steered response power with phase transform (SRP-PHAT) on a position grid."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from rtacoustic.array.geometry import Geometry
from rtacoustic.array.region import Region
from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.locate.parameters import SRP
from rtacoustic.locate.tdoa.echo_rejection import DirectPathScorer
from rtacoustic.locate.tdoa.peak_picking import (
    compute_srp,
    interpolate_peak_heights,
    maximize_pair_sum,
    select_peaks,
)

_MAX_GRID_POINTS = 20_000
_MAX_LOOKUPS = 500_000  # grid points times pairs
_REGION_POINT_COUNT = 40_000


class SrpPeak(NamedTuple):
    """A local maximum of the SRP."""

    height: float  # a sum of correlations, or relative odds from `DirectPathScorer`
    position_m: Doubles  # approximate
    arrivals_s: Doubles


class _SearchGrid(NamedTuple):
    """Grid points to score; up to `candidate_count` above `min_fraction` of the best are kept."""

    arrival_lags: Ints
    prior_weights: Floats
    lag_tolerance: int
    candidate_count: int
    min_fraction: float


class SrpSearch:
    """Computes SRP-PHAT on a fixed grid, then moves each arrival to the nearest GCC peaks.

    Sharp GCC peaks do not intersect when sensor positions are wrong by centimetres. A grid point is
    therefore scored by the maximum correlation within `lag_tolerance` of its TDOAs, and arrivals
    may move that far. The caller fills `correlations` (pairs, lags).
    """

    def __init__(self, geometry: Geometry, lag_step_s: float, region: Region | None) -> None:
        self._lag_step_s, self._pairs = lag_step_s, geometry.pairs
        step_m = lag_step_s * geometry.speed_mps
        point_count = int(np.clip(30 * (geometry.aperture_m / step_m) ** 2, 4000, 100_000))
        region_points_m = (
            np.empty((0, 3)) if region is None else region.sample_positions_m(_REGION_POINT_COUNT)
        )
        positions_m = np.concatenate(
            [region_points_m, geometry.sample_surrounding_positions_m(point_count)]
        )
        max_count = int(np.clip(_MAX_LOOKUPS / len(self._pairs), 2000, _MAX_GRID_POINTS))
        kept_indices, spacing_lags = _decimate_grid(
            geometry, positions_m, step_m, min(max_count, len(positions_m) // 4)
        )
        self._positions_m = positions_m[kept_indices]
        self._arrival_lags = np.rint(
            geometry.compute_path_differences_m(self._positions_m) / step_m
        ).astype(np.int64)
        self._prior_weights = np.ones(len(kept_indices), np.float32)
        self._in_region = kept_indices < len(region_points_m)
        if region is not None and not region.free_axes.all():
            self._prior_weights[self._in_region] = SRP.plane_prior_weight
        if geometry.shape == "flat":
            # Penalise broadside, whose zero TDOAs are also those of electrical noise.
            path_range_m = np.ptp(geometry.compute_path_differences_m(self._positions_m), axis=1)
            self._prior_weights *= np.interp(
                path_range_m / min(geometry.aperture_m, 10 * step_m),
                (0.15, 0.6),
                (SRP.broadside_prior_weight, 1),
            )
        uncertainty_m = np.hypot(
            2 * geometry.position_error_m, geometry.max_delay_s * geometry.speed_error_mps
        )
        uncertainty_m = min(uncertainty_m, 0.1 * geometry.aperture_m)
        self._lag_tolerance = int(np.hypot(0.7 * spacing_lags, uncertainty_m / step_m))
        self.correlations = np.zeros(
            (
                len(self._pairs),
                2 * (int(geometry.aperture_m / step_m) + 2 * self._lag_tolerance + 2) + 1,
            ),
            np.float32,
        )
        self._dilated = np.zeros_like(self.correlations)
        self._path_scorer = None
        if DirectPathScorer.supports_geometry(geometry):
            self._path_scorer = DirectPathScorer(geometry, step_m, self._lag_tolerance, region)
        candidate_count = 16 if self._path_scorer else 12 if self._lag_tolerance > 1 else 4
        self._default_grid = _SearchGrid(
            self._arrival_lags,
            self._prior_weights,
            self._lag_tolerance,
            candidate_count,
            SRP.min_ambiguous_height_fraction if self._path_scorer else SRP.min_height_fraction,
        )
        self._alias_hz = (
            geometry.spatial_aliasing_hz
            if geometry.max_delay_s <= SRP.max_alias_ranking_delay_s
            else np.inf
        )
        self._aliasing_grid = self._default_grid._replace(
            candidate_count=12, min_fraction=SRP.min_ambiguous_height_fraction
        )
        # The lag tolerance lets mixes of direct and reflected arrivals displace the true position,
        # so the region is also searched with minimal tolerance.
        self._region_indices = np.flatnonzero(self._in_region)
        self._strict_grid = _SearchGrid(
            self._arrival_lags[self._region_indices], self._prior_weights[self._region_indices],
            min(self._lag_tolerance, int(0.7 * spacing_lags) + 1), 24, 0.2,
        )  # fmt: skip
        self._recent_best = np.empty(0, np.int64)  # grid indices

    @property
    def log_hypothesis_count(self) -> float:
        """The logarithm of the effective number of arrival-time hypotheses tested."""
        sensor_count = self._arrival_lags.shape[1]
        return float(
            np.log(len(self._positions_m)) + (sensor_count - 1) * np.log1p(self._lag_tolerance / 2)
        )

    def reset_history(self) -> None:
        """Discard the recent best grid points after a discontinuity."""
        self._recent_best = self._recent_best[:0]

    def find_peaks(self, frequency_hz: float, predicted_s: Doubles | None = None) -> list[SrpPeak]:
        """Return the SRP peaks that are resolvable at `frequency_hz`, highest first.

        `predicted_s` (sensors,) are the arrival times predicted from the previous window.
        """
        min_separation = max(
            self._lag_tolerance,
            int(SRP.min_separation_periods / (max(frequency_hz, 1.0) * self._lag_step_s)),
        )
        is_aliasing = frequency_hz > self._alias_hz
        indices = self._select_candidates(
            self._aliasing_grid if is_aliasing else self._default_grid, min_separation
        )
        if self._path_scorer is not None and len(indices):
            return self._rank_by_direct_path(self._path_scorer, indices, predicted_s)
        refined_lags, heights = maximize_pair_sum(
            self.correlations, self._arrival_lags[indices], self._lag_tolerance
        )
        if is_aliasing and len(indices) > 1:
            # Lag quantisation lowers a peak more than aliasing does, so interpolate.
            heights = interpolate_peak_heights(
                self.correlations,
                self._pairs,
                refined_lags,
                2 * np.pi * frequency_hz * self._lag_step_s,
            )
        return self._sort_peaks(
            heights * self._prior_weights[indices], self._positions_m[indices], refined_lags
        )

    def select_alternatives(self, peaks: list[SrpPeak], *, is_tone: bool) -> list[SrpPeak]:
        """Return the peaks that are plausible alternatives to `peaks[0]`, or duplicates of it."""
        if self._path_scorer is None:
            return [
                p for p in peaks[1:] if p.height > SRP.ambiguity_heights[is_tone] * peaks[0].height
            ]
        is_zero_tdoa = float(np.ptp(peaks[0].arrivals_s)) <= SRP.same_peak_lags * self._lag_step_s
        min_height = (
            SRP.zero_tdoa_ambiguity_odds if is_zero_tdoa else SRP.ambiguity_odds[is_tone]
        ) * peaks[0].height
        alternatives = [peak for peak in peaks[1:] if peak.height > min_height]
        if not is_tone:
            differences_s = [np.ptp(peak.arrivals_s - peaks[0].arrivals_s) for peak in alternatives]
            alternatives = list(
                compress(
                    alternatives, np.greater(differences_s, SRP.same_source_lags * self._lag_step_s)
                )
            )
        # An echo peak has a TDOA in common with its source. A peak with none is another source.
        other = next(
            (peak for peak in alternatives if not self._have_common_tdoa(peak, peaks[0])), None
        )
        if other is None:
            return alternatives
        return [
            peak
            for peak in alternatives
            if self._have_common_tdoa(peak, peaks[0]) or not self._have_common_tdoa(peak, other)
        ]

    def _have_common_tdoa(self, peak: SrpPeak, other: SrpPeak) -> bool:
        """Return True if some sensor pair has the same TDOA in both peaks."""
        differences_s = np.diff(np.sort(peak.arrivals_s - other.arrivals_s))
        return bool(differences_s.min() < (SRP.same_peak_lags + 0.5) * self._lag_step_s)

    def _rank_by_direct_path(
        self, path_scorer: DirectPathScorer, indices: Ints, predicted_s: Doubles | None
    ) -> list[SrpPeak]:
        """Rank peaks by direct-path odds, with extra candidates as an echo may have more SRP."""
        strict_indices = self._region_indices[
            self._select_candidates(self._strict_grid, 2 * self._strict_grid.lag_tolerance)
        ]
        indices = np.concatenate([self._recent_best, indices])
        tolerant_lags = maximize_pair_sum(
            self.correlations, self._arrival_lags[indices], self._lag_tolerance
        )[0]
        strict_lags = maximize_pair_sum(
            self.correlations, self._arrival_lags[strict_indices], self._strict_grid.lag_tolerance
        )[0]
        indices, refined_lags = (
            np.concatenate([indices, strict_indices]),
            np.concatenate([tolerant_lags, strict_lags]),
        )
        keys = zip(map(bytes, refined_lags), self._in_region[indices].tolist(), strict=True)
        unique = np.array(list({key: k for k, key in enumerate(keys)}.values()))
        indices, refined_lags = indices[unique], refined_lags[unique]
        log_odds, positions_m = path_scorer.score_candidates(
            self.correlations, self._positions_m[indices], refined_lags, self._in_region[indices]
        )
        if predicted_s is not None:
            deviation_lags = np.ptp(refined_lags - predicted_s / self._lag_step_s, axis=1)
            log_odds += SRP.prediction_log_odds * (deviation_lags < 2 * SRP.same_peak_lags)
        heights = np.exp(log_odds - log_odds.max())
        best_index = indices[heights.argmax()]
        self._recent_best = np.append(
            best_index, self._recent_best[self._recent_best != best_index]
        )[: SRP.recent_best_count]
        return self._sort_peaks(heights, positions_m, refined_lags)

    def _sort_peaks(
        self, heights: Floats, positions_m: Doubles, refined_lags: Ints
    ) -> list[SrpPeak]:
        peaks = map(
            SrpPeak, heights.tolist(), positions_m, refined_lags * self._lag_step_s, strict=True
        )
        return sorted(peaks, key=lambda peak: -peak.height)

    def _compute_scores(self, grid: _SearchGrid) -> Floats:
        scores = np.empty_like(grid.prior_weights)
        compute_srp(
            self.correlations, grid.lag_tolerance, self._pairs, grid.arrival_lags,
            grid.prior_weights, self._dilated, scores,
        )  # fmt: skip
        return scores

    def _select_candidates(self, grid: _SearchGrid, min_separation: int) -> Ints:
        indices = np.empty(grid.candidate_count, np.int64)
        return indices[
            : select_peaks(
                self._compute_scores(grid),
                grid.arrival_lags,
                min_separation,
                grid.min_fraction,
                indices,
            )
        ]


def _decimate_grid(
    geometry: Geometry, positions_m: Doubles, step_m: float, max_count: int
) -> tuple[Ints, float]:
    """Subsample `positions_m` (n, 3) to at most `max_count` points, uniformly in TDOA space.

    Return their indices and their spacing in lags.
    """
    outer_sensors = [int(geometry.spacings_m.max(axis=1).argmax())]
    while len(outer_sensors) < min(4, geometry.sensor_count):
        outer_sensors.append(int(geometry.spacings_m[outer_sensors].min(axis=0).argmax()))
    paths_m = geometry.select_sensors(np.array(outer_sensors)).compute_path_differences_m(
        positions_m
    )
    tdoa_lags = (paths_m[:, 1:] - paths_m[:, :1] + geometry.aperture_m) / step_m
    spacing_lags = max(0.5, float(tdoa_lags.max()) / 1e6)
    while True:
        voxel_keys = (tdoa_lags / spacing_lags).astype(np.int64) @ (
            2 ** (21 * np.arange(tdoa_lags.shape[1]))
        )
        kept_indices = np.unique(voxel_keys, return_index=True)[1]
        if len(kept_indices) <= max_count:
            return kept_indices, spacing_lags
        spacing_lags *= max(1.15, (len(kept_indices) / max_count) ** 0.5)
