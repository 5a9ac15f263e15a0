import os
import shutil
import signal
import socket
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from rtacoustic.cli import main

# The tests already run in parallel, so more threads or workers would only compete for the CPU.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", LOKY_MAX_CPU_COUNT="1")
# A shell's background jobs ignore SIGINT, and the subprocesses that tests interrupt would inherit
# that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


class CliResult(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_directory(tmp_path_factory):
    """Cache trained locators in a temporary directory instead of the user's cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data_directory():
    """The directory of public recordings."""
    if not os.environ.get("RTACOUSTIC_DATA"):
        pytest.skip("RTACOUSTIC_DATA is not set to the directory of public recordings")
    return Path(os.environ["RTACOUSTIC_DATA"])


@pytest.fixture(scope="session")
def require_program():
    """A function that returns a program's path. If it is missing, the test skips (fails in CI)."""

    def find_program(program):
        path = shutil.which(program)
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
        return path

    return find_program


@pytest.fixture(scope="session")
def wait_until():
    """A function that polls `condition` and returns its first truthy result."""

    def poll_condition(condition):
        deadline = time.monotonic() + 180  # allows for JIT compilation with a cold cache
        while not (result := condition()):
            assert time.monotonic() < deadline, "timed out waiting for the condition"
            time.sleep(0.005)
        return result

    return poll_condition


@pytest.fixture
def run_cli(capfd):
    """A function that runs the CLI in this process with the given arguments."""

    def run_command(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CliResult(exit_info.value.code or 0, *capfd.readouterr())

    return run_command


@pytest.fixture
def endpoint():
    """A free loopback endpoint."""
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe_socket.getsockname()[1]}"


@pytest.fixture(scope="session")
def small_classifier(tmp_path_factory):
    """The path of a 16 kHz classifier trained on synthetic horn, speech and drone sounds."""
    from rtacoustic.files.audio import write_audio
    from rtacoustic.simulate.sounds import synthesize_sound
    from rtacoustic.training.classifier import train_classifier
    from rtacoustic.training.options import TrainOptions

    directory = tmp_path_factory.mktemp("sounds")
    for kind in ("horn", "speech", "drone"):
        (directory / kind).mkdir()
        for seed in range(12):
            sound = 0.1 * synthesize_sound(kind, 2, 16000, seed)
            write_audio(directory / kind / f"{seed}.wav", sound, 16000)
    path = directory / "sounds.safetensors"
    train_classifier(directory, TrainOptions(augment=2, evaluate=False)).classifier.save(path)
    return path


@pytest.fixture(scope="session")
def call_set():
    """Simulated recordings of a short rising call, a longer falling one and a distractor."""
    from tools.accuracy.detector import CallSet, Sweep

    sweeps = (
        Sweep("rise", 0.15, 900, 1500),
        Sweep("<b>fall&", 0.3, 700, 400),
        Sweep(None, 0.2, 1500, 900),
    )
    return CallSet(8000, 1, file_s=10, file_count=3, mean_gap_s=0.5, sweeps=sweeps)


@pytest.fixture(scope="session")
def small_detector(tmp_path_factory, call_set):
    """The path of a detector trained on `call_set`, beside its directory `training`."""
    from rtacoustic.training.detector import train_detector
    from rtacoustic.training.options import TrainOptions
    from tools.accuracy.detector import write_simulated_set

    directory = tmp_path_factory.mktemp("calls")
    write_simulated_set(directory / "training", call_set, seed=0)
    path = directory / "calls.safetensors"
    train_detector(directory / "training", TrainOptions(hidden=(24,), epochs=40)).detector.save(
        path
    )
    return path
