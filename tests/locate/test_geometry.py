import numpy as np
import pytest

from rtacoustic.array.geometry import Geometry
from rtacoustic.config import load_config
from rtacoustic.errors import InputError
from rtacoustic.locate.doa.wavefront import predict_doa_error_deg
from rtacoustic.locate.stage import get_locate_window

PAIR_YAML_PREFIX = "array: {positions_m: [[0, 0], [1, 0]]"


@pytest.mark.parametrize(
    ("positions_m", "expected_shape"),
    [
        ([[0, 0], [1, 1], [2, 2.001]], "line"),
        ([[0, 0, 0], [1, 0, 1], [0, 1, 0], [1, 1, 1.001]], "flat"),
        ([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 0.1]], "3-D"),
    ],
)
def test_shape_is_classified_within_position_tolerance(testbed, positions_m, expected_shape):
    assert Geometry.from_config(testbed.make_config(positions_m)).shape == expected_shape


def test_source_side_priority_is_facing_then_region_then_up(testbed):
    floor_region = {"x": [0, 1], "y": [0, 1], "z": -2}
    configs = (
        testbed.make_config(testbed.compact_array),
        testbed.make_config(testbed.compact_array, region_m=floor_region),
        testbed.make_config(
            testbed.compact_array, array={"facing": [1, 0, 1]}, region_m=floor_region
        ),
    )
    assert [
        Geometry.from_config(config).source_side_normal[2] for config in configs
    ] == pytest.approx([1, -1, 1])


@pytest.mark.parametrize("rate_hz", [2000, 8000, 16000, 31250, 44100, 48000, 384000])
def test_default_window_is_256_ms_with_128_ms_hop(testbed, rate_hz):
    window = get_locate_window(testbed.make_config(testbed.compact_array), rate_hz)
    assert window.length == 2 * window.hop == pytest.approx(0.256 * rate_hz, rel=1e-3)


def test_expected_doa_error_of_sensor_pair_matches_closed_form(testbed):
    zero_errors = {"array": {"position_error_m": 0}, "medium": {"sound_speed_error_mps": 0}}
    geometry = Geometry.from_config(testbed.make_config([[0, 0], [5, 0]], **zero_errors))
    broadside_error_deg = np.degrees(1.96 * np.sqrt(2) * 1e-5 * 343 / 5)
    assert predict_doa_error_deg(geometry, [90, 30], 1e-5) == pytest.approx(
        [broadside_error_deg, 2 * broadside_error_deg], rel=0.1
    )


@pytest.mark.parametrize(
    ("yaml_text", "expected_message"),
    [
        ("array: {positions_m: [[0, 0], [1, 0], [0, 0]]}", "sensors 1 and 3"),
        ("array: {positions_m: [[0, 0], [32000, 0]]}", "in metres"),
        (PAIR_YAML_PREFIX + ", facing: [0, 0, 0]}", "facing"),
        (PAIR_YAML_PREFIX + ", inverted: [3]}", "channel 3"),
        (PAIR_YAML_PREFIX + ", channel_delays_s: [0]}", "1 values for 2"),
        (PAIR_YAML_PREFIX + "}\nlocate: {band_hz: [900, 300]}", "low < high"),
        (PAIR_YAML_PREFIX + "}\nlocate: {band_hz: [9000, 12000]}", "8000 Hz"),
        (PAIR_YAML_PREFIX + "}\nlocate: {window_s: 0.01}", "at least 0.01"),
        (PAIR_YAML_PREFIX + "}\nlocate: {band_hz: [1000, 1005]}", "widen"),
        (PAIR_YAML_PREFIX + "}\nlocate: {ignore_deg: [10, 20, 30]}", "from, to"),
        (PAIR_YAML_PREFIX + "}\nlocate: {ignore_deg: [0, 360]}", "whole circle"),
        (PAIR_YAML_PREFIX + "}\nlocate: {region_m: {x: 1, y: 2}}", "single point"),
    ],
)
def test_invalid_config_raises_specific_error(tmp_path, yaml_text, expected_message):
    (tmp_path / "c.yaml").write_text(yaml_text)
    with pytest.raises(InputError, match=expected_message):
        get_locate_window(load_config(tmp_path / "c.yaml"), 16000)
