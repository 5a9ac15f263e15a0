import json
from itertools import combinations

import numpy as np
import pytest
import soundfile
from scipy.signal import butter, correlate, resample, sosfiltfilt

from rtacoustic.array.geometry import Geometry
from rtacoustic.array.region import Region
from rtacoustic.errors import InputError
from rtacoustic.locate.position.least_squares import WeightedLeastSquaresSolver

FLOOR_REGION = {"x": [0, 10], "y": [0, 10], "z": 0}
SQUARE_REGION = {"x": [0, 5], "y": [0, 5], "z": 1.2}
LINEAR_ARRAY = np.outer(np.arange(4), [0.4, 0, 0])
ZERO_UNCERTAINTY = {"array": {"position_error_m": 0}, "medium": {"sound_speed_error_mps": 0}}


def build_region(config):
    return Region.from_config(config, Geometry.from_config(config))


def compute_arrivals_s(sensors, position, speed_mps=343.0):
    arrivals_s = np.linalg.norm(sensors - position, axis=1) / speed_mps
    return arrivals_s - arrivals_s.mean()


@pytest.mark.parametrize("position", [(2, 7, 0), (8.5, 1, 0), (5.2, 4.6, 0), (10, 6, 0)])
def test_paper_array_fixes_are_within_1_cm_in_free_field(testbed, position):
    samples = testbed.simulate_free_field(testbed.make_noise(), position, testbed.paper_array, 20)
    fixes = testbed.run_pipeline(
        testbed.make_config(testbed.paper_array, region_m=FLOOR_REGION), samples, "fix"
    )
    assert len(fixes) == 6
    assert testbed.compute_position_errors(fixes, position).max() < 0.01
    assert {(f.method, f.frame, f.z_m) for f in fixes} == {("geometry", "array", 0)}


def test_underwater_3d_fixes_are_within_1_cm(testbed):
    sensors, position = np.random.default_rng(2).uniform(-1, 1, (6, 3)), (1.1, -0.4, -1.3)
    box = {axis: [-3, 3] for axis in "xyz"}
    config = testbed.make_config(sensors, 1484, medium={"kind": "water"}, region_m=box)
    fixes = testbed.run_pipeline(
        config,
        testbed.simulate_free_field(testbed.make_noise(), position, sensors, 20, 1484),
        "fix",
    )
    assert testbed.compute_position_errors(fixes, position).max() < 0.01


def test_wide_array_tolerates_reverberation_and_sensor_position_errors(testbed):
    corner, position = np.array([1, 1.4, 0]), np.array([3.6, 1.1, 1.2])
    sound = testbed.make_bursts(2)
    samples = testbed.simulate_room(
        sound, corner + position, corner + testbed.square_array, [7.3, 7.8, 3], 0.4
    )
    config = testbed.make_config(
        testbed.square_array + testbed.rng.normal(0, 0.012, (4, 3)), region_m=SQUARE_REGION
    )
    fixes = testbed.run_pipeline(config, samples, "fix")
    assert len(fixes) >= 12
    assert np.median(testbed.compute_position_errors(fixes, position)) < 0.02
    assert (
        np.mean(testbed.compute_position_errors(fixes, position) < [f.error_m for f in fixes]) > 0.8
    )
    bearings = testbed.run_pipeline(config, samples)[-10:]
    assert testbed.compute_angle_errors(bearings, np.degrees(np.arctan2(-1.4, 1.1))).max() < 2
    assert max(abs(b.elevation_deg) for b in bearings) < 10


def test_two_sources_each_yield_a_fix(testbed):
    positions = [(1, 1.5, 1.2), (4, 3, 1.2)]
    samples = sum(
        testbed.simulate_free_field(testbed.make_bursts(), position, testbed.square_array)
        for position in positions
    )
    fixes = testbed.run_pipeline(
        testbed.make_config(testbed.square_array, region_m=SQUARE_REGION, max_sources=2),
        samples,
        "fix",
    )
    assert [f.rank for f in fixes] == [0, 1] * 6
    assert [
        np.sum(testbed.compute_position_errors(fixes, position) < 0.02) for position in positions
    ] == [6, 6]


