"""Detection of electrical noise that all channels share, such as USB and power supply whine.

It couples without delay, so its coherency has no imaginary part (Nolte et al. 2004). Sound from
exactly broadside has none either, and differs only if its spectrum changes, as a drone's does.
"""

import numpy as np
from numpy.typing import NDArray

from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.locate.frontend.interference import (
    Covariances,
    InterferenceSuppressor,
    compute_spatial_covariances,
)
from rtacoustic.locate.frontend.stft import EPSILON, StftFraming
from rtacoustic.locate.parameters import COMMON_MODE


class CommonModeTracker:
    """Estimates the spectrum of stationary common-mode noise, and keeps `suppressor` set to it."""

    def __init__(self, framing: StftFraming, geometry: Geometry) -> None:
        self.suppressor = InterferenceSuppressor(framing, geometry, COMMON_MODE.max_level_ratio)
        self._framing, self._pairs = framing, geometry.pairs
        self._sensor_count = geometry.sensor_count
        diffuse_coherence = geometry.compute_diffuse_coherence(framing.frequencies_hz.ravel())
        self._diffuse_coherence = diffuse_coherence[:, *self._pairs.T].mean(axis=1).clip(0, 0.999)
        self._min_coherence = COMMON_MODE.min_line_array_coherence * (geometry.shape == "line")
        self.reset_estimate()

    def reset_estimate(self) -> None:
        # Moving averages, (2, bins): each channel's power, and each pair's real cross-spectrum.
        self._spectra: Doubles | None = None
        self._stationarity_score = self._missed_window_count = 0
        self._update_count = 1
        self.suppressor.set_covariances(None)

    @property
    def has_estimate(self) -> bool:
        return self._spectra is not None

    @property
    def is_suppressing(self) -> bool:
        return self.has_estimate and self._stationarity_score >= 0

    def update_estimate(self, samples: Floats) -> None:
        """Update the estimate if the window `samples` (sensors, n) has a common-mode component."""
        covariances = compute_spatial_covariances(samples, self._framing)
        powers = np.einsum("fmm->fm", covariances).real + EPSILON
        first, second = self._pairs.T
        cross_spectra = covariances[:, first, second]
        coherencies = cross_spectra / np.sqrt(powers[:, first] * powers[:, second])
        coherences = coherencies.real.mean(axis=1)
        # Mean squared z-score of the imaginary parts: 1 without any delay.
        imaginary_z2 = np.mean(
            2
            * self._framing.frame_count
            * coherencies.imag**2
            / (1 - coherencies.real**2 + COMMON_MODE.min_incoherence),
            axis=1,
        )
        weights = self._compute_excess(coherences) ** 2 / (1.05 - coherences)
        weights *= self._framing.band_mask.ravel()
        if (
            weights.sum() < COMMON_MODE.min_total_weight
            or weights @ imaginary_z2 > COMMON_MODE.max_imaginary_z2 * weights.sum()
            or weights @ coherences < self._min_coherence * weights.sum()
        ):
            self._missed_window_count += 1
            if self._missed_window_count > (
                COMMON_MODE.timeout_windows if self.is_suppressing else -COMMON_MODE.min_score
            ):
                self.reset_estimate()
            return
        self._missed_window_count = 0
        spectra = np.array([powers.mean(axis=1), cross_spectra.real.mean(axis=1)])
        self._update_spectra(spectra, weights, imaginary_z2 < 2 * COMMON_MODE.max_imaginary_z2)

    def _compute_excess(self, coherences: Doubles) -> Doubles:
        """Rescale real `coherences` so that a diffuse field gives 0 and the common mode 1."""
        diffuse = self._diffuse_coherence
        return np.asarray(np.maximum(coherences - diffuse, 0) / (1 - diffuse))

    def _update_spectra(
        self, spectra: Doubles, weights: Doubles, is_common: NDArray[np.bool_]
    ) -> None:
        """Average `spectra` in the bins that are `is_common`, and score their stationarity."""
        if self._spectra is None:
            self._spectra = spectra * [np.ones_like(weights), is_common]
        else:
            (powers, common_powers), (mean_powers, mean_common_powers) = spectra, self._spectra
            power_ratios = powers / mean_powers
            # Sound from another direction raises the power that is not common, in this window or
            # in those averaged so far.
            floors = COMMON_MODE.min_incoherence * mean_powers
            differential_ratios = (powers - common_powers + floors) / (
                mean_powers - mean_common_powers + floors
            )
            max_ratio = COMMON_MODE.max_differential_ratio
            is_common &= differential_ratios < max_ratio * np.maximum(power_ratios, 1)
            is_cleaner = is_common & (differential_ratios < np.minimum(power_ratios, 1) / max_ratio)
            has_changed = is_common & ~is_cleaner & self._detect_changes(power_ratios, mean_powers)
            is_changing = weights @ has_changed > COMMON_MODE.max_changed_fraction * weights.sum()
            score = self._stationarity_score + (-COMMON_MODE.change_penalty if is_changing else 1)
            self._stationarity_score = min(max(score, COMMON_MODE.min_score), COMMON_MODE.max_score)
            self._update_count += 1
            gains = max(1 / self._update_count, COMMON_MODE.min_averaging_gain) * is_common
            # Follow a large step at once, as when a second device starts.
            is_step = has_changed & (np.abs(np.log(power_ratios)) > COMMON_MODE.step_log_ratio)
            gains[is_step | is_cleaner] = 1
            self._spectra += gains * (spectra - self._spectra)
        self.suppressor.set_covariances(
            self._build_covariances(*self._spectra) if self.is_suppressing else None
        )

    def _detect_changes(self, power_ratios: Doubles, mean_powers: Doubles) -> NDArray[np.bool_]:
        """Return True where `power_ratios` (bins,), over `mean_powers`, are not stationary."""
        # A stable spectral line fluctuates only by the noise beneath it, unlike a rotor's harmonic.
        floors = np.minimum(np.roll(mean_powers, 3), np.roll(mean_powers, -3))
        noise_fractions = np.clip(floors / mean_powers, COMMON_MODE.min_noise_fraction, 1)
        variances = noise_fractions * (2 - noise_fractions) / self._framing.frame_count
        return np.asarray(np.log(power_ratios) ** 2 > COMMON_MODE.change_z**2 * variances)

    def _build_covariances(self, powers: Doubles, common_powers: Doubles) -> Covariances:
        """Return the common mode plus independent noise; zero in bins without the former."""
        is_common = self._compute_excess(common_powers / powers) > COMMON_MODE.min_excess
        independent = (powers - common_powers)[:, None, None] * np.eye(self._sensor_count)
        return np.asarray(
            (common_powers[:, None, None] + independent) * is_common[:, None, None], complex
        )
