"""A rectangular room, by the image-source method of pyroomacoustics (the `rooms` extra)."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft
lazy import pyroomacoustics as pra

from rtacoustic.errors import InputError, require_extra
from rtacoustic.simulate.propagation import FreeField, Samples, interpolate_path
from rtacoustic.simulate.shaping import Signal

# A moving source's image sources up to this order move with it. The higher-order room impulse
# response (RIR) is computed at this spacing along its path, and cross-faded.
_MAX_MOVING_IMAGE_ORDER, _RIR_SPACING_M = 2, 0.5
# pyroomacoustics' measured peak memory for each image source: a base, and more for each sensor.
_IMAGE_BYTES, _IMAGE_SENSOR_BYTES, _MAX_MEMORY_BYTES = 128, 25, 4e9


@dataclass(frozen=True)
class Room:
    """A shoebox room that extends from `corner_m` to `corner_m + size_m`.

    All walls have the same absorption coefficient, derived from `rt60_s` by Sabine's formula.
    """

    size_m: tuple[float, float, float]
    rt60_s: float
    corner_m: tuple[float, float, float] = (0.0, 0.0, 0.0)
    sound_speed_mps: float = 343.0

    def propagate_sound(
        self, sound: ArrayLike, rate_hz: float, source_m: ArrayLike, sensors_m: ArrayLike
    ) -> Samples:
        """See `PropagationModel.propagate_sound`."""
        self._check_memory(len(np.atleast_2d(sensors_m)))
        signal = np.asarray(sound, float)
        waypoints_m = np.atleast_2d(np.asarray(source_m, float))
        path_length_m = np.linalg.norm(np.diff(waypoints_m, axis=0), axis=1).sum()
        rir_fractions = np.linspace(0, 1, int(np.ceil(path_length_m / _RIR_SPACING_M)) + 1)
        early_order = _MAX_MOVING_IMAGE_ORDER if path_length_m else 0
        free_field, received = FreeField(self.sound_speed_mps), np.zeros((0, 1), np.float32)
        for gain, image_m in self._iter_image_sources(waypoints_m, early_order):
            received = _add_padded(
                received, free_field.propagate_sound(gain * signal, rate_hz, image_m, sensors_m)
            )
        time_fractions = np.linspace(0, 1, len(signal))
        for rir_fraction, crossfade_knots in zip(
            rir_fractions, np.eye(len(rir_fractions)), strict=True
        ):
            late_responses = self._compute_late_responses(
                rate_hz, interpolate_path(waypoints_m, rir_fraction), sensors_m, early_order
            )
            received = _add_padded(
                received,
                convolve_responses(
                    signal * np.interp(time_fractions, rir_fractions, crossfade_knots),
                    late_responses,
                ),
            )
        return received

    def compute_impulse_responses(
        self, rate_hz: float, source_m: ArrayLike, sensors_m: ArrayLike
    ) -> Samples:
        """Return impulse responses (samples, sensors), for reuse with `convolve_responses`."""
        impulse = np.eye(1, 256)[0]  # zero-padded for the tail of a fractional delay
        return self.propagate_sound(impulse, rate_hz, source_m, sensors_m)

    def _check_memory(self, sensor_count: int) -> None:
        """Raise InputError if the image sources, which grow as `rt60_s` cubed, would not fit."""
        physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limit_bytes = min(_MAX_MEMORY_BYTES, physical_bytes / 2)
        image_count = 4 / 3 * (self._invert_sabine()[1] + 1) ** 3
        required_bytes = image_count * (_IMAGE_BYTES + _IMAGE_SENSOR_BYTES * sensor_count)
        if required_bytes > limit_bytes:
            max_rt60_s = (
                math.floor(99 * self.rt60_s * math.cbrt(limit_bytes / required_bytes)) / 100
            )
            raise InputError(
                f"a room of {list(self.size_m)} m with an rt60_s of {self.rt60_s} needs "
                f"{required_bytes / 1e9:.1f} GB for its reflections at {sensor_count} sensor(s), "
                f"and the limit is {limit_bytes / 1e9:.1f} GB; lower rt60_s to {max_rt60_s}, or "
                "enlarge size_m"
            )

    def _iter_image_sources(
        self, waypoints_m: Signal, early_order: int
    ) -> Iterator[tuple[float, Signal]]:
        """Yield the gain and path of the source, and of its images up to `early_order`."""
        local_m, reflection_coefficient = (
            self._to_room_coordinates(waypoints_m, "source"),
            (1 - self._invert_sabine()[0]) ** 0.5,
        )
        yield 1.0, waypoints_m
        for image_index in map(np.array, product(range(-early_order, early_order + 1), repeat=3)):
            if 0 < (order := abs(image_index).sum()) <= early_order:
                mirrored_m = np.where(image_index % 2, self.size_m - local_m, local_m)
                yield (
                    reflection_coefficient**order,
                    self.corner_m + image_index * self.size_m + mirrored_m,
                )

    def _invert_sabine(self) -> tuple[float, int]:
        """Return the walls' energy absorption coefficient and the maximum reflection order."""
        require_extra("pyroomacoustics", "rooms", "simulating a room")
        try:
            absorption, max_order = pra.inverse_sabine(
                self.rt60_s, self.size_m, self.sound_speed_mps
            )
        except ValueError:
            raise InputError(
                f"no wall absorption gives a room of {list(self.size_m)} m an rt60_s as short as "
                f"{self.rt60_s}; raise rt60_s, or leave the room out for a free field"
            ) from None
        return absorption, max_order

    def _compute_late_responses(
        self, rate_hz: float, source_m: Signal, sensors_m: ArrayLike, early_order: int
    ) -> Samples:
        """Return impulse responses (samples, sensors) of the reflections above `early_order`."""
        absorption, max_order = self._invert_sabine()
        room = pra.ShoeBox(
            self.size_m, int(rate_hz), materials=pra.Material(absorption), max_order=max_order
        )
        room.set_sound_speed(self.sound_speed_mps)
        room.add_source(self._to_room_coordinates(source_m, "source")[0])
        room.add_microphone_array(self._to_room_coordinates(sensors_m, "sensor").T)
        room.image_source_model()
        images = room.sources[0]
        images.damping[:, images.orders <= early_order] = 0
        room.compute_rir()
        filter_delay_samples = pra.constants.get("frac_delay_length") // 2
        sample_count = min(len(sensor_rirs[0]) for sensor_rirs in room.rir)
        return np.stack(
            [sensor_rirs[0][filter_delay_samples:sample_count] for sensor_rirs in room.rir],
            1,
            dtype=np.float32,
        )

    def _to_room_coordinates(self, positions_m: ArrayLike, subject: str) -> Signal:
        """Return positions (n, 3) relative to `corner_m`; raise InputError if one is outside."""
        positions = np.atleast_2d(np.asarray(positions_m, float))
        far_corner_m = np.add(self.corner_m, self.size_m)
        for position in positions:
            if np.any(position < self.corner_m) or np.any(position > far_corner_m):
                raise InputError(
                    f"a {subject} at {position.round(3).tolist()} is outside the room, which "
                    f"extends from {list(self.corner_m)} to {far_corner_m.tolist()}; "
                    "move it, or change the room"
                )
        # The image-source method needs points strictly inside the room, not on a boundary.
        return np.asarray(np.clip(positions - self.corner_m, 1e-4, np.subtract(self.size_m, 1e-4)))


def convolve_responses(sound: ArrayLike, responses: Samples) -> Samples:
    """Convolve `sound` (samples,) with impulse `responses` (samples, sensors) by FFT."""
    signal = np.asarray(sound, np.float32)
    sample_count = len(signal) + len(responses) - 1
    fft_size = fft.next_fast_len(sample_count, real=True)
    spectra = fft.rfft(signal, fft_size)[:, None] * fft.rfft(responses, fft_size, axis=0)
    return np.ascontiguousarray(fft.irfft(spectra, fft_size, axis=0)[:sample_count], np.float32)


def _add_padded(first: Samples, second: Samples) -> Samples:
    total = np.zeros((max(len(first), len(second)), second.shape[1]), np.float32)
    total[: len(first)] = first
    total[: len(second)] += second
    return total
