"""The propagation model protocol, and free-field propagation."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft

from rtacoustic.array.angles import spherical_to_cartesian as spherical_to_cartesian
from rtacoustic.errors import InputError
from rtacoustic.simulate.shaping import Signal

Samples = NDArray[np.float32]

_OVERSAMPLING = 8
_GUARD_SAMPLES = 256  # zero padding against circular wrap-around in the FFT
_MIN_DISTANCE_M = 0.01


class PropagationModel(Protocol):
    """An acoustic channel from a source to sensors: a free field, a room or a waveguide."""

    def propagate_sound(
        self, sound: ArrayLike, rate_hz: float, source_m: ArrayLike, sensors_m: ArrayLike
    ) -> Samples:
        """Return the signals at `sensors_m` (sensors, 3), with shape (samples, sensors).

        `sound` (samples,) is the pressure 1 m from the source. `source_m` is one position (3,), or
        waypoints (n, 3) equally spaced in time over the sound's duration. Sample 0 is the start of
        emission; the result extends to the last arrival.
        """


def interpolate_path(source_m: ArrayLike, time_fraction: ArrayLike) -> Signal:
    """Return the positions (..., 3) on the path `source_m` at each `time_fraction` (0 to 1)."""
    waypoints_m = np.atleast_2d(np.asarray(source_m, float))
    waypoint_fractions = np.linspace(0, 1, len(waypoints_m))
    return np.stack(
        [np.interp(np.asarray(time_fraction), waypoint_fractions, axis) for axis in waypoints_m.T],
        axis=-1,
    )


@dataclass(frozen=True)
class FreeField:
    """Anechoic propagation: a fractional-sample delay and spherical spreading."""

    sound_speed_mps: float = 343.0

    def propagate_sound(
        self, sound: ArrayLike, rate_hz: float, source_m: ArrayLike, sensors_m: ArrayLike
    ) -> Samples:
        """See `PropagationModel.propagate_sound`. Includes a moving source's Doppler shift."""
        signal = np.asarray(sound, float)
        waypoints_m = np.atleast_2d(np.asarray(source_m, float))
        sensors = np.asarray(sensors_m, float)
        distances_m = np.linalg.norm(waypoints_m[:, None] - sensors, axis=-1)
        samples_per_m = rate_hz / self.sound_speed_mps
        sample_count = len(signal) + int(np.ceil(distances_m.max() * samples_per_m))
        if len(waypoints_m) > 1:
            channels = _render_moving_source(
                signal, waypoints_m, sensors, samples_per_m, sample_count
            )
            return np.stack(channels, axis=1, dtype=np.float32)
        spreading_distances_m = np.maximum(distances_m, _MIN_DISTANCE_M, dtype=np.float32)
        return np.asarray(
            apply_fractional_delays(signal[:, None], distances_m[0] * samples_per_m, sample_count)
            / spreading_distances_m
        )


def apply_fractional_delays(
    samples: NDArray[np.floating], delays_samples: Signal, sample_count: int
) -> Samples:
    """Delay each channel of `samples` (n, channels or 1) by a linear phase shift.

    `delays_samples` is (channels,); the result is (sample_count, channels).
    """
    fft_size = fft.next_fast_len(
        sample_count + int(np.abs(delays_samples).max()) + _GUARD_SAMPLES, real=True
    )
    spectra = np.broadcast_to(
        fft.rfft(samples.T, fft_size), (len(delays_samples), fft_size // 2 + 1)
    )
    phase_per_sample = -2j * np.pi * fft.rfftfreq(fft_size)
    channels = [
        fft.irfft(spectrum * np.exp(phase_per_sample * delay_samples), fft_size)[:sample_count]
        for spectrum, delay_samples in zip(spectra, delays_samples, strict=True)
    ]
    return np.stack(channels, axis=1, dtype=np.float32)


def _render_moving_source(
    signal: Signal, waypoints_m: Signal, sensors: Signal, samples_per_m: float, sample_count: int
) -> list[Signal]:
    """Resample `signal` at each sensor's retarded time; return one signal per sensor."""
    fft_size = fft.next_fast_len(len(signal) + _GUARD_SAMPLES, real=True)
    oversampled = fft.irfft(fft.rfft(signal, fft_size), fft_size * _OVERSAMPLING) * _OVERSAMPLING
    emission_indices = np.arange(len(signal) + 1.0)
    positions_m = interpolate_path(waypoints_m, emission_indices / len(signal))
    output_indices = np.arange(sample_count)
    channels = []
    for sensor_m in sensors:
        distance_m = np.maximum(np.linalg.norm(positions_m - sensor_m, axis=1), _MIN_DISTANCE_M)
        arrival_indices = emission_indices + distance_m * samples_per_m
        if np.any(np.diff(arrival_indices) <= 0):
            raise InputError("a source moves faster than sound; shorten path_m or raise seconds")
        received = _interpolate_cubic(
            oversampled,
            np.interp(output_indices, arrival_indices, emission_indices) * _OVERSAMPLING,
        )
        channels.append(
            received * np.interp(output_indices, arrival_indices, 1 / distance_m, left=0, right=0)
        )
    return channels


def _interpolate_cubic(signal: Signal, fractional_index: Signal) -> Signal:
    """Cubic Lagrange interpolation; the error is below -65 dB at `_OVERSAMPLING`."""
    index = fractional_index.astype(np.int64)
    x = fractional_index - index
    return np.asarray(
        (x - 1) * (x - 2) * (signal[index] * (x + 1) / 2 - signal[index - 1] * x / 6)
        + x * (x + 1) * (signal[index + 2] * (x - 1) / 6 - signal[index + 1] * (x - 2) / 2)
    )
