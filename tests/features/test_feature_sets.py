import librosa
import numpy as np
import pytest

from rtacoustic.errors import InputError
from rtacoustic.features.registry import FEATURE_SETS, create_feature_set
from rtacoustic.simulate.sounds import synthesize_sound

RATE_HZ = 16000
CLASSIFIER_FEATURE_SETS = [
    name for name, extractor in FEATURE_SETS.items() if "classifier" in extractor.model_kinds
]
TIMES_S = np.arange(RATE_HZ) / RATE_HZ
NOISE = np.random.default_rng(0).standard_normal(RATE_HZ)


def compute_named_features(name, samples):
    features = create_feature_set(name, RATE_HZ, RATE_HZ)
    return dict(zip(features.names, features(np.float32(samples)), strict=True))


@pytest.mark.parametrize("name", CLASSIFIER_FEATURE_SETS)
@pytest.mark.parametrize("kind", ["speech", "drone", "claps"])
def test_features_are_invariant_to_gain_and_dc(name, kind):
    features = create_feature_set(name, RATE_HZ, RATE_HZ)
    signal = 0.01 * synthesize_sound(kind, 1, RATE_HZ, 1) + 1e-4 * NOISE
    expected = features(np.float32(signal))
    for transformed in (signal * 31.6, signal / 31.6, signal + 0.02):
        np.testing.assert_allclose(
            features(np.float32(transformed)), expected, atol=0.02, rtol=1e-3
        )


@pytest.mark.parametrize("name", CLASSIFIER_FEATURE_SETS)
@pytest.mark.parametrize(("rate_hz", "length"), [(2000, 256), (44100, 44100), (384000, 96000)])
def test_degenerate_input_gives_one_finite_value_per_name(name, rate_hz, length):
    features = create_feature_set(name, rate_hz, length)
    assert len(set(features.names)) == len(features.names)
    impulse = 1e9 * (np.arange(length) == length - 1)
    for samples in (np.zeros(length), [1], NOISE[:7], np.resize(NOISE, length // 3), impulse):
        values = features(np.array(samples, np.float32))
        assert values.shape == (len(features.names),)
        assert np.isfinite(values).all()


def test_mfcc_set_matches_librosa_mean_except_c0():
    reference = librosa.feature.mfcc(
        y=NOISE, sr=RATE_HZ, n_mfcc=30, n_mels=40, n_fft=512, hop_length=163, center=False
    )
    values = list(compute_named_features("mfcc", NOISE).values())
    np.testing.assert_allclose(values[1:], reference.mean(axis=1)[1:], atol=0.02)


def test_temporal_features_match_attack_decay_envelope():
    envelope = np.interp(TIMES_S, [0, 0.2], [0, 1]) * 10 ** (-2 * np.maximum(TIMES_S - 0.2, 0))
    values = compute_named_features("timbre", envelope * np.sin(2 * np.pi * 1000 * TIMES_S + 0.3))
    assert values["zero_crossings_hz"] == pytest.approx(2000, rel=0.01)
    assert values["autocorrelation_8"] == pytest.approx(-1, abs=0.01)
    assert 10 ** values["log_attack_s"] == pytest.approx(0.16, abs=0.025)
    assert values["decay_db_per_s"] == pytest.approx(-40, rel=0.03)
    assert values["effective_duration_s"] == pytest.approx(np.mean(envelope > 0.4), abs=0.02)
    assert values["temporal_centroid_s"] == pytest.approx(TIMES_S @ envelope / envelope.sum(), 0.02)


def test_temporal_features_recover_modulation_rate_and_depth():
    values = compute_named_features("timbre", (1 + 0.5 * np.sin(2 * np.pi * 6 * TIMES_S)) * NOISE)
    assert values["modulation_hz"] == pytest.approx(6, abs=0.2)
    assert values["modulation_depth"] == pytest.approx(0.5, abs=0.05)


def test_rich_set_detects_weak_tonal_and_fast_modulation_in_correct_bands():
    baseline = compute_named_features("rich", NOISE)

    def find_largest_increase(samples, prefix):
        values = compute_named_features("rich", samples)
        return max(
            (n for n in baseline if n.startswith(prefix)), key=lambda n: values[n] - baseline[n]
        )

    assert (
        find_largest_increase(NOISE + 0.15 * np.sin(2 * np.pi * 50 * TIMES_S), "line_peak")
        == "line_peak_2"
    )
    modulated = NOISE * (1 + 0.5 * np.sin(2 * np.pi * 90 * TIMES_S))
    assert find_largest_increase(modulated, "beat_peak").endswith("_5")  # 64 to 128 Hz


def test_gabor_features_discriminate_sweep_direction():
    sweep = np.sin(2 * np.pi * np.cumsum(300 * 20 ** (4 * TIMES_S % 1)) / RATE_HZ) + 0.01 * NOISE
    rising, falling = (
        compute_named_features("rich", sweep),
        compute_named_features("rich", sweep[::-1]),
    )
    assert max(abs(rising[n] - falling[n]) for n in rising if n.startswith("ripple")) > 1
    assert max(abs(rising[n] - falling[n]) for n in rising if n.startswith("line")) < 0.01
    # For each temporal rate, 4 upward filters precede the 4 downward filters of equal scale.
    for upward_index in (7, 8, 16, 17, 25, 26):
        upward, downward = (f"ripple_{index}_2" for index in (upward_index, upward_index + 4))
        assert rising[upward] > rising[downward] + 0.5
        assert falling[downward] > falling[upward] + 0.5


def test_unknown_feature_set_error_suggests_closest_name():
    with pytest.raises(InputError, match="timbre"):
        create_feature_set("timber", RATE_HZ, RATE_HZ)