@pytest.mark.parametrize(
    ("generator_name", "min_fix_count"), [("make_bursts", 12), ("make_horn", 6)]
)
def test_moving_source_fix_matches_mid_window_position(testbed, generator_name, min_fix_count):
    start, velocity = np.array([1, 1.3, 1.2]), np.array([1.2, 0.5, 0])
    emitted_s, upsampled = (
        np.arange(256_000) / 128_000,
        resample(getattr(testbed, generator_name)(2), 256_000),
    )
    ranges = np.linalg.norm(
        start + np.outer(emitted_s, velocity) - testbed.square_array[:, None], axis=2
    )
    received = [np.interp(emitted_s[::8], emitted_s + r / 343, upsampled / r) for r in ranges]
    samples = testbed.add_noise(np.transpose(received), 20)
    fixes = testbed.run_pipeline(
        testbed.make_config(testbed.square_array, region_m=SQUARE_REGION), samples, "fix"
    )
    assert len(fixes) >= min_fix_count  # of 14; the nearly periodic horn is often aliased
    for fix in fixes:
        assert (
            testbed.compute_position_errors([fix], start + velocity * (fix.start_s + fix.end_s) / 2)
            < 0.03
        )


@pytest.mark.parametrize("position", [(9, 5.5, 0), (500, 300, 0), (5.5, 8, 4)])
def test_source_outside_region_yields_bearing_but_no_fix(testbed, position):
    config = testbed.make_config(testbed.paper_array, region_m={"x": [3, 7], "y": [3, 7]})
    samples = testbed.simulate_free_field(testbed.make_noise(), position, testbed.paper_array)
    assert testbed.run_pipeline(config, samples, "fix") == []
    assert len(testbed.run_pipeline(config, samples)) == 6


def test_mirror_ambiguous_position_requires_array_facing(testbed):
    region = {"x": [-1, 2], "y": [-1, 3]}
    near, far = (
        testbed.simulate_free_field(testbed.make_noise(), (0.5, y, 0), LINEAR_ARRAY)
        for y in (0.8, 1.5)
    )
    config = testbed.make_config(LINEAR_ARRAY, region_m=region)
    assert testbed.run_pipeline(config, near, "fix") == []
    assert (
        testbed.compute_position_errors(
            testbed.run_pipeline(config, far, "fix"), (0.5, 1.5, 0)
        ).max()
        < 0.02
    )
    facing_config = testbed.make_config(LINEAR_ARRAY, array={"facing": [0, -1]}, region_m=region)
    assert (
        testbed.compute_position_errors(
            testbed.run_pipeline(facing_config, near, "fix"), (0.5, -0.8, 0)
        ).max()
        < 0.02
    )


def test_solver_returns_no_wrong_fix_when_hyperbolas_intersect_twice(testbed):
    sensors = np.array([[0, 0, 0], [2, 0, 0], [0, 2, 0.0]])
    solver = WeightedLeastSquaresSolver(
        build_region(
            testbed.make_config(sensors, region_m={"x": [-6, 6], "y": [-6, 6]}, **ZERO_UNCERTAINTY)
        )
    )
    positions = testbed.rng.uniform(-5, 5, (200, 3)) * (1, 1, 0)
    solved = [
        (solver.solve_position(compute_arrivals_s(sensors, p), 1e-12 * np.eye(3)), p)
        for p in positions
    ]
    assert 100 < sum(fix is not None for fix, _ in solved) < 200
    assert all(np.linalg.norm(fix.point_m - p) <= fix.error_m for fix, p in solved if fix)


@pytest.mark.parametrize(
    ("array_name", "position_std_m", "speed_std_mps", "height_std_m", "configured_height_std_m"),
    [
        ("paper_array", 0, 0, 0, 0),
        ("paper_array", 0.001, 0, 0, 0),
        ("paper_array", 0, 3, 0, 0),
        ("paper_array", 0, 0, 0.05, 0.05),
        ("square_array", 0.02, 3, 0, 0),
        ("square_array", 0.05, 0, 0.4, 0),
        ("square_array", 0, 0, 0.25, 0),
    ],
)
def test_error_radius_covers_true_position_under_model_mismatch(
    testbed, array_name, position_std_m, speed_std_mps, height_std_m, configured_height_std_m
):
    sensors, rng = getattr(testbed, array_name), testbed.rng
    config = testbed.make_config(
        sensors,
        array={"position_error_m": position_std_m},
        medium={"sound_speed_error_mps": speed_std_mps},
        region_m=FLOOR_REGION if array_name == "paper_array" else SQUARE_REGION,
        height_error_m=configured_height_std_m,
    )
    region = build_region(config)
    solver, is_covered = WeightedLeastSquaresSolver(region), []
    for _ in range(300):
        position = region.bounds_m @ [1, 0] + np.diff(region.bounds_m)[:, 0] * rng.uniform(
            0.1, 0.9, 3
        )
        position[2] += rng.normal(0, height_std_m)
        true_sensors = sensors + rng.normal(0, position_std_m, (4, 3))
        arrivals_s = compute_arrivals_s(
            true_sensors, position, 343 + rng.normal(0, speed_std_mps)
        ) + rng.normal(0, 2e-6, 4)
        if fix := solver.solve_position(arrivals_s - arrivals_s.mean(), 4e-12 * np.eye(4)):
            is_covered.append(np.linalg.norm((fix.point_m - position)[:2]) <= fix.error_m)
    assert len(is_covered) > 270
    assert (
        0.9 <= np.mean(is_covered) <= (1 if height_std_m and not configured_height_std_m else 0.995)
    )


