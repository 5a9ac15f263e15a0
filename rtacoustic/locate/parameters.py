"""The tuned thresholds of localisation, one immutable record for each step.

Numba compiles these values into the kernels. `python -m tools.accuracy.localization` measures the
effect of a change. After changing `STFT`, retrain the multi-source network.
"""

from typing import NamedTuple


class StftParameters(NamedTuple):
    """The onset-weighted STFT."""

    frame_s: float = 0.032  # the nominal frame duration
    envelope_decay: float = 0.6  # per frame
    leakage_floor: float = 1e-6  # relative to the strongest bin; weaker bins may be only leakage
    noise_oversubtraction: float = 5.0  # a bin of the background seldom exceeds this ratio
    min_line_prominence: float = 5.0  # power of a spectral line over that of the neighbouring bins
    tail_decay_ratio: float = 5.0  # in a reverberant tail, power of the first third over the last
    tail_onset_ratio: float = 3.0  # in a reverberant tail, the preceding onset over any within it


class WhiteningParameters(NamedTuple):
    """Minimum-phase whitening, in fractions of the window length."""

    taper_fraction: float = 1 / 16  # at each end
    lifter_fraction: float = 1 / 4  # later echoes are not cancelled


class HumParameters(NamedTuple):
    """Mains hum detection."""

    low_harmonic_count: int = 3  # hum has one of these; a tone at a multiple of 50 Hz has none
    min_prominence: float = 10.0  # power of a harmonic over the power between harmonics
    max_harmonic_hz: float = 8000.0
    min_window_s: float = 0.075  # a shorter window does not resolve the harmonics
    negligible_tdoa_fraction: float = 0.1  # of the maximum TDOA
    zero_tdoa_z: int = 5  # standard deviations within which TDOAs count as zero
    max_direct_fraction: float = 0.05  # beyond the hum's fraction of the band
    # Of the common-mode power, for hum to explain a stationary source.
    min_power_fraction: float = 0.9


class CommonModeParameters(NamedTuple):
    """Detection of electrical noise that all channels share."""

    min_stationarity: float = 0.5  # of the window in which it is first detected
    zero_tdoa_z: float = 2.5  # standard deviations within which TDOAs count as zero
    negligible_tdoa_fraction: float = 0.02  # of the maximum TDOA; about 1° from broadside
    min_total_weight: float = 3.0  # of the coherent bins; independent noise stays below it
    max_imaginary_z2: float = 4.0  # mean squared z-score of the imaginary coherency
    min_incoherence: float = 1e-4  # limits that z-score in nearly noiseless bins
    # Sources are often at a line's broadside, where reverberation keeps their coherence below this.
    min_line_array_coherence: float = 0.9
    min_excess: float = 0.1  # of a bin's coherence over a diffuse field's, to suppress it
    min_averaging_gain: float = 0.15  # per window
    min_noise_fraction: float = 0.05  # of a spectral line; lets its level drift by about 1 dB
    change_z: float = 3.5  # standard deviations by which a changed bin's log power has moved
    max_changed_fraction: float = 0.025  # of the bins, in a stationary window
    change_penalty: int = 4  # on the score, which gains 1 in a stationary window
    min_score: int = -12  # below 0, the common mode is sound
    max_score: int = 20
    max_differential_ratio: float = 2.0  # over its mean, in a bin without other sound
    step_log_ratio: float = 2.0  # of powers; a larger change replaces the average
    timeout_windows: int = 240  # without the common mode, after which the estimate is discarded
    max_level_ratio: float = 10.0  # a bin this far above the noise is sound, even from broadside


class InterferenceParameters(NamedTuple):
    """The mask for electrical noise and ego-noise."""

    diagonal_loading: float = 0.003  # relative to the interferer's power
    max_distance: float = 3.5  # Mahalanobis, per sensor; the interferer exceeds it in 1 bin of 2000
    min_contrast: float = 4.0  # of that distance, between diffuse sound and the interferer
    max_other_fraction: float = 0.35  # of a masked bin's power that may be from other directions
    max_ego_level_ratio: float = 100.0  # motors may be this much louder than in their recording
    min_recording_s: float = 1.0
    max_recording_s: float = 120.0  # the rest is not read


class MismatchParameters(NamedTuple):
    """De-emphasis of the high frequencies of mismatched sensors."""

    variance_scale: float = 0.04  # of relative power; four times that caused by rooms
    max_rolloff: float = 25.0


class GccParameters(NamedTuple):
    """GCC-PHAT."""

    min_lags_per_period: float = 3.5  # of the highest frequency
    min_lags_per_aperture: int = 5  # across the maximum TDOA
    min_incoherence: float = 0.025  # caps the weight of a fully coherent bin at 40 times the base
    min_tone_coherence: float = 0.9  # a line this coherent is not part of the diffuse field


