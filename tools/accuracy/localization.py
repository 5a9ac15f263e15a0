"""Measure bearings and fixes in rooms that pyroomacoustics simulates, and on real recordings."""

import argparse
import json
import tempfile
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyroomacoustics as pra
from joblib import Memory
from scipy.signal import fftconvolve, stft

from rtacoustic.array.angles import compute_angles_deg, spherical_to_cartesian, wrap_angle_deg
from rtacoustic.array.geometry import select_band_hz
from rtacoustic.config import Config
from rtacoustic.files.audio import read_audio, write_audio
from rtacoustic.files.tables import read_table
from rtacoustic.locate.stage import get_locate_window
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.simulate.noise import add_noise, generate_diffuse_noise
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.sounds import synthesize_sound

RATE_HZ, SOUND_SPEED_MPS = 16000, 343.0
COMPACT_ARRAY_M = np.array([[-0.032, 0, 0], [0, -0.032, 0], [0.032, 0, 0], [0, 0.032, 0]])
LINEAR_ARRAY_M = np.outer([-0.03, -0.01, 0.01, 0.03], [1, 0, 0])
TETRAHEDRON_M = 0.04 * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
PAPER_ARRAY_M = np.array([[4.9, 4.9, 1], [4.9, 5.1, 1], [5.1, 5.1, 1], [5, 5, 2]])
SQUARE_ARRAY_M = np.array([[0, 0, 0], [5, 0, 0], [5, 5, 0], [0, 5, 0]])
FLOOR_HEIGHT_M = 0.001  # pyroomacoustics requires the source to be inside the room
FLOOR_REGION = {"x": [0, 10], "y": [0, 10], "z": FLOOR_HEIGHT_M}
SQUARE_REGION = {"x": [0, 5], "y": [0, 5], "z": 0}


class Trial(NamedTuple):
    """A recording and the true position of its source."""

    samples: np.ndarray
    source_m: np.ndarray  # in the array's frame
    rate_hz: int = RATE_HZ


def make_config(sensors_m, position_error_m=None, speed_error_mps=0.0, facing=None, **locate):
    array = {"positions_m": sensors_m.tolist(), "position_error_m": position_error_m}
    medium = {"sound_speed_mps": SOUND_SPEED_MPS, "sound_speed_error_mps": speed_error_mps}
    sections = {"array": array | {"facing": facing}, "medium": medium, "locate": locate}
    return msgspec.convert(sections, Config)


def compute_impulse_responses(room_m, rt60_s, source_m, sensors_m, speed_mps=SOUND_SPEED_MPS):
    absorption, order = pra.inverse_sabine(rt60_s or 0.5, room_m)
    order = order if rt60_s else 0
    room = pra.ShoeBox(room_m, fs=RATE_HZ, materials=pra.Material(absorption), max_order=order)
    room.set_sound_speed(speed_mps)
    room.add_source(source_m).add_microphone_array(sensors_m.T).compute_rir()
    return [channel[0].astype(np.float32) for channel in room.rir]


def render_source(sound, impulse_responses, snr_db, rng):
    received = np.transpose([fftconvolve(sound, h)[: len(sound)] for h in impulse_responses])
    return add_noise(0.05 * received / received.std(), snr_db, rng)


def make_sound(kind, args, k):
    rng = np.random.default_rng(k)
    if kind == "speech":
        sentences = sorted((args.data / "dry").glob("cmu*"))
        return read_audio(sentences[k % len(sentences)], RATE_HZ)[0][:, 0]
    if kind == "noise":
        return rng.standard_normal(2 * RATE_HZ)
    if kind != "clap":
        return np.r_[np.zeros(k % 2 * 5000), synthesize_sound(kind, 2, RATE_HZ, k)]
    burst = rng.standard_normal(600) * np.exp(-np.arange(600) / 80)
    return np.r_[np.zeros(rng.integers(5000, 7000)), burst, np.zeros(9000)]


