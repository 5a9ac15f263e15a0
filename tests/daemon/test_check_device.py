import re

import numpy as np


def test_check_captures_from_device_and_reports_dead_channel(
    pulse_server, daemon_process, simulate_sound
):
    config_path = daemon_process.write_config(
        input={
            "device": "array",
            "sample_rate": 16000,
            "channels": [2, 3, 4, 5],
            "device_channels": 6,
        }
    )
    pulse_server.start_server()
    pulse_server.play_samples(
        np.tile(np.pad(simulate_sound("noise", 2) * [1, 1, 0, 1], ((0, 0), (1, 1))), (60, 1))
    )
    result = pulse_server.run_command("check", "-c", config_path)
    assert result.returncode == 0, result.stderr
    assert "array: 6 channels at 16000 Hz" in result.stdout
    states = dict(re.findall(r"channel (\d) +(\w+),", result.stdout))
    assert states == {"2": "ok", "3": "ok", "4": "dead", "5": "ok"}
    assert "not every channel is ok" in result.stderr
