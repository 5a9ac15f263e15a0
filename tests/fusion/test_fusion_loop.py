"""End-to-end tests of the `fuse` command with running daemons."""

import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pytest

from rtacoustic import subscribe
from rtacoustic.capture.replay import ReplaySource
from rtacoustic.config import Config
from rtacoustic.config.geometry import Array
from rtacoustic.config.station import Publish
from rtacoustic.daemon.loop import Daemon
from rtacoustic.files.audio import write_audio
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.room import Room
from rtacoustic.simulate.sounds import synthesize_sound

TIMEOUT_S = 180  # only bounds a failing test
SENSOR_POSITIONS_M = [(-0.032, 0, 0), (0, -0.032, 0), (0.032, 0, 0), (0, 0.032, 0)]
# Each array's origin, heading, and local x and y axes in the world frame.
POSES = {
    "a": ((1.5, 1.3, 1.0), 90, [(1, 0, 0), (0, 1, 0)]),
    "b": ((6.5, 1.3, 1.0), 0, [(0, 1, 0), (-1, 0, 0)]),
    "c": ((4.0, 5.63, 1.0), 180, [(0, -1, 0), (1, 0, 0)]),
}
TALKER_POSITIONS_M = [(3.2, 2.6, 1.5), (5.0, 3.4, 1.5)]
UTTERANCE_S = 1.5


@pytest.fixture(scope="module")
def recording_directory(tmp_path_factory):
    """One recording per array. Two talkers alternate, so time misalignment gives wrong fixes."""
    directory = tmp_path_factory.mktemp("room")
    sensors_m = np.vstack(
        [
            origin_m + np.array(SENSOR_POSITIONS_M)[:, :2] @ axes
            for origin_m, _, axes in POSES.values()
        ]
    )
    utterances = []
    for seed, talker_m in enumerate(TALKER_POSITIONS_M):
        speech = 0.03 * synthesize_sound("speech", UTTERANCE_S, 16000, seed)
        utterances.append(
            Room((8, 7, 3), 0.3).propagate_sound(speech, 16000, talker_m, sensors_m)[: len(speech)]
        )
    for name, samples in zip(
        POSES, np.hsplit(add_noise(np.vstack(utterances), 20), 3), strict=True
    ):
        write_audio(directory / f"{name}.wav", samples, 16000)
    return directory


@pytest.fixture
def daemons(recording_directory):
    """Three bound daemons by name, and a function that starts one."""
    with ExitStack() as stack:
        daemons_by_name = {}
        for name, (origin_m, heading_deg, _) in POSES.items():
            array = Array(
                positions_m=SENSOR_POSITIONS_M, origin_m=origin_m, heading_deg=heading_deg
            )
            config = Config(node=name, array=array, publish=Publish(endpoint="tcp://127.0.0.1:*"))
            replay = ReplaySource([recording_directory / f"{name}.wav"], loop=True)
            daemons_by_name[name] = stack.enter_context(
                Daemon(config, replay, wait_for_subscriber=True)
            )
        pool = stack.enter_context(ThreadPoolExecutor(3))
        for daemon in daemons_by_name.values():
            stack.callback(daemon.stop)
        yield daemons_by_name, lambda name: pool.submit(daemons_by_name[name].run)


@pytest.fixture
def fuse_launcher(request, daemons):
    def start_fuse(*options):
        endpoints = [daemon.endpoint for daemon in daemons[0].values()]
        command = [sys.executable, "-m", "rtacoustic", "fuse", *endpoints, *options]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        request.addfinalizer(process.kill)
        return process

    return start_fuse


def compute_position_error_m(x_m, y_m, start_s):
    return math.dist((x_m, y_m), TALKER_POSITIONS_M[int((start_s + 0.128) / UTTERANCE_S) % 2][:2])


def test_staggered_replays_are_fused_and_survive_node_dropout(daemons, fuse_launcher, endpoint):
    daemons_by_name, start_daemon = daemons
    fuse_process = fuse_launcher("--publish", endpoint)
    with (
        subscribe(endpoint, "fix", timeout_s=TIMEOUT_S) as fixes,
        subscribe(daemons_by_name["a"].endpoint, "bearing", timeout_s=TIMEOUT_S) as bearings,
    ):
        start_daemon("a")
        next(bearing for bearing in bearings if bearing.start_s > UTTERANCE_S)
        start_daemon("b"), start_daemon("c")
        three_node_fixes = list(islice((fix for fix in fixes if len(fix.nodes) == 3), 15))
        daemons_by_name["c"].stop()
        with subscribe(endpoint, "status", timeout_s=TIMEOUT_S) as statuses:
            status = next(
                status for status in statuses if "'c' has dropped out" in (status.problem or "")
            )
        two_node_fixes = list(islice((fix for fix in fixes if fix.start_s > status.end_s), 15))
    assert status.state == "running" and {fix.nodes for fix in two_node_fixes} == {("a", "b")}
    # Two nodes are about half as accurate as three; time misalignment gives a 2 m error.
    for fix_subset, max_error_m in ((three_node_fixes, 0.2), (two_node_fixes, 0.5)):
        assert (
            np.median(
                [compute_position_error_m(fix.x_m, fix.y_m, fix.start_s) for fix in fix_subset]
            )
            < max_error_m
        )
    fuse_process.terminate()
    stdout, stderr = fuse_process.communicate()
    assert (fuse_process.returncode, stdout) == (0, b"") and b"node 'c' has dropped out" in stderr


def test_fuse_prints_json_lines_without_publish(daemons, fuse_launcher):
    for name in POSES:
        daemons[1](name)
    fix = json.loads(fuse_launcher().stdout.readline())
    assert fix.items() >= {"topic": "fix", "method": "fusion", "frame": "world"}.items()


def test_invalid_arguments_exit_with_specific_error(run_cli, endpoint, tmp_path):
    two_endpoints = endpoint, f"ipc://{tmp_path}/b"
    for arguments, expected_message in [
        ([endpoint], "name two daemons"),
        ([endpoint, endpoint.removeprefix("tcp://")], "named twice"),
        ([*two_endpoints, "--heading-error-deg", "nan"], "--heading-error-deg is nan"),
        ([*two_endpoints, "--open"], "need --publish"),
    ]:
        result = run_cli("fuse", *arguments)
        assert result.code == 2 and expected_message in result.err
