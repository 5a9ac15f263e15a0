"""Device faults that PulseAudio cannot produce, simulated by a scripted source."""

import os
import select
import socket
import subprocess
import sys

import numpy as np
import pytest

import rtacoustic
from rtacoustic.capture.clock import get_monotonic_s
from rtacoustic.capture.ring import RingBuffer
from rtacoustic.capture.source import CaptureSource
from rtacoustic.daemon.loop import Daemon
from rtacoustic.files.audio import write_audio


class ScriptedSource(CaptureSource):
    """Advances the generator `script` by one step each time that the daemon waits for audio."""

    is_hung = False

    def __init__(self, script):
        self._steps = script(self)

    def open(self, config, wakeup_pipe):
        self._wakeup_pipe = wakeup_pipe

    def start_capture(self):
        pass

    def wait_for_audio(self, timeout_s):
        self._wakeup_pipe.wait(0.01)
        self.has_ended = next(self._steps, True)

    def close(self):
        pass

    def connect_device(self, rate_hz, channel_count):
        self.ring = RingBuffer(rate_hz, channel_count, self._wakeup_pipe)
        self.ring.write(np.zeros((rate_hz, channel_count)), get_monotonic_s())


def test_changed_device_format_waits_or_starts_new_stream(daemon_process):
    statuses = []

    def run_script(source):
        for rate_hz, channel_count, expected_state in [
            (16000, 4, "running"),
            (8000, 1, "waiting"),
            (8000, 4, "running"),
        ]:
            source.connect_device(rate_hz, channel_count)
            while not (
                (status := subscription.poll())
                and status.state == expected_state
                and (expected_state == "running" or "positions_m" in status.problem)
            ):
                yield
            statuses.append(status)

    with (
        Daemon(
            rtacoustic.load_config(daemon_process.config_path), ScriptedSource(run_script)
        ) as daemon,
        rtacoustic.subscribe(daemon.endpoint, "status") as subscription,
    ):
        daemon.run()
    first, mismatched, last = statuses
    assert "has 1 channel" in mismatched.problem
    assert first.stream == mismatched.stream != last.stream
    assert (first.sample_rate, last.sample_rate, last.end_s, last.lost_s) == (16000, 8000, 1, 0)


@pytest.mark.parametrize("is_hung", [False, True])
def test_watchdog_is_notified_without_device_unless_source_is_hung(
    daemon_process, monkeypatch, is_hung
):
    name, lines = f"rtacoustic-test-{os.getpid()}", []
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")

    def run_script(source):
        source.problem = "no device"
        while "READY=1" not in lines:
            yield
            receive_notifications()

    def receive_notifications():
        while select.select([notify_socket], [], [], 0)[0]:
            lines.extend(notify_socket.recv(4096).decode().splitlines())

    source = ScriptedSource(run_script)
    source.is_hung = is_hung
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(f"\0{name}")
        with Daemon(rtacoustic.load_config(daemon_process.config_path), source) as daemon:
            daemon.run()
        receive_notifications()
    assert {"STATUS=waiting: no device", "STOPPING=1"} <= set(lines)
    assert ("WATCHDOG=1" in lines) != is_hung


def test_journal_lines_have_priority_prefix(daemon_process, tmp_path):
    daemon_process.write_config(
        classify={"model": "none.safetensors"}, input={"sample_rate": 16000}
    )
    write_audio(tmp_path / "in.wav", np.zeros((100, 4)), 16000)
    with (tmp_path / "journal").open("w") as journal:
        journal_stat = os.fstat(journal.fileno())
        command = [sys.executable, "-m", "rtacoustic", "replay", tmp_path / "in.wav"]
        env = os.environ | {"JOURNAL_STREAM": f"{journal_stat.st_dev}:{journal_stat.st_ino}"}
        assert (
            subprocess.call([*command, "-c", daemon_process.config_path], stderr=journal, env=env)
            == 2
        )
    last_line = (tmp_path / "journal").read_text().splitlines()[-1]
    assert last_line.startswith("<3>")
    assert "none.safetensors" in last_line