def generate_circle_trials(args, sensors_m, rt60_s, snr_db, kind="speech", sensor_error_m=0.0):
    """Yield trials with a source 2 m away at the array's height, each in a random room."""
    for k in range(args.places):
        rng = np.random.default_rng([args.seed, k])
        room_m = rng.uniform([6, 5.6, 2.7], [9, 7.5, 3.5])
        centre_m = room_m * (0.5, 0.5, 0) + rng.uniform([-0.4, -0.3, 1], [0.4, 0.3, 1.5])
        source_m = spherical_to_cartesian(
            rng.uniform(20, 160) if sensors_m is LINEAR_ARRAY_M else rng.uniform(0, 360), 2
        )
        actual_sensors_m = centre_m + sensors_m + rng.normal(0, sensor_error_m, sensors_m.shape)
        impulse_responses = compute_impulse_responses(
            room_m, rt60_s, centre_m + source_m, actual_sensors_m
        )
        yield Trial(
            render_source(make_sound(kind, args, k), impulse_responses, snr_db, rng), source_m
        )


def generate_random_trials(args, rt60_s, kind="speech", sensors_m=COMPACT_ARRAY_M):
    """Yield trials with a source 1 to 4 m from the array, both at least 0.6 m from a wall."""
    for k in range(args.places):
        rng = np.random.default_rng([args.seed, k])
        room_m, source_m = rng.uniform([4, 4, 2.6], [9, 8, 3.6]), np.zeros(3)
        while not 1 < np.hypot(*source_m[:2]) < 4:
            centre_m, room_source_m = rng.uniform([0.6, 0.6, 0.8], [*room_m[:2] - 0.6, 1.8], (2, 3))
            source_m = room_source_m - centre_m
        impulse_responses = compute_impulse_responses(
            room_m, rt60_s, room_source_m, centre_m + sensors_m
        )
        yield Trial(render_source(make_sound(kind, args, k), impulse_responses, 20, rng), source_m)


def find_active_windows(config, trial):
    """Return the start indices of the windows within 10 dB of the loudest, and their length."""
    _, length, hop = get_locate_window(config, trial.rate_hz)
    starts = np.arange(0, len(trial.samples) - length + 1, hop)
    powers = np.array([trial.samples[start : start + length].var(axis=0).sum() for start in starts])
    return starts[powers > powers.max() / 10], length


def iter_window_messages(config, trials, topic):
    """Yield (trial, samples, message or None) for each active window."""
    pipeline = None
    for trial in trials:
        pipeline = pipeline or Pipeline(
            config, trial.rate_hz, trial.samples.shape[1], topics=[topic]
        )
        pipeline.restart()
        messages_by_start = {
            round(m.start_s * trial.rate_hz): m for m in pipeline.process(trial.samples)
        }
        starts, length = find_active_windows(config, trial)
        for start in starts:
            yield trial, trial.samples[start : start + length], messages_by_start.get(start)


def estimate_reference_azimuths(name, config, rate_hz, windows):
    """Return pyroomacoustics' DOA in degrees per window, on a 1° grid over the configured band."""
    sensors_m = np.array(config.array.positions_m)[:, :2]
    n_fft, band = 512 if rate_hz <= RATE_HZ else 1024, list(select_band_hz(config, rate_hz))
    azimuths = np.radians(np.arange(360))
    if config.array.facing:
        azimuths = azimuths[np.c_[np.cos(azimuths), np.sin(azimuths)] @ config.array.facing > 0]
    estimator = pra.doa.algorithms[name](
        (sensors_m - sensors_m.mean(axis=0)).T, rate_hz, n_fft, c=SOUND_SPEED_MPS, azimuth=azimuths
    )
    estimates = []
    for samples in windows:
        spectra = stft(samples.T, nperseg=n_fft, boundary=None, padded=False)[2]
        estimator.locate_sources(spectra, freq_range=band)
        estimates.append(estimator.azimuth_recon[0] if len(estimator.azimuth_recon) else 0.0)
    return np.degrees(estimates)


def format_percentiles(errors, digits):
    return "{:.{d}f} / {:.{d}f}".format(*np.percentile(errors, [50, 90]), d=digits)


