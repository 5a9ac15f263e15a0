"""The spatial filter for one set of usable channels: from array spectra to source spectra."""

import math
from collections.abc import Mapping

import numpy as np

from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.jit import Complexes, Doubles, Floats, Ints
from rtacoustic.dsp.lanes import LANES
from rtacoustic.messages.internal import SteeringTarget
from rtacoustic.separation.kernels import MixtureState, MvdrSettings, separate_frame, steer_class
from rtacoustic.stage import WindowSpec

_MAX_CHANNEL_COUNT = 8  # the cost grows with its cube
_MEMORY_S = 3.0  # time constant of the statistics
_SENSOR_NOISE_RATIO = 0.03  # of uncorrelated to diffuse power in the priors
# Beyond this TDOA, as a fraction of a frame, simultaneous frames hold too little of the same sound.
_MAX_DELAY_FRACTION = 1 / 3
_MIN_REFERENCE_LEAD_S = 0.001  # by which a sensor must lead the first to replace it as reference
_STEERING_TOLERANCE = 0.02  # TDOA changes below this fraction of the maximum are ignored


class SpatialFilter:
    """A cACGMM with a class for each track and one for noise, and its multichannel Wiener filter.

    With one usable channel or distant sensors, each source gets its nearest sensor, unfiltered.
    """

    def __init__(
        self, geometry: Geometry, channels: Ints, frame: WindowSpec, band_hz: tuple[float, float]
    ) -> None:
        """`channels` holds the usable zero-based channels, at least one."""
        max_delay_s = _MAX_DELAY_FRACTION * frame.length / frame.rate_hz
        spacings_m = geometry.spacings_m[np.ix_(channels, channels)]
        central_indices = spacings_m[spacings_m.sum(axis=1).argmin()].argsort(kind="stable")
        central_channels = channels[np.sort(central_indices[:_MAX_CHANNEL_COUNT])]
        self._is_coherent = 0 < geometry.select_sensors(central_channels).max_delay_s <= max_delay_s
        self.channels = central_channels if self._is_coherent else channels
        self._geometry = geometry.select_sensors(self.channels)
        self._targets: Mapping[int, SteeringTarget] = {}
        self._arrivals_s: dict[int, Doubles] = {}  # for which each class is steered
        self._references: dict[int, int] = {}
        if not self._is_coherent:
            return
        step_hz, group_count = frame.rate_hz / frame.length, frame.length // 2 // LANES + 1
        frequencies_hz = np.arange(group_count * LANES) * step_hz
        self._angular_frequencies = np.float32(2 * np.pi) * frequencies_hz.astype(
            np.float32
        ).reshape(-1, 1, LANES)
        low_group, high_group = (int(edge_hz / step_hz / LANES) for edge_hz in band_hz)
        self._band_groups = low_group, max(high_group, low_group + 1)
        self._decay = math.exp(-frame.hop / frame.rate_hz / _MEMORY_S)
        size = len(self.channels)
        coherence = np.tril(self._geometry.compute_diffuse_coherence(frequencies_hz))
        coherence = (coherence + _SENSOR_NOISE_RATIO * np.eye(size)) / (1 + _SENSOR_NOISE_RATIO)
        self._diffuse = np.ascontiguousarray(
            (coherence / size).reshape(-1, LANES, size * size).mT, np.float32
        )
        self._state = self._create_class()

    def filter_frame(
        self, spectra: Complexes, targets: Mapping[int, SteeringTarget], mvdr: MvdrSettings | None
    ) -> Complexes:
        """Return (targets, bins) for `spectra` (`channels`, bins), and learn from the frame."""
        if targets is not self._targets:
            self._set_targets(targets)
        references = np.array([self._references[track_id] for track_id in targets], np.int64)
        if not self._is_coherent:
            return spectra[references]
        return separate_frame(
            self._state, spectra, references, self._band_groups, self._decay, mvdr
        )

    def _create_class(self) -> MixtureState:
        priors = self._diffuse[None].copy()
        mean_posteriors = np.full((1, len(self._diffuse), LANES), 0.3, np.float32)
        steering_vectors = np.ones((*priors.shape[:2], 2 * len(self.channels), LANES), np.float32)
        return MixtureState(
            priors, np.zeros_like(priors), np.zeros_like(priors), mean_posteriors, steering_vectors
        )

    def _set_targets(self, targets: Mapping[int, SteeringTarget]) -> None:
        if self._is_coherent and list(targets) != list(self._targets):
            # The appended class is the initial state of every new track.
            indices = {track_id: index for index, track_id in enumerate(self._targets, start=1)}
            order = [0, *(indices.get(track_id, -1) for track_id in targets)]
            arrays = zip(self._state, self._create_class(), strict=True)
            self._state = MixtureState(*(np.concatenate(pair)[order] for pair in arrays))
        for track_id in self._targets.keys() - targets.keys():
            self._arrivals_s.pop(track_id, None)
            del self._references[track_id]
        self._targets = targets
        for index, (track_id, target) in enumerate(targets.items(), start=1):
            arrivals_s, gains = self._compute_direct_path(target)
            # A filter keeps its reference, because a change would shift the audio in time.
            if track_id not in self._references or not self._is_coherent:
                reference = self._references.get(track_id, 0)
                is_nearer = arrivals_s[reference] - arrivals_s.min() > _MIN_REFERENCE_LEAD_S
                self._references[track_id] = int(arrivals_s.argmin()) if is_nearer else reference
            if self._is_coherent:
                self._steer_class(index, track_id, arrivals_s, gains)

    def _steer_class(self, index: int, track_id: int, arrivals_s: Doubles, gains: Doubles) -> None:
        shifts_s = arrivals_s - self._arrivals_s.get(track_id, arrivals_s)
        tolerance_s = _STEERING_TOLERANCE * self._geometry.max_delay_s
        if track_id not in self._arrivals_s or max(map(abs, shifts_s.tolist())) > tolerance_s:
            self._arrivals_s[track_id] = arrivals_s
            steering = (
                self._compute_phasors(arrivals_s) * gains.repeat(2).astype(np.float32)[:, None]
            )
            steer_class(
                self._state, index, steering, self._compute_phasors(shifts_s), self._diffuse
            )

    def _compute_direct_path(self, target: SteeringTarget) -> tuple[Doubles, Doubles]:
        """Return the arrival time in s and the relative amplitude at each sensor."""
        geometry = self._geometry
        if target.position_m is None:
            arrivals_s = geometry.compute_far_field_arrivals_s(target.direction)
            return arrivals_s, np.ones(geometry.sensor_count)
        distances_m = np.linalg.norm(geometry.positions_m - target.position_m, axis=1)
        distances_m += 0.05 * geometry.aperture_m + 1e-3  # a fix may coincide with a sensor
        return geometry.compute_arrivals_s(target.position_m), distances_m.min() / distances_m

    def _compute_phasors(self, delays_s: Doubles) -> Floats:
        """Return exp(-iωτ) as vectors (groups, 2 · channels, LANES)."""
        phases = self._angular_frequencies * -delays_s.astype(np.float32)[:, None]
        phasors = np.empty((len(phases), 2 * len(delays_s), LANES), np.float32)
        phasors[:, ::2], phasors[:, 1::2] = np.cos(phases), np.sin(phases)
        return phasors
