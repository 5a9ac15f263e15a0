import re
from xml.etree import ElementTree

import pytest

COMPACT_ARRAY_YAML = "array: {positions_m: [[-0.032, 0], [0, -0.032], [0.032, 0], [0, 0.032]]}\n"
WIDE_ARRAY_YAML = "array: {positions_m: [[0, 0], [5, 0], [5, 5], [0, 5]], position_error_m: 0.01}\n"
REGION_YAML = "locate: {region_m: {x: [0, 5], y: [0, 5]}}\n"


@pytest.fixture
def run_check(run_cli, tmp_path):
    def run_command(config_text, *options):
        (tmp_path / "lab.yaml").write_text(config_text)
        return run_cli("check", "-c", tmp_path / "lab.yaml", *options)

    return run_command


def test_check_reports_compact_array_resolution_and_model_classes(run_check, small_classifier):
    result = run_check(
        f"{COMPACT_ARRAY_YAML}classify: {{model: {small_classifier}}}", "--no-device"
    )
    assert result.code == 0
    assert "has classes drone, horn, speech" in result.out
    assert "4 sensors, flat, 0.064 m across" in result.out
    assert "taken to be above it" in result.out
    assert "tone above 3792 Hz" in result.out  # spatial aliasing: half-wavelength spacing
    assert re.search(r"positions +none", result.out)


def test_check_reports_endfire_error_and_facing_of_linear_array(run_check):
    out = run_check("array: {positions_m: [[0, 0], [0.1, 0]]}", "--no-device").out
    worst_deg = int(re.search(r"toward (\d+)°\); no elevation", out)[1])
    assert abs((worst_deg + 90) % 180 - 90) < 20
    assert "toward azimuth 90°" in out


def test_check_plots_position_error_over_region(run_check, tmp_path):
    result = run_check(
        WIDE_ARRAY_YAML + REGION_YAML, "--no-device", "--plot", tmp_path / "error.svg"
    )
    # Four path lengths with 1 cm error give 0.7 cm per axis: a 95% radius of 1.7 cm.
    assert 0.015 < float(re.search(r"100% of the region: within ([\d.]+) m", result.out)[1]) < 0.04
    assert ElementTree.parse(tmp_path / "error.svg").getroot().tag.endswith("svg")
    assert "Expected error of a fix" in (tmp_path / "error.svg").read_text()


@pytest.mark.parametrize(
    ("config_text", "options", "message"),
    [
        (
            COMPACT_ARRAY_YAML + "locate: {region_m: {x: [2, 9], y: [2, 9]}}",
            (),
            "can resolve no position",
        ),
        ("classify: {model: gone.safetensors}", (), "gone.safetensors"),
        ("", ("--plot", "error.png"), "--plot needs array.positions_m"),
        (COMPACT_ARRAY_YAML, ("--plot", "error.doc"), "end its name in .png"),
    ],
)
def test_check_reports_invalid_input(run_check, config_text, options, message):
    result = run_check(config_text, "--no-device", *options)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_check_reports_resolution_before_failing_on_missing_device(run_check):
    result = run_check(f"{COMPACT_ARRAY_YAML}input: {{device: no such microphone}}")
    assert result.code == 2
    assert "azimuth within" in result.out
    assert re.search("no such microphone|PortAudio", result.err)