@pytest.mark.parametrize(
    ("sensor_count", "position_std_m", "speed_std_mps"),
    [(4, 0.05, 0), (4, 0.02, 4), (8, 0.02, 2), (8, 0.05, 2), (8, 0.15, 0)],
)
def test_error_radius_follows_unstated_geometry_errors(
    testbed, sensor_count, position_std_m, speed_std_mps
):
    angles, rng = np.arange(sensor_count) * 2 * np.pi / sensor_count + np.pi / 4, testbed.rng
    sensors = 3.5 * np.c_[np.cos(angles), np.sin(angles), 0 * angles]
    config = testbed.make_config(
        sensors, medium={"sound_speed_error_mps": 2}, region_m={"x": [-3, 3], "y": [-3, 3]}
    )
    solver = WeightedLeastSquaresSolver(build_region(config), estimates_model_error=True)
    results = []
    for position in rng.uniform(-2, 2, (200, 3)) * (1, 1, 0):
        true_sensors = sensors + rng.normal(0, position_std_m, sensors.shape)
        arrivals_s = compute_arrivals_s(true_sensors, position, 343 + rng.normal(0, speed_std_mps))
        if fix := solver.solve_position(
            arrivals_s - arrivals_s.mean(), 1e-10 * np.eye(sensor_count)
        ):
            results.append((np.linalg.norm(fix.point_m - position), fix.error_m))
    errors_m, bounds_m = np.transpose(results)
    assert len(results) > 170
    assert np.mean(errors_m <= bounds_m) >= 0.9
    assert np.median(bounds_m) < 3 * np.percentile(errors_m, 95)


def test_predicted_error_matches_solver_95th_percentile(testbed):
    region, position = (
        build_region(
            testbed.make_config(testbed.paper_array, region_m=FLOOR_REGION, **ZERO_UNCERTAINTY)
        ),
        np.array([2, 7, 0]),
    )
    solver, exact_arrivals_s = (
        WeightedLeastSquaresSolver(region),
        compute_arrivals_s(testbed.paper_array, position),
    )
    noisy_arrivals_s = exact_arrivals_s + testbed.rng.normal(0, 1e-6, (400, 4))
    errors_m = [
        np.linalg.norm(solver.solve_position(t, 1e-12 * np.eye(4)).point_m - position)
        for t in noisy_arrivals_s
    ]
    expected = region.compute_expected_error_m([position], 1e-6)[0]
    assert np.percentile(errors_m, 95) == pytest.approx(expected, rel=0.15)
    # Reference: the Cramér-Rao bound for (x, y), with the emission time as a nuisance parameter.
    offsets_m = position - testbed.paper_array
    jacobian = (offsets_m / np.linalg.norm(offsets_m, axis=1, keepdims=True))[:, :2] / 343
    jacobian -= jacobian.mean(axis=0)
    covariance = 1e-12 * np.linalg.inv(jacobian.T @ jacobian)
    bound_errors_m = np.hypot(*testbed.rng.multivariate_normal([0, 0], covariance, 20_000).T)
    assert expected == pytest.approx(np.percentile(bound_errors_m, 95), rel=0.05)


