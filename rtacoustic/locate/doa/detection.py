"""Source detection: tests the bins' coherence with a steering vector against noise alone.

Coherence is defined in `refinement`. A bin's surprisal, -(sensors - 1) log(1 - coherence), is its
negative log p-value; for noise it has mean 1 and standard deviation 1. LLR is log-likelihood ratio.
"""

import math
from typing import NamedTuple

import numpy as np

from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.jit import Doubles, Floats, kernel
from rtacoustic.dsp.lanes import LANES, log, splat
from rtacoustic.dsp.phasors import get, put, reduce_sum
from rtacoustic.locate.frontend.stft import EPSILON, StftFraming
from rtacoustic.locate.parameters import DETECTION


class DetectionStatistics(NamedTuple):
    """Test statistics of one steering vector against the noise-only hypothesis."""

    broadband_z: float  # z-score of the surprisal over all bins
    asymmetry_z: float  # z-score against the opposite direction, equal in any diffuse field
    tonal_llr: float  # summed over the individually significant spectral lines
    strength: float  # mean coherence, rescaled so that its value for noise is 0
    direct_fraction: float  # mean coherence, rescaled so that the diffuse background's is 0

    @property
    def is_tone(self) -> bool:
        return self.tonal_llr > max(DETECTION.min_tonal_llr, self.broadband_z)


class DetectionThresholds(NamedTuple):
    """Values of `DetectionStatistics` that no kind of noise reaches."""

    broadband_z: float
    asymmetry_z: float
    direct_fraction: float

    @classmethod
    def from_search_size(
        cls, framing: StftFraming, geometry: Geometry, log_hypothesis_count: float
    ) -> DetectionThresholds:
        """Return thresholds that rise with the number of hypotheses that the search tests."""
        # Cylindrically isotropic noise is more coherent than a diffuse field, by up to this.
        direct_fraction = (
            DETECTION.min_direct_fraction
            + DETECTION.direct_fraction_per_sensor / geometry.sensor_count
        )
        if geometry.spatial_aliasing_hz < 2 * framing.frequencies_hz[framing.band_mask > 0].min():
            direct_fraction = -1.0  # all sensors are too far apart for noise to be coherent
        return cls(
            DETECTION.broadband_margin * math.sqrt(2 * log_hypothesis_count + 4),
            math.sqrt(2 * log_hypothesis_count + 15),
            direct_fraction,
        )

    def are_exceeded_by(self, statistics: DetectionStatistics, threshold_scale: float) -> bool:
        """Return True if `statistics` indicate a source.

        `threshold_scale` multiplies the z-score thresholds. It is below 1 for a predicted position,
        which was not selected from thousands of hypotheses.
        """
        is_directional = (
            statistics.asymmetry_z > threshold_scale * self.asymmetry_z
            or statistics.direct_fraction > self.direct_fraction
        )
        return (
            is_directional and statistics.broadband_z > threshold_scale * self.broadband_z
        ) or statistics.tonal_llr > DETECTION.min_tonal_llr


def compute_tone_error_deg(line_count: float, surprisal: float, sensor_count: int) -> float:
    """Return the minimum DOA error of stationary tones, in degrees.

    `line_count` and `surprisal` come from `SteeredBeamformer.compute_line_surprisal`. In a room
    each tone forms a standing wave, which some direction matches moderately well in every frame. A
    line is therefore one observation, and `null_llr` is what the search attains on reverberation
    alone.
    """
    surprisal = max(surprisal, 1.0)
    llr = line_count * (surprisal - 1 - math.log(surprisal))
    constant, factor = DETECTION.null_line_llr
    null_llr = (constant + factor * math.sqrt(line_count)) * math.sqrt((sensor_count - 1) / 3)
    return 180 * min(max(1.5 * (1 - llr / null_llr), 0.0), 1.0) ** 3


