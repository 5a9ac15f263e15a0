from itertools import combinations

import numpy as np
import pytest
from pyroomacoustics.experimental import tdoa

from rtacoustic import time_delays
from rtacoustic.dsp.gcc import WEIGHTINGS

RATE_HZ = 16000


def make_delayed_noise(lags, sample_count=8192, cutoff_hz=8000, noise_std=0.01):
    rng = np.random.default_rng(1)
    bins_hz = np.fft.rfftfreq(2 * sample_count, 1 / RATE_HZ)
    spectrum = np.fft.rfft(rng.standard_normal(2 * sample_count)) * (bins_hz < cutoff_hz)
    phase_shifts = np.exp(-2j * np.pi * np.outer(bins_hz, lags) / RATE_HZ)
    samples = np.fft.irfft(spectrum[:, None] * phase_shifts, axis=0)[:sample_count]
    return samples + noise_std * rng.standard_normal(samples.shape)


def compute_pair_differences(lags):
    return [second - first for first, second in combinations(lags, 2)]


@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_time_delays_recovers_fractional_delay_of_every_pair(weighting):
    lags = [0, 2.3, -1.75, 5.5]
    delays_s = time_delays(
        make_delayed_noise(lags), RATE_HZ, max_delay_s=0.001, weighting=weighting
    )
    np.testing.assert_allclose(delays_s * RATE_HZ, compute_pair_differences(lags), atol=0.01)


def test_time_delays_matches_pyroomacoustics():
    samples = make_delayed_noise([0, 3.4], noise_std=0.3)
    expected = tdoa(samples[:, 1], samples[:, 0], interp=32, fs=RATE_HZ)
    assert time_delays(samples, RATE_HZ, 0.001)[0] == pytest.approx(expected, abs=0.05 / RATE_HZ)


@pytest.mark.parametrize("max_delay_s", [0.03, None, 10])
def test_time_delays_recovers_delay_longer_than_feature_frame(max_delay_s):
    delays_s = time_delays(make_delayed_noise([0, 330.25]), RATE_HZ, max_delay_s)
    assert delays_s[0] * RATE_HZ == pytest.approx(330.25, abs=0.05)


@pytest.mark.parametrize("noise_std", [0, 1e-3])
def test_time_delays_is_accurate_for_band_limited_signal(noise_std):
    delays_s = time_delays(
        make_delayed_noise([0, 4.4], cutoff_hz=1500, noise_std=noise_std) + 0.5, RATE_HZ, 0.001
    )
    assert delays_s[0] * RATE_HZ == pytest.approx(4.4, abs=0.05)


def test_phat_rejects_low_frequency_interferer_that_biases_plain_correlation():
    interferer = 30 * make_delayed_noise([0, -6], cutoff_hz=600, noise_std=0)[::-1, ::-1]
    samples = make_delayed_noise([0, 3]) + interferer
    assert time_delays(samples, RATE_HZ, 0.001)[0] * RATE_HZ == pytest.approx(3, abs=0.05)
    assert abs(time_delays(samples, RATE_HZ, 0.001, "plain")[0] * RATE_HZ - 3) > 5


def test_time_delays_error_names_minimum_sample_count():
    with pytest.raises(ValueError, match=r"shape \(7, 2\).*at least 8 samples"):
        time_delays(np.ones((7, 2)), RATE_HZ)


@pytest.mark.parametrize(("max_delay_s", "expected_lag"), [(0.001, 7), (0.004, 40)])
def test_time_delays_returns_highest_peak_within_max_delay(max_delay_s, expected_lag):
    samples = make_delayed_noise([0, 40]) + 0.7 * make_delayed_noise([0, -7])[::-1]
    (delay_s,) = time_delays(samples, RATE_HZ, max_delay_s)
    assert delay_s * RATE_HZ == pytest.approx(expected_lag, abs=0.1)
