import csv
import json

import numpy as np
import pytest
import soundfile

from rtacoustic.pipeline.core import Pipeline

UNIT_CIRCLE = np.array([[np.cos(a), np.sin(a), 0] for a in np.arange(8) * np.pi / 4])
RANDOM_POSITIONS = np.random.default_rng(1).uniform(-1, 1, (32, 3))
LINEAR_ARRAY = np.outer(np.arange(4), [0.03, 0, 0])
TIMES_S = np.arange(16000) / 16000


@pytest.mark.parametrize(
    ("sensors", "speed_mps", "rate_hz"),
    [
        (0.015 * UNIT_CIRCLE[::2], 343, 16000),
        (0.032 * UNIT_CIRCLE[::2], 343, 2000),
        (0.016 * UNIT_CIRCLE[::2], 1500, 16000),
        (0.05 * UNIT_CIRCLE, 343, 44100),
        (0.1 * RANDOM_POSITIONS, 343, 48000),
        (3 * RANDOM_POSITIONS[:5], 343, 16000),
        (20 * RANDOM_POSITIONS[:5], 1500, 2000),
        (0.05 * RANDOM_POSITIONS[:4], 1500, 384000),
        (40 * UNIT_CIRCLE[::2], 343, 8000),
    ],
)
def test_planar_and_3d_arrays_estimate_azimuth_and_elevation(testbed, sensors, speed_mps, rate_hz):
    kind = "water" if speed_mps > 1000 else "air"
    config = testbed.make_config(sensors, speed_mps, medium={"kind": kind}, onsets=False)
    duration_s = 2.1 if np.ptp(sensors) > 50 else 0.6
    samples = testbed.simulate_free_field(
        testbed.make_noise(duration_s, rate_hz),
        testbed.to_cartesian(200, 30),
        sensors,
        35,
        speed_mps,
        rate_hz,
    )
    bearings = testbed.run_pipeline(config, samples, rate_hz=rate_hz)
    assert len(bearings) >= 3
    assert testbed.compute_angle_errors(bearings, 200).max() < 1
    assert [b.elevation_deg for b in bearings] == pytest.approx([30] * len(bearings), abs=2)


def test_planar_array_resolves_mirror_ambiguity_by_facing(testbed):
    samples = testbed.simulate_free_field(
        testbed.make_noise(), testbed.to_cartesian(10, -40), testbed.compact_array
    )
    above = testbed.run_pipeline(testbed.make_config(testbed.compact_array), samples)[0]
    below = testbed.run_pipeline(
        testbed.make_config(testbed.compact_array, array={"facing": [0, 0, -1]}), samples
    )[0]
    assert (above.elevation_deg, below.elevation_deg) == pytest.approx((40, -40), abs=1)
    assert above.ambiguity == "mirror"


@pytest.mark.parametrize(
    ("sensors", "array", "azimuth"),
    [
        (LINEAR_ARRAY, {}, 50),
        (LINEAR_ARRAY[::-1], {}, 310),
        (LINEAR_ARRAY, {"facing": [0, -1]}, 310),
        (LINEAR_ARRAY[::3], {}, 50),
    ],
)
def test_linear_array_reports_left_side_unless_facing_is_set(testbed, sensors, array, azimuth):
    samples = testbed.simulate_free_field(testbed.make_noise(), testbed.to_cartesian(310), sensors)
    bearing = testbed.run_pipeline(testbed.make_config(sensors, array=array), samples)[0]
    assert bearing.azimuth_deg == pytest.approx(azimuth, abs=1)
    assert (bearing.elevation_deg, bearing.elevation_error_deg) == (None, None)
    assert bearing.ambiguity == "cone"


def test_unobservable_angle_is_none(testbed):
    vertical_array, heading = LINEAR_ARRAY[:, ::-1], {"heading_deg": 10}
    samples = testbed.simulate_free_field(
        testbed.make_noise(), testbed.to_cartesian(70, -25), vertical_array
    )
    bearing = testbed.run_pipeline(testbed.make_config(vertical_array, array=heading), samples)[0]
    assert (bearing.azimuth_deg, bearing.error_deg, bearing.compass_deg) == (None, None, None)
    assert bearing.elevation_deg == pytest.approx(-25, abs=1)
    overhead = testbed.run_pipeline(
        testbed.make_config(testbed.compact_array),
        testbed.simulate_free_field(testbed.make_bursts(), [0, 0, 50], testbed.compact_array),
    )[0]
    assert overhead.azimuth_deg is None
    assert overhead.elevation_deg > 88


