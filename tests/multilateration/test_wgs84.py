"""WGS84 positions in the configuration, in messages and in exports."""

import csv
import json
import math

import numpy as np
import pytest
import soundfile
import yaml

from rtacoustic import InputError, load_config
from rtacoustic.config.geometry import Array
from rtacoustic.files.config_file import save_config
from tools.accuracy.distributed_scenes import render_scene

# The lengths of a degree at latitude 45°, from the WGS84 ellipsoid's radii of curvature.
LATITUDE_DEGREE_M, LONGITUDE_DEGREE_M = 111_131.7, 78_846.8


def convert_to_degrees(x_m, y_m):
    return 45 + y_m / LATITUDE_DEGREE_M, -120 + x_m / LONGITUDE_DEGREE_M


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The recording's path, the configuration's path, and the sources' coordinates."""
    directory, scene = tmp_path_factory.mktemp("site"), render_scene(np.random.default_rng(0))
    soundfile.write(directory / "shots.wav", scene.samples, scene.rate_hz, "FLOAT")
    positions = [[*convert_to_degrees(x, y), 310] for x, y, _ in scene.config.array.positions_m]
    (directory / "site.yaml").write_text(yaml.safe_dump({"array": {"positions_wgs84": positions}}))
    expected = [convert_to_degrees(*source_m[:2]) for _, source_m in scene.sounds]
    return directory / "shots.wav", directory / "site.yaml", np.array(expected)


def test_analyze_writes_geojson_and_csv(run_cli, site, tmp_path):
    audio_path, config_path, expected = site
    run_cli("analyze", audio_path, "-c", config_path, "-o", tmp_path / "a.geojson")
    text = run_cli("analyze", audio_path, "-c", config_path, "--format", "geojson").out
    for collection in map(json.loads, (text, (tmp_path / "a.geojson").read_text())):
        points = [feature["geometry"]["coordinates"][::-1] for feature in collection["features"]]
        assert points == pytest.approx(expected, abs=5e-5)
    table = run_cli("analyze", audio_path, "-c", config_path, "--topics", "fix", "--format", "csv")
    rows = csv.DictReader(table.out.splitlines())
    points = [(float(row["latitude_deg"]), float(row["longitude_deg"])) for row in rows]
    assert points == pytest.approx(expected, abs=5e-5)


def test_replay_stores_events_that_export_as_geojson(run_cli, site, tmp_path, endpoint):
    audio_path, config_path, expected = site
    sections = {"store": {"directory": "data"}, "publish": {"endpoint": endpoint}}
    (tmp_path / "live.yaml").write_text(config_path.read_text() + yaml.safe_dump(sections))
    result = run_cli("replay", audio_path, "-c", tmp_path / "live.yaml", "--speed", "8")
    assert result.code == 0, result.err
    features = json.loads(run_cli("events", tmp_path / "data", "--format", "geojson").out)[
        "features"
    ]
    assert [f["geometry"]["coordinates"][::-1] for f in features] == pytest.approx(
        expected, abs=5e-5
    )
    event = features[0]["properties"]  # its clip lasts until sound has crossed the array
    assert soundfile.info(event["clip"]).duration > event["clip_offset_s"] + 1.5 + 1


def test_check_describes_the_method(run_cli, site):
    assert "from its onsets" in run_cli("check", "-c", site[1], "--no-device").out


def test_geojson_without_a_wgs84_position_is_refused(run_cli, site):
    result = run_cli("analyze", site[0], "--format", "geojson")
    assert (result.code, result.out) == (2, "")
    assert "positions_wgs84" in result.err


def test_saved_configuration_loads_unchanged(site, tmp_path):
    save_config(load_config(site[1]), tmp_path / "copy.yaml")
    assert load_config(tmp_path / "copy.yaml") == load_config(site[1])


def test_heading_rotates_the_frame():
    frame = Array(origin_wgs84=(45, -120, 0), heading_deg=0).local_frame  # +x north, +y west
    assert frame.convert_to_wgs84(100, 50, 0)[:2] == pytest.approx(
        convert_to_degrees(-50, 100), abs=1e-7
    )


def test_array_may_span_the_antimeridian():
    first_m, second_m = Array(positions_wgs84=((45, 179.999), (45, -179.999))).positions_m
    assert math.dist(first_m, second_m) == pytest.approx(0.002 * LONGITUDE_DEGREE_M, abs=0.01)


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ({"positions_wgs84": ((-120, 45), (-120, 45.001))}, "swapped"),
        ({"positions_wgs84": ((40.44, -79.99), (-79.99, 40.441))}, "swapped"),
        ({"origin_wgs84": (45, 200)}, "longitude 200"),
        ({"origin_wgs84": (4026.4, -7959.4)}, "decimal degrees"),
        ({"positions_wgs84": ((45, 7, 300), (45, 7.001))}, "height_m"),
        ({"origin_wgs84": (45, 7), "origin_m": (0, 0)}, "remove one"),
        ({"positions_wgs84": ((45, 7), (45, 7.001)), "positions_m": ((0, 0), (1, 0))}, "only one"),
    ],
)
def test_invalid_coordinates_are_refused(keys, pattern):
    with pytest.raises(InputError, match=pattern):
        Array(**keys)


def test_swap_that_stays_in_range_is_warned_of(caplog):
    Array(positions_wgs84=((-79.987, 40.44), (-79.988, 40.441)))
    assert "swapped" in caplog.text