def print_bearing_row(name, config, trials, reference_methods=()):
    windows = list(iter_window_messages(config, trials, "bearing"))
    has_azimuth = [bearing and bearing.azimuth_deg is not None for _, _, bearing in windows]
    reported = list(compress(windows, has_azimuth))
    centre_m = np.mean(config.array.positions_m, axis=0)
    truth = np.array([compute_angles_deg(trial.source_m - centre_m) for trial, _, _ in reported])
    bearings = [bearing for _, _, bearing in reported]
    errors = np.abs(wrap_angle_deg(np.array([b.azimuth_deg for b in bearings]) - truth[:, 0]))
    error_bounds = np.array([b.error_deg for b in bearings])
    cells = [f"{len(reported) / len(windows):.0%} of {len(windows)}", format_percentiles(errors, 2)]
    cells.append(
        f"bound {np.median(error_bounds):.1f} coverage {np.mean(errors <= error_bounds):.1%}"
    )
    if bearings[0].elevation_deg is not None:
        elevation_errors = np.abs([b.elevation_deg for b in bearings] - np.abs(truth[:, 1]))
        coverage = np.mean(elevation_errors <= [b.elevation_error_deg for b in bearings])
        cells.append(f"elevation {np.median(elevation_errors):.0f} coverage {coverage:.0%}")
    for method in reference_methods:
        estimates = estimate_reference_azimuths(
            method, config, reported[0][0].rate_hz, [samples for _, samples, _ in windows]
        )
        estimates = np.array(list(compress(estimates, has_azimuth)))
        cells.append(
            f"{method} {format_percentiles(np.abs(wrap_angle_deg(estimates - truth[:, 0])), 2)}"
        )
    print(f"{name:54}", *cells, sep=" | ", flush=True)


def print_fix_row(name, config, trials):
    windows = list(iter_window_messages(config, trials, "fix"))
    reported = [(trial, fix) for trial, _, fix in windows if fix is not None]
    errors_m = np.array([np.hypot(*(trial.source_m[:2] - (f.x_m, f.y_m))) for trial, f in reported])
    error_bounds_m = np.array([fix.error_m for _, fix in reported])
    print(
        f"{name:54}",
        f"{len(reported) / len(windows):.0%} of {len(windows)}",
        format_percentiles(1000 * errors_m, 1),
        f"bound {1000 * np.median(error_bounds_m):.0f} "
        f"coverage {np.mean(errors_m <= error_bounds_m):.1%}",
        f"network {np.mean([fix.method == 'network' for _, fix in reported]):.0%}",
        sep=" | ",
        flush=True,
    )


def bearings(args):
    """azimuth errors in degrees, median / 90th percentile"""
    exact_config, all_methods = make_config(COMPACT_ARRAY_M, 0), ("NormMUSIC", "SRP")
    for rt60_s, snr_db, kind, reference_methods in (
        (0.6, 20, "speech", all_methods),
        (0.6, 5, "speech", all_methods[:1]),
        (0.3, 20, "speech", ()),
        (0.9, 20, "speech", ()),
        (0.6, 20, "noise", all_methods[:1]),
        (0.6, 30, "clap", ()),
    ):
        trials = generate_circle_trials(args, COMPACT_ARRAY_M, rt60_s, snr_db, kind)
        print_bearing_row(
            f"{kind}, RT60 {rt60_s} s, {snr_db} dB", exact_config, trials, reference_methods
        )
    print_bearing_row(
        "speech, RT60 0.4 s, anywhere in the room", exact_config, generate_random_trials(args, 0.4)
    )
    trials = generate_circle_trials(args, COMPACT_ARRAY_M, 0.3, 20, sensor_error_m=0.002)
    print_bearing_row(
        "speech, RT60 0.3 s, sensors 2 mm off", make_config(COMPACT_ARRAY_M, 0.002), trials
    )
    line = make_config(LINEAR_ARRAY_M, 0, facing=[0, 1])
    print_bearing_row(
        "60 mm line, speech, RT60 0.4 s",
        line,
        generate_circle_trials(args, LINEAR_ARRAY_M, 0.4, 20),
        all_methods[:1],
    )
    rng, times_s = np.random.default_rng(args.seed), np.arange(RATE_HZ) / RATE_HZ
    tones = []
    for frequency_hz in np.geomspace(250, 3500, 40):
        source_m = spherical_to_cartesian(rng.uniform(0, 360), 20)
        received = FreeField(SOUND_SPEED_MPS).propagate_sound(
            np.sin(2 * np.pi * frequency_hz * times_s), RATE_HZ, source_m, COMPACT_ARRAY_M
        )
        tones.append(Trial(add_noise(received[2000:RATE_HZ], 10, rng), source_m))
    print_bearing_row("tones of 250-3500 Hz, no echo, 10 dB", exact_config, tones)


