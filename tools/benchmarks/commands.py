"""End-to-end CLI benchmarks: `analyze`, training and start-up."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyroomacoustics
import soundfile

from rtacoustic import load_config
from rtacoustic.cli import main
from rtacoustic.files.audio import find_audio_files, read_audio
from rtacoustic.files.tables import read_table, write_table
from rtacoustic.simulate.propagation import FreeField, spherical_to_cartesian
from rtacoustic.simulate.sounds import synthesize_sound
from tools.benchmarks.timing import compare_with_baselines, measure_cpu_time_s

CROSS_ARRAY_M = np.array([[-0.032, 0, 0], [0, -0.032, 0], [0.032, 0, 0], [0, 0.032, 0]])
CIRCULAR_ARRAY_M = np.array([spherical_to_cartesian(22.5 * k, 0.1) for k in range(16)])
AZIMUTH_DEG = 50
ALL_TOPICS = "features,delays,bearing,track,class,event,level,spectrum"
READY_MESSAGE = "listening to"
COMMAND = [sys.executable, "-m", "rtacoustic"]


def run_benchmarks(dataset_directory):
    """Yield (case, rtacoustic seconds, baseline name, baseline seconds) for each benchmark."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        model_path = _train_classifier(directory)
        speech_path = _write_recording(directory / "speech.wav", CROSS_ARRAY_M, 16000, 600)
        config_path = _write_config(directory / "cross.yaml", CROSS_ARRAY_M, model_path)
        yield _benchmark_bearings(speech_path, config_path)
        yield _benchmark_real_time_factor(
            "bearing, track, class, 4 × 16 kHz", speech_path, config_path, "bearing,track,class"
        )
        yield _benchmark_real_time_factor(
            "default topics, 4 × 16 kHz", speech_path, config_path, None
        )
        silence_path = directory / "silence.wav"
        soundfile.write(silence_path, np.zeros((600 * 16000, 4), np.int16), 16000)
        yield _benchmark_real_time_factor(
            "default topics, 4 × 16 kHz of silence", silence_path, config_path, None
        )
        if dataset_directory:
            real_path = dataset_directory / "room_noise" / "outdoor_noise.flac"
            yield _benchmark_real_time_factor(
                "default topics, 4 × 48 kHz of real FLAC", real_path, config_path, None
            )
        circular_path = _write_recording(directory / "ring.wav", CIRCULAR_ARRAY_M, 48000, 30)
        circular_config_path = _write_config(directory / "ring.yaml", CIRCULAR_ARRAY_M, model_path)
        yield _benchmark_real_time_factor(
            "all topics, 16 × 48 kHz", circular_path, circular_config_path, ALL_TOPICS
        )
        hydrophone_path = _write_recording(directory / "sea.wav", CROSS_ARRAY_M[:1], 384000, 60)
        (directory / "sea.yaml").write_text(
            f"medium: {{kind: water}}\nclassify: {{model: {model_path}}}"
        )
        topics = "features,class,event,level,spectrum,sonar"
        yield _benchmark_real_time_factor(
            "all topics, 1 × 384 kHz in water", hydrophone_path, directory / "sea.yaml", topics
        )
        yield _benchmark_fixes(directory)
        yield _benchmark_ranges(directory)
        if dataset_directory:
            yield _benchmark_esc10_training(directory, dataset_directory / "esc10")
        yield _benchmark_parallel_jobs(directory, speech_path, config_path)
        yield from _benchmark_startup(directory, speech_path, config_path)


def _run_in_process(*arguments):
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as system_exit:
        if system_exit.code:
            raise SystemExit(f"{arguments[0]} failed with exit code {system_exit.code}") from None


def _train_classifier(directory):
    for kind in ("speech", "horn", "drone", "siren"):
        (directory / "sounds" / kind).mkdir(parents=True)
        for seed in range(12):
            sound = 0.1 * synthesize_sound(kind, 3, 16000, seed)
            soundfile.write(directory / "sounds" / kind / f"{seed}.wav", sound, 16000)
    model_path = directory / "sounds.safetensors"
    _run_subprocess("train", "classifier", directory / "sounds", "-o", model_path)
    return model_path


