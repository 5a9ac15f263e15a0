import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import yaml
import zmq

from rtacoustic.files.audio import write_audio
from rtacoustic.simulate.propagation import FreeField, spherical_to_cartesian
from rtacoustic.simulate.sounds import synthesize_sound

POSITIONS_M = [[-0.032, 0, 0], [0, -0.032, 0], [0.032, 0, 0], [0, 0.032, 0]]
CHANNEL_MAP = "front-left,front-right,rear-left,rear-right,front-center,lfe"
TIMEOUT_S = 180  # only bounds a failing test; covers a cold compile on a busy machine


class PulseAudioServer:
    """A private PulseAudio server, which PortAudio lists as a six-channel input named `array`."""

    def __init__(self, directory, wait_until):
        self.wait_until = wait_until
        self.directory, self.server, self.players = directory, None, []
        self.write_alsa_config("array")
        (directory / "client.conf").write_text("autospawn = no\n")
        self.env = os.environ | {
            "ALSA_CONFIG_PATH": f"{directory}/asound.conf",
            "PULSE_SERVER": f"unix:{directory}/s",
            "PULSE_CLIENTCONFIG": f"{directory}/client.conf",
            "HOME": str(directory),
            "XDG_RUNTIME_DIR": str(directory),
            "JACK_NO_START_SERVER": "1",
        }

    def write_alsa_config(self, *names, extra_config=""):
        monitor = f'{{ type pulse; server "unix:{self.directory}/s"; device "mic.monitor" }}'
        lines = [
            "pcm.default { type null }",
            extra_config,
            *(f"pcm.{name} {monitor}" for name in names),
        ]
        (self.directory / "asound.conf").write_text("\n".join(lines) + "\n")

    def start_server(self):
        (self.directory / "s").unlink(missing_ok=True)
        sink = (
            "sink_name=mic rate=16000 channels=6 format=s16le "
            f"channel_map={CHANNEL_MAP} norewinds=1"
        )
        self.server = subprocess.Popen(
            [
                *("setpriv", "--pdeathsig", "KILL", "pulseaudio", "-n", "--daemonize=no"),
                *("--exit-idle-time=-1", "--use-pid-file=no", "--disable-shm"),
                *("-L", f"module-null-sink {sink}"),
                *("-L", f"module-native-protocol-unix socket={self.directory}/s auth-anonymous=1"),
            ],
            env=self.env,
            stderr=subprocess.DEVNULL,
        )
        self.wait_until((self.directory / "s").exists)

    def stop_server(self):
        for process in filter(None, [*self.players, self.server]):
            process.kill()
            process.wait()

    def play_samples(self, samples):
        path = self.directory / f"{len(self.players)}.wav"
        write_audio(path, samples, 16000, "PCM_16")
        command = ["paplay", "-d", "mic", f"--channel-map={CHANNEL_MAP}", str(path)]
        self.players.append(subprocess.Popen(command, env=self.env, stderr=subprocess.DEVNULL))
        return self.players[-1]

    def run_command(self, *arguments):
        command = [sys.executable, "-m", "rtacoustic", *map(str, arguments)]
        return subprocess.run(
            command, env=self.env, capture_output=True, text=True, timeout=TIMEOUT_S
        )


@pytest.fixture
def pulse_server(require_program, wait_until):
    require_program("pulseaudio"), require_program("paplay"), require_program("setpriv")
    with tempfile.TemporaryDirectory() as directory:  # short enough for a Unix socket path
        server = PulseAudioServer(Path(directory), wait_until)
        yield server
        server.stop_server()


class DaemonProcess:
    """A daemon subprocess, and a subscriber that uses only pyzmq and json."""

    def __init__(self, directory, endpoint):
        self.directory, self.endpoint = directory, endpoint
        self.config_path = directory / "station.yaml"
        self.process = None
        self.messages = []
        self.context = zmq.Context()

    def write_config(self, **sections):
        defaults = {"array": {"positions_m": POSITIONS_M}, "publish": {"endpoint": self.endpoint}}
        self.config_path.write_text(yaml.safe_dump(defaults | sections))
        return self.config_path

    def start_daemon(
        self, *arguments, topics=("status",), env=None, launcher=("-m", "rtacoustic"), prefix=()
    ):
        self.socket = self.context.socket(zmq.SUB)
        self.socket.rcvhwm = 0
        for topic in topics:
            self.socket.subscribe(topic)
        self.socket.connect(self.endpoint)
        command = [
            *prefix,
            sys.executable,
            *launcher,
            *map(str, arguments),
            "-c",
            str(self.config_path),
        ]
        with (self.directory / "log").open("w") as log:
            self.process = subprocess.Popen(command, env=env, stderr=log)

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def get_messages(self, topic):
        return [message for message in self.messages if message["topic"] == topic]

    def wait_for_message(self, topic, predicate=lambda message: True, **fields):
        """Receive until a message of `topic` has `fields` and satisfies `predicate`; return it."""
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline:
            if not self.socket.poll(1000):
                assert self.process.poll() is None, self.log
                continue
            self.messages.append(message := json.loads(self.socket.recv_multipart()[1]))
            if (
                message["topic"] == topic
                and fields.items() <= message.items()
                and predicate(message)
            ):
                return message
        pytest.fail(f"no {topic} with {fields}; last: {self.messages[-1:]}; log: {self.log}")

    def stop_daemon(self, signal_number=signal.SIGTERM):
        """Send `signal_number`, assert a clean exit and return the last status."""
        self.process.send_signal(signal_number)
        last_status = self.wait_for_message("status", state="stopping")
        assert self.process.wait(TIMEOUT_S) == 0, self.log
        assert "Traceback" not in self.log
        return last_status


@pytest.fixture
def daemon_process(tmp_path, endpoint):
    daemon_process = DaemonProcess(tmp_path, endpoint)
    daemon_process.write_config()
    yield daemon_process
    if daemon_process.process:
        daemon_process.process.kill()
        daemon_process.process.wait()
    daemon_process.context.destroy(linger=0)


@pytest.fixture(scope="session")
def simulate_sound():
    """A function that simulates a source at the four microphones, quantised to 16 bits."""

    def simulate_signal(
        kind="speech", duration_s=2, azimuth_deg=60, pad_before_s=0.0, pad_after_s=0.0
    ):
        source = 0.1 * synthesize_sound(kind, duration_s, 16000, 99)
        source = np.pad(source, (round(pad_before_s * 16000), round(pad_after_s * 16000)))
        samples = FreeField().propagate_sound(
            source, 16000, spherical_to_cartesian(azimuth_deg, 2), POSITIONS_M
        )[: len(source)]
        samples += np.random.default_rng(0).normal(0, 3e-4, samples.shape)
        return np.rint(samples * 32768) / np.float32(32768)

    return simulate_signal


@pytest.fixture(scope="session")
def recording_path(tmp_path_factory, simulate_sound):
    """The path of a 4 s recording, with a horn at 60° azimuth between 2 and 3 s."""
    path = tmp_path_factory.mktemp("replay") / "horn.wav"
    write_audio(path, simulate_sound("horn", 1, pad_before_s=2, pad_after_s=1), 16000)
    return path