def test_compass_bearing_is_heading_minus_azimuth(testbed):
    config = testbed.make_config(testbed.compact_array, array={"heading_deg": 90})
    bearing = testbed.run_pipeline(
        config,
        testbed.simulate_free_field(
            testbed.make_noise(), testbed.to_cartesian(120), testbed.compact_array
        ),
    )[0]
    assert bearing.compass_deg == pytest.approx(330, abs=0.5)


def test_near_field_azimuth_is_relative_to_array_centre(testbed):
    sensors = np.outer(np.arange(8), [0, 0.12, 0])
    samples = testbed.simulate_free_field(testbed.make_noise(), [0.3, 0.12, 0], sensors)
    bearings = testbed.run_pipeline(testbed.make_config(sensors, array={"facing": [1, 0]}), samples)
    assert testbed.compute_angle_errors(bearings, 315).max() < 1


@pytest.mark.parametrize("frequency_hz", [300, 1000, 2417])
@pytest.mark.parametrize("snr_db", [10, 80])
def test_pure_tone_azimuth_is_within_3_degrees(testbed, frequency_hz, snr_db):
    for sensors, azimuth in ((testbed.compact_array, 250), (LINEAR_ARRAY, 90), (LINEAR_ARRAY, 55)):
        samples = testbed.simulate_free_field(
            np.sin(2 * np.pi * frequency_hz * TIMES_S),
            testbed.to_cartesian(azimuth),
            sensors,
            snr_db,
        )
        bearings = testbed.run_pipeline(testbed.make_config(sensors), samples)
        assert len(bearings) >= 5
        assert np.median(testbed.compute_angle_errors(bearings, azimuth)) < 3


def test_tone_above_spatial_nyquist_is_marked_aliased(testbed):
    sensors = 0.3 * UNIT_CIRCLE[::2]
    samples = testbed.simulate_free_field(
        np.sin(2 * np.pi * 3000 * TIMES_S), testbed.to_cartesian(20), sensors, 10
    )
    bearings = testbed.run_pipeline(testbed.make_config(sensors), samples)
    assert {b.ambiguity for b in bearings} == {"aliased"}


@pytest.mark.parametrize("array_name", ["compact_array", "paper_array", "square_array"])
def test_silence_dc_and_uncorrelated_noise_yield_no_bearings(testbed, array_name):
    config = testbed.make_config(getattr(testbed, array_name))
    for samples in (np.zeros((8000, 4)), np.ones((8000, 4)), testbed.rng.normal(size=(300_000, 4))):
        assert testbed.run_pipeline(config, samples) == []


def test_diffuse_noise_yields_no_bearings(testbed):
    assert (
        testbed.run_pipeline(
            testbed.make_config(testbed.compact_array),
            testbed.make_diffuse_noise(testbed.compact_array, 2),
        )
        == []
    )


def make_hum(frequency_hz, harmonics, duration_s=1):
    times = np.arange(16000 * duration_s) / 16000
    return sum(np.sin(2 * np.pi * frequency_hz * k * times + k * k) / k for k in harmonics)[:, None]


@pytest.mark.parametrize("frequency_hz", [50, 49.93, 60])
@pytest.mark.parametrize("harmonics", [[1], [1, 2, 3], range(1, 20, 2), range(1, 120)])
@pytest.mark.parametrize("snr_db", [10, 50])
def test_mains_hum_yields_no_bearings(testbed, frequency_hz, harmonics, snr_db):
    for sensors in (testbed.compact_array, LINEAR_ARRAY, testbed.square_array):
        samples = testbed.add_noise(make_hum(frequency_hz, harmonics) * [1, 0.9, 1.1, 1], snr_db)
        assert testbed.run_pipeline(testbed.make_config(sensors), samples) == []


