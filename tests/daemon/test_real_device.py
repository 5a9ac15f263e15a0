"""The daemon on PortAudio, with PulseAudio as the sound card."""

import csv
import signal
import subprocess
import sys
import time
from datetime import datetime
from statistics import mode

import numpy as np
import pytest

from rtacoustic.files.audio import Recording, read_audio

INPUT_SETTINGS = {"device": "array", "sample_rate": 16000, "channels": [2, 3, 4, 5]}

# Runs the CLI; after SIGUSR1, another thread repeatedly holds the GIL for 300 ms.
GIL_CONTENTION_LAUNCHER = """
import ctypes, signal, threading, time
from rtacoustic.cli import main

def hold_gil():
    while True:
        ctypes.PyDLL(None).usleep(300_000)
        time.sleep(0.05)

signal.signal(signal.SIGUSR1, lambda *_: threading.Thread(target=hold_gil, daemon=True).start())
main()
"""


def add_auxiliary_channels(microphone_samples):
    """Return the ReSpeaker layout: the microphones between two unrelated channels."""
    auxiliary_samples = (
        np.random.default_rng(1).integers(-3000, 3000, (len(microphone_samples), 2)) / 32768
    )
    return np.column_stack(
        [auxiliary_samples[:, 0], microphone_samples, auxiliary_samples[:, 1]]
    ).astype(np.float32)


def get_stream_origin_s(message):
    return datetime.fromisoformat(message["time"]).timestamp() - message["start_s"]


def test_daemon_publishes_results_without_dropouts_under_gil_contention(
    pulse_server, daemon_process, simulate_sound, small_classifier, tmp_path
):
    daemon_process.write_config(
        input=INPUT_SETTINGS,
        classify={"model": str(small_classifier)},
        store={"directory": "store", "pre_roll_s": 4, "post_roll_s": 30},
    )
    pulse_server.start_server()
    topics = ("status", "class", "bearing")
    daemon_process.start_daemon(
        "run", topics=topics, env=pulse_server.env, launcher=("-c", GIL_CONTENTION_LAUNCHER)
    )
    daemon_process.wait_for_message("status", state="running")
    daemon_process.process.send_signal(signal.SIGUSR1)
    played = add_auxiliary_channels(simulate_sound("horn", 2.5, azimuth_deg=200, pad_before_s=1))
    pulse_server.play_samples(played).wait()
    detection_s = daemon_process.wait_for_message("class", label="horn")["start_s"]
    daemon_process.wait_for_message("status", lambda status: status["end_s"] > detection_s + 4)
    assert daemon_process.stop_daemon()["lost_s"] == 0

    assert (
        mode(m["label"] for m in daemon_process.get_messages("class") if m["label"] != "unknown")
        == "horn"
    )
    assert np.median(
        [m["azimuth_deg"] for m in daemon_process.get_messages("bearing")]
    ) == pytest.approx(200, abs=2)
    captured, _ = read_audio(min((tmp_path / "store").rglob("*.wav")))
    first_sample = np.flatnonzero(captured[:, 0])[0]
    np.testing.assert_array_equal(
        captured[first_sample : first_sample + len(played)], played[:, :5]
    )


def test_daemon_recovers_from_absent_unplugged_renumbered_and_stalled_device(
    pulse_server, daemon_process, simulate_sound
):
    """With `pytest -s`, prints the duration of each step."""

    def play_and_wait_for_bearing(azimuth_deg):
        start_s = time.monotonic()
        player = pulse_server.play_samples(
            add_auxiliary_channels(simulate_sound("speech", 20, azimuth_deg))
        )
        daemon_process.wait_for_message(
            "bearing", lambda bearing: abs(bearing["azimuth_deg"] - azimuth_deg) < 3
        )
        print(f"results {time.monotonic() - start_s:.1f} s after the device connected")
        player.kill()
        return daemon_process.wait_for_message("status", state="running")

    def wait_for_device_loss():
        start_s = time.monotonic()
        status = daemon_process.wait_for_message("status", state="waiting")
        print(f"waiting {time.monotonic() - start_s:.1f} s after the device was lost")
        return status

    daemon_process.write_config(input=INPUT_SETTINGS)
    daemon_process.start_daemon("run", topics=("status", "bearing"), env=pulse_server.env)
    assert (
        "no input device matches 'array'"
        in daemon_process.wait_for_message("status", state="waiting")["problem"]
    )
    pulse_server.start_server()
    first = play_and_wait_for_bearing(40)

    pulse_server.stop_server()
    assert wait_for_device_loss()["channels"] == []
    pulse_server.write_alsa_config(
        "array", extra_config="pcm.aaa { type null }\npcm.zzz { type null }"
    )
    pulse_server.start_server()
    second = play_and_wait_for_bearing(130)

    pulse_server.server.send_signal(signal.SIGSTOP)
    assert "sends no audio" in wait_for_device_loss()["problem"]
    daemon_process.wait_for_message("status", state="waiting")  # status messages continue
    pulse_server.server.send_signal(signal.SIGCONT)
    third = play_and_wait_for_bearing(290)

    assert first["stream"] == second["stream"] == third["stream"]
    assert third["lost_s"] > second["lost_s"] > 1
    # Stream time still matches the wall clock, so every lost sample was counted.
    assert (
        np.ptp([get_stream_origin_s(bearing) for bearing in daemon_process.get_messages("bearing")])
        < 0.25
    )

    pulse_server.server.send_signal(signal.SIGSTOP)
    daemon_process.stop_daemon(signal.SIGINT)  # even though closing the device hangs