@kernel
def compute_detection_statistics(
    coherences: Floats,
    opposite_coherences: Floats,
    diffuse_coherences: Floats,
    competing_coherences: Floats,
    weights: Floats,
    line_fractions: Floats,
    stationarity: float,
    sensor_count: int,
    rolloff: float,
    rolloff_shape: Floats,
    reliability: Floats,
) -> tuple[float, float, float, float, float]:
    """Return the fields of `DetectionStatistics`, and write each frequency's `reliability`.

    Bins whose coherence does not exceed `competing_coherences` count as incoherent, except in
    `asymmetry_z`.

    Shapes:
        coherences, opposite_coherences, competing_coherences, weights: (blocks, frames, LANES).
        diffuse_coherences, rolloff_shape: (blocks, LANES).
        line_fractions: (bins,).
        reliability: (blocks, LANES), output; a factor on each bin's weight in the TDOA refinement.
    """
    block_count, frame_count, _ = coherences.shape
    excesses, block_weights, variances = (
        np.empty(block_count),
        np.empty(block_count),
        np.empty(block_count),
    )
    tonal_llrs = np.empty(block_count)
    tonal_llr = coherence_sum = diffuse_sum = difference_sum = splat(0)
    difference2_sum, asymmetry_z, excess, total_weight, variance = (
        splat(EPSILON),
        0.0,
        0.0,
        0.0,
        0.0,
    )
    for b in range(block_count):
        surprisal, weight_sum, weight2_sum = splat(1e-12), splat(1e-12), splat(1e-10)
        for t in range(frame_count):
            weight, coherence = get(weights, b, t), get(coherences, b, t)
            difference = weight * (coherence - get(opposite_coherences, b, t))
            difference_sum, difference2_sum = (
                difference_sum + difference,
                difference2_sum + difference * difference,
            )
            coherence *= get(competing_coherences, b, t) < coherence
            surprisal -= (
                weight * log(1.0 - DETECTION.max_coherence * coherence) * (sensor_count - 1)
            )
            coherence_sum += weight * coherence
            weight_sum, weight2_sum = (weight_sum + weight, weight2_sum + weight * weight)
        diffuse_sum += weight_sum * get(diffuse_coherences, b)
        # Maximise over the upper band edge: most sounds roll off, so higher bins add only noise.
        asymmetry_z = max(
            asymmetry_z, reduce_sum(difference_sum) / reduce_sum(difference2_sum) ** 0.5
        )
        excesses[b], block_weights[b], variances[b] = (
            reduce_sum(surprisal - weight_sum),
            reduce_sum(weight_sum),
            reduce_sum(weight2_sum),
        )
        excess, total_weight, variance = (
            excess + excesses[b],
            total_weight + block_weights[b],
            variance + variances[b],
        )
        mean_surprisal, line_fraction = (
            max(surprisal / weight_sum, 1.0),
            get(line_fractions, b * LANES),
        )
        bin_llr = (
            weight_sum * weight_sum / weight2_sum * (mean_surprisal - 1.0 - log(mean_surprisal))
        )
        line_llr = max(bin_llr - DETECTION.min_line_llr, 0.0) * (splat(0) < line_fraction)
        tonal_llr += line_llr
        tonal_llrs[b] = reduce_sum(line_llr)
        tonality = line_llr / (line_llr + 20.0 * (sensor_count - 1))
        put(2.0 * tonality * tonality * line_fraction, reliability, b)
    is_stationary_tone = (
        reduce_sum(tonal_llr) > DETECTION.min_tonal_llr
        and stationarity > DETECTION.min_stationarity
    )
    if not is_stationary_tone or _sum_non_tonal_excess(excesses, tonal_llrs) > 4 * variance**0.5:
        _add_broadband_reliability(
            excesses, block_weights, variances, sensor_count, rolloff, rolloff_shape, reliability
        )
    strength = (reduce_sum(coherence_sum) / total_weight * sensor_count - 1) / (sensor_count - 1)
    direct_sum = reduce_sum(coherence_sum - diffuse_sum)
    direct_fraction = direct_sum / (1.01 * total_weight - reduce_sum(diffuse_sum))
    if direct_sum < 3 * (variance / (sensor_count - 1)) ** 0.5:  # not significant
        direct_fraction = 0.0
    return (
        excess / variance**0.5,
        asymmetry_z,
        float(reduce_sum(tonal_llr)),
        strength,
        direct_fraction,
    )


@kernel
def _sum_non_tonal_excess(excesses: Doubles, tonal_llrs: Doubles) -> float:
    """Return the total excess surprisal of the blocks that neither hold nor adjoin a tone."""
    block_count, excess_sum = tonal_llrs.shape[0], 0.0
    for b in range(block_count):
        if tonal_llrs[max(b - 1, 0)] + tonal_llrs[b] + tonal_llrs[min(b + 1, block_count - 1)] == 0:
            excess_sum += excesses[b]
    return excess_sum


@kernel
def _add_broadband_reliability(
    excesses: Doubles,
    block_weights: Doubles,
    variances: Doubles,
    sensor_count: int,
    rolloff: float,
    rolloff_shape: Floats,
    reliability: Floats,
) -> None:
    """Add a baseline to `reliability`, more where three adjacent blocks exceed the noise level.

    Then divide it by 1 + `rolloff` * `rolloff_shape`. The first three arrays are (blocks,).
    """
    block_count = excesses.shape[0]
    for b in range(block_count):
        low, high = max(b - 1, 0), min(b + 1, block_count - 1)
        null_std = (variances[low] + variances[b] + variances[high]) ** 0.5
        margin = max(excesses[low] + excesses[b] + excesses[high] - null_std, 0.0)
        margin /= (block_weights[low] + block_weights[b] + block_weights[high]) * (sensor_count - 1)
        baseline = 0.3 / (1.0 + get(rolloff_shape, b))  # most sounds roll off
        broadband = baseline + margin / (margin + 0.06)
        put(
            (get(reliability, b) + broadband) / (1.0 + rolloff * get(rolloff_shape, b)),
            reliability,
            b,
        )