@pytest.mark.parametrize("azimuth", [90, 140])
def test_source_is_located_despite_mains_hum(testbed, azimuth):
    samples = testbed.simulate_free_field(
        testbed.make_bursts(), testbed.to_cartesian(azimuth), LINEAR_ARRAY
    ) + 3 * make_hum(50, range(1, 12))
    bearings = testbed.run_pipeline(testbed.make_config(LINEAR_ARRAY), samples)
    assert len(bearings) >= 5
    assert testbed.compute_angle_errors(bearings, azimuth).max() < 3


def test_error_bounds_cover_true_azimuth_and_widen_with_rt60(testbed):
    centre, is_covered, bounds_by_rt60 = np.array([3.3, 2.8, 1.2]), [], {0.2: [], 0.7: []}
    config = testbed.make_config(testbed.compact_array)
    for rt60, bounds_deg in bounds_by_rt60.items():
        for azimuth in (25, 140, 260):
            source = centre + testbed.to_cartesian(azimuth, distance_m=2)
            samples = testbed.simulate_room(
                testbed.make_bursts(2), source, centre + testbed.compact_array, [7, 6, 3], rt60
            )
            bearings = testbed.run_pipeline(config, samples)
            assert len(bearings) >= 12
            assert np.median(testbed.compute_angle_errors(bearings, azimuth)) < 3
            is_covered += list(
                testbed.compute_angle_errors(bearings, azimuth) <= [b.error_deg for b in bearings]
            )
            bounds_deg += [b.error_deg for b in bearings]
    assert np.mean(is_covered) >= 0.9
    assert 1.2 * np.median(bounds_by_rt60[0.2]) < np.median(bounds_by_rt60[0.7]) < 10


def test_reverberant_tone_errors_are_within_three_times_the_bound(testbed):
    centre, sensors, ratios = np.array([1.3, 4.8, 1.2]), 0.08 * RANDOM_POSITIONS[:4], []
    for source in ([5, 3, 1.5], [4.4, 5.3, 1], [2, 1.1, 1.7]):
        azimuth = np.degrees(np.arctan2(*(source - centre)[1::-1]))
        for sound in (testbed.make_horn(), np.sin(2 * np.pi * 1130 * TIMES_S)):
            samples = testbed.simulate_room(sound, source, centre + sensors, [7, 6, 3], 0.7)[6000:]
            with_azimuth = [
                b
                for b in testbed.run_pipeline(testbed.make_config(sensors), samples)
                if b.error_deg
            ]
            ratios += list(
                testbed.compute_angle_errors(with_azimuth, azimuth)
                / [b.error_deg for b in with_azimuth]
            )
    assert len(ratios) >= 12
    assert max(ratios) < 3
    # A calibrated 95% bound of a normal error gives a median ratio of 0.34; inflated bounds give 0.
    assert np.median(ratios) > 0.17


def test_clap_yields_bearing_for_direct_path_only(testbed):
    centre, config = (
        np.array([3.3, 2.8, 1.2]),
        testbed.make_config(testbed.compact_array, max_sources=2),
    )
    for azimuth, start in ((75, 4500), (190, 5300), (320, 5900)):
        clap = np.zeros(16000)
        clap[start : start + 400] = testbed.make_noise(0.025) * np.exp(-np.arange(400) / 60)
        source = centre + testbed.to_cartesian(azimuth, distance_m=2)
        bearings = testbed.run_pipeline(
            config,
            testbed.simulate_room(clap, source, centre + testbed.compact_array, [7, 6, 3], 0.6, 30),
        )
        assert bearings[0].end_s < start / 16000 + 0.16
        assert testbed.compute_angle_errors(bearings, azimuth).max() < 3


@pytest.mark.parametrize(
    "sensors", [0.032 * UNIT_CIRCLE[::2], 0.05 * UNIT_CIRCLE, UNIT_CIRCLE[::2]]
)
def test_two_sources_are_ranked_and_one_yields_no_false_second(testbed, sensors):
    loud, quiet = (
        testbed.simulate_free_field(testbed.make_bursts(), testbed.to_cartesian(a), sensors)
        for a in (40, 130)
    )
    config = testbed.make_config(sensors, max_sources=3)
    bearings = testbed.run_pipeline(config, loud + 0.7 * quiet)
    assert [b.rank for b in bearings] == [0, 1] * 6
    for first, second in zip(bearings[::2], bearings[1::2], strict=True):
        assert first.strength >= second.strength
        assert sorted([first.azimuth_deg, second.azimuth_deg]) == pytest.approx([40, 130], abs=5)
    assert [b.rank for b in testbed.run_pipeline(config, loud)] == [0] * 6


