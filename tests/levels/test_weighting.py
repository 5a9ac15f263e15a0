"""Weighted levels against IEC 61672-1 and phonometry (PyOctaveBand), kurtosis and overload."""

import numpy as np
import pytest
from scipy import stats

from rtacoustic import Config, Pipeline
from rtacoustic.config.acoustics import Level, Medium
from tests.levels.signals import make_sine, measure_levels

AIR = Medium()
# Table 3, at the exact decidecade frequencies from 10 Hz to 20 kHz.
TABLE_HZ = 10 ** (np.arange(10, 44) / 10)
A_WEIGHTING_DB = [
    -70.4, -63.4, -56.7, -50.5, -44.7, -39.4, -34.6, -30.2, -26.2, -22.5, -19.1, -16.1, -13.4,
    -10.9, -8.6, -6.6, -4.8, -3.2, -1.9, -0.8, 0, 0.6, 1, 1.2, 1.3, 1.2, 1, 0.5, -0.1, -1.1, -2.5,
    -4.3, -6.6, -9.3,
]  # fmt: skip
C_WEIGHTING_DB = [
    -14.3, -11.2, -8.5, -6.2, -4.4, -3, -2, -1.3, -0.8, -0.5, -0.3, -0.2, -0.1, 0, 0, 0, 0, 0, 0,
    0, 0, 0, -0.1, -0.2, -0.3, -0.5, -0.8, -1.3, -2, -3, -4.4, -6.2, -8.5, -11.2,
]  # fmt: skip
# Table 4: the 4 kHz toneburst's duration in ms, then LAFmax and LAE relative to the steady level.
TONEBURSTS = [
    (1000, 0, 0), (500, -0.1, -3), (200, -1, -7), (100, -2.6, -10), (50, -4.8, -13),
    (20, -8.3, -17), (10, -11.1, -20), (5, -14.1, -23), (2, -18, -27), (1, -21, -30),
    (0.5, -24, -33), (0.25, -27, -36),
]  # fmt: skip


@pytest.mark.parametrize("rate_hz", [16000, 44100, 48000, 192000])
def test_frequency_weightings_match_table(rate_hz):
    is_in_band = 0.45 * rate_hz > TABLE_HZ
    sines = np.stack([make_sine(hz, rate_hz, 2) for hz in TABLE_HZ[is_in_band]], axis=1)
    level = measure_levels(sines + 0.2, rate_hz, medium=AIR)[1]
    for levels_db, table_db in ((level.laeq_db, A_WEIGHTING_DB), (level.lceq_db, C_WEIGHTING_DB)):
        errors_db = np.array(levels_db) + 20 - np.array(table_db)[is_in_band]
        assert np.abs(errors_db).max() < 0.25


@pytest.mark.parametrize(("duration_ms", "lafmax_db", "lae_db"), TONEBURSTS)
def test_toneburst_response_matches_table(duration_ms, lafmax_db, lae_db):
    steady = 0.1 * np.sin(2 * np.pi * 4000 * np.arange(96000) / 48000)
    burst = np.zeros(96000)
    burst[47988 : 47988 + round(48 * duration_ms)] = steady[: round(48 * duration_ms)]
    (level,) = measure_levels(np.stack([steady, burst], axis=1), 48000, 2, AIR)
    # The narrowest class 1 limit is 0.5 dB.
    assert level.lafmax_db[1] - level.laeq_db[0] == pytest.approx(lafmax_db, abs=0.2)
    assert level.laeq_db[1] + 3.01 - level.laeq_db[0] == pytest.approx(lae_db, abs=0.2)
    assert level.sel_db[1] - level.rms_db[0] == pytest.approx(lae_db, abs=0.05)


def test_modulated_noise_matches_phonometry():
    phonometry = pytest.importorskip("phonometry")
    noise = np.convolve(np.random.default_rng(0).standard_normal(144000), np.hanning(9), "same")
    noise *= 0.01 * (1.1 + np.sin(np.arange(144000) / 3000))
    levels = measure_levels(noise, 48000, medium=AIR)
    a, c = (phonometry.weighting_filter(noise, 48000, curve) for curve in "AC")
    expected_powers = {
        "laeq_db": np.mean(a.reshape(3, -1) ** 2, axis=1),
        "lceq_db": np.mean(c.reshape(3, -1) ** 2, axis=1),
        "lafmax_db": phonometry.time_weighting(a, 48000, "fast").reshape(3, -1).max(axis=1),
    }
    for name, powers in expected_powers.items():
        levels_db = [getattr(level, name)[0] for level in levels]
        assert levels_db == pytest.approx(10 * np.log10(powers), abs=0.05)


@pytest.mark.parametrize(("medium", "rate_hz"), [(AIR, 8000), (Medium("water"), 48000)])
def test_unsupported_weighting_is_null(medium, rate_hz):
    (level,) = measure_levels(make_sine(1000, rate_hz, 1), rate_hz, medium=medium)
    assert level.laeq_db == level.lceq_db == level.lafmax_db == [None]
    assert level.sel_db == [-20]


def test_lafmax_includes_decay_from_before_subscription():
    samples = np.concatenate([make_sine(1000, 16000, 1), make_sine(1000, 16000, 1, rms=0.001)])
    pipeline = Pipeline(Config(level=Level(1)), 16000, 1, topics=["level"])
    pipeline.requested_topics = []
    pipeline.process(samples[:20000])
    pipeline.requested_topics = ["level"]
    assert pipeline.process(samples[20000:])[0].lafmax_db == pytest.approx([-20], abs=0.02)


def test_kurtosis_matches_scipy_with_drifting_offset():
    samples = 0.01 * np.random.default_rng(0).standard_t([1000, 5], (24000, 2))
    samples += np.linspace(0.3, 0.32, 24000)[:, None]
    (level,) = measure_levels(samples, 8000, 3)
    assert level.kurtosis == pytest.approx(stats.kurtosis(samples, fisher=False), abs=0.01)


def test_overload_marks_only_clipped_interval_and_channel():
    sine = np.round(make_sine(20, 48000, 3, rms=0.7) * 32768) / 32768
    samples = np.stack([sine, sine / 16, sine, np.zeros_like(sine)], axis=1)
    samples[60000, 0] = 32767 / 32768
    samples[96000:, 2] = np.clip(sine[96000:], -0.5, 0.5)  # in an analogue stage
    levels = measure_levels(samples, 48000, medium=AIR)
    assert [np.flatnonzero(level.overload).tolist() for level in levels] == [[], [0], [2]]
    assert levels[0].kurtosis == [1.5, 1.5, 1.5, None]
    assert levels[0].laeq_db[3] is levels[0].sel_db[3] is None
    assert "overload" in levels[1].format_fields()
