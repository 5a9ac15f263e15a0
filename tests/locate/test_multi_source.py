"""Multi-source DOA on a compact array, using about two seconds of context."""

import numpy as np
import pytest

from rtacoustic.simulate.sounds import synthesize_sound

ARRAY_CENTRE_M, ROOM_SIZE_M = np.array([3.3, 2.8, 1.2]), [7, 6, 3]


def select_secondary_bearings(bearings):
    return [bearing for bearing in bearings if bearing.rank]


def test_source_dominant_in_one_band_is_detected_in_reverberation(testbed):
    def simulate_source(sound, azimuth):
        source = ARRAY_CENTRE_M + testbed.to_cartesian(azimuth, distance_m=2)
        samples = testbed.simulate_room(
            sound, source, ARRAY_CENTRE_M + testbed.compact_array, ROOM_SIZE_M, 0.3, 30
        )
        return samples / samples.std()

    bandpass_taps = np.hanning(64) * np.cos(2 * np.pi * 2500 / 16000 * np.arange(64))
    narrowband = np.convolve(testbed.make_noise(3), bandpass_taps, "same")
    mix = 0.02 * (
        1.2 * simulate_source(testbed.make_noise(3), 40) + simulate_source(narrowband, 130)
    )
    bearings = [
        b
        for b in testbed.run_pipeline(
            testbed.make_config(testbed.compact_array, max_sources=2), mix
        )
        if b.start_s > 1
    ]
    window_count = len({bearing.end_s for bearing in bearings})
    assert window_count == 14
    for azimuth in (40, 130):
        assert np.sum(testbed.compute_angle_errors(bearings, azimuth) < 10) >= 0.8 * window_count


def test_stopped_source_is_not_reported_from_network_state(testbed):
    continuous, truncated = (
        testbed.simulate_free_field(
            testbed.make_bursts(3), testbed.to_cartesian(a), testbed.compact_array
        )
        for a in (40, 130)
    )
    truncated[24000:] = 0
    bearings = testbed.run_pipeline(
        testbed.make_config(testbed.compact_array, max_sources=2), continuous + truncated
    )
    assert 1.3 < select_secondary_bearings(bearings)[-1].end_s < 1.5 + 0.26


@pytest.mark.parametrize("elevation", [0, 45, 70, 87])
def test_single_source_yields_no_false_second_at_any_elevation(testbed, elevation):
    samples = testbed.simulate_free_field(
        testbed.make_noise(2), testbed.to_cartesian(70, elevation), testbed.compact_array
    )
    bearings = testbed.run_pipeline(
        testbed.make_config(testbed.compact_array, max_sources=2), samples
    )
    assert len(bearings) > 10
    assert select_secondary_bearings(bearings) == []


def test_horizontal_source_is_detected_with_louder_overhead_source(testbed):
    overhead = testbed.simulate_free_field(
        testbed.make_noise(2), testbed.to_cartesian(0, 88), testbed.compact_array
    )
    horizontal = testbed.simulate_free_field(
        testbed.make_bursts(2), testbed.to_cartesian(250), testbed.compact_array
    )
    bearings = testbed.run_pipeline(
        testbed.make_config(testbed.compact_array, max_sources=2), overhead + 0.5 * horizontal
    )
    is_horizontal = testbed.compute_angle_errors(bearings, 250) < 10
    assert is_horizontal.sum() >= 12
    assert all(
        b.elevation_deg > 50
        for b, matches in zip(bearings, is_horizontal, strict=True)
        if not matches
    )


@pytest.mark.parametrize("kinds", [("horn", "noise"), ("speech", "drone")])
def test_reverberant_pair_is_detected_and_each_alone_is_one_source(testbed, kinds):
    source_signals, config = [], testbed.make_config(testbed.compact_array, max_sources=2)
    for kind, azimuth in zip(kinds, (200, 290), strict=True):
        source = ARRAY_CENTRE_M + testbed.to_cartesian(azimuth, distance_m=2)
        source_signals.append(
            testbed.simulate_room(
                synthesize_sound(kind, 3, 16000),
                source,
                ARRAY_CENTRE_M + testbed.compact_array,
                ROOM_SIZE_M,
                0.6,
            )
        )
        assert len(select_secondary_bearings(testbed.run_pipeline(config, source_signals[-1]))) <= 1
    bearings = testbed.run_pipeline(config, sum(source_signals))
    for kind, azimuth in zip(kinds, (200, 290), strict=True):
        # Reverberation biases a stationary horn by more than 10°.
        tolerance_deg = 20 if kind == "horn" else 10
        assert np.sum(testbed.compute_angle_errors(bearings, azimuth) < tolerance_deg) >= 0.85 * 22