def generate_paper_room_trials(args, rt60_s, sensor_error_m=0.0, speed_error_mps=0.0, height_m=0.0):
    for k in range(args.places):
        rng = np.random.default_rng([args.seed, k])
        source_m = np.r_[rng.uniform(0.5, 9.5, 2), FLOOR_HEIGHT_M + abs(rng.normal(0, height_m))]
        actual_sensors_m = PAPER_ARRAY_M + rng.normal(0, sensor_error_m, PAPER_ARRAY_M.shape)
        impulse_responses = compute_impulse_responses(
            [10, 10, 5],
            rt60_s,
            source_m,
            actual_sensors_m,
            SOUND_SPEED_MPS + rng.normal(0, speed_error_mps),
        )
        yield Trial(
            render_source(make_sound("speech", args, k), impulse_responses, 20, rng), source_m
        )


def generate_square_trials(
    args, rt60_s, kind="speech", sensor_error_m=0.0, height_m=0.0, symmetric=False, on_grid=False
):
    for k in range(args.places):
        rng = np.random.default_rng([args.seed, k])
        room_m, corner_m = rng.uniform([7, 7, 2.8], [9, 8, 3.5]), rng.uniform(0.8, 1.4, 3)
        if symmetric:
            room_m, corner_m = np.array([7, 7, 3]), np.array([1, 1, 1.5])
        source_m, shifts = np.r_[rng.uniform(0.3, 4.7, 2), height_m], rng.standard_normal((4, 3))
        source_m = np.round(2 * source_m) / 2 if on_grid else source_m
        actual_sensors_m = SQUARE_ARRAY_M + sensor_error_m * shifts / np.linalg.norm(
            shifts, axis=1, keepdims=True
        )
        impulse_responses = compute_impulse_responses(
            room_m, rt60_s, corner_m + source_m, corner_m + actual_sensors_m
        )
        snr_db = 30 if kind == "clap" else 20
        yield Trial(
            render_source(make_sound(kind, args, k), impulse_responses, snr_db, rng), source_m
        )


def fixes(args):
    """horizontal errors in mm, median / 90th percentile"""
    for rt60_s in (0, 0.3, 0.6):
        for method in ("network", "geometry"):
            config = make_config(PAPER_ARRAY_M, 0, region_m=FLOOR_REGION, method=method)
            print_fix_row(
                f"paper's room, RT60 {rt60_s} s, {method}",
                config,
                generate_paper_room_trials(args, rt60_s),
            )
    for name, config, mismatch in (
        (
            "sensors 1 mm off",
            make_config(PAPER_ARRAY_M, 0.001, region_m=FLOOR_REGION),
            {"sensor_error_m": 0.001},
        ),
        (
            "sound 3 m/s off",
            make_config(PAPER_ARRAY_M, 0, 3, region_m=FLOOR_REGION),
            {"speed_error_mps": 3},
        ),
        (
            "5 cm up",
            make_config(PAPER_ARRAY_M, 0, region_m=FLOOR_REGION, height_error_m=0.05),
            {"height_m": 0.05},
        ),
        (
            "10 cm up, defaults",
            make_config(PAPER_ARRAY_M, None, None, region_m=FLOOR_REGION),
            {"height_m": 0.1},
        ),
    ):
        print_fix_row(
            f"paper's room, RT60 0.3 s, {name}",
            config,
            generate_paper_room_trials(args, 0.3, **mismatch),
        )
    for name, rt60_s, scene in (
        ("RT60 0.4 s", 0.4, {}),
        ("RT60 0.4 s, sensors 2 cm off", 0.4, {"sensor_error_m": 0.02}),
        ("RT60 0.4 s, 40 cm up", 0.4, {"height_m": 0.4}),
        ("RT60 0.4 s, symmetric room", 0.4, {"symmetric": True}),
        ("RT60 0.6 s, claps", 0.6, {"kind": "clap"}),
    ):
        per_axis_error_m = scene.get("sensor_error_m", 0) / 3**0.5
        height_options = {} if "height_m" in scene else {"height_error_m": 1e-4}
        for error_model, config in (
            ("defaults", make_config(SQUARE_ARRAY_M, None, None, region_m=SQUARE_REGION)),
            (
                "as stated",
                make_config(
                    SQUARE_ARRAY_M, per_axis_error_m, 0, region_m=SQUARE_REGION, **height_options
                ),
            ),
        ):
            print_fix_row(
                f"5 m square, {name}, {error_model}",
                config,
                generate_square_trials(args, rt60_s, **scene),
            )


