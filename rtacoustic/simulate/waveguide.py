"""Shallow-water propagation in a Pekeris waveguide. The surface is at z = 0; z is up."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from rtacoustic.errors import InputError
from rtacoustic.simulate.modes import NormalModes, Phasors, WaveguideParameters, sum_modes
from rtacoustic.simulate.propagation import FreeField, Samples, interpolate_path
from rtacoustic.simulate.shaping import Signal

_MAX_PHASE_ERROR_RAD = 0.03  # of the steepest mode, interpolated between solved frequencies
_MAX_MODE_COUNT = 5000
_PRE_ARRIVAL_PADDING_S = 0.05  # for the pre-ringing of the band-limited mode sum
_HOP_LIMITS_S = (0.02, 0.25)  # limits on the response update interval for a moving source


@dataclass(frozen=True)
class Waveguide:
    """Normal-mode propagation with trapped modes only; valid beyond a few water depths."""

    site: WaveguideParameters

    def propagate_sound(
        self, sound: ArrayLike, rate_hz: float, source_m: ArrayLike, sensors_m: ArrayLike
    ) -> Samples:
        """See `PropagationModel.propagate_sound`. Includes a moving source's Doppler shift."""
        signal, sensors = np.asarray(sound, float), np.asarray(sensors_m, float)
        waypoints_m = np.atleast_2d(np.asarray(source_m, float))
        self._validate_geometry(waypoints_m, sensors, rate_hz)
        # The free-field signal has the delay and the Doppler shift; the modes add dispersion.
        direct = FreeField(self.site.sound_speed_mps).propagate_sound(
            signal, rate_hz, waypoints_m, sensors
        )
        distances_m = np.linalg.norm(waypoints_m[:, None] - sensors, axis=-1)
        max_distance_m = float(distances_m.max())
        lead_samples = round(_PRE_ARRIVAL_PADDING_S * rate_hz)
        tail_samples = round(self._compute_delay_spread_s(max_distance_m) * rate_hz) + lead_samples
        hop_samples = self._compute_hop_samples(waypoints_m, len(signal), rate_hz)
        fft_size = fft.next_fast_len(
            (2 * hop_samples or len(direct)) + lead_samples + tail_samples, real=True
        )
        transfer_function = _RelativeTransferFunction(self.site, rate_hz, fft_size, max_distance_m)
        received = np.zeros((len(direct) + 2 * hop_samples + fft_size, len(sensors)), np.float32)
        for channel, sensor_m in enumerate(sensors):
            travel_samples = distances_m[:, channel] * rate_hz / self.site.sound_speed_mps
            arrival_indices = np.linspace(0, len(signal), len(waypoints_m)) + travel_samples
            padded = np.pad(direct[:, channel], (lead_samples + hop_samples, 2 * hop_samples))
            for start, segment in _split_into_segments(padded, lead_samples, hop_samples):
                time_fraction = np.interp(
                    start, arrival_indices, np.linspace(0, 1, len(waypoints_m))
                )
                spectrum = fft.rfft(segment, fft_size) * transfer_function(
                    interpolate_path(waypoints_m, time_fraction), sensor_m
                )
                received[start : start + fft_size, channel] += fft.irfft(spectrum, fft_size)
        return received[lead_samples + hop_samples :][: len(direct) + tail_samples]

    def _compute_delay_spread_s(self, range_m: float) -> float:
        """Return the steepest trapped path's delay after the direct path, with a margin."""
        water_speed_mps, bottom_speed_mps = self.site.sound_speed_mps, self.site.bottom_speed_mps
        return (
            1.1
            * (range_m * (bottom_speed_mps / water_speed_mps - 1) + self.site.depth_m)
            / water_speed_mps
        )

    def _compute_hop_samples(self, waypoints_m: Signal, sample_count: int, rate_hz: float) -> int:
        """Return the samples in which the source moves half the shortest wavelength; 0 at rest."""
        path_length_m = float(np.linalg.norm(np.diff(waypoints_m, axis=0), axis=1).sum())
        if not path_length_m:
            return 0
        hop_s = sample_count / rate_hz * (self.site.sound_speed_mps / rate_hz) / path_length_m
        return round(float(np.clip(hop_s, *_HOP_LIMITS_S)) * rate_hz)

    def _validate_geometry(self, waypoints_m: Signal, sensors: Signal, rate_hz: float) -> None:
        depth_m, water_speed_mps, bottom_speed_mps, *_ = self.site
        if bottom_speed_mps <= water_speed_mps:
            raise InputError(
                f"a bottom of {bottom_speed_mps:g} m/s traps no sound in water of "
                f"{water_speed_mps:g} m/s; raise waveguide.bottom_speed_mps"
            )
        checks = (("a sensor", "array.positions_m", sensors), ("a source", "its z_m", waypoints_m))
        for subject, setting, points_m in checks:
            for z_m in points_m[:, 2]:
                if not -depth_m <= z_m < 0:
                    raise InputError(
                        f"{subject} is at z = {z_m:g} m, outside the water; "
                        f"give {setting} a z between -{depth_m:g} and 0"
                    )
        mode_count = rate_hz * depth_m * math.sqrt(water_speed_mps**-2 - bottom_speed_mps**-2)
        if mode_count > _MAX_MODE_COUNT:
            raise InputError(
                f"{depth_m:g} m of water has {mode_count:.0f} modes at {rate_hz:g} Hz, too many "
                f"to sum; lower sample_rate under {rate_hz * _MAX_MODE_COUNT / mode_count:.0f}"
            )


