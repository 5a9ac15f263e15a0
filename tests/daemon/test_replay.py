"""The daemon on the simulated device."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import rtacoustic
from rtacoustic.capture.replay import ReplaySource
from rtacoustic.daemon.loop import Daemon
from rtacoustic.files.audio import write_audio
from rtacoustic.messages.codec import TOPICS, encode_json_lines
from rtacoustic.messages.terminal import format_message
from tests.recorder_files import make_noise, write_harp_file

RESULT_TOPICS = [
    topic for topic in TOPICS if topic not in ("status", "range", "sonar", "fix", "click")
]


def replay_and_subscribe(config_path, source, topics):
    """Run a daemon in this process and yield every message that a subscriber receives."""
    with Daemon(rtacoustic.load_config(config_path), source, wait_for_subscriber=True) as daemon:
        thread = threading.Thread(target=daemon.run)
        thread.start()
        try:
            with rtacoustic.subscribe(
                daemon.endpoint, [*topics, "status"], timeout_s=180
            ) as subscription:
                for message in subscription:
                    yield message
                    if message.topic == "status" and message.state == "stopping":
                        return
        finally:
            daemon.stop()
            thread.join()


def parse_topic_messages(lines, topic):
    messages = (json.loads(line) for line in lines.splitlines())
    masked_fields = {"stream": 0, "time": 0, "file": 0}
    return [message | masked_fields for message in messages if message["topic"] == topic]


def test_replay_messages_equal_analyze_output(
    run_cli, daemon_process, recording_path, small_classifier
):
    config_path = daemon_process.write_config(classify={"model": str(small_classifier)})
    messages = list(
        replay_and_subscribe(config_path, ReplaySource([recording_path], speed=20), RESULT_TOPICS)
    )
    analyze_output = run_cli(
        "analyze", recording_path, "-c", config_path, "--topics", ",".join(RESULT_TOPICS)
    ).out
    for topic in RESULT_TOPICS:
        assert (
            parse_topic_messages(encode_json_lines(messages), topic)
            == parse_topic_messages(analyze_output, topic)
            != []
        )
    assert messages[-1].lost_s == 0
    assert messages[-1].end_s == 4
    assert messages[-1].positions_m[0] == (-0.032, 0, 0)
    lines = "\n".join(map(format_message, messages))
    for expected_text in ("horn", "azimuth  60.", "1-2", "stopping", "peak"):
        assert expected_text in lines


def test_replay_runs_in_real_time_and_concatenates_files(daemon_process, simulate_sound, tmp_path):
    write_audio(tmp_path / "1.wav", simulate_sound(duration_s=0.5), 16000)
    write_audio(tmp_path / "2.flac", simulate_sound(duration_s=0.25), 8000)
    daemon_process.write_config(level={"interval_s": 0.25})
    ends_s, start_times_s = [], []
    for message in replay_and_subscribe(
        daemon_process.config_path, ReplaySource([tmp_path]), ["level"]
    ):
        if message.topic == "level":
            assert time.time() >= message.time.timestamp() + 0.25 - 0.002
            ends_s.append(message.end_s)
            start_times_s.append(message.time.timestamp())
    assert ends_s == [0.25, 0.5, 0.75, 1]
    assert np.diff(start_times_s) == pytest.approx([0.25] * 3, abs=0.02)


def test_resampling_is_continuous_across_files(daemon_process, simulate_sound, tmp_path):
    samples, levels = simulate_sound("drone", 1), []
    daemon_process.write_config(input={"sample_rate": 12000}, level={"interval_s": 0.1})
    for file_count in (1, 3):
        paths = [tmp_path / f"{k}.wav" for k in range(file_count)]
        for path, file_samples in zip(paths, np.array_split(samples, file_count), strict=True):
            write_audio(path, file_samples, 16000)
        messages = replay_and_subscribe(
            daemon_process.config_path, ReplaySource(paths, np.inf), ["level"]
        )
        levels.append(parse_topic_messages(encode_json_lines(messages), "level"))
    assert levels[0] == levels[1] != []


@pytest.mark.parametrize("rate_hz", [16000, 12000])
def test_gaps_in_a_recording_are_gaps_in_the_stream(run_cli, daemon_process, tmp_path, rate_hz):
    segments = [(start_ms, make_noise(8000, 4, start_ms)) for start_ms in (0, 600, 600_000)]
    path = write_harp_file(tmp_path / "a.x.wav", segments, channel_count=4)
    daemon_process.write_config(input={"sample_rate": rate_hz}, level={"interval_s": 0.25})
    config_path = daemon_process.config_path
    messages = list(replay_and_subscribe(config_path, ReplaySource([path], np.inf), ["level"]))
    levels = [message for message in messages if message.topic == "level"]
    starts_s = [0, 0.25, 0.6, 0.85, 600, 600.25]
    assert [level.start_s for level in levels] == pytest.approx(starts_s)
    times_s = [(level.time - levels[0].time).total_seconds() for level in levels]
    assert times_s == pytest.approx(starts_s, abs=0.05)
    expected = run_cli("analyze", path, "-c", config_path, "--topics", "level").out
    actual = encode_json_lines(levels)
    assert parse_topic_messages(actual, "level") == parse_topic_messages(expected, "level")


def test_replay_handles_mixed_rates_non_utf8_names_and_truncated_files(
    run_cli, daemon_process, simulate_sound, tmp_path
):
    """A low-rate file with a non-UTF-8 name, then a file truncated during a horn."""
    low_rate_path, truncated_path = tmp_path / os.fsdecode(b"b\xe5t.wav"), tmp_path / "cut.flac"
    write_audio(tmp_path / "slow.wav", simulate_sound("horn", 1, pad_before_s=4)[:16000], 8000)
    (tmp_path / "slow.wav").rename(low_rate_path)
    write_audio(truncated_path, simulate_sound("horn", 4, pad_before_s=2), 16000)
    truncated_path.write_bytes(
        truncated_path.read_bytes()[: truncated_path.stat().st_size * 2 // 3]
    )
    messages = list(
        replay_and_subscribe(
            daemon_process.config_path,
            ReplaySource([low_rate_path, truncated_path], np.inf),
            ["event"],
        )
    )
    assert [message.phase for message in messages if message.topic == "event"][-1] == "end"
    assert messages[-1].sample_rate == 16000
    result = run_cli("replay", truncated_path, "-c", daemon_process.config_path, "--speed", "inf")
    assert (result.code, result.err.count("cut.flac is damaged")) == (2, 1)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_signal_during_import_is_handled(daemon_process, recording_path, signal_number):
    launcher = (
        "import signal, sys; from rtacoustic.cli import main;"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'numba.core'"
        f" and signal.raise_signal({signal_number})); main()"
    )
    daemon_process.start_daemon("replay", recording_path, "--loop", launcher=("-c", launcher))
    if signal_number == signal.SIGHUP:
        daemon_process.wait_for_message("status", lambda _: "reloaded" in daemon_process.log)
        daemon_process.stop_daemon()
    else:
        assert (daemon_process.process.wait(180), daemon_process.log) == (0, "")


def test_daemon_stops_cleanly_during_compilation(
    daemon_process, recording_path, tmp_path, wait_until
):
    daemon_process.start_daemon(
        "replay", recording_path, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "new")}
    )
    daemon_process.wait_for_message("status", state="starting")
    wait_until(lambda: any((tmp_path / "new").rglob("*.nbi")))  # the first kernel is compiled
    daemon_process.stop_daemon()
    assert "running" not in {status["state"] for status in daemon_process.get_messages("status")}


def test_reload_publishes_partial_level_interval(daemon_process, recording_path):
    daemon_process.write_config(level={"interval_s": 3600})
    daemon_process.start_daemon(
        "replay", recording_path, "--loop", "--speed", 8, topics=("status", "level")
    )
    daemon_process.wait_for_message("status", lambda status: status["end_s"] > 4)
    daemon_process.write_config(level={"interval_s": 1800})
    daemon_process.process.send_signal(signal.SIGHUP)
    daemon_process.wait_for_message("status", lambda _: "reloaded" in daemon_process.log)
    daemon_process.stop_daemon()
    first, second = daemon_process.get_messages("level")
    assert first["start_s"] == 0 < second["start_s"] <= first["end_s"]


def test_status_reports_channel_faults_and_recovery(daemon_process, simulate_sound, tmp_path):
    clean_samples = simulate_sound("drone", 8)
    faulty_samples = clean_samples.copy()
    faulty_samples[:, 0], faulty_samples[:, 1], faulty_samples[:, 3] = (
        0,
        np.sign(clean_samples[:, 1]),
        np.nan,
    )
    duplicate_samples = clean_samples.copy()
    duplicate_samples[:, 3] = duplicate_samples[:, 2]
    for audio, expected_health in [
        (faulty_samples, ["dead", "clipped", "ok", "nan"]),
        (duplicate_samples, ["ok", "ok", "ok", "duplicate"]),
        (np.concatenate([faulty_samples, clean_samples, clean_samples]), ["ok"] * 4),
    ]:
        write_audio(tmp_path / "in.wav", audio, 16000)
        messages = list(
            replay_and_subscribe(
                daemon_process.config_path, ReplaySource([tmp_path / "in.wav"], np.inf), ["bearing"]
            )
        )
        assert messages[-1].channels == expected_health
    bearings = [message for message in messages if message.topic == "bearing"]
    assert bearings[-2].azimuth_deg == pytest.approx(60, abs=2)


def test_sighup_reloads_without_gap_and_keeps_config_on_failure(
    daemon_process, recording_path, small_classifier, tmp_path
):
    daemon_process.start_daemon(
        "replay", recording_path, "--loop", "--speed", 8, topics=("status", "level", "class")
    )
    daemon_process.wait_for_message("level")
    model = {"model": str(shutil.copy(small_classifier, tmp_path))}
    daemon_process.write_config(node="renamed", classify=model, store={"directory": "store"})
    daemon_process.process.send_signal(signal.SIGHUP)
    daemon_process.wait_for_message("class", node="renamed", label="horn")
    daemon_process.wait_for_message(
        "status", lambda status: status["store"] and status["store"]["events"]
    )

    Path(model["model"]).write_bytes(b"half a download")
    daemon_process.process.send_signal(signal.SIGHUP)
    daemon_process.wait_for_message(
        "status", lambda status: "sounds.safetensors" in (status["problem"] or "")
    )
    daemon_process.config_path.write_text("clasify: {}")
    daemon_process.process.send_signal(signal.SIGHUP)
    daemon_process.wait_for_message(
        "status", lambda status: "did you mean 'classify'" in status["problem"]
    )
    daemon_process.wait_for_message("class", label="horn")
    assert daemon_process.stop_daemon()["lost_s"] == 0
    assert daemon_process.log.count("reload failed") == 2

    assert len({message["stream"] for message in daemon_process.messages}) == 1
    for previous, current in pairwise(daemon_process.get_messages("level")):
        assert current["seq"] == previous["seq"] + 1
        assert (
            previous["start_s"] < current["start_s"] <= previous["end_s"] + 1e-6 < current["end_s"]
        )


def test_full_disk_preserves_publishing_and_stored_events(
    require_program, daemon_process, recording_path, tmp_path, wait_until
):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    # The tmpfs exists only in that process's mount namespace, and is accessed through /proc.
    script = 'mount -t tmpfs -o size=8m disk "$0" && echo && exec cat'
    command = [require_program("unshare"), "-rm", "sh", "-c", script, mount_point]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as namespace_process:
        if not namespace_process.stdout.readline():
            pytest.skip("this system allows no private mounts")
        nsenter_prefix = [
            "nsenter",
            "-U",
            "-m",
            "--preserve-credentials",
            "-t",
            str(namespace_process.pid),
        ]
        namespace_path = Path(f"/proc/{namespace_process.pid}/root{mount_point}")

        def read_stored_events():
            command = [*nsenter_prefix, sys.executable, "-m", "rtacoustic", "events", mount_point]
            return list(map(json.loads, subprocess.check_output(command).splitlines()))

        daemon_process.write_config(store={"directory": str(mount_point)})
        daemon_process.start_daemon(
            "replay",
            recording_path,
            "--loop",
            "--speed",
            8,
            topics=("status", "event"),
            prefix=nsenter_prefix,
        )
        wait_until(lambda: len(list(namespace_path.rglob("2*.wav"))) > 1)
        with (
            pytest.raises(OSError, match="No space"),
            (namespace_path / "filler").open("wb", 0) as filler,
        ):
            while True:
                filler.write(bytes(4096))
        full_status = daemon_process.wait_for_message(
            "status", lambda status: status["store"]["dropped"]
        )
        assert (
            "full" in full_status["store"]["problem"] or "space" in full_status["store"]["problem"]
        )
        unsaved_event = daemon_process.wait_for_message("event", phase="end")
        events_before = read_stored_events()
        assert events_before[0]["clip"]

        (namespace_path / "filler").unlink()
        daemon_process.wait_for_message("status", lambda status: status["store"]["problem"] is None)
        daemon_process.process.kill()
        events_after = read_stored_events()
        assert events_after[0] == events_before[0]
        assert [event["id"] for event in events_after] == list(range(1, len(events_after) + 1))
        assert len(events_after) >= unsaved_event["id"]


def test_sub_prints_json_to_pipe_and_text_to_terminal(daemon_process, recording_path):
    daemon_process.start_daemon("replay", recording_path, "--loop", "--speed", 8, topics=())
    command = [
        sys.executable,
        "-m",
        "rtacoustic",
        "sub",
        daemon_process.endpoint,
        "--topics",
        "bearing",
    ]
    piped_output = subprocess.check_output([*command, "--count", "3"], timeout=180)
    assert [json.loads(line)["topic"] for line in piped_output.splitlines()] == ["bearing"] * 3
    master_fd, slave_fd = os.openpty()
    subprocess.run([*command, "--count", "1"], stdout=slave_fd, check=True, timeout=180)
    assert "bearing   azimuth" in os.read(master_fd, 1000).decode()
    os.close(master_fd), os.close(slave_fd)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as closed_pipe_process:
        closed_pipe_process.stdout.close()
        assert b"Traceback" not in closed_pipe_process.stderr.read()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as terminated_process:
        terminated_process.stdout.readline()
        terminated_process.terminate()
        terminated_process.communicate()
    assert terminated_process.returncode == 0


def test_invalid_replay_input_exits_with_one_error_message(
    run_cli, daemon_process, recording_path, tmp_path
):
    write_audio(tmp_path / "mono.wav", np.zeros((8000, 1), np.float32), 16000)
    for arguments, expected_error in [
        ([tmp_path / "none.wav"], "no file"),
        ([tmp_path / "mono.wav"], "has 1 channel"),
        ([recording_path, tmp_path / "mono.wav"], "replay them separately"),
        ([recording_path, "--speed", "0"], "speed of 0"),
    ]:
        result = run_cli("replay", *arguments, "-c", daemon_process.config_path)
        assert (result.code, expected_error in result.err) == (2, True), result.err
        assert len(result.err.splitlines()) == 1
    with socket.create_server(("127.0.0.1", int(daemon_process.endpoint.rpartition(":")[2]))):
        result = run_cli("replay", recording_path, "-c", daemon_process.config_path)
    assert result.code == 2
    assert result.err.splitlines() == [result.err.strip()]
    assert f"{daemon_process.endpoint} is already in use" in result.err
