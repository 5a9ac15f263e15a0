"""DOA estimation for a distributed array, in which each sensor has its own onsets and echoes."""

from typing import override

import numpy as np

from rtacoustic.dsp.jit import Floats
from rtacoustic.locate.doa.estimator import SourceEstimate
from rtacoustic.locate.doa.srp import SrpPeak
from rtacoustic.locate.doa.wide import AlignedDoaEstimator
from rtacoustic.locate.frontend.minimum_phase import MinimumPhaseWhitener
from rtacoustic.locate.frontend.stft import OnsetWeightedStft
from rtacoustic.locate.parameters import ALIGNED, DISTRIBUTED
from rtacoustic.locate.tdoa.drift import DelayDriftCompensator


class DistributedDoaEstimator(AlignedDoaEstimator):
    """Compensates source motion, and favours each channel's first arrival, before the GCC."""

    parameters = DISTRIBUTED

    @override
    def _create_state(self) -> None:
        super()._create_state()
        framing, channels = self._framing, self._channels
        self._drift_compensator = DelayDriftCompensator(
            framing, self._correlator.pair_rows, channels
        )
        self._whitener = MinimumPhaseWhitener(framing.window, channels)
        self._gcc_stft = OnsetWeightedStft(
            framing, self._geometry, np.arange(len(channels)), per_channel=True
        )

    @override
    def _correlate_window(self, buffer: Floats, offset: int, *, is_contiguous: bool) -> None:
        self._drift_compensator.estimate_drift(self._stft, is_contiguous=is_contiguous)
        self._advance_history()
        buffer, offset = self._drift_compensator.compensate_drift(buffer, offset)
        whitened = self._whitener.whiten_window(buffer, offset)
        self._gcc_stft.process_window(whitened, 0, is_contiguous=False)
        super()._correlate_window(buffer, offset, is_contiguous=is_contiguous)

    def _advance_history(self) -> None:
        """Shift the predicted arrivals and the accumulated GCC by one hop of TDOA drift."""
        window = self._framing.window
        drift_s = self._drift_compensator.drift_rates * (window.hop / window.rate_hz)
        if not drift_s.any():
            return
        if self._predicted_s is not None:
            self._predicted_s = self._predicted_s + drift_s
        drift_lags = np.rint(np.diff(drift_s[self._geometry.pairs]) / self._correlator.lag_step_s)
        for correlation, lags in zip(self._previous_correlations, drift_lags, strict=True):
            correlation[:] = np.roll(correlation, lags.astype(int))

    @override
    def _update_prediction(self, source: SourceEstimate | None) -> None:
        # Sharp peaks do not recur by chance, so the prediction persists through pauses.
        if source and not source.is_aliased:
            self._predicted_s = source.arrivals_s

    @override
    def _filter_tone_aliases(self, alternatives: list[SrpPeak], peak: SrpPeak) -> list[SrpPeak]:
        """Drop the alternatives whose line surprisal is well below that of `peak`.

        GCC barely separates a multi-tone sound from its near-periodic aliases, but the spectral
        lines do if they are free of echoes.
        """
        surprisals = []
        for candidate in (*alternatives, peak):  # ends with the beamformer steered to `peak`
            self._beamformer.steer_to(candidate.arrivals_s)
            surprisals.append(self._beamformer.compute_line_surprisal(self._steered_stft)[1])
        min_surprisal = ALIGNED.min_alias_surprisal_ratio * surprisals.pop()
        if min_surprisal < self._geometry.sensor_count - 1:
            return alternatives
        return [
            alternative
            for alternative, surprisal in zip(alternatives, surprisals, strict=True)
            if surprisal > min_surprisal
        ]
