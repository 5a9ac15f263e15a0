import librosa
import numpy as np
import pytest
import scipy.fft
import scipy.signal
import scipy.stats

import rtacoustic
from rtacoustic.dsp.fft import irfft_rows, rfft_rows
from rtacoustic.dsp.spectral import SPECTRAL_NAMES


def make_test_signal(sample_count, channel_count, seed=0):
    """Return coloured noise plus a tone, different per channel, with a linear gain ramp."""
    rng = np.random.default_rng(seed)
    noise = scipy.signal.lfilter(
        [1], [1, -0.9], rng.standard_normal((sample_count, channel_count)), axis=0
    )
    tone = np.sin(np.outer(np.arange(sample_count), rng.uniform(0.1, 2, channel_count)))
    return ((0.02 * noise + 0.2 * tone) * np.linspace(0.01, 1, sample_count)[:, None]).astype(
        np.float32
    )


@pytest.mark.parametrize("n", [4, 8, 16, 32, 64, 400, 512, 1024, 2048, 8192, 16384])
@pytest.mark.parametrize("row_count", [1, 11])
def test_rfft_matches_scipy_and_round_trips(n, row_count):
    frames = np.random.default_rng(n).standard_normal((row_count, n)).astype(np.float32)
    spectra, reconstructed = np.empty((row_count, n // 2 + 1), np.complex64), np.empty_like(frames)
    rfft_rows(frames, spectra)
    irfft_rows(spectra, reconstructed)
    np.testing.assert_allclose(spectra, scipy.fft.rfft(frames.astype(float)), atol=2e-6 * n**0.5)
    np.testing.assert_allclose(reconstructed, frames, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.parametrize(
    ("rate_hz", "n_fft", "hop", "n_mels", "n_mfcc", "channel_count"),
    [
        (16000, 512, 256, 40, 20, 4),
        (48000, 1024, 512, 40, 20, 1),
        (22050, 2048, 512, 128, 13, 2),
        (16000, 400, 160, 26, 26, 3),
        (16000, 255, 300, 128, 5, 1),
        (1600, 128, 64, 12, 1, 33),
        (384000, 8192, 4096, 64, 30, 1),
    ],
)
def test_mfcc_matches_librosa(rate_hz, n_fft, hop, n_mels, n_mfcc, channel_count):
    samples = make_test_signal(50_000, channel_count)
    samples[20_000:24_000] = 0
    filters = librosa.filters.mel(sr=rate_hz, n_fft=n_fft, n_mels=n_mels)
    power = abs(librosa.stft(samples.T, n_fft=n_fft, hop_length=hop, center=False)) ** 2
    levels_db = librosa.power_to_db(filters @ power, top_db=None)
    expected = librosa.feature.mfcc(S=levels_db, n_mfcc=n_mfcc).transpose(2, 0, 1)
    actual = rtacoustic.mfcc(samples, rate_hz, n_fft=n_fft, hop=hop, n_mels=n_mels, n_mfcc=n_mfcc)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * abs(expected).max())


def compute_reference_features(signal, rate_hz):
    magnitudes = abs(librosa.stft(signal.astype(float), n_fft=512, hop_length=256, center=False))
    bins_hz = np.fft.rfftfreq(512, 1 / rate_hz)
    distributions = magnitudes / magnitudes.sum(axis=0)
    moments = np.array(
        [scipy.stats.rv_discrete(values=(bins_hz, p)).stats(moments="sk") for p in distributions.T]
    )
    cosine_distances = map(
        scipy.spatial.distance.cosine, magnitudes.T[1:], magnitudes.T[:-1], strict=True
    )
    decrease_terms = (magnitudes[1:] - magnitudes[0]) / np.arange(1, 257)[:, None]
    return {
        "centroid_hz": librosa.feature.spectral_centroid(S=magnitudes, sr=rate_hz)[0],
        "spread_hz": librosa.feature.spectral_bandwidth(S=magnitudes, sr=rate_hz)[0],
        "skewness": moments[:, 0],
        "kurtosis": moments[:, 1] + 3,
        "slope": np.polyfit(bins_hz, magnitudes, 1)[0],
        "decrease": decrease_terms.sum(axis=0) / magnitudes[1:].sum(axis=0),
        "rolloff_hz": librosa.feature.spectral_rolloff(
            S=magnitudes**2, sr=rate_hz, roll_percent=0.95
        )[0],
        "flux": [0, *cosine_distances],
        "flatness": scipy.stats.gmean(magnitudes) / magnitudes.mean(axis=0),
        "crest": magnitudes.max(axis=0) / magnitudes.mean(axis=0),
    }


def test_spectral_features_match_librosa_and_scipy():
    samples = make_test_signal(40_000, 5)  # spans several chunks
    actual = rtacoustic.spectral_features(samples, 16000)
    for channel in (0, 4):
        expected = compute_reference_features(samples[:, channel], 16000)
        assert tuple(expected) == SPECTRAL_NAMES
        for index, (name, values) in enumerate(expected.items()):
            tolerance = 1e-4 * np.max(np.abs(values))
            np.testing.assert_allclose(
                actual[:, channel, index], values, 1e-3, tolerance, err_msg=name
            )


@pytest.mark.parametrize(
    "signal",
    [
        np.zeros(4000),
        np.ones(4000),
        np.sign(np.sin(np.arange(4000) * 0.1)),
        np.full(4000, 1e-40),
        1e-14 * np.sin(np.arange(4000)),
        2e9 * np.sin(np.arange(4000)),
        np.eye(1, 4000, 700)[0],
    ],
    ids=["silence", "dc", "clipped", "denormal", "tiny_amplitude", "huge_amplitude", "impulse"],
)
def test_degenerate_signals_give_finite_features_and_zero_delay(signal):
    assert np.isfinite(rtacoustic.mfcc(signal, 16000)).all()
    assert np.isfinite(rtacoustic.spectral_features(signal, 16000)).all()
    for weighting in ("phat", "scot", "roth", "plain"):
        delays = rtacoustic.time_delays(np.c_[signal, signal], 16000, 0.001, weighting)
        assert abs(delays) < 1e-6


def test_mfcc_is_independent_of_dtype_and_memory_layout():
    int16_samples = (make_test_signal(3000, 2) * 32767).astype(np.int16)
    expected = rtacoustic.mfcc(int16_samples / 32768, 16000)
    for samples in (
        int16_samples,
        int16_samples.astype(np.int32) << 16,
        np.asfortranarray(int16_samples / 32768),
    ):
        np.testing.assert_array_equal(rtacoustic.mfcc(samples, 16000), expected)


def test_mfcc_is_empty_for_input_shorter_than_frame():
    assert rtacoustic.mfcc(np.zeros((511, 2)), 16000).shape == (0, 2, 20)


@pytest.mark.parametrize(
    ("samples", "options", "message_pattern"),
    [
        (np.full(999, np.nan), {}, "NaN"),
        (np.zeros((2, 999)), {}, r"\(samples, channels\)"),
        (np.zeros(999), {"hop": 0}, "hop"),
        (np.zeros(999), {"n_mfcc": 41}, "n_mels"),
    ],
)
def test_mfcc_error_names_invalid_argument(samples, options, message_pattern):
    with pytest.raises(rtacoustic.InputError, match=message_pattern):
        rtacoustic.mfcc(samples, 16000, **options)