@pytest.mark.parametrize("ignore", [[350, 20], [[-10, 20], [200, 210]]])
@pytest.mark.parametrize("sensors", [0.032 * UNIT_CIRCLE[::2], UNIT_CIRCLE[::2]])
def test_source_in_ignored_sector_does_not_mask_another(testbed, ignore, sensors):
    fan = testbed.simulate_free_field(testbed.make_noise(), testbed.to_cartesian(5), sensors)
    voice = testbed.simulate_free_field(testbed.make_bursts(), testbed.to_cartesian(120), sensors)
    config = testbed.make_config(sensors, ignore_deg=ignore)
    assert testbed.run_pipeline(config, fan) == []
    bearings = testbed.run_pipeline(config, fan + voice)
    assert len(bearings) >= 5
    assert testbed.compute_angle_errors(bearings, 120).max() < 5


@pytest.mark.parametrize("weighting", ["phat", "scot", "roth", "plain"])
@pytest.mark.parametrize("array_name", ["compact_array", "square_array"])
def test_tdoa_is_second_arrival_minus_first(testbed, weighting, array_name):
    sensors, source = getattr(testbed, array_name), [1, 3.5, 1.2]
    config = testbed.make_config(sensors, weighting=weighting)
    delays = testbed.run_pipeline(
        config, testbed.simulate_free_field(testbed.make_noise(), source, sensors), "delays"
    )[0]
    arrivals = np.linalg.norm(sensors - source, axis=1) / 343
    assert delays.pairs == [(1, 2), (1, 3), (1, 4), (2, 3), (2, 4), (3, 4)]
    expected = [arrivals[j - 1] - arrivals[i - 1] for i, j in delays.pairs]
    assert delays.delays_s == pytest.approx(expected, abs=3e-7)
    assert min(delays.strengths) > 0.9


def test_plain_weighting_favours_louder_band_and_phat_wider_band(testbed):
    spectrum, pair = np.fft.rfft(testbed.make_noise()), LINEAR_ARRAY[::3]
    low = np.arange(len(spectrum)) < 1500
    samples = 30 * testbed.simulate_free_field(
        np.fft.irfft(spectrum * low), testbed.to_cartesian(80), pair, 60
    )
    samples += testbed.simulate_free_field(
        np.fft.irfft(spectrum * ~low), testbed.to_cartesian(85), pair, 60
    )
    plain, phat = (
        testbed.run_pipeline(testbed.make_config(pair, weighting=w), samples)[2]
        for w in ("plain", "phat")
    )
    assert (plain.azimuth_deg, phat.azimuth_deg) == pytest.approx((80, 85), abs=1)


def test_channel_delay_polarity_and_gain_are_compensated(testbed):
    channel_delays_s = np.array([0, 37.5e-6, -1e-3, 0])
    samples = testbed.simulate_free_field(
        testbed.make_noise(), testbed.to_cartesian(65), testbed.compact_array
    )
    phase_cycles = np.outer(np.fft.rfftfreq(16000, 1 / 16000), channel_delays_s)
    samples = np.fft.irfft(
        np.fft.rfft(samples, axis=0) * np.exp(-2j * np.pi * phase_cycles), axis=0
    )
    config = testbed.make_config(
        testbed.compact_array,
        array={"channel_delays_s": channel_delays_s.tolist(), "inverted": [4]},
    )
    bearings = testbed.run_pipeline(config, samples * [1, 2, 1, -1])
    assert testbed.compute_angle_errors(bearings, 65).max() < 0.5
    assert bearings[0].strength > 0.9


