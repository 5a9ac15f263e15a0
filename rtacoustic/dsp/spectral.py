"""Ten spectral shape descriptors, for one SIMD vector of frames at a time."""

import math

from rtacoustic.dsp.jit import Floats, kernel
from rtacoustic.dsp.lanes import LANES, frexp, load, log, shift_in, splat, sqrt, store

SPECTRAL_NAMES = (
    *("centroid_hz", "spread_hz", "skewness", "kurtosis", "slope"),
    *("decrease", "rolloff_hz", "flux", "flatness", "crest"),
)
CENTROID, SPREAD, SKEWNESS, KURTOSIS, SLOPE, DECREASE, ROLLOFF, FLUX, FLATNESS, CREST = range(10)
_ROLLOFF_FRACTION = 0.95
_EPSILON = 1e-30  # prevents division by zero for silent frames


@kernel
def compute_spectral_features(
    power: Floats, step_hz: float, reciprocals: Floats, magnitudes: Floats, features: Floats
) -> None:
    """Fill `features` (10, LANES) from `power` (bins, LANES). A silent frame gives zeros.

    `reciprocals[k]` is 1 / k. `magnitudes` (bins + 1, LANES) carries state for the flux: its last
    lane holds the previous frame, with its L2 norm in the last row. It is updated for the next
    call.
    """
    bin_count = reciprocals.shape[0]
    # m1 is the raw first moment of the magnitudes, and m2 to m4 are central; all are unnormalised.
    zero = splat(0.0)
    energy, mag_sum, m1, peak, decrease_sum, flux_dot = zero, zero, zero, zero, zero, zero
    # The geometric mean needs only one logarithm if the product is kept as mantissa and exponent.
    product, exponent_sum = splat(1.0), zero
    dc_magnitude, bin_index = sqrt(load(power, 0)), zero
    for k in range(bin_count):
        energy += load(power, k)
        magnitude = sqrt(load(power, k))
        mag_sum += magnitude
        m1 += bin_index * magnitude
        peak = max(peak, magnitude)
        decrease_sum += (magnitude - dc_magnitude) * reciprocals[k]
        flux_dot += magnitude * shift_in(load(magnitudes, k), magnitude)
        product, exponent = frexp(product * max(magnitude, _EPSILON))
        exponent_sum += exponent
        bin_index += 1.0
        store(magnitudes, k, magnitude)

    is_nonzero, inverse_sum = zero < mag_sum, 1.0 / max(mag_sum, _EPSILON)
    centroid, norm = m1 * inverse_sum, sqrt(energy)
    m2, m3, m4, cumulative_energy, rolloff_bin = zero, zero, zero, zero, zero
    bin_index = zero
    for k in range(bin_count):
        deviation = bin_index - centroid
        weighted = deviation * deviation * load(magnitudes, k)
        m2 += weighted
        m3 += weighted * deviation
        m4 += weighted * deviation * deviation
        cumulative_energy += load(power, k)
        rolloff_bin += cumulative_energy < _ROLLOFF_FRACTION * energy
        bin_index += 1.0

    variance = max(m2 * inverse_sum, 1e-12)
    norm_product = norm * shift_in(load(magnitudes, bin_count), norm)
    store(magnitudes, bin_count, norm)
    slope_scale = 12.0 / (bin_count * (bin_count * bin_count - 1.0) * step_hz)
    store(features, CENTROID, centroid * step_hz)
    store(features, SPREAD, is_nonzero * sqrt(variance) * step_hz)
    store(features, SKEWNESS, m3 * inverse_sum / (variance * sqrt(variance)))
    store(features, KURTOSIS, m4 * inverse_sum / (variance * variance))
    store(features, SLOPE, (m1 - mag_sum * ((bin_count - 1) / 2)) * slope_scale)
    store(
        features,
        DECREASE,
        decrease_sum / max(mag_sum - dc_magnitude, max(mag_sum * 1e-7, _EPSILON)),
    )
    store(features, ROLLOFF, rolloff_bin * step_hz)
    store(
        features,
        FLUX,
        (zero < norm_product) * max(1.0 - flux_dot / max(norm_product, _EPSILON), 0.0),
    )
    store(features, FLATNESS, (log(product) + exponent_sum * 0.6931471805599453) / bin_count)
    for lane in range(LANES):
        features[FLATNESS, lane] = math.exp(features[FLATNESS, lane])
    store(features, FLATNESS, is_nonzero * load(features, FLATNESS) * inverse_sum * bin_count)
    store(features, CREST, peak * inverse_sum * bin_count)