class BiasParameters(NamedTuple):
    """TDOA bias correction on a compact array, fitted to simulated rooms."""

    forgetting_factor: float = 0.85  # per window
    correction_gain: float = 0.8  # the removable bias, in units of the TDOA trend with frequency
    residual_std: float = 3.7  # of the remaining bias of a transient sound, in the same units
    stationary_residual_std: float = 2.7  # the same for a stationary sound
    std_fraction: float = 0.7  # of the arrivals' own deviation, once the bias is counted separately
    dispersion_exponent: float = -0.45  # scales `std_fraction` with the dispersion between bands
    # Three sensors have no residual to reveal a bias. This is its standard deviation on each, as a
    # fraction of the maximum TDOA, for a sound with no direct part.
    unobservable_bias_fraction: float = 0.05


class DriftParameters(NamedTuple):
    """TDOA drift compensation for moving sources."""

    step_count: int = 24  # per sign; 4 m/s in air with the default band and window
    forgetting_factor: float = 0.5  # per window
    min_motion_z: float = 8.0  # standard deviations by which the best drift must exceed zero drift


class EchoParameters(NamedTuple):
    """Echo rejection. Weights are log odds per unit, from logistic fits to simulated rooms."""

    min_delay_s: float = 0.004  # closer sensors receive the same echo
    max_sensor_count: int = 8  # with more sensors, echoes average out
    max_surface_distance_m: float = 4.0  # from the source or sensors to the reflecting surface
    max_excess_path_m: float = 4.8  # of a strong reflection over the direct path
    cap_gain: float = 2.0  # caps a pair's echo support, or true peaks could pass for reflections
    cap_offset: float = 4.0  # added to that cap, in standard deviations
    null_reflection_z: float = 2.5  # expected maximum over all surface heights for noise
    min_lag: int = 12  # an earlier echo merges with the direct-path peak
    direct_weight: float = 0.3
    log_direct_weight: float = 2.5
    reflection_weight: float = 1.4
    precursor_weight: float = -1.25
    in_region_weight: float = 1.2
    residual_weight: float = -3.9


class SrpParameters(NamedTuple):
    """The SRP-PHAT search. Pairs are for a broadband and a tonal source."""

    recent_best_count: int = 4  # recent best grid points, which are always candidates
    # Breaks near ties, as echoes rarely intersect in the region's plane.
    plane_prior_weight: float = 1.2
    broadside_prior_weight: float = 0.6  # zero TDOAs are also those of electrical noise
    min_separation_periods: float = 0.6  # between the TDOAs of two peaks
    min_height_fraction: float = 0.75  # of the best grid point, for a candidate
    min_ambiguous_height_fraction: float = 0.55  # the same where echoes or aliases may be higher
    # Of a plausible alternative over the best peak.
    ambiguity_heights: tuple[float, float] = (0.975, 0.8)
    ambiguity_odds: tuple[float, float] = (0.05, 0.006)  # the same in direct-path odds
    # The same if the best peak has zero TDOAs, as do electrical noise and echoes in a symmetric
    # room; a true source at the array centre has a far larger margin.
    zero_tdoa_ambiguity_odds: float = 2e-4
    prediction_log_odds: float = 1.8  # bonus for the previous source's position
    same_source_lags: int = 24  # a peak this close may be the same source's previous position
    same_peak_lags: int = 3  # TDOAs this close belong to one peak of a pair's correlation
    max_alias_ranking_delay_s: float = 0.001  # up to this TDOA, height separates the few aliases


class DetectionParameters(NamedTuple):
    """Source detection."""

    max_coherence: float = 0.99  # bounds the surprisal of one bin
    min_line_llr: float = 12.0  # rarely reached by one frequency bin of noise
    min_tonal_llr: float = 10.0  # `DetectionStatistics.tonal_llr` above which a tone is detected
    min_stationarity: float = 0.9  # of a stationary tone
    min_comb_line_count: float = 13.0  # this many lines make a tone, even if none is significant
    # The LLR of spectral lines that the search attains on reverberation alone with four sensors:
    # a constant, and a factor on the square root of the line count.
    null_line_llr: tuple[float, float] = (13.0, 1.3)
    broadband_margin: float = 1.4  # over the expected maximum of noise
    min_direct_fraction: float = 0.12  # reached by noise from all azimuths in one plane
    direct_fraction_per_sensor: float = 0.2  # divided by the sensor count, and added to that


class RefinementParameters(NamedTuple):
    """TDOA refinement."""

    # Stronger suppression of the diffuse field amplifies sensor mismatch.
    max_diffuseness: float = 0.8
    std_inflation: float = 2.1  # early echoes bias adjacent bins alike, which their scatter omits
    max_newton_steps: int = 5
    convergence_z: float = 2.0  # stop after a step of fewer standard deviations
    min_separation_periods: float = 0.5  # minimum TDOA difference between two sources
    max_tone_error_deg: float = 20.0  # tones with a larger error may be only reverberation


