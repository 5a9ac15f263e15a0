"""The temporal timbre features, after the Timbre Toolbox (Peeters et al., 2011)."""

import numpy as np

from rtacoustic.dsp.envelope import compute_modulation_spectrum
from rtacoustic.dsp.jit import Floats
from rtacoustic.features.framing import FeatureGroups

_LAG_COUNT = 12
_ATTACK_START, _ATTACK_END, _DURATION_THRESHOLD = 0.1, 0.9, 0.4  # fractions of the envelope peak


def compute_temporal_features(samples: Floats, rate_hz: int, hop: int) -> FeatureGroups:
    """Compute features of unit-RMS `samples` and of their RMS envelope in blocks of `hop`."""
    hop_s = hop / rate_hz
    blocks = samples[: len(samples) // hop * hop].reshape(-1, hop)
    envelope = np.sqrt(np.mean(blocks * blocks, axis=1)) + np.float32(1e-4)
    times_s = (np.arange(len(envelope)) + 0.5) * hop_s
    peak_index = int(envelope.argmax())
    normalised = envelope / envelope[peak_index]
    attack_hops = np.argmax(normalised >= _ATTACK_END) - np.argmax(normalised >= _ATTACK_START) + 1
    # Least-squares slope of the level in dB, from the peak onward.
    decay_times_s = times_s[peak_index:] - times_s[peak_index:].mean()
    decay_slope = (
        decay_times_s
        @ (20 * np.log10(normalised[peak_index:]))
        / (decay_times_s @ decay_times_s + 1e-12)
    )
    n_fft = 8 * len(envelope)
    modulation_power = compute_modulation_spectrum(envelope, n_fft)
    peak_bin = int(modulation_power.argmax())
    crossing_count = np.count_nonzero(np.signbit(samples[1:]) != np.signbit(samples[:-1]))
    values = {
        "zero_crossings_hz": crossing_count * rate_hz / len(samples),
        "autocorrelation": [
            samples[lag:] @ samples[:-lag] / len(samples) for lag in range(1, _LAG_COUNT + 1)
        ],
        "envelope_mean": envelope.mean(),
        "envelope_deviation": envelope.std(),
        "log_attack_s": np.log10(attack_hops * hop_s),
        "temporal_centroid_s": times_s @ envelope / envelope.sum(),
        "decay_db_per_s": np.clip(decay_slope, -200 / times_s[-1], 0),
        "effective_duration_s": np.count_nonzero(normalised >= _DURATION_THRESHOLD) * hop_s,
        "modulation_hz": peak_bin / (n_fft * hop_s),
        "modulation_depth": np.sqrt(modulation_power[peak_bin]),
    }
    return {name: np.array(value, np.float32) for name, value in values.items()}
