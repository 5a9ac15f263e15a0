"""Multi-source DOA detection on a compact array, whose SRP peaks merge.

A network with a few seconds of context detects the source azimuths. Each source is then assigned
the time-frequency bins most coherent with it, on which its arrival times are refined.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from rtacoustic.array.angles import compute_angles_deg, wrap_angle_deg
from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.locate.doa.multi_source_network import MultiSourceNetwork
from rtacoustic.locate.doa.refinement import SteeredBeamformer
from rtacoustic.locate.doa.spatial_features import (
    AZIMUTH_COUNT,
    SpatialFeatureExtractor,
    compute_grid_direction,
    is_horizontal,
)
from rtacoustic.locate.doa.wavefront import Direction
from rtacoustic.locate.frontend.stft import OnsetWeightedStft, StftFraming
from rtacoustic.locate.parameters import MULTI_SOURCE

_SEPARATION_COSINE = math.cos(
    math.radians(MULTI_SOURCE.min_separation_deg)
)  # closer directions are one source and its echo
_NEIGHBOUR_OFFSETS = np.arange(-2, 3)
_ELEVATIONS_DEG = (8.0, 35.0, 60.0)
_FAR_FIELD_M = 100.0

_Steering = tuple[Doubles, Doubles, Floats]  # position, arrival times and bin coherences


class DoaCandidate(NamedTuple):
    """A detected direction, from which refinement starts."""

    position_m: Doubles
    arrivals_s: Doubles
    azimuth_deg: float
    log_odds: float  # of a source in this direction
    bin_mask: Floats  # (blocks, frames, LANES): 1 where no other candidate is more coherent
    dominance: Floats  # the same shape: a weight that grows with the signal-to-interference ratio

    def smooth_direction(self, direction: Direction) -> Direction:
        """Shrink one window's azimuth toward this candidate's, more so if it is uncertain."""
        azimuth_deg, _, error_deg, _ = direction
        if azimuth_deg is None or error_deg is None:
            return direction
        offset_deg = wrap_angle_deg(self.azimuth_deg - azimuth_deg)
        variance_deg2 = error_deg**2 + offset_deg**2
        azimuth_deg += (
            offset_deg * variance_deg2 / (variance_deg2 + MULTI_SOURCE.candidate_error_deg**2)
        )
        error_deg = max(error_deg, MULTI_SOURCE.low_odds_error_deg / (1 + math.exp(self.log_odds)))
        return direction._replace(azimuth_deg=azimuth_deg % 360 % 360, error_deg=error_deg)


class MultiSourceDetector:
    """Detects simultaneous sources in the consecutive windows of `stft`, for one array."""

    def __init__(
        self,
        framing: StftFraming,
        geometry: Geometry,
        stft: OnsetWeightedStft,
        beamformer: SteeredBeamformer,
    ) -> None:
        self._geometry, self._stft, self._beamformer = geometry, stft, beamformer
        self._feature_extractor, self._network = (
            SpatialFeatureExtractor(framing, geometry),
            MultiSourceNetwork(),
        )
        # Compile the kernel before audio arrives.
        self._feature_extractor.extract_features(stft, is_contiguous=True)
        self._windows_since_update = math.inf  # of the network
        self._threshold_margin = (
            MULTI_SOURCE.three_sensor_margin if geometry.sensor_count <= 3 else 0.0
        )
        self._previous_directions: list[Doubles] = []  # unit vectors of the last candidates
        self._elevations_deg = _ELEVATIONS_DEG + tuple(
            -elevation_deg for elevation_deg in _ELEVATIONS_DEG[1:] if geometry.shape == "3-D"
        )
        # On a tilted planar array, a source and its mirror image have different grid azimuths.
        self._is_tilted = geometry.shape == "flat" and not is_horizontal(geometry)
        if self._is_tilted:
            self._elevations_deg += (-15.0, -35.0, -60.0)
        elif geometry.shape == "line":
            self._elevations_deg = (0.0,)

    def begin_window(self, *, is_contiguous: bool) -> None:
        """Count a new window; `is_contiguous` is False after a discontinuity."""
        self._windows_since_update = self._windows_since_update + 1 if is_contiguous else math.inf

    def find_candidates(
        self, max_count: int, *, has_overhead_source: bool, has_sensor_mismatch: bool
    ) -> list[DoaCandidate]:
        """Return up to `max_count` candidates, or none unless this window has several sources.

        The beamformer must hold this window. With `has_overhead_source` it must be steered to that
        source, which counts as one but is not on the azimuth grid.
        """
        overhead_coherences = [self._beamformer.coherences.copy()] if has_overhead_source else []
        steer = cache(self._steer_to_azimuth)  # a tilted array also steers during peak picking
        peaks = self._pick_peaks(self._run_network(), max_count, steer)
        if has_sensor_mismatch and self._geometry.sensor_count <= 3:
            peaks = [peak for peak in peaks if not any(_is_back_lobe(peak, p) for p in peaks)]
        if has_overhead_source:  # it raises the odds slightly at all azimuths
            peaks = [
                (azimuth_index, log_odds)
                for azimuth_index, log_odds in peaks
                if log_odds > MULTI_SOURCE.overhead_log_odds
            ]
        if len(peaks) + has_overhead_source < 2:
            return []
        steerings = [steer(azimuth_index) for azimuth_index, _ in peaks]
        all_coherences = overhead_coherences + [coherences for _, _, coherences in steerings]
        candidates = []
        for (position_m, arrivals_s, coherences), (_, log_odds) in zip(
            steerings, peaks, strict=True
        ):
            azimuth_deg = compute_angles_deg(position_m - self._geometry.centre_m)[0]
            competing = np.max([other for other in all_coherences if other is not coherences], 0)
            margins = coherences - competing
            # The other source pulls a bin's direction less, the further this ratio is above 0.
            ratios = margins / (1 + MULTI_SOURCE.min_incoherence - coherences)
            dominance = ratios.clip(*MULTI_SOURCE.dominance_range)
            bin_mask = np.asarray(margins >= 0, np.float32)
            candidates.append(
                DoaCandidate(position_m, arrivals_s, azimuth_deg, log_odds, bin_mask, dominance)
            )
        return candidates

    def are_mirror_images(self, arrivals_s: Doubles, other_arrivals_s: Doubles) -> bool:
        """Return True if two refined candidates are a source and its mirror image."""
        difference_s = float(np.ptp(arrivals_s - other_arrivals_s))
        return (
            self._is_tilted
            and difference_s < MULTI_SOURCE.same_tdoa_fraction * self._geometry.max_delay_s
        )

    def _run_network(self) -> Floats:
        """Run the network on this window; return the last step's log odds, shape (azimuths,)."""
        is_contiguous = self._windows_since_update == 1
        if not is_contiguous:
            self._network.decay_state(self._windows_since_update - 2)
            self._previous_directions = []
        self._windows_since_update = 0
        step_features = self._feature_extractor.extract_features(
            self._stft, is_contiguous=is_contiguous
        )
        return [self._network.process_step(*features) for features in step_features][-1]

    def _pick_peaks(
        self, log_odds: Floats, max_count: int, steer: Callable[[float], _Steering]
    ) -> list[tuple[float, float]]:
        """Return (fractional azimuth index, log odds) of each source, highest odds first."""
        neighbourhoods = log_odds[
            (np.arange(AZIMUTH_COUNT)[:, None] + _NEIGHBOUR_OFFSETS) % AZIMUTH_COUNT
        ]
        maxima = np.flatnonzero(
            (log_odds > MULTI_SOURCE.hold_log_odds + self._threshold_margin)
            & (log_odds >= neighbourhoods[:, 1:-1].max(axis=1))
        )
        maxima = maxima[np.argsort(-log_odds[maxima])]
        centroid_weights = 1 / (1 + np.exp(-neighbourhoods[maxima])) ** 2
        azimuth_indices = maxima + centroid_weights @ _NEIGHBOUR_OFFSETS / centroid_weights.sum(
            axis=1
        )
        peaks: list[tuple[float, float]] = []
        directions: list[Doubles] = []
        for azimuth_index, peak_log_odds in zip(
            azimuth_indices.tolist(), log_odds[maxima].tolist(), strict=True
        ):
            direction = self._compute_unit_vector(azimuth_index, steer)
            was_detected = any(
                direction @ other > _SEPARATION_COSINE for other in self._previous_directions
            )
            is_separate = all(direction @ other < _SEPARATION_COSINE for other in directions)
            if (
                is_separate
                and (
                    was_detected
                    or peak_log_odds > MULTI_SOURCE.detect_log_odds + self._threshold_margin
                )
                and len(peaks) < max_count
            ):
                peaks.append((azimuth_index, peak_log_odds))
                directions.append(direction)
        self._previous_directions = directions
        return peaks

    def _compute_unit_vector(
        self, azimuth_index: float, steer: Callable[[float], _Steering]
    ) -> Doubles:
        """Return the unit vector used to measure the angular separation between peaks."""
        if self._is_tilted:
            return (steer(azimuth_index)[0] - self._geometry.centre_m) / _FAR_FIELD_M
        return self._reflect_to_front(compute_grid_direction(self._geometry, azimuth_index, 0.0))

    def _reflect_to_front(self, unit_vector: Doubles) -> Doubles:
        """Return `unit_vector` or its mirror image, whichever is on the array's reported side."""
        side = self._geometry.source_side_normal
        return (
            unit_vector
            if side is None
            else unit_vector - 2 * min(float(unit_vector @ side), 0.0) * side
        )

    def _steer_to_azimuth(self, azimuth_index: float) -> _Steering:
        """Steer to `azimuth_index` at each elevation; return the most coherent steering."""
        geometry, steerings = self._geometry, []
        for elevation_deg in self._elevations_deg:
            position_m = geometry.centre_m + _FAR_FIELD_M * self._reflect_to_front(
                compute_grid_direction(geometry, azimuth_index, elevation_deg)
            )
            arrivals_s = geometry.compute_path_differences_m(position_m) / geometry.speed_mps
            self._beamformer.steer_to(arrivals_s)
            steerings.append((position_m, arrivals_s, self._beamformer.coherences.copy()))
        weights = self._stft.weights[0]
        return max(steerings, key=lambda steering: float(np.vdot(weights, (steering[2] ** 2) ** 2)))


def _is_back_lobe(peak: tuple[float, float], other: tuple[float, float]) -> bool:
    """Return True if `peak` may be only a back lobe of `other`; both are (azimuth index, log odds).

    On three sensors, the bins that sensor mismatch turns away from a source collect
    opposite it, with lower odds.
    """
    separation_deg = abs(wrap_angle_deg((peak[0] - other[0]) * 360 / AZIMUTH_COUNT))
    return separation_deg > MULTI_SOURCE.min_back_lobe_deg and peak[1] < min(
        other[1] - MULTI_SOURCE.back_lobe_margin, MULTI_SOURCE.max_back_lobe_log_odds
    )