def test_overloaded_daemon_skips_audio_and_reports_overload(pulse_server, daemon_process):
    stall_launcher = GIL_CONTENTION_LAUNCHER.replace("while True:", "if True:").replace(
        "300_000", "5_500_000"
    )
    daemon_process.write_config(input=INPUT_SETTINGS)
    pulse_server.start_server()
    daemon_process.start_daemon("run", env=pulse_server.env, launcher=("-c", stall_launcher))
    daemon_process.wait_for_message("status", state="running")
    daemon_process.process.send_signal(signal.SIGUSR1)
    status = daemon_process.wait_for_message("status", lambda status: status["lost_s"] > 0)
    assert status["lost_s"] > 4.5
    assert status["state"] == "running"
    assert "overloaded" in status["problem"]
    daemon_process.stop_daemon()
    assert "overloaded" in daemon_process.log


def test_ambiguous_device_name_is_rejected(pulse_server, daemon_process):
    pulse_server.write_alsa_config("array_left", "array_right")
    pulse_server.start_server()
    result = pulse_server.run_command(
        "run", "-c", daemon_process.write_config(input=INPUT_SETTINGS)
    )
    assert result.returncode == 2
    assert "'array_left', 'array_right'" in result.stderr
    assert "Traceback" not in result.stderr


def test_unsupported_rate_error_lists_supported_rates(pulse_server, daemon_process):
    pulse_server.start_server()
    result = pulse_server.run_command(
        "run", "-c", daemon_process.write_config(input=INPUT_SETTINGS | {"sample_rate": 900_000})
    )
    assert result.returncode == 2
    assert "does not capture at 900000 Hz" in result.stderr
    assert "48000" in result.stderr
    assert "Expression" not in result.stderr  # PortAudio's own diagnostics


def test_corrupt_model_is_rejected_without_device(pulse_server, daemon_process, tmp_path):
    (tmp_path / "bad.safetensors").write_bytes(b"nonsense")
    config_path = daemon_process.write_config(
        input={"device": "array"}, classify={"model": "bad.safetensors"}
    )
    result = pulse_server.run_command("run", "-c", config_path)
    assert result.returncode == 2
    assert "bad.safetensors" in result.stderr


def test_devices_command_lists_input_device(pulse_server):
    pulse_server.start_server()
    output_lines = pulse_server.run_command("devices").stdout.splitlines()
    assert any(line.startswith("array ") and "16000" in line for line in output_lines)


def test_record_saves_exact_samples_and_appends_csv_rows(
    pulse_server, daemon_process, simulate_sound, tmp_path
):
    config_path = daemon_process.write_config(input=INPUT_SETTINGS | {"device_channels": 6})
    pulse_server.start_server()
    played = add_auxiliary_channels(simulate_sound("drone", 1))
    pulse_server.play_samples(np.tile(played, (60, 1)))
    for label_options in (["--label", "=../drone"], ["--at", "1.5,-2"]):
        result = pulse_server.run_command(
            "record", "-c", config_path, *label_options, "--seconds", 0.5, "-o", tmp_path / "set"
        )
        assert result.returncode == 0, result.stderr

    (label_row,) = csv.DictReader((tmp_path / "set/labels.csv").read_text().splitlines())
    (survey_row,) = csv.DictReader((tmp_path / "set/survey.csv").read_text().splitlines())
    assert label_row["label"] == "'=../drone"
    assert (survey_row["x_m"], survey_row["y_m"]) == ("1.5", "-2.0")
    samples, rate_hz = read_audio(tmp_path / "set" / survey_row["file"])
    assert (samples.shape, rate_hz) == ((8000, 6), 16000)
    repeated_samples = np.tile(played, (2, 1))
    starts = np.flatnonzero((played == samples[0]).all(axis=1))
    assert any(np.array_equal(repeated_samples[start : start + 8000], samples) for start in starts)
    assert Recording(tmp_path / "set" / label_row["file"]).get_start_time().tzinfo is not None


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ([], "exactly one"),
        (["--label", "a", "--azimuth", "3"], "exactly one"),
        (["--label", " "], "empty"),
        (["--at", "1;2"], "X,Y"),
        (["--azimuth", "nan"], "degrees"),
    ],
)
def test_record_validates_options_before_capture(
    run_cli, daemon_process, tmp_path, options, expected_error
):
    result = run_cli("record", "-c", daemon_process.config_path, "-o", tmp_path / "set", *options)
    assert result.code == 2
    assert expected_error in result.err


def test_missing_portaudio_fails_run_but_not_replay(daemon_process, recording_path):
    # sounddevice locates PortAudio with find_library, which returns None if it is not installed.
    launcher = (
        "import ctypes.util as u; find = u.find_library;"
        "u.find_library = lambda name: None if 'portaudio' in name else find(name);"
        "from rtacoustic.cli import main; main()"
    )

    def run_command(*arguments):
        command = [sys.executable, "-c", launcher, *arguments, "-c", daemon_process.config_path]
        return subprocess.run(command, capture_output=True, text=True)

    result = run_command("run")
    assert result.returncode == 2
    assert "libportaudio2" in result.stderr
    assert run_command("replay", recording_path, "--speed", "inf").returncode == 0