UNIT_CIRCLE = [[np.cos(angle), np.sin(angle), 0] for angle in np.arange(6) * np.pi / 3]
LINEAR_ARRAY = np.outer([-3, -1, 1, 3], [0.01, 0, 0])
TETRAHEDRON = 0.04 * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])


@pytest.mark.parametrize(
    ("sensors", "speed_mps", "rate_hz", "directions"),
    [
        (LINEAR_ARRAY, 343, 16000, [(50, 0), (120, 0)]),
        (LINEAR_ARRAY[:, ::-1], 343, 16000, [(0, -30), (0, 35)]),
        (TETRAHEDRON, 343, 16000, [(40, -40), (150, 30)]),
        (0.15 * np.array(UNIT_CIRCLE), 343, 48000, [(10, 10), (100, 40), (230, 0)]),
        (0.4 * np.array(UNIT_CIRCLE), 1500, 32000, [(40, 0), (130, 20)]),
    ],
    ids=["line", "vertical line", "3-D", "three sources on circular array", "underwater"],
)
def test_each_source_is_detected_for_all_array_shapes(
    testbed, sensors, speed_mps, rate_hz, directions
):
    source_signals = [
        testbed.simulate_free_field(
            testbed.make_bursts(rate_hz / 8000),
            testbed.to_cartesian(*angles),
            sensors,
            30,
            speed_mps,
            rate_hz,
        )
        for angles in directions
    ]
    config = testbed.make_config(sensors, speed_mps, max_sources=3)
    bearings = [
        b
        for b in testbed.run_pipeline(config, sum(source_signals), rate_hz=rate_hz)
        if b.start_s > 0.5
    ]
    window_count = len({bearing.end_s for bearing in bearings})
    assert window_count == 10
    assert len(bearings) == window_count * len(directions)
    for azimuth, elevation in directions:
        if bearings[0].azimuth_deg is None:
            errors_deg = np.abs([bearing.elevation_deg - elevation for bearing in bearings])
        else:
            errors_deg = testbed.compute_angle_errors(bearings, azimuth)
        assert np.sum(errors_deg < 7) == window_count
    assert (
        select_secondary_bearings(testbed.run_pipeline(config, source_signals[0], rate_hz=rate_hz))
        == []
    )


@pytest.mark.parametrize(
    ("tilt_deg", "directions"),
    [(60, [(54, 27)]), (60, [(94, -2)]), (60, [(134, -9), (28, 3)]), (90, [(45, -30), (130, 10)])],
)
def test_tilted_array_detects_sources_below_it_without_mirror_images(testbed, tilt_deg, directions):
    tilted_axis = testbed.to_cartesian(90, -tilt_deg, 1)
    sensors = testbed.compact_array[:, :2] @ [[1, 0, 0], tilted_axis]
    facing = {"facing": np.cross([1, 0, 0], tilted_axis).tolist()}
    mix = sum(
        testbed.simulate_free_field(
            testbed.make_bursts(2), testbed.to_cartesian(*angles), sensors, 20
        )
        for angles in directions
    )
    bearings = testbed.run_pipeline(testbed.make_config(sensors, array=facing, max_sources=3), mix)
    assert len(bearings) <= 14 * len(directions)
    for azimuth, _ in directions:
        assert np.sum(testbed.compute_angle_errors(bearings, azimuth) < 10) >= 12


@pytest.mark.parametrize(
    "sensors", [0.032 * np.array(UNIT_CIRCLE), LINEAR_ARRAY], ids=["ring", "line"]
)
def test_mains_hum_is_neither_second_source_nor_replacement_for_ignored_one(testbed, sensors):
    times = np.arange(32000)[:, None] / 16000
    hum = sum(np.sin(2 * np.pi * 50 * k * times) / k for k in range(1, 30))
    samples = hum + 0.2 * testbed.simulate_free_field(
        testbed.make_bursts(2), testbed.to_cartesian(40), sensors
    )
    bearings = testbed.run_pipeline(testbed.make_config(sensors, max_sources=2), samples)
    assert len(bearings) == 14
    assert testbed.compute_angle_errors(bearings, 40).max() < 10
    assert testbed.run_pipeline(testbed.make_config(sensors, ignore_deg=[20, 60]), samples) == []


def test_opposite_sources_of_equal_level_are_both_detected_by_three_sensors(testbed):
    sensors = 0.1 * np.array(UNIT_CIRCLE[::2])
    samples = sum(
        testbed.simulate_free_field(
            synthesize_sound(kind, 3, 16000, azimuth), testbed.to_cartesian(azimuth), sensors
        )
        for kind, azimuth in (("speech", 20), ("noise", 200))
    )
    bearings = testbed.run_pipeline(testbed.make_config(sensors, max_sources=2), samples)
    for azimuth in (20, 200):
        assert np.sum(testbed.compute_angle_errors(bearings, azimuth) < 10) >= 20