def _split_into_segments(
    padded: Samples, lead_samples: int, hop_samples: int
) -> list[tuple[int, Samples]]:
    """Split a signal for overlap-add; return (start index, segment) pairs.

    Each segment is `lead_samples` zeros followed by two hops under a triangular window.
    """
    if not hop_samples:
        return [(0, padded)]
    window = np.pad(np.bartlett(2 * hop_samples + 1)[:-1].astype(np.float32), (lead_samples, 0))
    starts = range(0, len(padded) - len(window), hop_samples)
    segments = ((start, padded[start : start + len(window)] * window) for start in starts)
    return [(start, segment) for start, segment in segments if segment.any()]


class _RelativeTransferFunction:
    """The waveguide's transfer function divided by the free field's, on real-FFT bins."""

    def __init__(
        self, site: WaveguideParameters, rate_hz: float, fft_size: int, max_distance_m: float
    ) -> None:
        bin_hz, self._bin_count = rate_hz / fft_size, fft_size // 2 + 1
        # A mode's phase lag varies about as 1 / f, so its curvature allows a node spacing that
        # grows as √f.
        max_lag_s = max_distance_m * (1 / site.sound_speed_mps - 1 / site.bottom_speed_mps)
        sqrt_bin_step = math.sqrt(_MAX_PHASE_ERROR_RAD / (2 * np.pi * max_lag_s * bin_hz))
        sqrt_bins = np.arange(1, math.sqrt(self._bin_count), sqrt_bin_step)
        self._node_bins = np.unique(np.append(sqrt_bins**2, self._bin_count).astype(np.int64))
        self._modes = NormalModes(site, self._node_bins.astype(np.float64) * bin_hz)

    def __call__(self, source_m: Signal, sensor_m: Signal) -> Phasors:
        modes, distance_m = self._modes, math.dist(source_m, sensor_m)
        range_m = max(math.dist(source_m[:2], sensor_m[:2]), 1.0)
        amplitudes = modes.compute_amplitudes(range_m, -source_m[2], -sensor_m[2]) * distance_m
        # The free-field delay uses the slant distance; the modal delay uses the horizontal range.
        slant_phase = modes.water_wavenumbers * (distance_m - range_m)
        pressure = np.zeros(self._bin_count, np.complex128)
        phases = slant_phase - modes.relative_phase_per_m * range_m - np.pi / 4
        sum_modes(self._node_bins, modes.mode_counts, amplitudes, phases, pressure)
        return pressure
