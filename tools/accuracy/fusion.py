"""Measure the position error of `fuse`: one talker, three simulated 64 mm arrays 5 m apart."""

from datetime import UTC, datetime
from itertools import compress

import numpy as np
from scipy.spatial import Delaunay

from rtacoustic import Pipeline
from rtacoustic.config import Config
from rtacoustic.config.geometry import Array
from rtacoustic.files.audio import read_audio
from rtacoustic.fusion.core import BearingFusion
from rtacoustic.fusion.rays import PoseError
from rtacoustic.messages.status import Status
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.room import Room, convolve_responses
from rtacoustic.simulate.sounds import synthesize_sound
from tools.papers.common import print_table, run_experiment

RATE_HZ = 16000
ROOM_M = (8.0, 7.0, 3.0)
ORIGINS_M = np.array([[1.5, 1.3, 1.0], [6.5, 1.3, 1.0], [4.0, 5.63, 1.0]])
POSITIONS_M = np.array([[-0.032, 0, 0], [0, -0.032, 0], [0.032, 0, 0], [0, 0.032, 0]])
DEFAULT_POSE_ERROR = PoseError(origin_m=0.02, heading_deg=1.0)  # the command's defaults
NO_POSE_ERROR = PoseError(0.0, 0.0)
# RT60 (s), SNR (dB), node count, and the error of the configured poses.
CASES = [
    (0.3, 20, 3, NO_POSE_ERROR),
    (0.3, 20, 3, DEFAULT_POSE_ERROR),
    (0.3, 5, 3, NO_POSE_ERROR),
    (0.3, 20, 2, NO_POSE_ERROR),
    (0.6, 20, 3, NO_POSE_ERROR),
]


def main(arguments):
    trials, is_inside_triangle = {case: [] for case in CASES}, []
    for seed in range(arguments.runs):
        rng = np.random.default_rng(seed)
        headings_deg, talker_m = rng.uniform(0, 360, 3), draw_talker_position(rng)
        sensors_m = np.concatenate(
            list(map(compute_world_positions, ORIGINS_M, headings_deg, strict=True))
        )
        is_inside_triangle.append(Delaunay(ORIGINS_M[:, :2]).find_simplex(talker_m[:2]) >= 0)
        sound = load_speech(arguments.data, seed)
        reverberant = {
            rt60_s: convolve_responses(
                sound, Room(ROOM_M, rt60_s).compute_impulse_responses(RATE_HZ, talker_m, sensors_m)
            )
            for rt60_s in {case[0] for case in CASES}
        }
        for case in CASES:
            rt60_s, snr_db, node_count, pose_error = case
            samples = add_noise(reverberant[rt60_s][: len(sound)], snr_db, rng)
            node_messages = [
                simulate_node(i, samples[:, 4 * i : 4 * i + 4], headings_deg[i], pose_error, rng)
                for i in range(node_count)
            ]
            trials[case].append(compute_fix_errors(node_messages, talker_m))
    headings = ["RT60", "SNR", "Nodes", "Poses", "Fixes", "Of the windows", "Median"]
    headings += ["90th percentile", "Over 1 m", "Median `error_m`", "Within `error_m`"]
    print_table(headings, (format_row(case, results) for case, results in trials.items()))
    if any(is_inside_triangle):
        print("The first row's talkers that stand between the arrays:\n")
        print_table(
            headings, [format_row(CASES[0], list(compress(trials[CASES[0]], is_inside_triangle)))]
        )


def draw_talker_position(rng):
    """Return a uniformly random position at least 0.7 m from the walls and the arrays."""
    while True:
        talker_m = rng.uniform([0.7, 0.7, 1.1], [7.3, 6.3, 1.8])
        if np.linalg.norm((ORIGINS_M - talker_m)[:, :2], axis=1).min() > 0.7:
            return talker_m


def compute_world_positions(origin_m, heading_deg):
    """Return the microphones' world positions; array +x is the heading, and +y is to its left."""
    east, north = np.sin(np.radians(heading_deg)), np.cos(np.radians(heading_deg))
    return origin_m + POSITIONS_M @ np.array([[east, north, 0], [-north, east, 0], [0, 0, 1]])


def load_speech(data_directory, seed):
    if data_directory is None:
        return 0.05 * synthesize_sound("speech", 3.0, RATE_HZ, seed)
    sentences = sorted((data_directory / "dry").glob("cmu_arctic*"))
    return read_audio(sentences[seed % len(sentences)], RATE_HZ)[0][:, 0]


def simulate_node(node_index, samples, heading_deg, pose_error, rng):
    """Return one node's status and bearings. Its windows start at a random offset."""
    config = Config(node=str(node_index), array=Array(positions_m=tuple(map(tuple, POSITIONS_M))))
    pipeline = Pipeline(config, sample_rate=RATE_HZ, channels=4, topics=["bearing"])
    start_sample = int(rng.integers(RATE_HZ // 8))
    start = datetime.fromtimestamp(start_sample / RATE_HZ, UTC)
    bearings = pipeline.process(samples[start_sample:], time=start) + pipeline.flush()
    status = Status(
        **{"start_s": 0.0, "end_s": 0.0, "state": "running", "load": 0.0, "lost_s": 0.0},
        channels=[],
        clock_synced=True,
        positions_m=POSITIONS_M.tolist(),
        origin_m=tuple(rng.normal(ORIGINS_M[node_index], pose_error.origin_m)),
        heading_deg=rng.normal(heading_deg, pose_error.heading_deg),
    )
    return [pipeline.stream.stamp_message(status), *bearings]


def compute_fix_errors(node_messages, talker_m):
    """Return (horizontal error, 3-D error, `error_m`) per fix, and the active window count."""
    fusion, fixes = BearingFusion("fusion", DEFAULT_POSE_ERROR), []
    arrivals = [
        (message.time.timestamp() + message.end_s - message.start_s, message)
        for messages in node_messages
        for message in messages
    ]
    for now_s, message in sorted(arrivals, key=lambda arrival: arrival[0]):
        fusion.handle_message(message, now_s)
        fixes += fusion.compute_fixes(now_s)
    fixes += fusion.compute_fixes(now_s + 2)
    errors_m = []
    for fix in fixes:
        offset_m = (
            np.array([fix.x_m, fix.y_m, talker_m[2] if fix.z_m is None else fix.z_m]) - talker_m
        )
        errors_m.append((np.hypot(*offset_m[:2]), np.linalg.norm(offset_m), fix.error_m))
    return errors_m, max(map(len, node_messages)) - 1


def format_row(case, results):
    rt60_s, snr_db, node_count, pose_error = case
    horizontal_errors_m, total_errors_m, error_bounds_m = np.array(
        [e for errors, _ in results for e in errors]
    ).T
    return [
        *(f"{rt60_s} s", f"{snr_db} dB", node_count),
        "exact"
        if pose_error == NO_POSE_ERROR
        else f"{100 * pose_error.origin_m:g} cm, {pose_error.heading_deg:g}° off",
        len(horizontal_errors_m),
        f"{len(horizontal_errors_m) / sum(window_count for _, window_count in results):.0%}",
        *(f"{100 * error_m:.1f} cm" for error_m in np.percentile(horizontal_errors_m, [50, 90])),
        f"{np.mean(horizontal_errors_m > 1):.1%}",
        f"{100 * np.median(error_bounds_m):.0f} cm",
        f"{np.mean(total_errors_m <= error_bounds_m):.1%}",
    ]


if __name__ == "__main__":
    run_experiment(main, __doc__, default_run_count=100)
