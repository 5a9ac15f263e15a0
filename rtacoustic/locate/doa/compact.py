"""DOA estimation for a compact array, whose simultaneous frames hold the same signal."""

from typing import override

import numpy as np

from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.dsp.lanes import LANES
from rtacoustic.locate.doa.detection import DetectionStatistics
from rtacoustic.locate.doa.estimator import DoaEstimator, SourceEstimate, TdoaFit
from rtacoustic.locate.doa.multi_source import DoaCandidate, MultiSourceDetector
from rtacoustic.locate.doa.spatial_features import covers_frequency
from rtacoustic.locate.doa.srp import SrpPeak
from rtacoustic.locate.frontend.sensor_mismatch import SensorMismatchEstimator
from rtacoustic.locate.parameters import BIAS, COMPACT, MULTI_SOURCE
from rtacoustic.locate.tdoa.bias import TdoaBiasCorrector


class CompactDoaEstimator(DoaEstimator):
    """Corrects TDOA bias and sensor mismatch, and finds several sources with a network."""

    parameters = COMPACT

    @override
    def _create_state(self) -> None:
        framing, geometry = self._framing, self._geometry
        self._bias_corrector = TdoaBiasCorrector(geometry)
        self._mismatch_estimator = SensorMismatchEstimator(framing)
        self._peak_rolloff = 0.0  # decays slowly, as not every sound reveals the mismatch
        self._multi_source = None
        if covers_frequency(framing.frequencies_hz[0].mean(), geometry):
            self._multi_source = MultiSourceDetector(
                framing, geometry, self._stft, self._beamformer
            )

    @override
    def _correlate_window(self, buffer: Floats, offset: int, *, is_contiguous: bool) -> None:
        self._compute_gcc(self._ones)
        if self._multi_source:
            self._multi_source.begin_window(is_contiguous=is_contiguous)
        if not is_contiguous:
            self._bias_corrector.reset_average()
            self._peak_rolloff = 0.0

    @override
    def _align_stft(self, arrivals_s: Doubles) -> None:
        """Do nothing: one STFT serves every direction."""

    @override
    def _estimate_diffuseness(self) -> Floats:
        return self._correlator.diffuseness

    @override
    def _estimate_rolloff(self) -> float:
        return self._mismatch_estimator.estimate_rolloff(self._stft)

    @override
    def _apply_error_model(
        self, fit: TdoaFit, statistics: DetectionStatistics, *, is_new_source: bool
    ) -> TdoaFit:
        if is_new_source:
            self._bias_corrector.reset_average()
        arrivals_s, covariance_s2 = self._bias_corrector.correct_arrivals(
            fit.arrivals_s,
            fit.covariance_s2,
            self._beamformer.trend_s,
            fit.dispersion,
            self.stationarity,
        )
        return fit._replace(unbiased_arrivals_s=arrivals_s, bias_covariance_s2=covariance_s2)

    @override
    def _build_estimate(
        self,
        peak: SrpPeak,
        fit: TdoaFit,
        alternatives: list[SrpPeak],
        statistics: DetectionStatistics,
    ) -> SourceEstimate:
        """Allow for the bias that a triangle's two TDOAs, which fit any direction, cannot show."""
        geometry = self._geometry
        if geometry.sensor_count == 3 and geometry.shape == "flat":
            std_s = (
                BIAS.unobservable_bias_fraction
                * geometry.max_delay_s
                * (1 - max(statistics.direct_fraction, 0.0))
            )
            covariance_s2 = std_s**2 * np.eye(3)
            if fit.bias_covariance_s2 is not None:
                covariance_s2 += fit.bias_covariance_s2
            fit = fit._replace(bias_covariance_s2=covariance_s2)
        return super()._build_estimate(peak, fit, alternatives, statistics)

    @override
    def find_multiple_sources(
        self, primary: SourceEstimate, max_count: int
    ) -> list[SourceEstimate]:
        """Detect all sources jointly, as their SRP peaks merge."""
        if self._multi_source is None or not covers_frequency(primary.frequency_hz, self._geometry):
            return super().find_multiple_sources(primary, max_count)
        elevation_deg = primary.direction.elevation_deg or 0.0
        is_overhead = (
            self._geometry.measures_azimuth
            and abs(elevation_deg) > MULTI_SOURCE.min_overhead_elevation_deg
        )
        self._peak_rolloff = max(
            self._estimate_rolloff(), MULTI_SOURCE.rolloff_decay * self._peak_rolloff
        )
        candidates = self._multi_source.find_candidates(
            max_count,
            has_overhead_source=is_overhead,
            has_sensor_mismatch=self._peak_rolloff > MULTI_SOURCE.min_back_lobe_rolloff,
        )
        if primary.is_aliased and primary.statistics.is_tone:
            # Each spatial alias of the tone would be detected as a source.
            return [primary]
        sources: list[SourceEstimate] = []
        for source in sorted(
            self._refine_candidates(candidates), key=lambda source: -source.strength
        ):
            if not any(
                self._multi_source.are_mirror_images(source.arrivals_s, kept.arrivals_s)
                for kept in sources
            ):
                sources.append(source)
        # Two sources in opposite directions also resemble one overhead source.
        return (
            [primary, *sources] if not sources or (is_overhead and len(sources) == 1) else sources
        )

    def _refine_candidates(self, candidates: list[DoaCandidate]) -> list[SourceEstimate]:
        """Refine each jointly detected candidate on its own bins."""
        sources, weights = [], self._stft.weights[0]
        for candidate in candidates:
            masked_weights = weights * candidate.bin_mask
            statistics = self._compute_statistics(candidate.arrivals_s, masked_weights, self._zeros)
            weight_fraction = float(masked_weights.sum() / weights.sum())
            statistics = statistics._replace(strength=weight_fraction * statistics.strength)
            if statistics.strength < MULTI_SOURCE.min_strength:  # active only in earlier windows
                continue
            peak = SrpPeak(1.0, candidate.position_m, candidate.arrivals_s.copy())
            masked_weights *= candidate.dominance
            if not (fit := self._refine_peak(peak, masked_weights)):
                continue
            if statistics.is_tone and (tone_fit := self._refine_direct_tone(peak, masked_weights)):
                sources.append(self._build_estimate(peak, tone_fit, [], statistics))
                continue
            source = self._build_estimate(peak, fit, [], statistics)
            sources.append(source._replace(direction=candidate.smooth_direction(source.direction)))
        return sources

    def _refine_direct_tone(self, peak: SrpPeak, weights: Floats) -> TdoaFit | None:
        """Refine `peak` on its most prominent spectral lines; None if they contain reverberation.

        A broadband source beneath the lines biases each in inverse proportion to its prominence.
        """
        self._beamformer.steer_to(peak.arrivals_s)
        surprisal = self._beamformer.compute_line_surprisal(self._stft)[1]
        if surprisal < MULTI_SOURCE.min_direct_tone_surprisal * (self._geometry.sensor_count - 1):
            return None
        powers = self._stft.channel_powers.mean(axis=1).ravel()
        prominences = powers / np.maximum(np.roll(powers, 3), np.roll(powers, -3))
        line_weights = (
            self._stft.line_fractions * prominences.clip(max=MULTI_SOURCE.max_line_prominence) ** 2
        )
        return self._refine_peak(
            peak._replace(arrivals_s=peak.arrivals_s.copy()),
            weights * line_weights.reshape(-1, 1, LANES),
        )
