"""Likelihood-ratio tests of regular click sequences against Poisson clutter (track scores).

The clutter rate is that of similar clicks in no sequence. So five clicks suffice in quiet water,
and among snapping shrimp a sequence must be longer, more regular or unlike the snaps.
"""

import math

import numpy as np
from numpy.typing import NDArray

from rtacoustic.array.angles import spherical_to_cartesian
from rtacoustic.clicks.measurement import MeasuredClick
from rtacoustic.dsp.jit import Doubles, Ints, kernel

# The columns of a feature vector. DIRECTION is a unit vector's first of three.
CENTROID_HZ, RMS_BANDWIDTH_HZ, LEVEL_DB, ERROR_RAD, DIRECTION = range(5)
FEATURE_COUNT = 7
MIN_CLICK_COUNT, MAX_CHAIN_LENGTH = 5, 64
MAX_LEVEL_DIFFERENCE_DB = 10.0
_MAX_MISSED_COUNT = 2  # in a row
JITTERS = (0.02, 0.06, 0.18)  # the Cauchy scales of log(interval / expected) that are tried

_MAX_LOG_DEVIATION = 0.4
_MISS_PROBABILITY = 0.1
_FALSE_SEQUENCE_RATE_HZ = 1e-5  # for each jitter; the likelihood ratio makes it an upper bound
_LOG_INTERVAL_RANGE = 6.0  # of the log-uniform prior on the first interval
_MAX_SEED_COUNT = 48
_MAX_SCORE_DROP = 8.0
_MIN_ANGLE_GATE_RAD = math.radians(5)


def extract_features(click: MeasuredClick) -> Doubles:
    """Return the feature vector. Without a direction, ERROR_RAD is infinite."""
    message = click.message
    features = np.zeros(FEATURE_COUNT)
    features[:DIRECTION] = click.centroid_hz, click.rms_bandwidth_hz, click.peak_db, math.inf
    if message.ambiguity:
        errors_deg = message.error_deg or 0.0, message.elevation_error_deg or 0.0
        features[ERROR_RAD] = math.radians(math.hypot(*errors_deg))
        features[DIRECTION:] = spherical_to_cartesian(
            message.azimuth_deg or 0.0, 1.0, message.elevation_deg or 0.0
        )
    return features


@kernel
def is_similar(a: Doubles, b: Doubles, max_level_difference_db: float) -> bool:
    """Return True if spectrum, level and direction allow two feature vectors one source."""
    if abs(a[LEVEL_DB] - b[LEVEL_DB]) > max_level_difference_db:
        return False
    narrower_hz = min(a[RMS_BANDWIDTH_HZ], b[RMS_BANDWIDTH_HZ])
    wider_hz = max(a[RMS_BANDWIDTH_HZ], b[RMS_BANDWIDTH_HZ])
    if wider_hz > 2.5 * narrower_hz:
        return False
    if abs(a[CENTROID_HZ] - b[CENTROID_HZ]) > 0.6 * (narrower_hz + wider_hz):
        return False
    squared_chord = 0.0
    for k in range(DIRECTION, FEATURE_COUNT):
        squared_chord += (a[k] - b[k]) ** 2
    return math.sqrt(squared_chord) <= _MIN_ANGLE_GATE_RAD + math.hypot(a[ERROR_RAD], b[ERROR_RAD])


@kernel
def mark_similar_rows(history: Doubles, features: Doubles) -> NDArray[np.bool_]:
    """Return which rows of `history` (clicks, features) are similar to `features`."""
    mask = np.empty(len(history), np.bool_)
    for index in range(len(history)):
        mask[index] = is_similar(history[index], features, MAX_LEVEL_DIFFERENCE_DB)
    return mask


@kernel
def evaluate_interval(elapsed_s: float, interval_s: float, jitter: float) -> tuple[float, float]:
    """Return the density in 1/s of the next click after `elapsed_s`, and its log deviation."""
    step_count = max(math.floor(elapsed_s / interval_s + 0.5), 1)
    deviation = math.log(elapsed_s / (step_count * interval_s))
    if step_count > _MAX_MISSED_COUNT + 1 or abs(deviation) > _MAX_LOG_DEVIATION:
        return 0.0, 0.0
    probability = (1 - _MISS_PROBABILITY) * _MISS_PROBABILITY ** (step_count - 1)
    return probability * jitter / (math.pi * (jitter**2 + deviation**2) * elapsed_s), deviation


@kernel
def find_sequence(
    times_s: Doubles, history_s: float, max_interval_s: float, best_chain: Ints
) -> tuple[int, float]:
    """Search backward for the most likely sequence that ends at the last of `times_s`.

    `times_s` holds the similar clicks of the last `history_s`, ascending. Returns the length, 0 if
    clutter is more likely, and the jitter. `best_chain` receives the indices, newest first.
    """
    last, chain = len(times_s) - 1, np.empty(MAX_CHAIN_LENGTH, np.int64)
    best_score, best_length, best_jitter = 0.0, 0, 0.0
    for seed in range(last - 1, max(last - 1 - _MAX_SEED_COUNT, -1), -1):
        if times_s[last] - times_s[seed] > max_interval_s:
            break
        for jitter in JITTERS:
            interval_s, chain[0], chain[1] = times_s[last] - times_s[seed], last, seed
            log_likelihood = math.log(_FALSE_SEQUENCE_RATE_HZ / (_LOG_INTERVAL_RANGE * interval_s))
            peak_score = -math.inf
            for length in range(3, MAX_CHAIN_LENGTH + 1):
                index, density, deviation = _find_predecessor(
                    times_s, chain[length - 2], interval_s, jitter, max_interval_s
                )
                if index < 0:
                    break
                chain[length - 1] = index
                interval_s *= math.exp(deviation / 2)
                log_likelihood += math.log(density)
                clutter_hz = max(
                    (last + 2 - length) / history_s,
                    # Within the chain's span, for clutter that has just begun; less one outlier.
                    (last - index - length) / (times_s[last] - times_s[index]),
                )
                score = log_likelihood - length * math.log(clutter_hz)
                if score > best_score and length >= MIN_CLICK_COUNT:
                    best_score, best_length, best_jitter = score, length, jitter
                    for k in range(length):
                        best_chain[k] = chain[k]
                peak_score = max(peak_score, score)
                if score < peak_score - _MAX_SCORE_DROP:
                    break
    return best_length, best_jitter


@kernel
def _find_predecessor(
    times_s: Doubles, current: int, interval_s: float, jitter: float, max_interval_s: float
) -> tuple[int, float, float]:
    """Return the index (or -1), density and deviation of the likeliest click before `current`."""
    best_index, best_density, best_deviation = -1, 0.0, 0.0
    for step_count in range(1, _MAX_MISSED_COUNT + 2):
        later = np.searchsorted(times_s, times_s[current] - step_count * interval_s)
        for index in range(max(later - 1, 0), min(later + 1, current)):
            elapsed_s = times_s[current] - times_s[index]
            density, deviation = evaluate_interval(elapsed_s, interval_s, jitter)
            if density > best_density and elapsed_s <= max_interval_s:
                best_index, best_density, best_deviation = index, density, deviation
    return best_index, best_density, best_deviation
