"""DOA estimation for a wide array, whose frames must be time-aligned to each source."""

from typing import override

import numpy as np

from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.locate.doa.detection import DetectionStatistics
from rtacoustic.locate.doa.estimator import DoaEstimator, TdoaFit
from rtacoustic.locate.frontend.stft import OnsetWeightedStft
from rtacoustic.locate.parameters import ALIGNED, WIDE
from rtacoustic.locate.tdoa.gcc import GccCorrelator


class AlignedDoaEstimator(DoaEstimator):
    """Accumulates the GCC over windows, and computes a second STFT aligned to each source."""

    @override
    def _create_state(self) -> None:
        framing, geometry = self._framing, self._geometry
        self._steered_stft = OnsetWeightedStft(framing, geometry, self._channels, per_channel=False)
        self._aligned_correlator = GccCorrelator(framing, geometry, aligned=True)
        self._previous_correlations = np.zeros_like(self._search.correlations)
        self._window = np.empty((0, 0), np.float32), 0  # (buffer, offset)

    @override
    def _correlate_window(self, buffer: Floats, offset: int, *, is_contiguous: bool) -> None:
        self._window = buffer, offset
        self._compute_gcc(self._ones)
        if is_contiguous:
            self._search.correlations += ALIGNED.forgetting_factor * self._previous_correlations
        else:
            self._search.reset_history()
        self._previous_correlations[:] = self._search.correlations

    @override
    def _align_stft(self, arrivals_s: Doubles) -> None:
        self._steered_stft.process_aligned_window(*self._window, arrivals_s, self._stft)

    @override
    def _estimate_diffuseness(self) -> Floats:
        self._aligned_correlator.update_cross_spectra(self._steered_stft, self._ones)
        return self._aligned_correlator.diffuseness


class WideDoaEstimator(AlignedDoaEstimator):
    """Keeps the error margin for echoes only as far as the bands disagree beyond noise."""

    parameters = WIDE

    @override
    def _apply_error_model(
        self, fit: TdoaFit, statistics: DetectionStatistics, *, is_new_source: bool
    ) -> TdoaFit:
        if statistics.is_tone:
            return fit
        scale = min(ALIGNED.dispersion_gain * fit.dispersion**2, ALIGNED.max_covariance_scale)
        return fit._replace(covariance_s2=fit.covariance_s2 * scale)
