"""The A and C frequency weightings and the F (fast) time weighting of IEC 61672-1."""

import math
from typing import NamedTuple

import numpy as np

from rtacoustic.config.acoustics import Medium
from rtacoustic.dsp.jit import Doubles, Floats, Ints, kernel

# Class 2 has a lower acceptance limit at every frequency up to 8 kHz.
MIN_WEIGHTING_RATE_HZ = 16_000
FAST_TIME_CONSTANT_S = 0.125
# The analogue poles. C has the first and the last, each twice; A adds the other two.
_POLES_HZ = (20.598997, 107.65265, 737.86223, 12194.217)
_NORMALIZATION_HZ, _MAX_FIT_HZ = 1000.0, 20_000.0
_HISTORY_LENGTH, _RECURSION_COUNT = 5, 7  # the state: the last inputs, then the filters' outputs
_CHUNK_LENGTH = 512
# These impulses keep the recursions out of slow subnormal arithmetic in digital silence.
_DITHER, _DITHER_INTERVAL = 1e-25, 32
_NO_INDICES = np.empty(0, np.int64)


def supports_weighting(medium: Medium, rate_hz: int) -> bool:
    """Return True for airborne sound with enough bandwidth for the weightings."""
    return medium.kind == "air" and rate_hz >= MIN_WEIGHTING_RATE_HZ


class WeightedPowers(NamedTuple):
    """Squared weighted samples of one segment. Each array has one row per channel."""

    a_sums: Doubles
    c_sums: Doubles
    fast_maxima: Doubles  # of the A- and F-weighted mean square
    fast_samples: Doubles  # (channels, indices): that mean square at the requested samples


class WeightingFilter:
    """Streaming A, C and F weighting.

    The high-pass poles use the bilinear transform. That would put a zero at Nyquist for the
    low-pass pair (-1.2 dB at 10 kHz, at 48 kHz), so they use the matched Z-transform, with a
    symmetric 5-tap numerator fitted to the analogue magnitude by least squares.
    """

    def __init__(self, rate_hz: int, channel_count: int) -> None:
        warped = np.pi * np.array(_POLES_HZ[:3]) / rate_hz
        low_pass_pole = math.exp(-2 * math.pi * _POLES_HZ[3] / rate_hz)
        fast_pole = math.exp(-1 / (FAST_TIME_CONSTANT_S * rate_hz))
        self._poles = np.array([*(1 - warped) / (1 + warped), low_pass_pole, fast_pole])

        fit_hz = np.append(np.linspace(0, min(_MAX_FIT_HZ, 0.45 * rate_hz), 64), _NORMALIZATION_HZ)
        angles = 2 * np.pi * fit_hz / rate_hz
        delays = np.exp(-1j * angles)
        basis = np.cos(np.outer(angles, range(3))) * (1, 2, 2)
        basis /= np.abs(1 - low_pass_pole * delays)[:, None] ** 2
        inverse_target = 1 + (fit_hz / _POLES_HZ[3]) ** 2
        self._taps = np.linalg.lstsq(basis * inverse_target[:, None], np.ones(len(fit_hz)))[0]

        high_pass_gains = np.abs((1 - delays[-1]) / (1 - self._poles[:3] * delays[-1]))
        self._c_scale = float(basis[-1] @ self._taps * high_pass_gains[0] ** 2) ** -2
        self._a_scale = self._c_scale / float(high_pass_gains[1:].prod()) ** 2
        self._channel_count = channel_count
        self.reset_state()

    def reset_state(self) -> None:
        self._states: Doubles | None = None

    def process_segment(
        self, samples: Floats, sample_indices: Ints = _NO_INDICES
    ) -> WeightedPowers:
        """Filter `samples`, (channels, samples); `sample_indices` are ascending columns of it."""
        if self._states is None:
            self._states = np.zeros((self._channel_count, _HISTORY_LENGTH + _RECURSION_COUNT))
            self._states[:, :_HISTORY_LENGTH] = samples[:, :1]  # so that DC is not a step
        results = np.empty((self._channel_count, 3 + len(sample_indices)))
        for row, state, result in zip(samples, self._states, results, strict=True):
            _apply_weightings(row, sample_indices, self._poles, self._taps, state, result)
        fast_powers = results[:, 2:] * (self._a_scale * (1 - self._poles[4]))
        return WeightedPowers(
            results[:, 0] * self._a_scale,
            results[:, 1] * self._c_scale,
            fast_powers[:, 0],
            fast_powers[:, 1:],
        )


@kernel
def _apply_weightings(
    samples: Floats,
    sample_indices: Ints,
    poles: Doubles,
    taps: Doubles,
    state: Doubles,
    result: Doubles,
) -> None:
    """Fill `result` with the unscaled fields of `WeightedPowers` for one channel."""
    pole_1, pole_2, pole_3, pole_4, fast_pole = poles
    low_1, low_2, high_1, c, high_2, a, fast = state[_HISTORY_LENGTH:]
    inputs, numerators = np.empty(_HISTORY_LENGTH + _CHUNK_LENGTH), np.empty(_CHUNK_LENGTH)
    a_sum = c_sum = fast_maximum = 0.0
    start = index = 0
    while start < len(samples):
        stop = sample_indices[index] + 1 if index < len(sample_indices) else len(samples)
        count = min(stop - start, _CHUNK_LENGTH)
        _compute_numerators(samples[start : start + count], taps, state, inputs, numerators)
        for k in range(count):
            low_1 = pole_4 * low_1 + numerators[k]
            low_2 = pole_4 * low_2 + low_1
            next_high_1 = pole_1 * high_1 + low_2
            next_c = pole_1 * c + (next_high_1 - high_1)
            next_high_2 = pole_2 * high_2 + (next_c - c)
            a = pole_3 * a + (next_high_2 - high_2)
            high_1, c, high_2 = next_high_1, next_c, next_high_2
            fast = fast_pole * fast + a * a
            a_sum += a * a
            c_sum += c * c
            fast_maximum = fast if fast > fast_maximum else fast_maximum
        start += count
        if start == stop and index < len(sample_indices):
            result[3 + index] = fast
            index += 1
    result[0], result[1], result[2] = a_sum, c_sum, fast_maximum
    for k, value in enumerate((low_1, low_2, high_1, c, high_2, a, fast)):
        state[_HISTORY_LENGTH + k] = value


@kernel
def _compute_numerators(
    samples: Floats, taps: Doubles, history: Doubles, inputs: Doubles, numerators: Doubles
) -> None:
    """Apply the fitted numerator and the first high-pass zero, which removes DC exactly."""
    centre_tap, inner_tap, outer_tap = taps
    for k in range(_HISTORY_LENGTH):
        inputs[k] = history[k]
    for k in range(len(samples)):
        inputs[_HISTORY_LENGTH + k] = samples[k]
    for k in range(len(samples)):
        numerators[k] = (
            outer_tap * (inputs[k + 5] - inputs[k])
            + (inner_tap - outer_tap) * (inputs[k + 4] - inputs[k + 1])
            + (centre_tap - inner_tap) * (inputs[k + 3] - inputs[k + 2])
        )
    for k in range(0, len(samples), _DITHER_INTERVAL):
        numerators[k] += _DITHER
    for k in range(_HISTORY_LENGTH):
        history[k] = inputs[len(samples) + k]