def _write_recording(path, sensors_m, rate_hz, duration_s):
    """Write simulated speech from 2 m at 20 dB SNR to `path`."""
    sound = 0.1 * synthesize_sound("speech", 10, rate_hz, 99)
    received = FreeField(343).propagate_sound(
        sound, rate_hz, spherical_to_cartesian(AZIMUTH_DEG, 2), sensors_m
    )[: 10 * rate_hz]
    received += (
        0.1 * received.std() * np.random.default_rng(0).standard_normal(received.shape, np.float32)
    )
    soundfile.write(path, np.tile(received, (duration_s // 10, 1)), rate_hz)
    return path


def _write_config(path, sensors_m, model_path):
    sections = {
        "array": {"positions_m": sensors_m.tolist()},
        "classify": {"model": str(model_path)},
    }
    path.write_text(json.dumps(sections | {"publish": {"endpoint": f"ipc://{path}.socket"}}))
    return path


def _make_analyze_call(path, config_path, topics):
    options = ("--topics", topics) if topics else ()
    return lambda: _run_in_process("analyze", path, "-c", config_path, *options, "-o", os.devnull)


def _benchmark_bearings(path, config_path):
    """Compare with pyroomacoustics SRP-PHAT, timed on 60 s and scaled to the file's duration."""
    samples, rate_hz = soundfile.read(path, frames=60 * 16000)
    srp = pyroomacoustics.doa.SRP(CROSS_ARRAY_M.T, rate_hz, 512, azimuth=np.radians(np.arange(360)))
    window = pyroomacoustics.hann(512)

    def run_baseline():
        spectra = pyroomacoustics.transform.stft.analysis(samples, 512, 256, win=window).T
        azimuths_deg = []
        for first_frame in range(0, spectra.shape[2] - 15, 8):
            srp.locate_sources(
                spectra[:, :, first_frame : first_frame + 15], freq_range=[300, 7000]
            )
            azimuths_deg.append(np.degrees(srp.azimuth_recon[0]))
        return azimuths_deg

    lines = _run_subprocess("analyze", path, "-c", config_path, "--topics", "bearing").splitlines()
    for azimuths_deg in (run_baseline(), [json.loads(line)["azimuth_deg"] for line in lines]):
        if abs(np.median(azimuths_deg) - AZIMUTH_DEG) > 2:
            raise SystemExit(
                f"median azimuth is {np.median(azimuths_deg)}°, expected {AZIMUTH_DEG}°"
            )
    case, rtacoustic_s, baseline, baseline_s = compare_with_baselines(
        "`analyze`, bearings, 4 × 16 kHz",
        _make_analyze_call(path, config_path, "bearing"),
        {"pyroomacoustics SRP": run_baseline},
    )
    return case, rtacoustic_s, baseline, baseline_s * soundfile.info(path).duration / 60


def _benchmark_real_time_factor(case, path, config_path, topics):
    rtacoustic_s = measure_cpu_time_s(_make_analyze_call(path, config_path, topics), repeat_count=2)
    return f"`analyze`, {case}", rtacoustic_s, "real time", soundfile.info(path).duration


def _benchmark_fixes(directory):
    config_path = directory / "room.yaml"
    _run_subprocess("init", "tetrahedron", "-o", config_path)
    sensors_m = np.array(load_config(config_path).array.positions_m)
    # `_write_recording` places the source at z = 0, the floor plane of this array.
    recording_path = _write_recording(directory / "room.wav", sensors_m, 16000, 120)
    return _benchmark_real_time_factor("fixes, 4 × 16 kHz", recording_path, config_path, "fix")


def _benchmark_ranges(directory):
    scene = {
        **{"sample_rate": 4000, "seconds": 2, "takes": 200, "waveguide": {"depth_m": 100}},
        "array": {"positions_m": [[0, 0, -50]]},
        "sources": [{"sound": "ship", "range_m": [1000, 5000], "z_m": -10}],
    }
    (directory / "site.yaml").write_text(json.dumps(scene))
    _run_subprocess("simulate", directory / "site.yaml", "-o", directory / "site")
    _run_subprocess("train", "ranger", directory / "site", "-o", directory / "site.safetensors")
    recordings = [read_audio(path, 48000)[0] for path in find_audio_files([directory / "site"])]
    soundfile.write(directory / "pier.wav", np.vstack(recordings), 48000)
    (directory / "pier.yaml").write_text("medium: {kind: water}\nrange: {model: site.safetensors}")
    case, topics = "level, sonar, range, 1 × 48 kHz", "level,sonar,range"
    return _benchmark_real_time_factor(
        case, directory / "pier.wav", directory / "pier.yaml", topics
    )


def _benchmark_esc10_training(directory, esc10_directory):
    training_rows = [
        row
        for row in read_table(esc10_directory / "labels.csv").rows
        if row.get_text("fold") != "5"
    ]
    write_table(
        directory / "four.csv", [{**row.cells, "file": row.get_path()} for row in training_rows]
    )
    train_arguments = (
        "train",
        "classifier",
        directory / "four.csv",
        "-o",
        directory / "four.safetensors",
    )
    case = "`train classifier`, four ESC-10 folds (wall, two cores)"
    return case, _measure_wall_time_s(lambda: _run_subprocess(*train_arguments), 1), "target", 60


def _run_subprocess(*arguments):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _measure_wall_time_s(function, repeat_count):
    times_s = []
    for _ in range(repeat_count):
        start_s = time.perf_counter()
        function()
        times_s.append(time.perf_counter() - start_s)
    return min(times_s)


def _benchmark_parallel_jobs(directory, recording_path, config_path):
    (directory / "archive").mkdir()
    for index in range(24):
        (directory / "archive" / f"{index}.wav").hardlink_to(recording_path)
    options = ("analyze", directory / "archive", "-c", config_path, "-o", os.devnull, "--jobs")
    parallel_s, serial_s = (
        _measure_wall_time_s(lambda jobs=jobs: _run_subprocess(*options, jobs), 1)
        for jobs in (2, 1)
    )
    return "`analyze --jobs 2`, 4 hours in 24 files (wall)", parallel_s, "`--jobs 1`", serial_s


def _run_until_message(expected_message, arguments, environment=None):
    """Start a command, and kill it once `expected_message` appears on stderr."""
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        is_found = any(expected_message in line for line in process.stderr)
        process.kill()
    if not is_found:
        raise SystemExit(f"{arguments[0]} exited without logging '{expected_message}'")


def _benchmark_startup(directory, recording_path, config_path):
    yield (
        "`--help` (wall)",
        _measure_wall_time_s(lambda: _run_subprocess("--help"), 5),
        "target",
        0.4,
    )
    replay_arguments = ("replay", recording_path, "-c", config_path)
    cold_cache_environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "cold")}
    yield (
        "Daemon ready, first run (wall)",
        _measure_wall_time_s(
            lambda: _run_until_message(READY_MESSAGE, replay_arguments, cold_cache_environment), 1
        ),
        "target",
        30,
    )