def mistakes(args):
    """fraction reported, gross errors (over 3 bounds and over 20 cm or 10 degrees), coverage"""

    def measure_error(trial, message):
        """Return the error, its bound, and the smallest error that counts as gross."""
        if message.topic == "fix":
            horizontal_error_m = np.hypot(*(trial.source_m[:2] - (message.x_m, message.y_m)))
            return horizontal_error_m, message.error_m, 0.2
        azimuth_error_deg = abs(
            wrap_angle_deg(message.azimuth_deg - compute_angles_deg(trial.source_m)[0])
        )
        return azimuth_error_deg, message.error_deg, 10

    square = make_config(SQUARE_ARRAY_M, None, None, region_m=SQUARE_REGION, method="geometry")
    for name, config, generate_trials, options in (
        ("5 m square", square, generate_square_trials, {}),
        ("symmetric room", square, generate_square_trials, {"symmetric": True}),
        (
            "the same, on a grid",
            square,
            generate_square_trials,
            {"symmetric": True, "on_grid": True},
        ),
        ("64 mm array", make_config(COMPACT_ARRAY_M, None, None), generate_random_trials, {}),
        (
            "tetrahedron",
            make_config(TETRAHEDRON_M, None, None),
            generate_random_trials,
            {"sensors_m": TETRAHEDRON_M},
        ),
    ):
        cells = []
        for kind in ("speech", "noise", "claps", "drone", "horn", "tone"):
            topic = "fix" if config is square else "bearing"
            windows = list(
                iter_window_messages(config, generate_trials(args, 0.4, kind, **options), topic)
            )
            reported = [
                (t, m) for t, _, m in windows if m and getattr(m, "azimuth_deg", 0) is not None
            ]
            errors, bounds, floors = np.reshape([measure_error(*r) for r in reported], (-1, 3)).T
            gross_error_count = np.sum(errors > np.maximum(floors, 3 * bounds))
            cells.append(
                f"{kind} {len(reported) / len(windows):.0%}, {gross_error_count} of {len(reported)}"
                f", {np.sum(errors <= bounds) / max(len(reported), 1):.0%}"
            )
        print(f"{name:20}", *cells, sep=" | ", flush=True)


