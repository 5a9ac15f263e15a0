"""Suppression of interference with a known spatial covariance: electrical noise, or ego-noise.

A binary time-frequency mask marks the bins that the interference explains. Their phases are then
randomised on each channel, so that every later step treats them as sensor noise. Zero weights would
not do that, because the detection statistics are normalised by the weights.
"""

import numpy as np
from numpy.typing import NDArray

from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.frames import make_hann_window
from rtacoustic.dsp.jit import Complexes, Floats, kernel
from rtacoustic.dsp.lanes import LANES, splat
from rtacoustic.dsp.phasors import (
    abs_squared,
    conj,
    get,
    get_phasors,
    make_phasors,
    put,
    real,
    unit_phasor,
)
from rtacoustic.locate.frontend.stft import EPSILON, StftFraming, to_lane_blocks
from rtacoustic.locate.parameters import INTERFERENCE

type Covariances = NDArray[np.complex128]  # (bins, sensors, sensors)


def compute_spatial_covariances(samples: Floats, framing: StftFraming) -> Covariances:
    """Return the mean of x xᴴ over the frames of `samples` (sensors, n), as recorded."""
    frames = np.lib.stride_tricks.sliding_window_view(samples, 2 * framing.hop, axis=1)
    frames = frames[:, :: framing.hop]
    frames = (frames - frames.mean(axis=2, keepdims=True)) * make_hann_window(2 * framing.hop)
    band = slice(framing.first_bin, framing.first_bin + framing.band_mask.size)
    spectra = np.fft.rfft(frames, framing.n_fft)[..., band].transpose(2, 0, 1).astype(complex)
    return np.asarray(spectra @ spectra.conj().mT / spectra.shape[2])


class InterferenceSuppressor:
    """Decorrelates the STFT bins that one interferer explains.

    With x a bin's snapshot and R the interferer's covariance, the bin is masked if its Mahalanobis
    distance xᴴR⁻¹x is ordinary for R. Up to `max_level_ratio` times the interferer's power, it is
    also masked if xᴴR⁻¹x / xᴴx is too low for sound from other directions to dominate it.
    """

    def __init__(self, framing: StftFraming, geometry: Geometry, max_level_ratio: float) -> None:
        frequencies_hz = framing.frequencies_hz.ravel()
        self._max_level_ratio = max_level_ratio
        self._diffuse_coherence = geometry.compute_diffuse_coherence(frequencies_hz)
        # What the STFT applies to each channel for its polarity and delay.
        delays_s = geometry.channel_delays_s - geometry.channel_delays_s.mean()
        corrections = geometry.polarities * np.exp(2j * np.pi * np.outer(frequencies_hz, delays_s))
        self._corrections = corrections[:, :, None] * corrections[:, None].conj()
        shape = len(framing.band_mask), framing.frame_count, geometry.sensor_count, LANES
        self._phase_cycles = np.zeros(shape, np.float32)
        self._rng = np.random.default_rng(0)
        self._model: tuple[Complexes, Floats] | None = None
        # Compile the kernel before audio arrives.
        self.set_covariances(np.zeros(self._corrections.shape, complex))
        self.suppress_interference(np.zeros(shape, np.complex64))
        self.set_covariances(None)

    def set_covariances(self, covariances: Covariances | None) -> None:
        """Set the interferer from `compute_spatial_covariances`; None disables suppression."""
        if covariances is None:
            self._model = None
            return
        sensor_count = covariances.shape[1]
        powers = np.einsum("fmm->f", covariances).real + EPSILON
        normalized = covariances * self._corrections / powers[:, None, None]
        inverses = np.linalg.inv(
            normalized + INTERFERENCE.diagonal_loading / sensor_count * np.eye(sensor_count)
        )
        own_ratios = np.einsum("fmn,fnm->f", inverses, normalized).real
        diffuse_ratios = (
            np.einsum("fmn,fnm->f", inverses, self._diffuse_coherence).real / sensor_count
        )
        is_directional = diffuse_ratios > INTERFERENCE.min_contrast * own_ratios
        thresholds = np.column_stack(
            [
                INTERFERENCE.max_distance * sensor_count * powers,
                INTERFERENCE.max_other_fraction * diffuse_ratios * is_directional,
                self._max_level_ratio * powers,
            ]
        )
        self._model = (
            to_lane_blocks(inverses.real) + 1j * to_lane_blocks(inverses.imag),
            to_lane_blocks(thresholds),
        )

    def begin_window(self, *, is_contiguous: bool) -> None:
        """Draw the next window's phases, from a sequence that restarts at a discontinuity."""
        if not is_contiguous:
            self._rng = np.random.default_rng(0)
        if self._model is not None:
            self._rng.random(dtype=np.float32, out=self._phase_cycles)

    def suppress_interference(self, coefficients: Complexes) -> None:
        """Edit the unweighted `coefficients` (blocks, frames, sensors, LANES) in place."""
        if self._model is not None:
            _randomize_masked_phases(coefficients, *self._model, self._phase_cycles)


@kernel
def _randomize_masked_phases(
    coefficients: Complexes, inverses: Complexes, thresholds: Floats, phase_cycles: Floats
) -> None:
    """Rotate the masked bins of `coefficients` by `phase_cycles`, which has the same shape.

    `inverses` (blocks, sensors, sensors, LANES) is R⁻¹ for R of unit trace. `thresholds` (blocks,
    3, LANES) holds the upper limits of xᴴR⁻¹x, xᴴR⁻¹x / xᴴx and xᴴx.
    """
    block_count, frame_count, sensor_count, _ = coefficients.shape
    for b in range(block_count):
        for t in range(frame_count):
            distance = power = splat(0)
            for m in range(sensor_count):
                product = make_phasors(0, 0)
                for n in range(sensor_count):
                    product += get_phasors(inverses, b, m, n) * get_phasors(coefficients, b, t, n)
                distance += real(conj(get_phasors(coefficients, b, t, m)) * product)
                power += abs_squared(get_phasors(coefficients, b, t, m))
            is_masked = max(
                distance < get(thresholds, b, 0),
                (distance < get(thresholds, b, 1) * power) * (power < get(thresholds, b, 2)),
            )
            for m in range(sensor_count):
                rotation = unit_phasor(get(phase_cycles, b, t, m) * is_masked)
                put(get_phasors(coefficients, b, t, m) * rotation, coefficients, b, t, m)
