"""Hybrid millidecade bands (Martin et al. 2021, JASA Express Letters 1, with its erratum)."""

import math
from typing import NamedTuple

import numpy as np

from rtacoustic.dsp.jit import Doubles

_FIRST_LINEAR_HZ = 2  # removing a frame's mean biases the 0 and 1 Hz bins
_LAST_LINEAR_HZ = 434
_FIRST_MILLIDECADE = 2638  # its lower edge is 10^2.638 = 434.51 Hz


class Bands(NamedTuple):
    centres_hz: Doubles
    edges_hz: Doubles  # one more than the centres


def compute_millidecade_bands(rate_hz: int) -> Bands:
    """Return 1 Hz bands up to 434 Hz, then millidecades up to the last wholly below Nyquist."""
    linear_hz = np.arange(_FIRST_LINEAR_HZ, _LAST_LINEAR_HZ + 1.0)
    indices = np.arange(_FIRST_MILLIDECADE, math.floor(1000 * math.log10(rate_hz / 2) + 1e-9) + 1)
    return Bands(
        np.append(linear_hz, 10 ** ((indices[:-1] + 0.5) / 1000)),
        np.append(linear_hz - 0.5, 10 ** (indices / 1000)),
    )


class BandIntegrator:
    """Integrates a piecewise-constant density over wider bands, which lie within its range."""

    def __init__(self, source_edges_hz: Doubles, target_edges_hz: Doubles) -> None:
        edges_hz = np.union1d(source_edges_hz, target_edges_hz)
        edges_hz = edges_hz[(edges_hz >= target_edges_hz[0]) & (edges_hz <= target_edges_hz[-1])]
        self._widths_hz = np.diff(edges_hz)
        self._source_indices = np.searchsorted(source_edges_hz, edges_hz[:-1], "right") - 1
        self._band_starts = np.searchsorted(edges_hz, target_edges_hz[:-1])

    def integrate_density(self, density: Doubles) -> Doubles:
        """Return the power in each target band; frequency is the last axis."""
        powers = density[..., self._source_indices] * self._widths_hz
        return np.add.reduceat(powers, self._band_starts, axis=-1)