class WavefrontParameters(NamedTuple):
    """Shrinkage of TDOAs by reverberation, fitted to simulated rooms."""

    shrinkage_gain: float = 14.0  # of a linear array's maximum TDOA per timing standard deviation
    stationary_shrinkage_gain: float = 0.6  # relative increase for a stationary sound
    max_shrinkage: float = 0.4


class MultiSourceParameters(NamedTuple):
    """Multi-source detection on a compact array."""

    detect_log_odds: float = -0.9  # for a new source
    hold_log_odds: float = -1.8  # for a continuing source (hysteresis)
    overhead_log_odds: float = 0.5  # for a source beside an overhead one
    # With no redundant TDOA, sensor mismatch resembles a direction.
    three_sensor_margin: float = 1.2
    min_back_lobe_deg: float = 130.0  # from the source, on three sensors
    min_back_lobe_rolloff: float = 0.3  # matched sensors have a lower one, and no back lobe
    rolloff_decay: float = 0.9  # of its peak, per window
    back_lobe_margin: float = 0.3  # log odds by which a back lobe is below its source
    max_back_lobe_log_odds: float = 1.5
    min_separation_deg: int = 25  # closer directions are one source and its echo
    same_tdoa_fraction: float = 0.43  # of the maximum TDOA; about the change over that angle
    candidate_error_deg: float = 13.0
    low_odds_error_deg: float = 30.0  # the minimum error of a source with very low odds
    min_strength: float = 0.002  # a weaker candidate was active only in earlier windows
    min_incoherence: float = 0.02  # limits a bin's estimated signal-to-interference ratio
    dominance_range: tuple[float, float] = (0.05, 9.0)  # of that ratio less 1, in a bin's weight
    min_direct_tone_surprisal: float = 4.5  # per TDOA; echoes keep spectral lines below it
    max_line_prominence: float = 100.0  # a more prominent line has negligible bias
    min_overhead_elevation_deg: float = 78.0


class AlignedParameters(NamedTuple):
    """Wide and distributed arrays."""

    forgetting_factor: float = 0.6  # per window, for the accumulated GCC
    dispersion_gain: float = 0.25  # scales a wide array's covariance by the squared dispersion
    max_covariance_scale: float = 1.2
    min_alias_surprisal_ratio: float = 0.7  # of a plausible alias of a tone over the best peak


class PositionParameters(NamedTuple):
    """Position fixes."""

    # Of the region's diagonal: edge sources often solve outside.
    boundary_margin_fraction: float = 0.02
    # Of the aperture: the assumed height uncertainty of a source level with the sensors, unless
    # `height_error_m` is set.
    unobservable_height_fraction: float = 0.06
    min_height_chi_square: float = 4.0  # by which a free height must improve the fit, to count
    max_second_chi_square: int = 4  # up to which a second intersection is plausible
    network_discrepancy_gain: float = 1.5  # adds its distance from least squares to the error


class ModelErrorParameters(NamedTuple):
    """Priors on the errors of the geometry, relative to their defaults, for fixes."""

    position_scale_range: tuple[float, float] = (0.1, 10.0)
    median_position_scale: float = 0.5  # of a log-normal distribution
    log_std: float = 1.1
    speed_scales: tuple[float, ...] = (1.0, 3.0, 9.0)
    speed_scale_probabilities: tuple[float, ...] = (0.7, 0.23, 0.07)


class ProfileParameters(NamedTuple):
    """The values that differ between array profiles."""

    weights_each_channel: bool  # onset weights are not shared between channels
    predicted_threshold_scale: float  # on the detection thresholds, at the previous position
    max_echo_strength_ratio: float  # a weaker second peak may be an echo of the first


STFT = StftParameters()
WHITENING = WhiteningParameters()
HUM = HumParameters()
COMMON_MODE = CommonModeParameters()
INTERFERENCE = InterferenceParameters()
MISMATCH = MismatchParameters()
GCC = GccParameters()
BIAS = BiasParameters()
DRIFT = DriftParameters()
ECHO = EchoParameters()
SRP = SrpParameters()
DETECTION = DetectionParameters()
REFINEMENT = RefinementParameters()
WAVEFRONT = WavefrontParameters()
MULTI_SOURCE = MultiSourceParameters()
ALIGNED = AlignedParameters()
POSITION = PositionParameters()
MODEL_ERROR = ModelErrorParameters()
COMPACT = WIDE = ProfileParameters(
    weights_each_channel=False, predicted_threshold_scale=0.75, max_echo_strength_ratio=0.3
)
DISTRIBUTED = ProfileParameters(
    weights_each_channel=True, predicted_threshold_scale=0.45, max_echo_strength_ratio=0.5
)
