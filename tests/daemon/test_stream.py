"""Network input against real servers on loopback: MediaMTX, Icecast and FFmpeg's RTP sender."""

import json
import signal
import socket
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml

PASSWORD, TOKEN = "hunter2", "s3cr3t"


def get_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


class StreamServer:
    """A server process (none for RTP) and a process that sends it a tone."""

    def __init__(self, directory, require_program, wait_until):
        self.directory, self.require_program, self.wait_until = (
            directory,
            require_program,
            wait_until,
        )
        self.port, self.tls_port, self.processes = get_free_port(), get_free_port(), []

    def start_process(self, *command, **options):
        options |= {"stdout": subprocess.DEVNULL, "cwd": self.directory}
        self.processes.append(subprocess.Popen([*map(str, command)], **options))

    def start_sender(self, *arguments):
        self.start_process(sys.executable, Path(__file__).with_name("stream_sender.py"), *arguments)

    def is_listening(self):
        return f":{self.port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()

    def start_rtsp(self, codec="pcm_mulaw", rate_hz=8000, layout="mono", **settings):
        users = [
            {"user": "camera", "pass": PASSWORD, "permissions": [{"action": "read"}]},
            {"user": "any", "permissions": [{"action": "publish"}]},
        ]
        settings |= dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspsAddress": f"127.0.0.1:{self.tls_port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": users,
            "paths": {"live": {}},
        }
        (self.directory / "mediamtx.yml").write_text(yaml.safe_dump(settings))
        self.start_process(self.require_program("mediamtx"), "mediamtx.yml")
        self.wait_until(self.is_listening)
        url = f"rtsp://127.0.0.1:{self.port}/live"
        self.start_sender(url, "rtsp", codec, rate_hz, layout, "video")
        return {"url": f"rtsp://camera:{PASSWORD}@127.0.0.1:{self.port}/live?token={TOKEN}"}

    def start_icecast(self, codec="libmp3lame", rate_hz=16000, layout="mono"):
        (self.directory / "icecast.xml").write_text(f"""<icecast>
            <authentication><source-password>source</source-password></authentication>
            <listen-socket>
                <port>{self.port}</port><bind-address>127.0.0.1</bind-address>
            </listen-socket>
            <paths><logdir>/</logdir><webroot>/nonexistent</webroot></paths>
            <logging><accesslog>-</accesslog><errorlog>-</errorlog></logging>
            <security><changeowner><user>nobody</user><group>nogroup</group></changeowner></security>
        </icecast>""")
        program = self.require_program("icecast2")
        self.start_process(program, "-c", "icecast.xml", stderr=subprocess.DEVNULL)
        self.wait_until(self.is_listening)
        time.sleep(0.5)  # Icecast 2.4 can crash on a connection just after it starts listening
        url = f"icecast://source:source@127.0.0.1:{self.port}/live"
        self.start_sender(url, "mp3" if codec == "libmp3lame" else "ogg", codec, rate_hz, layout)
        return {"url": f"http://listener:{PASSWORD}@127.0.0.1:{self.port}/live?token={TOKEN}"}

    def start_rtp(self, codec="pcm_mulaw", rate_hz=8000, layout="mono"):
        url = f"rtp://127.0.0.1:{self.port}"
        self.start_sender(url, "rtp", codec, rate_hz, layout)
        return {"url": url}

    def start_sdp(self):
        (self.directory / "array.sdp").write_text(
            f"v=0\nc=IN IP4 127.0.0.1\nm=audio {self.port} RTP/AVP 97\na=rtpmap:97 L16/16000/4\n"
        )
        self.start_rtp("pcm_s16be", 16000, "quad")
        return {"sdp": "array.sdp"}

    def kill_processes(self):
        while self.processes:
            process = self.processes.pop()
            process.kill()
            process.wait()


@pytest.fixture
def server(tmp_path, require_program, wait_until):
    server = StreamServer(tmp_path, require_program, wait_until)
    yield server
    server.kill_processes()


def get_origin_s(status):
    return datetime.fromisoformat(status["time"]).timestamp() - status["start_s"]