@pytest.mark.parametrize("gain", [0.4, 1, 2.5])
def test_high_band_is_downweighted_only_under_sensor_gain_mismatch(testbed, gain):
    high = np.fft.rfftfreq(16000, 1 / 16000) > 4500
    spectrum = np.fft.rfft(testbed.make_noise())
    low, high_samples = (
        testbed.simulate_free_field(
            np.fft.irfft(spectrum * band),
            testbed.to_cartesian(azimuth),
            testbed.compact_array,
            None,
        )
        for band, azimuth in ((~high, 40), (high, 46))
    )
    bearings = testbed.run_pipeline(
        testbed.make_config(testbed.compact_array),
        testbed.add_noise(low + high_samples * [gain, 1, 1, 1], 30),
    )
    assert len(bearings) == 6
    assert testbed.compute_angle_errors(bearings, 46 if gain == 1 else 40).max() < 2.5


def test_dead_channel_is_excluded(testbed):
    samples = testbed.simulate_free_field(
        testbed.make_noise(4), testbed.to_cartesian(300), testbed.compact_array
    )
    samples[16000:, 1] = 0
    config = testbed.make_config(testbed.compact_array)
    assert testbed.run_pipeline(config, samples, "delays")[-1].pairs == [(1, 3), (1, 4), (3, 4)]
    assert testbed.compute_angle_errors(testbed.run_pipeline(config, samples)[-8:], 300).max() < 1


@pytest.mark.parametrize("array_name", ["compact_array", "square_array"])
def test_bearings_are_independent_of_block_size_and_subscriptions(testbed, array_name):
    sensors = getattr(testbed, array_name)
    samples = 0.05 * testbed.simulate_free_field(testbed.make_bursts(2), [1, 3.5, 1.2], sensors, 10)
    config = testbed.make_config(sensors, max_sources=2)

    def extract_bearing_values(messages):
        return [(m.end_s, m.azimuth_deg, m.error_deg) for m in messages if m.topic == "bearing"]

    single_block, chunked = (
        Pipeline(config, sample_rate=16000, channels=4, topics=["bearing", "delays"]) for _ in "ab"
    )
    chunked_values = []
    for start in range(0, len(samples), 333):
        chunked.requested_topics = ["bearing"] if start > 16000 else []
        chunked_values += extract_bearing_values(chunked.process(samples[start : start + 333]))
    assert len(chunked_values) >= 7
    assert (
        chunked_values
        == extract_bearing_values(single_block.process(samples))[-len(chunked_values) :]
    )


def test_recorded_azimuths_match_ground_truth(testbed, data_directory):
    directory = data_directory / "ntnu_tri"
    config = testbed.make_config(json.loads((directory / "geometry.json").read_text())["mics_m"])
    errors_deg = []
    for row in csv.DictReader((directory / "truth.csv").read_text().splitlines()):
        samples, rate_hz = soundfile.read(directory / row["file"])
        bearings = testbed.run_pipeline(config, samples - samples.mean(axis=0), rate_hz=rate_hz)
        with_azimuth = [b for b in bearings if b.azimuth_deg is not None]
        errors_deg += list(testbed.compute_angle_errors(with_azimuth, float(row["azimuth_deg"])))
    assert len(errors_deg) > 0.9 * 280
    assert np.median(errors_deg) < 3.5


@pytest.mark.parametrize(
    ("rate_hz", "sound_hz", "settings"),
    [(48000, (10000, 12000), {"band_hz": [10000, 12000]}), (16000, (6000, 7000), {})],
)
def test_high_narrowband_source_is_distinguished_from_spatial_alias(
    testbed, rate_hz, sound_hz, settings
):
    config, bins_hz = (
        testbed.make_config(testbed.compact_array, **settings),
        np.fft.rfftfreq(rate_hz // 2, 1 / rate_hz),
    )
    in_band = (sound_hz[0] < bins_hz) & (bins_hz < sound_hz[1])
    for azimuth in range(5, 90, 7):
        sound = np.fft.irfft(np.fft.rfft(testbed.make_noise(0.5, rate_hz)) * in_band)
        samples = testbed.simulate_free_field(
            sound, testbed.to_cartesian(azimuth, 10), testbed.compact_array, rate_hz=rate_hz
        )
        bearings = testbed.run_pipeline(config, samples, rate_hz=rate_hz)
        assert len(bearings) == 2
        assert testbed.compute_angle_errors(bearings, azimuth).max() < 5