def mismatch(args):
    """unstated position errors: coverage, and median bound over 95th-percentile error"""
    for sensor_count, side_m in ((4, 5), (4, 2), (8, 5)):
        angles = np.pi / 4 + np.arange(sensor_count) * 2 * np.pi / sensor_count
        sensors_m = side_m / 2**0.5 * np.c_[np.cos(angles), np.sin(angles), 0 * angles]
        region = {"x": [-side_m / 2, side_m / 2], "y": [-side_m / 2, side_m / 2]}
        config, cells = make_config(sensors_m, None, None, region_m=region, method="geometry"), []
        for sensor_error_m in (0.01, 0.02, 0.05):
            trials = []
            for k in range(args.places):
                rng, centre_m = np.random.default_rng([args.seed, k]), np.array([4.4, 4.1, 1.2])
                source_m = np.r_[rng.uniform(-0.45, 0.45, 2) * side_m, 0]
                actual_sensors_m = sensors_m + rng.normal(0, sensor_error_m, sensors_m.shape)
                responses = compute_impulse_responses(
                    [9, 8.5, 3.2], 0.3, centre_m + source_m, centre_m + actual_sensors_m
                )
                sound = make_sound("speech", args, k)[: 3 * RATE_HZ // 2]
                trials.append(Trial(render_source(sound, responses, 20, rng), source_m))
            windows = list(iter_window_messages(config, trials, "fix"))
            errors_m, bounds_m = np.transpose(
                [
                    (np.hypot(*(trial.source_m[:2] - (fix.x_m, fix.y_m))), fix.error_m)
                    for trial, _, fix in windows
                    if fix
                ]
            )
            cells.append(
                f"{100 * sensor_error_m:g} cm: {len(errors_m) / len(windows):.0%} reported, "
                f"{np.mean(errors_m <= bounds_m):.0%}, "
                f"{np.median(bounds_m) / np.percentile(errors_m, 95):.1f}"
            )
        print(f"{sensor_count} sensors, {side_m} m", *cells, sep=" | ", flush=True)


def moving(args):
    """across the 5 m square in free field at 20 dB SNR: fraction reported, and errors in mm"""
    config = make_config(SQUARE_ARRAY_M, None, None, region_m=SQUARE_REGION, method="geometry")
    pipeline, rng = Pipeline(config, RATE_HZ, 4, topics=["fix"]), np.random.default_rng(args.seed)
    for kind in ("speech", "drone", "horn"):
        errors_m, window_count = [], 0
        for k in range(args.places):
            sound, velocity_mps = (
                make_sound(kind, args, k)[: 2 * RATE_HZ],
                spherical_to_cartesian(rng.uniform(0, 360)),
            )
            start_m = np.r_[rng.uniform(1.5, 3.5, 2), 0] - velocity_mps
            path_m = [start_m, start_m + velocity_mps * len(sound) / RATE_HZ]
            received = FreeField(SOUND_SPEED_MPS).propagate_sound(
                sound, RATE_HZ, path_m, SQUARE_ARRAY_M
            )[: len(sound)]
            trial = Trial(add_noise(0.05 * received / received.std(), 20, rng), start_m)
            starts, _ = find_active_windows(config, trial)
            pipeline.restart()
            for fix in pipeline.process(trial.samples):
                if round(fix.start_s * RATE_HZ) in starts:
                    source_m = start_m + velocity_mps * (fix.start_s + fix.end_s) / 2
                    errors_m.append(np.hypot(*(source_m[:2] - (fix.x_m, fix.y_m))))
            window_count += len(starts)
        detection_rate = f"{len(errors_m) / window_count:.0%} of {window_count}"
        print(
            f"{kind + ' at 1 m/s':20}",
            detection_rate,
            format_percentiles(1000 * np.array(errors_m), 0),
            sep=" | ",
        )


def read_sensor_positions(directory):
    return np.array(json.loads((directory / "geometry.json").read_text())["mics_m"])


def generate_office_trials(args, channels):
    directory, rng = args.data / "polimi_rir", np.random.default_rng(args.seed)
    for k, row in enumerate(read_table(directory / "truth.csv").rows):
        impulse_responses = read_audio(row.get_path(), RATE_HZ)[0][:, channels].T
        source_m = np.array([row.get_number("x_refit"), row.get_number("y_refit"), 0])
        for sentence in (k + 1, k + 2):
            yield Trial(
                render_source(make_sound("speech", args, sentence), impulse_responses, 60, rng),
                source_m,
            )


def read_aira_scenes(data_directory):
    """Yield (name, sensor positions, true azimuths, samples at RATE_HZ) for each AIRA scene."""
    for name, truth in json.loads((data_directory / "aira/truth.json").read_text()).items():
        samples = read_audio(data_directory / "aira" / name, RATE_HZ)[0]
        yield f"aira/{Path(name).stem}", np.array(truth["mics_m"]), truth["azimuths_deg"], samples


def print_aira_rows(args):
    """Print each scene's errors to the nearest talker, over all bearings, then all scenes'."""

    def print_row(name, errors_and_bounds):
        errors_deg, bounds_deg = np.transpose(errors_and_bounds)
        print(
            f"{name:54}",
            format_percentiles(errors_deg, 2),
            f"95th percentile {np.percentile(errors_deg, 95):.1f}",
            f"bound {np.median(bounds_deg):.1f} coverage {np.mean(errors_deg <= bounds_deg):.1%}",
            sep=" | ",
        )

    all_results = []
    for name, sensors_m, azimuths_deg, samples in read_aira_scenes(args.data):
        pipeline = Pipeline(make_config(sensors_m), RATE_HZ, len(sensors_m), topics=["bearing"])
        results = [
            (min(abs(wrap_angle_deg(b.azimuth_deg - a)) for a in azimuths_deg), b.error_deg)
            for b in pipeline.process(samples)
            if b.azimuth_deg is not None
        ]
        print_row(name, results)
        all_results += results
    print_row("aira", all_results)


def real(args):
    """real recordings: azimuth errors in degrees, then position errors in mm"""
    directory, trials = args.data / "ntnu_tri", []
    sensors_m, office_m = (
        read_sensor_positions(directory),
        read_sensor_positions(args.data / "polimi_rir"),
    )
    for row in read_table(directory / "truth.csv").rows:
        samples, rate_hz = read_audio(row.get_path())
        trials.append(
            Trial(samples, spherical_to_cartesian(row.get_number("azimuth_deg"), 1000), rate_hz)
        )
    central_channels = [6, 7, 8, 9]
    for band in (None, [300, 7000], [500, 4000]):
        name = f"band {band or 'default'}"
        print_bearing_row(
            f"ntnu_tri, {name}", make_config(sensors_m, band_hz=band), trials, ["NormMUSIC"]
        )
        config = make_config(office_m[central_channels], facing=[1, 0], band_hz=band)
        print_bearing_row(
            f"polimi_rir 7-10, {name}",
            config,
            generate_office_trials(args, central_channels),
            ["NormMUSIC"],
        )
    spaced_channels = [0, 5, 10, 15]
    config = make_config(office_m[spaced_channels], region_m={"x": [0.05, 1.5], "y": [-0.3, 1.2]})
    print_fix_row("polimi_rir 1, 6, 11, 16", config, generate_office_trials(args, spaced_channels))
    print_aira_rows(args)


def quiet(args):
    """false alarms: windows with a bearing in noise only"""
    rng, sample_count = np.random.default_rng(args.seed), 60 * RATE_HZ
    times_s = np.arange(sample_count)[:, None] / RATE_HZ

    def synthesize_hum(_):
        mains_hz = rng.choice([50, 60]) + rng.uniform(-0.1, 0.1)
        harmonics = range(1, rng.integers(2, 40))
        comb = sum(np.sin(2 * np.pi * mains_hz * k * times_s + k * k) / k for k in harmonics)
        return add_noise(comb * rng.uniform(0.9, 1.1, 4), rng.uniform(10, 50), rng)

    noises = {
        "independent noise": lambda _: rng.standard_normal((sample_count, 4)),
        "diffuse noise": lambda sensors_m: generate_diffuse_noise(
            sample_count, RATE_HZ, sensors_m, SOUND_SPEED_MPS, rng
        ),
        "mains hum": synthesize_hum,
    }
    arrays = {
        "64 mm": COMPACT_ARRAY_M,
        "60 mm line": LINEAR_ARRAY_M,
        "paper's": PAPER_ARRAY_M,
        "5 m square": SQUARE_ARRAY_M,
    }
    for noise, generate_noise in noises.items():
        cells = []
        for name, sensors_m in arrays.items():
            pipeline = Pipeline(make_config(sensors_m), RATE_HZ, 4, topics=["bearing"])
            detections = 0
            for _ in range(10):
                detections += len(pipeline.process(0.02 * generate_noise(sensors_m)))
                pipeline.restart()
            cells.append(f"{name} {detections}")
        print(f"{noise + ', ten minutes (4,670 windows)':50}", *cells, sep=" | ", flush=True)
    directory = args.data / "room_noise"
    for path in sorted(directory.glob("*.flac")):
        samples, rate_hz = read_audio(path)
        detections = Pipeline(
            make_config(read_sensor_positions(directory)), rate_hz, 4, topics=["bearing"]
        ).process(samples)
        azimuths = [round(b.azimuth_deg) for b in detections if b.azimuth_deg is not None]
        print(f"{path.stem}, 5 s (38 windows): {len(detections)}, at {azimuths}")


def generate_robot_trials(args, motors, motor_db, kind):
    """Yield (recording of the motors alone, trial with a talker) for 64 mm arrays on robots.

    `motors` are positions relative to the array, and `motor_db` their level over the talker's.
    """
    for k, trial in enumerate(generate_circle_trials(args, COMPACT_ARRAY_M, 0.3, 30)):
        rng, sample_count = np.random.default_rng([args.seed, k]), len(trial.samples)
        centre_m, noise = np.array([3.1, 2.6, 0.8]), 0
        for motor_m in motors:
            responses = compute_impulse_responses(
                [7, 6, 3], 0.3, centre_m + motor_m, centre_m + COMPACT_ARRAY_M
            )
            sound = synthesize_sound(kind, 5 + sample_count / RATE_HZ, RATE_HZ, rng)
            noise += render_source(sound, responses, 40, rng) / len(motors) ** 0.5
        noise *= 10 ** (motor_db / 20)
        yield noise[:-sample_count], trial._replace(samples=trial.samples + noise[-sample_count:])


def robot(args):
    """a talker beside motors: windows within 10 degrees, and over 20 degrees off"""
    motors = np.array([[-0.15, 0.1, -0.2], [-0.15, -0.1, -0.2]])
    for motor_count, kind, motor_db in (
        (1, "noise", -6),
        (2, "noise", -6),
        (2, "drone", -6),
        (2, "drone", 6),
    ):
        errors_deg = {"plain": [], "suppressed": []}
        for noise, trial in generate_robot_trials(args, motors[:motor_count], motor_db, kind):
            plain, truth_deg = make_config(COMPACT_ARRAY_M), compute_angles_deg(trial.source_m)[0]
            with tempfile.TemporaryDirectory() as directory:
                write_audio(path := Path(directory, "motors.wav"), noise, RATE_HZ)
                locate = msgspec.structs.replace(plain.locate, noise_recording=path)
                configs = plain, msgspec.structs.replace(plain, locate=locate)
                for errors, config in zip(errors_deg.values(), configs, strict=True):
                    errors += [
                        abs(wrap_angle_deg((bearing.azimuth_deg or 0) - truth_deg))
                        if bearing
                        else np.nan
                        for _, _, bearing in iter_window_messages(config, [trial], "bearing")
                    ]
        cells = [
            f"{name} {np.mean(np.less_equal(errors, 10)):.0%}, "
            f"{np.mean(np.greater(errors, 20)):.0%}"
            for name, errors in errors_deg.items()
        ]
        print(f"{motor_count} x {kind} at {motor_db:+} dB", *cells, sep=" | ", flush=True)


PARTS = {
    part.__name__: part
    for part in (bearings, fixes, mistakes, mismatch, moving, real, quiet, robot)
}


def main():
    global compute_impulse_responses, estimate_reference_azimuths
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--data", type=Path, required=True, help="the public recordings")
    parser.add_argument("--places", type=int, default=30, help="positions per simulated row")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--cache", type=Path, help="directory for cached responses and baselines")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        compute_impulse_responses, estimate_reference_azimuths = map(
            Memory(args.cache or temporary_directory, verbose=0).cache,
            (compute_impulse_responses, estimate_reference_azimuths),
        )
        for name in args.parts or PARTS:
            print(f"\n{name}: {PARTS[name].__doc__}")
            PARTS[name](args)


if __name__ == "__main__":
    main()
