import numpy as np
import pytest

from rtacoustic import Config, Pipeline
from rtacoustic.config.acoustics import Level, Medium
from rtacoustic.files.audio import read_audio
from tests.levels.signals import WATER, make_sine, measure_levels


@pytest.mark.parametrize(
    ("medium", "calibration", "expected_db", "reference"),
    [
        (WATER, {}, -20, "dB re full scale"),
        (WATER, {"full_scale_db": 172.5}, 152.5, "dB re 1 µPa"),
        # 0.2 V after a gain of 10 is 0.02 V, and -170 dB is 3.16 nV/µPa: 6.32 Pa.
        (WATER, {"sensitivity_db": -170, "gain_db": 20, "full_scale_v": 2}, 136.02, "dB re 1 µPa"),
        # 0.1 V at 0.1 V/Pa is 1 Pa, the standard calibrator level.
        (Medium(), {"sensitivity_db": -20}, 93.98, "dB re 20 µPa"),
    ],
)
def test_calibrated_sine_level_is_correct_with_dc_offset(
    medium, calibration, expected_db, reference
):
    levels = measure_levels(make_sine(1000, 48000, 2) + 0.5, 48000, medium=medium, **calibration)
    assert [level.end_s for level in levels] == [1, 2]
    for level in levels:
        assert level.reference == reference
        assert level.rms_db == pytest.approx([expected_db], abs=0.02)
        assert level.peak_db == pytest.approx([expected_db + 3.01], abs=0.03)
        bands_db = dict(zip(level.bands_hz, level.bands_db[0], strict=True))
        assert bands_db.pop(1000) == pytest.approx(expected_db, abs=0.02)
        assert max(bands_db.values()) < expected_db - 60


@pytest.mark.parametrize("interval_s", [0.1, 1, 2.5])
def test_every_band_measures_sine_at_its_centre(interval_s):
    bands_hz = measure_levels(make_sine(100, 2000, 3), 2000, interval_s)[0].bands_hz
    for band, centre_hz in enumerate(bands_hz):
        level = measure_levels(make_sine(centre_hz, 2000, 3 * interval_s), 2000, interval_s)[1]
        assert level.bands_db[0][band] == pytest.approx(-20, abs=0.1), centre_hz


@pytest.mark.parametrize(("rate_hz", "last_band"), [(2000, -1), (44100, 12), (384000, 22)])
def test_bands_are_decidecades_from_10_hz_to_nyquist(rate_hz, last_band):
    (level,) = measure_levels(make_sine(100, rate_hz, 1), rate_hz)
    assert level.bands_hz == pytest.approx(
        1000 * 10 ** (np.arange(-20, last_band + 1) / 10), rel=1e-6
    )


def test_white_noise_band_levels_match_psd():
    noise = 0.1 * np.random.default_rng(0).standard_normal((60 * 8000, 2)) * [1, 0.1]
    (level,) = measure_levels(noise, 8000, 60)
    bands_hz = np.array(level.bands_hz)
    expected_db = 10 * np.log10(0.01 / 4000 * bands_hz * (10**0.05 - 10**-0.05)) - [[0], [20]]
    assert np.abs(level.bands_db - expected_db)[:, bands_hz > 99].max() < 0.3
    assert (level.start_s, level.end_s) == (0, 60)


@pytest.mark.parametrize("impulse_index", [12000, 15500, 15999, 16000])
def test_impulse_energy_is_independent_of_position(impulse_index):
    samples = np.eye(1, 32000, impulse_index)[0]
    messages = measure_levels(samples + 1e-7 * make_sine(50, 8000, 4), 8000)
    band = messages[0].bands_hz.index(1000)
    energy = sum(10 ** (level.bands_db[0][band] / 10) for level in messages)
    assert energy == pytest.approx(230.77 / 4000 / 8000, rel=0.01)


def test_input_shorter_than_interval_reports_only_resolved_bands():
    (level,) = measure_levels(make_sine(1000, 8000, 0.2), 8000, 3600)
    assert (level.end_s, level.rms_db) == (0.2, [-20])
    resolved_hz = [hz for hz, db in zip(level.bands_hz, level.bands_db[0], strict=True) if db]
    assert round(resolved_hz[0]) == 50


def test_long_interval_includes_samples_before_subscription():
    samples = np.concatenate([make_sine(200, 2000, 5) + 0.3, make_sine(300, 2000, 5, rms=0.01)])
    pipeline = Pipeline(Config(level=Level(10)), 2000, 1, topics=["level"])
    pipeline.requested_topics = []
    pipeline.process(samples[:15000])
    pipeline.requested_topics = ["level"]
    (level,) = pipeline.process(samples[15000:])
    assert level.rms_db[0] == pytest.approx(20 * np.log10(samples.std()), abs=0.01)


def test_silence_and_dc_give_null_levels():
    (level,) = measure_levels(np.tile([0.0, 0.3], (8000, 1)), 8000)
    assert level.rms_db == level.peak_db == [None, None]
    assert set(level.bands_db[0] + level.bands_db[1]) == {None}


def test_soundtrap_dc_offset_is_excluded_from_rms(data_directory):
    samples, rate_hz = read_audio(
        data_directory / "recorders" / "67416073.210610033655.flac", end_s=10
    )
    level = measure_levels(samples, rate_hz, 10)[0]
    assert level.rms_db[0] == pytest.approx(20 * np.log10(samples.std(dtype=float)), abs=0.02)
    assert level.rms_db[0] < 10 * np.log10(np.mean(samples**2)) - 3


@pytest.mark.parametrize(
    ("water_properties", "speed_mps"), [((27, 35, 10), 1539.1), ((25, 35, 1000), 1550.744)]
)
def test_sound_speed_matches_mackenzie_equation(water_properties, speed_mps):
    assert Medium("water", *water_properties).speed_mps == pytest.approx(speed_mps, abs=0.05)
