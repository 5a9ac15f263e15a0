import os
import subprocess
import sys

import pytest

CONFIG_YAML = """
array: {positions_m: [[0, 0], [5, 0], [5, 5], [0, 5]]}
locate: {region_m: {x: [0, 5], y: [0, 5]}}
"""


@pytest.mark.parametrize(
    ("command", "protected_names"),
    [
        ("train classifier sounds -o", ["other.yaml", "a.wav", "labels.csv", "a.key_secret"]),
        ("train classifier sounds -o new.safetensors --report", ["a.safetensors", "other.yaml"]),
        ("train locator -c lab.yaml -o", ["lab.yaml", "other.yaml", "labels.csv"]),
        ("calibrate sounds -c lab.yaml -o", ["lab.yaml", "a.safetensors", "labels.csv", "a.wav"]),
        ("analyze a.wav -o", ["other.yaml", "a.safetensors", "events.db"]),
        ("service -c lab.yaml -o", ["lab.yaml", "other.yaml", "a.safetensors"]),
        ("check -c lab.yaml --plot", ["lab.yaml", "a.wav"]),
    ],
)
def test_output_never_overwrites_other_file_type(
    run_cli, tmp_path, monkeypatch, command, protected_names
):
    monkeypatch.chdir(tmp_path)
    for name in ("lab.yaml", "a.wav", *protected_names):
        (tmp_path / name).write_text(CONFIG_YAML)
    for name in protected_names:
        code, _, err = run_cli(*command.split(), name)
        assert (code, err.count("\n"), name in err) == (2, 1, True)
        assert (tmp_path / name).read_text() == CONFIG_YAML


def test_stdout_escapes_unencodable_characters(tmp_path):
    (tmp_path / "pier.yaml").write_text("calibration: {full_scale_db: 170}\nmedium: {kind: water}")
    command = ["-m", "rtacoustic", "check", "-c", tmp_path / "pier.yaml", "--no-device"]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run([sys.executable, *command], env=env, capture_output=True, text=True)
    assert (result.returncode, "dB re 1 \\xb5Pa" in result.stdout) == (0, True)
