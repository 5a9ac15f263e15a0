"""DOA estimation for each window: SRP-PHAT search, detection, then Newton refinement of TDOAs."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from rtacoustic.array.geometry import Geometry
from rtacoustic.array.region import Region
from rtacoustic.config.geometry import Weighting
from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.locate.doa.detection import (
    DetectionStatistics,
    DetectionThresholds,
    compute_tone_error_deg,
)
from rtacoustic.locate.doa.refinement import SteeredBeamformer
from rtacoustic.locate.doa.srp import SrpPeak, SrpSearch
from rtacoustic.locate.doa.wavefront import Direction, WavefrontFitter
from rtacoustic.locate.frontend.interference import InterferenceSuppressor
from rtacoustic.locate.frontend.stft import NoiseSpectrum, OnsetWeightedStft, StftFraming
from rtacoustic.locate.parameters import DETECTION, REFINEMENT, ProfileParameters
from rtacoustic.locate.tdoa.gcc import GccCorrelator


class TdoaFit(NamedTuple):
    """Refined arrival times."""

    arrivals_s: Doubles  # (sensors,), zero mean
    covariance_s2: Doubles
    frequency_hz: float  # effective
    dispersion: float  # variance between bands, relative to that of noise alone
    unbiased_arrivals_s: Doubles  # for the DOA
    bias_covariance_s2: Doubles | None = None  # adds to the DOA's error bounds only


class SourceEstimate(NamedTuple):
    """One source in one window."""

    arrivals_s: Doubles  # (sensors,), zero mean, excluding the channel delays
    covariance_s2: Doubles
    direction: Direction
    statistics: DetectionStatistics
    is_aliased: bool
    position_m: Doubles  # approximate
    frequency_hz: float  # the effective frequency of the arrival estimate
    alias_azimuth_deg: float | None = None  # of the likeliest alias
    may_be_reverberation: bool = False  # stationary tones no more coherent than their echoes

    @property
    def strength(self) -> float:
        return min(max(self.statistics.strength, 0.0), 1.0)


class DoaEstimator(ABC):
    """Estimates the sources of consecutive windows, for one set of sensors.

    This class holds the steps that all arrays have in common. There is one subclass for each
    `ArrayProfile`.
    """

    parameters: ClassVar[ProfileParameters]

    def __init__(
        self,
        framing: StftFraming,
        geometry: Geometry,
        channels: Ints,
        weighting: Weighting,
        region: Region | None,
    ) -> None:
        """`channels` are the rows of the sample buffer that `geometry` describes."""
        self._geometry, self._framing, self._weighting = geometry, framing, weighting
        self._channels = channels
        self._stft = OnsetWeightedStft(
            framing, geometry, channels, per_channel=self.parameters.weights_each_channel
        )
        self._gcc_stft = self._stft  # the input of the GCC
        self._steered_stft = self._stft  # the input of the beamformer
        self._correlator = GccCorrelator(framing, geometry)
        self._search = SrpSearch(geometry, self._correlator.lag_step_s, region)
        self._beamformer = SteeredBeamformer(framing, geometry)
        self._wavefront_fitter = WavefrontFitter(geometry)
        self._thresholds = DetectionThresholds.from_search_size(
            framing, geometry, self._search.log_hypothesis_count
        )
        self._zeros = np.zeros_like(self._beamformer.coherences)
        self._ones = np.ones_like(self._zeros)
        self._gcc_frequency_hz = 0.0  # spectral centroid of the cross-spectra
        self._predicted_s: Doubles | None = None  # the previous source's arrivals
        self._suppressors: list[InterferenceSuppressor] = []
        # Compile this kernel now, not at the first tone.
        self._beamformer.compute_line_surprisal(self._stft)
        self._create_state()

    def set_noise(self, noise: NoiseSpectrum | None) -> None:
        """Ignore, in the following windows, the bins that `noise` could explain."""
        self._stft.noise_powers[:] = noise.compute_bin_powers(self._framing) if noise else 0

    def add_suppressor(self, suppressor: InterferenceSuppressor) -> None:
        """Apply `suppressor` to the STFT of the following windows."""
        self._suppressors.append(suppressor)
        self._stft.spatial_filters.append(suppressor.suppress_interference)

    def find_primary_source(
        self, buffer: Floats, offset: int, *, is_contiguous: bool
    ) -> SourceEstimate | None:
        """Return the strongest source of the window at `offset`, or None if none is detected.

        `is_contiguous` means that the window starts one hop after the previous one.
        """
        if not is_contiguous:
            self._predicted_s = None
        for suppressor in self._suppressors:
            suppressor.begin_window(is_contiguous=is_contiguous)
        self._stft.process_window(buffer, offset, is_contiguous=is_contiguous)
        self._correlate_window(buffer, offset, is_contiguous=is_contiguous)
        source = None
        if not self._stft.is_reverberant_tail:
            peaks = self._search.find_peaks(self._gcc_frequency_hz, self._predicted_s)
            source = self._detect_source(peaks, self._zeros, self._predicted_s)
        self._update_prediction(source)
        return source

    @abstractmethod
    def _create_state(self) -> None:
        """Create what only this profile needs."""

    @abstractmethod
    def _correlate_window(self, buffer: Floats, offset: int, *, is_contiguous: bool) -> None:
        """Fill the search's correlations for the window whose STFT was just computed."""

    @abstractmethod
    def _align_stft(self, arrivals_s: Doubles) -> None:
        """Make `_steered_stft` valid for a source with `arrivals_s`."""

    @abstractmethod
    def _estimate_diffuseness(self) -> Floats:
        """Return the diffuse fraction of each frequency of `_steered_stft`; (blocks, LANES)."""

    def _estimate_rolloff(self) -> float:
        """Return how strongly to de-emphasise high frequencies."""
        return 0.0

    def _filter_tone_aliases(self, alternatives: list[SrpPeak], peak: SrpPeak) -> list[SrpPeak]:
        """Return the `alternatives` that remain plausible for a tonal source at `peak`."""
        return alternatives

    def _apply_error_model(
        self, fit: TdoaFit, statistics: DetectionStatistics, *, is_new_source: bool
    ) -> TdoaFit:
        """Return `fit` with this profile's allowance for reverberation."""
        return fit

    def _update_prediction(self, source: SourceEstimate | None) -> None:
        self._predicted_s = None if source is None else source.arrivals_s

    def _compute_gcc(self, bin_mask: Floats) -> None:
        """Compute the GCC of this window alone; `bin_mask` multiplies each bin's weight."""
        self._gcc_frequency_hz = self._correlator.update_cross_spectra(self._gcc_stft, bin_mask)
        self._correlator.compute_correlations(self._search.correlations)

    def compute_pair_correlations(self, source: SourceEstimate) -> Doubles:
        """Return each pair's normalised correlation at the TDOA of `source`; shape (pairs,).

        `source` must be from the current window.
        """
        self._align_stft(source.arrivals_s)
        coefficients = self._steered_stft.coefficients
        phase_cycles = self._framing.frequencies_hz[:, None, None, :] * source.arrivals_s[:, None]
        aligned = np.moveaxis(coefficients * np.exp(2j * np.pi * phase_cycles), 2, 0).reshape(
            coefficients.shape[2], -1
        )
        covariance = (aligned @ aligned.conj().T).real
        first, second = self._geometry.pairs.T
        norms = np.sqrt(covariance.diagonal()) + 1e-30
        return np.asarray(np.clip(covariance[first, second] / norms[first] / norms[second], 0, 1))

    def find_multiple_sources(
        self, primary: SourceEstimate, max_count: int
    ) -> list[SourceEstimate]:
        """Return up to `max_count` sources of this window, with `primary` or a better estimate.

        This masks the bins of each source found and searches again, which needs sharp SRP peaks.
        """
        sources, coherences = [primary], self._zeros
        # A weaker peak may be an echo of the primary source.
        max_echo_strength = primary.strength * self.parameters.max_echo_strength_ratio
        while len(sources) < max_count:
            coherences = np.maximum(coherences, self._beamformer.coherences)
            self._compute_gcc(self._compute_residual_mask(coherences))
            peaks = [
                peak
                for peak in self._search.find_peaks(self._gcc_frequency_hz)
                if all(
                    _is_resolvable(peak, source.arrivals_s, self._gcc_frequency_hz)
                    for source in sources
                )
            ]
            source = self._detect_source(peaks, coherences, None)
            if source is None or source.is_aliased or source.strength < max_echo_strength:
                break
            sources.append(source)
        return sources

    def _compute_residual_mask(self, coherences: Floats) -> Floats:
        """Return a factor on each bin's weight: 0 where it is coherent with a known source."""
        surprisal = (1 - self._geometry.sensor_count) * np.log1p(
            -DETECTION.max_coherence * coherences
        )
        return np.asarray(np.clip((3 - surprisal) / 2, 0, 1))

    def _detect_source(
        self, peaks: list[SrpPeak], known_coherences: Floats, predicted_s: Doubles | None
    ) -> SourceEstimate | None:
        """Return the source at `peaks[0]` if it is detected in the bins of no known source."""
        if not peaks:
            return None
        stft, peak = self._steered_stft, peaks[0]
        self._align_stft(peak.arrivals_s)
        self._beamformer.whiten_stft(stft, self._estimate_diffuseness())
        weights = stft.weights[0]
        if known_coherences is not self._zeros:
            weights = weights * self._compute_residual_mask(known_coherences)
        statistics = self._compute_statistics(peak.arrivals_s, weights, known_coherences)
        is_predicted = predicted_s is not None and not _is_resolvable(
            peak, predicted_s, self._gcc_frequency_hz
        )
        threshold_scale = self.parameters.predicted_threshold_scale if is_predicted else 1.0
        if not self._thresholds.are_exceeded_by(statistics, threshold_scale):
            return None
        alternatives = self._search.select_alternatives(peaks, is_tone=statistics.is_tone)
        if alternatives and statistics.is_tone:
            alternatives = self._filter_tone_aliases(alternatives, peak)
        fit = self._refine_peak(peak, weights)
        if fit is None:
            return None
        is_new_source = predicted_s is not None and not is_predicted
        fit = self._apply_error_model(fit, statistics, is_new_source=is_new_source)
        source = self._build_estimate(peak, fit, alternatives, statistics)
        if not statistics.is_tone and (
            self.stationarity < DETECTION.min_stationarity
            or stft.line_fractions.sum() < DETECTION.min_comb_line_count
        ):
            return source
        line_count, surprisal = self._beamformer.compute_line_surprisal(stft)
        min_error_deg = self.stationarity * compute_tone_error_deg(
            line_count, surprisal, self._geometry.sensor_count
        )
        return source._replace(
            direction=source.direction.with_min_error(min_error_deg),
            may_be_reverberation=min_error_deg > REFINEMENT.max_tone_error_deg,
        )

    @property
    def stationarity(self) -> float:
        """0 for a transient window (speech, claps), 1 for a stationary one (noise, tones)."""
        return min(max(8 * self._stft.stationarity - 4, 0.0), 1.0)

    def _compute_statistics(
        self, arrivals_s: Doubles, weights: Floats, known_coherences: Floats
    ) -> DetectionStatistics:
        """Steer the beamformer to `arrivals_s` and return its detection statistics."""
        self._beamformer.steer_to(arrivals_s)
        return self._beamformer.compute_statistics(
            weights,
            known_coherences,
            self._steered_stft.line_fractions,
            self.stationarity,
            self._estimate_rolloff(),
        )

    def _refine_peak(self, peak: SrpPeak, weights: Floats) -> TdoaFit | None:
        """Refine `peak` by Newton's method; return None if it is no maximum.

        The beamformer must already be steered to `peak`.
        """
        arrivals_s, sensor_count = peak.arrivals_s, self._geometry.sensor_count
        weights = self._apply_gcc_weighting(weights)
        covariance_s2 = np.empty((sensor_count, sensor_count))
        for _ in range(REFINEMENT.max_newton_steps):
            frequency_hz, step_z, dispersion = self._beamformer.refine_arrivals(
                weights, arrivals_s, covariance_s2
            )
            if not frequency_hz:
                return None
            if step_z < REFINEMENT.convergence_z:
                break
            self._beamformer.steer_to(arrivals_s)
        arrivals_s -= sum(arrivals_s.tolist()) / sensor_count
        return TdoaFit(arrivals_s, covariance_s2, frequency_hz, dispersion, arrivals_s)

    def _build_estimate(
        self,
        peak: SrpPeak,
        fit: TdoaFit,
        alternatives: list[SrpPeak],
        statistics: DetectionStatistics,
    ) -> SourceEstimate:
        """Fit the DOA, with error bounds that include every resolvable alternative."""
        fit_direction = self._wavefront_fitter.fit_direction
        direction = fit_direction(
            fit.unbiased_arrivals_s,
            fit.covariance_s2,
            peak.position_m,
            self.stationarity,
            fit.bias_covariance_s2,
        )
        aliases = [
            fit_direction(alternative.arrivals_s, fit.covariance_s2, alternative.position_m)
            for alternative in alternatives
            if _is_resolvable(alternative, fit.arrivals_s, fit.frequency_hz)
        ]
        for alias in aliases:
            direction = direction.widen_to_include(alias)
        return SourceEstimate(
            fit.arrivals_s,
            fit.covariance_s2,
            direction,
            statistics,
            bool(aliases),
            peak.position_m,
            fit.frequency_hz,
            aliases[0].azimuth_deg if aliases else None,
        )

    def _apply_gcc_weighting(self, weights: Floats) -> Floats:
        """Convert PHAT bin weights to the configured GCC weighting (Roth, SCOT or plain).

        Each bin is whitened separately, which is PHAT; the others restore part of its power.
        """
        if self._weighting == "phat":
            return weights
        powers, channel_powers = self._steered_stft.powers[0], self._steered_stft.channel_powers
        if self._weighting == "roth":
            powers = powers / channel_powers[:, :1]
        elif self._weighting == "scot":
            powers = powers / np.exp(np.log(channel_powers).mean(axis=1, keepdims=True))
        return np.asarray(weights * (powers / powers.max()))


def _is_resolvable(peak: SrpPeak, arrivals_s: Doubles, frequency_hz: float) -> bool:
    """Return True if `peak` and `arrivals_s` are resolvable at `frequency_hz`."""
    return bool(
        np.ptp(peak.arrivals_s - arrivals_s) * frequency_hz > REFINEMENT.min_separation_periods
    )
