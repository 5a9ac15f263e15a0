import re

import numpy as np
import pytest

from rtacoustic.files.audio import write_audio
from rtacoustic.files.tables import write_table
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.sounds import synthesize_sound

CORNERS_M = [[0, 0, 0], [3, 0, 0], [3, 3, 0], [0, 3, 0]]


def test_evaluate_measures_locator_error_against_survey_positions(run_cli, tmp_path):
    config_path, model_path, survey_path = (
        tmp_path / name for name in ("a.yaml", "a.safetensors", "survey.csv")
    )
    config_path.write_text(
        f"array: {{positions_m: {CORNERS_M}}}\nlocate: {{region_m: {{x: [0, 3], y: [0, 3], z: 0}}}}"
    )
    sound = 0.02 * synthesize_sound("speech", 2, 16000, 0)
    received = FreeField().propagate_sound(
        sound, 16000, np.array([1.0, 2.0, 0.0]), np.array(CORNERS_M, float)
    )
    write_audio(tmp_path / "a.wav", received, 16000)
    write_table(survey_path, [{"file": "a.wav", "x_m": 1.3, "y_m": 2.4}])  # 0.5 m error
    assert run_cli("train", "locator", "-c", config_path, "-o", model_path).code == 0
    assert "add -c" in run_cli("evaluate", model_path, survey_path).err
    result = run_cli(
        "evaluate", model_path, survey_path, "-c", config_path, "--report", tmp_path / "a.html"
    )
    assert float(re.search(r"median ([\d.]+) m", result.out)[1]) == pytest.approx(0.5, abs=0.02)
    assert run_cli("evaluate", model_path, survey_path.parent, "-c", config_path).out == result.out
    assert "<td>a.wav</td>" in (tmp_path / "a.html").read_text(encoding="utf-8")
