"""Trapped normal modes of a Pekeris waveguide: isovelocity water over a lossy fluid bottom."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtacoustic.dsp.jit import Doubles, Ints, kernel

Phasors = NDArray[np.complex128]

_NEPERS_PER_DB = np.log(10) / 20
_MAX_NEWTON_ITERATIONS = 12


class WaveguideParameters(NamedTuple):
    """Environmental parameters of a Pekeris waveguide."""

    depth_m: float
    sound_speed_mps: float
    bottom_speed_mps: float  # greater than sound_speed_mps
    bottom_density_ratio: float  # bottom / water
    bottom_loss_db: float  # per wavelength travelled in the bottom


class NormalModes:
    """All trapped modes at each of `frequencies_hz`. Arrays are (frequencies, modes).

    Each `k_*` is a wavenumber in rad/m.
    """

    def __init__(self, site: WaveguideParameters, frequencies_hz: Doubles) -> None:
        depth_m, density_ratio = site.depth_m, site.bottom_density_ratio
        self.water_wavenumbers = k_water = (
            2 * np.pi * frequencies_hz[:, None] / site.sound_speed_mps
        )
        k_bottom = 2 * np.pi * frequencies_hz[:, None] / site.bottom_speed_mps
        k_bottom_lossy = k_bottom * (1 - 1j * site.bottom_loss_db * _NEPERS_PER_DB / (2 * np.pi))
        k_cutoff = np.sqrt(k_water**2 - k_bottom_lossy**2)  # k_vertical at cut-off
        cutoff_half_cycles = np.sqrt(k_water**2 - k_bottom**2) * depth_m / np.pi
        mode_orders = np.arange(1, cutoff_half_cycles.max() + 1.5)
        self._trapped = trapped = cutoff_half_cycles > mode_orders - 0.5
        self.mode_counts: Ints = trapped.sum(axis=1)
        rows, columns = np.nonzero(trapped)
        angles = _solve_characteristic_equation(
            k_cutoff[rows, 0] * depth_m, mode_orders[columns], density_ratio
        )
        k_vertical = k_cutoff[rows, 0] * np.sin(angles)
        k_horizontal = np.sqrt(k_water[rows, 0] ** 2 - k_vertical**2)
        bottom_decay = k_cutoff[rows, 0] * np.cos(angles)  # per metre of depth
        water_integral = depth_m / 2 - np.sin(2 * k_vertical * depth_m) / (4 * k_vertical)
        bottom_integral = np.sin(k_vertical * depth_m) ** 2 / (2 * bottom_decay * density_ratio)
        self._normalization = 1 / ((water_integral + bottom_integral) * np.sqrt(k_horizontal))
        self._attenuation_per_m = np.abs(k_horizontal.imag)
        # Phase relative to the direct path, in rad/m. An untrapped mode has its cut-off value.
        self.relative_phase_per_m: Doubles = np.repeat(k_bottom - k_water, len(mode_orders), axis=1)
        self.relative_phase_per_m[trapped] = k_horizontal.real - k_water[rows, 0]
        self._compute_mode_shapes = lru_cache(maxsize=64)(
            lambda depth_m: np.sin(k_vertical * depth_m)
        )

    def compute_amplitudes(
        self, range_m: float, source_depth_m: float, sensor_depth_m: float
    ) -> Phasors:
        """Return each mode's complex pressure, for unit pressure at 1 m from the source.

        The propagation phase (`relative_phase_per_m`) is not included.
        """
        range_factors = np.sqrt(2 * np.pi / range_m) * np.exp(-self._attenuation_per_m * range_m)
        shape_products = self._compute_mode_shapes(source_depth_m) * self._compute_mode_shapes(
            sensor_depth_m
        )
        amplitudes = np.zeros(self._trapped.shape, np.complex128)
        amplitudes[self._trapped] = shape_products * self._normalization * range_factors
        return amplitudes


def _solve_characteristic_equation(
    cutoff_phases: Phasors, mode_orders: Doubles, density_ratio: float
) -> Phasors:
    """Solve for each mode's angle θ by Newton's method.

    The equation is cutoff_phase · sin θ + atan(density_ratio · tan θ) = mode_order · π.
    """
    angles: Phasors = np.arcsin((mode_orders - 0.5) * np.pi / cutoff_phases)  # just below the root
    unconverged = np.arange(len(angles))
    for _ in range(_MAX_NEWTON_ITERATIONS):
        sine, cosine, cutoff_phase = (
            np.sin(angles[unconverged]),
            np.cos(angles[unconverged]),
            cutoff_phases[unconverged],
        )
        residual = (
            cutoff_phase * sine
            - np.arctan(cosine / (density_ratio * sine))
            - (mode_orders[unconverged] - 0.5) * np.pi
        )
        angles[unconverged] -= residual / (
            cutoff_phase * cosine + density_ratio / (cosine**2 + (density_ratio * sine) ** 2)
        )
        unconverged = unconverged[np.abs(residual) > 1e-3]  # the step has squared this residual
    return angles


@kernel
def sum_modes(
    node_bins: Ints, mode_counts: Ints, amplitudes: Phasors, phases: Doubles, pressure: Phasors
) -> None:
    """Add the modal sum to `pressure` (bins,), in place.

    `amplitudes` and `phases` (radians) are (nodes, modes), given at `node_bins` and interpolated
    linearly between them. `mode_counts` (nodes,) is the number of trapped modes.
    """
    for node in range(len(node_bins) - 1):
        bins = pressure[node_bins[node] : node_bins[node + 1]]
        for mode in range(mode_counts[node + 1]):
            amplitude, phase = amplitudes[node, mode], phases[node, mode]
            amplitude_step = (amplitudes[node + 1, mode] - amplitude) / len(bins)
            phase_step = (phases[node + 1, mode] - phase) / len(bins)
            phasor = complex(np.cos(phase), np.sin(phase))
            rotation = complex(np.cos(phase_step), np.sin(phase_step))
            for k in range(len(bins)):
                bins[k] += (amplitude + k * amplitude_step) * phasor
                phasor *= rotation
