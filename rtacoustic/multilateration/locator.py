"""The position of one sound, from its onsets or, where the waveforms correlate, from GCC."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.jit import Doubles
from rtacoustic.multilateration.correlation import Match, Template
from rtacoustic.multilateration.grid import TdoaGrid
from rtacoustic.multilateration.history import BlockHistory
from rtacoustic.multilateration.hypotheses import Hypothesis
from rtacoustic.multilateration.onsets import Onset
from rtacoustic.multilateration.solver import Multilaterator
from rtacoustic.multilateration.sound import Sound

_SEARCH_STDS = 4.0
_MAX_UNMATCHED_COUNT = 2  # beyond the number of matches
_MAX_COST_PER_SENSOR = 1.5  # for correlation peaks to count as the paths from one point


class SoundLocator:
    """Arrival times are corrected for `array.channel_delays_s`; the audio is not."""

    def __init__(
        self,
        solver: Multilaterator,
        grid: TdoaGrid,
        history: BlockHistory,
        band_hz: tuple[float, float],
    ) -> None:
        self._solver, self._grid, self._history, self._band_hz = solver, grid, history, band_hz
        self._geometry = solver.geometry

    def locate_hypothesis(self, hypothesis: Hypothesis) -> Sound:
        """Return the sound of associated onsets, refined by GCC if enough sensors correlate."""
        onsets, speed_mps = hypothesis.onsets, self._geometry.speed_mps
        sound = self._build_sound(onsets, {onset.sensor: onset for onset in onsets})
        reference, ranges_m = sound.clearest_onset, self._solver.compute_ranges_m(sound.point_m)
        stds_s = np.sqrt(self._solver.compute_model_variances_m2(ranges_m)) / speed_mps
        stds_s[[onset.sensor for onset in onsets]] = [onset.std_s for onset in onsets]
        tolerances_s = _SEARCH_STDS * np.hypot(stds_s, max(onset.std_s for onset in onsets))
        template, sensors = self._build_template(reference), self._sort_neighbours(reference)
        arrivals = {
            s: self._find_match(template, s, sound.arrivals_s[s], tolerances_s[s]) for s in sensors
        }
        matches = _add_reference(reference, {s: m for s, m in arrivals.items() if m})
        if len(matches) >= len(onsets) and self._are_consistent(matches):
            return self._build_sound(onsets, matches)
        if sum(match.is_significant for match in matches.values()) > 1:  # the onsets were too vague
            matches = self._search_all_lags(template, reference, sensors)
            if len(matches) >= len(onsets) and self._are_consistent(matches):
                return self._build_sound(onsets, matches)
        return sound

    def locate_by_correlation(self, reference: Onset, is_live: NDArray[np.bool_]) -> Sound | None:
        """Locate the waveform at `reference` by GCC alone, which needs no other onset."""
        sensors = [sensor for sensor in self._sort_neighbours(reference) if is_live[sensor]]
        matches = self._search_all_lags(self._build_template(reference), reference, sensors)
        min_count = self._solver.min_sensor_count
        if len(matches) < min_count + (len(sensors) >= min_count):
            return None
        return self._build_sound((reference,), matches) if self._are_consistent(matches) else None

    def build_unlocated_sound(self, onset: Onset) -> Sound:
        sensors = np.arange(self._geometry.sensor_count)
        return Sound(
            onsets=(onset,),
            arrivals_s=np.full(len(sensors), onset.time_s),
            is_measured=sensors == onset.sensor,
            correlations=np.zeros(len(sensors)),
            emission_s=onset.time_s,
            point_m=self._geometry.positions_m[onset.sensor],
            error_m=math.inf,
        )

    def _sort_neighbours(self, onset: Onset) -> list[int]:
        """Return the other sensors, nearest first."""
        return list(np.argsort(self._geometry.spacings_m[onset.sensor])[1:].tolist())

    def _build_template(self, onset: Onset) -> Template:
        recorded_s = onset.time_s + self._geometry.channel_delays_s[onset.sensor]
        return Template(self._history, onset.sensor, recorded_s, onset.std_s, self._band_hz)

    def _find_match(
        self, template: Template, sensor: int, expected_s: float, tolerance_s: float
    ) -> Match | None:
        delay_s = float(self._geometry.channel_delays_s[sensor])
        match = template.find_match(sensor, expected_s + delay_s, tolerance_s)
        return match and match._replace(time_s=match.time_s - delay_s)

    def _search_all_lags(
        self, template: Template, reference: Onset, sensors: list[int]
    ) -> dict[int, Match]:
        """Return the significant matches at any possible TDOA, until too many sensors have none."""
        geometry = self._geometry
        matches: dict[int, Match] = {}
        margin_m = _SEARCH_STDS * geometry.position_error_m
        for tried_count, sensor in enumerate(sensors):
            if tried_count - len(matches) >= _MAX_UNMATCHED_COUNT + len(matches):
                break
            path_m = 1.03 * geometry.spacings_m[reference.sensor, sensor] + margin_m
            match = self._find_match(
                template, sensor, reference.time_s, path_m / geometry.speed_mps
            )
            if match and match.is_significant:
                matches[sensor] = match
        return _add_reference(reference, matches)

    def _are_consistent(self, matches: Mapping[int, Match]) -> bool:
        paths_m, variances_m2 = self._convert_to_paths(matches)
        starts_m = self._grid.select_starts_m(paths_m, variances_m2)[:1]
        cost = self._solver.solve_positions(paths_m[None], variances_m2[None], starts_m).costs[0]
        return bool(
            cost < _MAX_COST_PER_SENSOR * (len(matches) - self._solver.min_sensor_count + 1)
        )

    def _convert_to_paths(self, arrivals: Mapping[int, Onset | Match]) -> tuple[Doubles, Doubles]:
        """Return the paths after the earliest arrival, and their variances."""
        first_s, speed_mps = min(a.time_s for a in arrivals.values()), self._geometry.speed_mps
        paths_m = np.zeros(self._geometry.sensor_count)
        variances_m2 = np.full_like(paths_m, np.inf)
        for sensor, arrival in arrivals.items():
            paths_m[sensor] = (arrival.time_s - first_s) * speed_mps
            variances_m2[sensor] = (arrival.std_s * speed_mps) ** 2
        return paths_m, variances_m2

    def _build_sound(
        self, onsets: tuple[Onset, ...], arrivals: Mapping[int, Onset | Match]
    ) -> Sound:
        paths_m, variances_m2 = self._convert_to_paths(arrivals)
        first_s, speed_mps = min(a.time_s for a in arrivals.values()), self._geometry.speed_mps
        point_m, offset_m, error_m, azimuth_error_deg = self._solver.locate_source(
            paths_m, variances_m2, self._grid.select_starts_m(paths_m, variances_m2)
        )
        is_measured, correlations = np.isfinite(variances_m2), np.zeros(len(paths_m))
        for sensor, arrival in arrivals.items():
            correlations[sensor] = arrival.correlation if isinstance(arrival, Match) else 0.0
        predicted_m = offset_m + self._solver.compute_ranges_m(point_m)
        return Sound(
            onsets=onsets,
            arrivals_s=first_s + np.where(is_measured, paths_m, predicted_m) / speed_mps,
            is_measured=is_measured,
            correlations=correlations,
            emission_s=first_s + offset_m / speed_mps,
            point_m=point_m,
            error_m=error_m,
            is_coherent=all(isinstance(a, Match) and a.is_significant for a in arrivals.values()),
            azimuth_error_deg=azimuth_error_deg,
        )


def _add_reference(reference: Onset, matches: dict[int, Match]) -> dict[int, Match]:
    std_s = min((match.std_s for match in matches.values()), default=reference.std_s)
    return matches | {reference.sensor: Match(reference.time_s, std_s, 1.0, True)}
