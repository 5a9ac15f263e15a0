"""Candidate source positions, spaced evenly in TDOA so that their count is independent of area."""

import numpy as np

from rtacoustic.array.region import Region
from rtacoustic.dsp.jit import Doubles

_SAMPLE_COUNT, _MAX_POINT_COUNT = 40_000, 12_000
_MIN_STEP_FRACTION = 1 / 64  # of the aperture
_START_COUNT = 5


class TdoaGrid:
    """Covers the region and its surroundings: a source outside must explain its own onsets."""

    def __init__(self, region: Region) -> None:
        geometry, rng = region.geometry, np.random.default_rng(0)
        margin_m = geometry.aperture_m / 4
        low_m, high_m = geometry.positions_m.min(axis=0), geometry.positions_m.max(axis=0)
        nearby_m = np.concatenate(
            [
                rng.uniform(low_m - margin_m, high_m + margin_m, (_SAMPLE_COUNT // 2, 3)),
                geometry.sample_surrounding_positions_m(_SAMPLE_COUNT // 4),
            ]
        )
        is_drawn = ~region.free_axes | [False, False, True]
        drawn_m = rng.uniform(region.bounds_m[:, 0], region.bounds_m[:, 1], nearby_m.shape)
        points_m = np.concatenate(
            [region.sample_positions_m(_SAMPLE_COUNT // 4), np.where(is_drawn, drawn_m, nearby_m)]
        )
        paths_m = geometry.compute_path_differences_m(points_m)
        hash_weights = rng.integers(1 << 40, size=geometry.sensor_count)
        self.step_m = _MIN_STEP_FRACTION * geometry.aperture_m
        while True:
            keys = np.round(paths_m / self.step_m).astype(np.int64) @ hash_weights
            indices = np.unique(keys, return_index=True)[1]
            if len(indices) <= _MAX_POINT_COUNT:
                break
            self.step_m *= 1.25
        self.points_m, self._paths_m = points_m[indices], paths_m[indices]
        self._aperture_m, self.bin_m = geometry.aperture_m, self.step_m / 2
        # (sensors, points): each path, less the mean of the point's paths, in bins.
        self.path_bins = np.round(self._paths_m.T / self.bin_m).astype(np.intp, order="C")
        self.max_bin = int(np.ptp(self.path_bins, axis=0).max())

    def select_starts_m(self, paths_m: Doubles, variances_m2: Doubles) -> Doubles:
        """Return well-separated points (n, 3) that fit `paths_m` (sensors,), best first."""
        is_present = np.isfinite(variances_m2)
        residuals_m = self._paths_m[:, is_present] - paths_m[is_present]
        misfits_m = np.abs(residuals_m - residuals_m.mean(axis=1, keepdims=True)).mean(axis=1)
        candidates_m = self.points_m[np.argsort(misfits_m)[:200]]
        starts_m: list[Doubles] = []
        while len(candidates_m) and len(starts_m) < _START_COUNT:
            starts_m.append(candidates_m[0])
            distances_m = np.linalg.norm(candidates_m - candidates_m[0], axis=1)
            candidates_m = candidates_m[distances_m > self._aperture_m / 8]
        return np.array(starts_m)