@pytest.mark.parametrize(
    ("sensors", "region", "remedy"),
    [
        ("compact_array", FLOOR_REGION, r"spacing the sensors [0-9.]+ m across"),
        (LINEAR_ARRAY[:2], FLOOR_REGION, "at least 3 sensors"),
        (LINEAR_ARRAY, {"x": [0, 2], "y": [-3, 3]}, r"array\.facing"),
        (LINEAR_ARRAY, {"x": [0, 2], "y": [1, 2], "z": [1, 2]}, "at any size"),
    ],
)
def test_unresolvable_region_raises_input_error(testbed, sensors, region, remedy):
    sensors = testbed.compact_array if isinstance(sensors, str) else sensors
    with pytest.raises(InputError, match=remedy):
        testbed.run_pipeline(
            testbed.make_config(sensors, region_m=region), np.zeros((10, len(sensors))), "fix"
        )


def test_compact_array_locates_sources_on_an_offset_plane(testbed):
    config = testbed.make_config(
        testbed.compact_array, region_m={"x": [-2, 2], "y": [-2, 2], "z": -1.5}
    )
    fixes = testbed.run_pipeline(
        config,
        testbed.simulate_free_field(testbed.make_noise(), (1, -0.5, -1.5), testbed.compact_array),
        "fix",
    )
    assert testbed.compute_position_errors(fixes, (1, -0.5, -1.5)).max() < 0.03


def test_recorded_fish_fixes_match_cross_correlation_tdoas(testbed, data_directory):
    directory = data_directory / "hydrophone_xav"
    samples, rate_hz = soundfile.read(directory / "fish.flac", stop=3 * 32000)
    sensors = json.loads((directory / "geometry.json").read_text())["mics_m"]
    box = {axis: [-3, 3] for axis in "xyz"}
    config = testbed.make_config(sensors, 1484, band_hz=[100, 1000], region_m=box)
    fixes = testbed.run_pipeline(config, samples, "fix", rate_hz)
    assert len(fixes) >= 3
    assert (
        testbed.compute_position_errors(fixes, (fixes[0].x_m, fixes[0].y_m, fixes[0].z_m)).max()
        < 0.4
    )
    filtered = sosfiltfilt(butter(4, [100, 1000], "band", fs=rate_hz, output="sos"), samples.T)
    for fix in fixes:
        window = filtered[:, round(fix.start_s * rate_hz) : round(fix.end_s * rate_hz)]
        arrivals_s = compute_arrivals_s(np.array(sensors), (fix.x_m, fix.y_m, fix.z_m), 1484)
        residuals_s = [
            (correlate(window[j], window[i]).argmax() - window.shape[1] + 1) / rate_hz
            - (arrivals_s[j] - arrivals_s[i])
            for i, j in combinations(range(len(sensors)), 2)
        ]
        assert np.median(np.abs(residuals_s)) < 2 / rate_hz  # 9 cm of path difference


def locate_in_symmetric_room(testbed, sound, position):
    corner = np.array([1, 1, 0.3])  # halfway between floor and ceiling
    samples = testbed.simulate_room(
        sound, corner + position, corner + testbed.square_array, [7, 7, 3], 0.4
    )
    return testbed.run_pipeline(
        testbed.make_config(testbed.square_array, region_m=SQUARE_REGION), samples, "fix"
    )


@pytest.mark.parametrize(
    "position", [(2.1, 1.6), (2.5, 2.5), (0.8, 2.6), (1, 4), (1.2, 3.7), (3.6, 1.1)]
)
def test_fix_is_unbiased_by_reflections_stronger_than_direct_path(testbed, position):
    fixes = locate_in_symmetric_room(testbed, testbed.make_bursts(2), (*position, 1.2))
    assert len(fixes) >= 11
    assert testbed.compute_position_errors(fixes, (*position, 1.2)).max() < 0.1


@pytest.mark.parametrize("position", [(1.5, 1.5, 1.2), (0.5, 2.5, 1.2), (4, 4, 1.2)])
def test_ambiguous_reflections_yield_no_wrong_fix(testbed, position):
    for sound in (testbed.make_bursts(2), testbed.make_horn(2), testbed.make_noise(2)):
        fixes = locate_in_symmetric_room(testbed, sound, position)
        assert [f for f in fixes if testbed.compute_position_errors([f], position) > 0.2] == []
    # Control: without the reflections, every window of the last sound (noise) yields a fix.
    samples = testbed.simulate_free_field(sound, position, testbed.square_array, 20)
    config = testbed.make_config(testbed.square_array, region_m=SQUARE_REGION)
    control_fixes = testbed.run_pipeline(config, samples, "fix")
    assert len(control_fixes) == 14
    assert testbed.compute_position_errors(control_fixes, position).max() < 0.02