@pytest.mark.parametrize("protocol", ["rtsp", "icecast", "rtp", "sdp"])
def test_daemon_survives_server_restart(daemon_process, server, protocol):
    start_server = getattr(server, f"start_{protocol}")
    daemon_process.write_config(input=start_server(), array={})
    daemon_process.start_daemon("run", topics=("status", "level"))
    before = daemon_process.wait_for_message("status", lambda m: m["end_s"] > 1, state="running")
    assert before["lost_s"] == 0
    assert len(before["channels"]) == (4 if protocol == "sdp" else 1)

    server.kill_processes()
    killed_s = time.monotonic()
    waiting = daemon_process.wait_for_message("status", state="waiting")
    assert waiting["problem"].startswith(f"no audio from {before['device']}: ")
    assert waiting["lost_s"] == 0
    start_server()
    downtime_s = time.monotonic() - killed_s
    after = daemon_process.wait_for_message("status", state="running")
    assert downtime_s < after["lost_s"] < time.monotonic() - killed_s + 1
    # Audio plus loss equals the elapsed time.
    assert get_origin_s(after) == pytest.approx(get_origin_s(before), abs=0.05)
    daemon_process.wait_for_message("level", lambda m: m["start_s"] > after["start_s"])

    server.processes[0].send_signal(signal.SIGSTOP)  # FFmpeg now blocks in a read
    stop_s = time.monotonic()
    assert daemon_process.stop_daemon()["lost_s"] == after["lost_s"]
    assert time.monotonic() - stop_s < 4  # the read timeout is 5 s
    output = daemon_process.log + json.dumps(daemon_process.messages)
    assert [word for word in (PASSWORD, TOKEN, "Warning") if word in output] == []


def test_daemon_follows_format_change_and_reports_stall(daemon_process, server):
    daemon_process.write_config(input=server.start_rtsp(), array={})
    daemon_process.start_daemon("run")
    daemon_process.wait_for_message("status", state="running", sample_rate=8000)
    server.kill_processes()
    server.start_rtsp("aac", 16000, "stereo")
    status = daemon_process.wait_for_message("status", state="running", sample_rate=16000)
    assert len(status["channels"]) == 2
    server.processes[0].send_signal(signal.SIGSTOP)
    status = daemon_process.wait_for_message("status", state="waiting")
    assert "timed out" in status["problem"]
    assert status["lost_s"] == 0


def write_config(directory, **settings):
    (directory / "station.yaml").write_text(yaml.safe_dump({"input": settings}))
    return directory / "station.yaml"


def run_until_published(run_cli, wait_until, *arguments):
    """Run a command again while the server answers 404, because the sender is still starting."""
    return wait_until(lambda: "404" not in (result := run_cli(*arguments)).err and [result])[0]


@pytest.mark.parametrize(("codec", "rate_hz"), [("libopus", 48000), ("flac", 16000)])
def test_record_writes_stream_at_configured_rate(
    server, run_cli, wait_until, tmp_path, codec, rate_hz
):
    path = write_config(
        tmp_path, **server.start_icecast(codec, rate_hz, "stereo"), sample_rate=16000
    )
    arguments = ("record", "-c", path, "-o", tmp_path / "out", "--label", "tone", "--seconds", 1)
    result = run_until_published(run_cli, wait_until, *arguments)
    assert result.code == 0, result.err
    samples, recorded_rate_hz = soundfile.read(result.out.strip())
    assert (samples.shape, recorded_rate_hz) == ((16000, 2), 16000)
    assert abs(np.fft.rfft(samples[:, 1])[440]) / 8000 == pytest.approx(0.25, rel=0.05)


def test_check_verifies_certificate_and_credentials(server, run_cli, wait_until, tmp_path):
    def create_certificate(name, address):
        command = [
            server.require_program("openssl"),
            "req",
            "-x509",
            "-nodes",
            "-subj",
            "/CN=camera",
        ]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        command += ["-addext", f"subjectAltName={address}"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    def run_check(host="localhost", password=PASSWORD, **settings):
        url = f"rtsps://camera:{password}@{host}:{server.tls_port}/live"
        path = write_config(tmp_path, url=url, **settings)
        result = run_until_published(run_cli, wait_until, "check", "-c", path)
        assert password not in result.out + result.err
        return result

    create_certificate("server", "DNS:localhost")
    create_certificate("other", "DNS:localhost")
    server.start_rtsp(rtspEncryption="optional")
    result = run_check(ca_file="server.crt")
    assert f"rtsps://localhost:{server.tls_port}/***: 1 channel at 8000 Hz" in result.out, (
        result.err
    )
    assert "ok, -15 dB" in result.out
    for settings in ({}, {"ca_file": "other.crt"}, {"ca_file": "server.crt", "host": "127.0.0.1"}):
        result = run_check(**settings)
        assert (result.code, "TLS certificate" in result.err) == (2, True), (settings, result.err)
    assert "check the user name" in run_check(password="incorrect", ca_file="server.crt").err
