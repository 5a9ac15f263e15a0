"""`soundscape` against soundfile with `scipy.signal.welch`, on the same files."""

import tempfile
from pathlib import Path

import numpy as np
import soundfile
from scipy import signal

from rtacoustic.cli import main
from tools.benchmarks.timing import compare_with_baselines

FILE_COUNT, FILE_MINUTES = 4, 5


def run_benchmarks(dataset_directory):
    """Yield (case, rtacoustic seconds, baseline name, baseline seconds) for each benchmark."""
    for medium, rate_hz, suffix in (
        ("water", 48000, "wav"),
        ("air", 48000, "wav"),
        ("water", 48000, "flac"),
        ("water", 8000, "wav"),
    ):
        with tempfile.TemporaryDirectory() as name:
            yield _benchmark_deployment(Path(name), medium, rate_hz, suffix)


def _benchmark_deployment(directory, medium, rate_hz, suffix):
    noise = np.random.default_rng(0).normal(0, 300, FILE_MINUTES * 60 * rate_hz).astype(np.int16)
    paths = [directory / f"20240501T{hour:02}0000Z.{suffix}" for hour in range(FILE_COUNT)]
    for path in paths:
        soundfile.write(path, noise, rate_hz)
    (config_path := directory / "site.yaml").write_text(f"medium: {{kind: {medium}}}")
    arguments = ["soundscape", *paths, "-c", config_path, "-o", directory / "site.nc"]

    def run_soundscape():
        try:
            main([*map(str, arguments), "--overwrite"])
        except SystemExit as system_exit:
            if system_exit.code:
                raise

    def run_welch(dtype):
        for path in paths:
            for minute in soundfile.blocks(path, 60 * rate_hz, dtype=dtype):
                signal.welch(minute, rate_hz, nperseg=rate_hz)

    return compare_with_baselines(
        f"soundscape, {FILE_COUNT * FILE_MINUTES} min of {rate_hz // 1000} kHz "
        f"{suffix.upper()} in {medium}",
        run_soundscape,
        {f"soundfile, welch ({t})": lambda t=t: run_welch(t) for t in ("float32", "float64")},
    )
