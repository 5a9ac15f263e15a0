"""Ranging with mRMR-selected timbre features and a deep network in a simulated Pekeris waveguide.

The paper's source signal is unknown, so two are tested: the same pulse in every clip, and a
different ship in every clip. Takes about six minutes of CPU time.
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from rtacoustic.files.audio import write_audio
from rtacoustic.simulate.scene_file import Source
from rtacoustic.training.evaluation.ranger import evaluate_ranger
from rtacoustic.training.options import TrainOptions
from rtacoustic.training.ranger import train_ranger
from tools.accuracy.sea_recordings import RANGES_M, SHIP, save_clips, simulate_clips
from tools.papers.common import create_panels, print_table, run_experiment

RATE_HZ, TRAIN_CLIP_COUNT, TEST_CLIP_COUNT = 4000, 1500, 400
SNRS_DB, FEATURE_COUNTS, DEFAULT_SNR_DB = (0, 10, 20, 30), (2, 5, 10, 20, 35), 20
DEFAULT_OPTIONS = TrainOptions(evaluate=False)
PAPER_OPTIONS = replace(
    DEFAULT_OPTIONS, features="timbre", select="mrmr", select_count=20, hidden=(128, 128, 128)
)


def write_chirp_source(path):
    """Write a 0.1 s linear chirp from 50 to 800 Hz to `path`, and return its `Source`."""
    time_s = np.arange(RATE_HZ // 10) / RATE_HZ
    write_audio(path, 0.5 * np.sin(2 * np.pi * (50 + 3750 * time_s) * time_s), RATE_HZ)
    return Source(file=path, range_m=RANGES_M, z_m=SHIP.z_m)


def measure_accuracies(scene, snr_db, option_sets, run_count):
    """Return, per option set, the mean percentage of test windows within 10% of the range.

    Rejected windows are included.
    """
    accuracies_percent = []
    for seed in range(run_count):
        with TemporaryDirectory() as directory:
            train_path = save_clips(
                simulate_clips(TRAIN_CLIP_COUNT, 2 * seed, snr_db=snr_db, **scene),
                Path(directory, "a"),
            )
            test_path = save_clips(
                simulate_clips(TEST_CLIP_COUNT, 2 * seed + 1, snr_db=snr_db, **scene),
                Path(directory, "b"),
            )
            model_path = Path(directory, "site.safetensors")
            for options in option_sets:
                train_ranger(train_path, replace(options, seed=seed)).ranger.save(model_path)
                accuracies_percent.append(100 * evaluate_ranger(model_path, test_path).accuracy)
    return np.reshape(accuracies_percent, (run_count, -1)).mean(axis=0)


def main(arguments):
    accuracy_by_snr, accuracy_by_count = {}, {}
    with TemporaryDirectory() as directory:
        scenes = {
            "pulse": {
                "sources": (write_chirp_source(Path(directory, "pulse.wav")),),
                "seconds": 1.0,
            }
        }
        for name, scene in (scenes | {"ships": {}}).items():
            results = [
                measure_accuracies(scene, snr_db, (PAPER_OPTIONS, DEFAULT_OPTIONS), arguments.runs)
                for snr_db in SNRS_DB
            ]
            accuracy_by_snr[f"Paper, {name}"], accuracy_by_snr[f"Default, {name}"] = np.transpose(
                results
            )
            option_sets = [
                replace(PAPER_OPTIONS, select_count=feature_count)
                for feature_count in FEATURE_COUNTS
            ]
            accuracy_by_count[f"Paper, {name}"] = measure_accuracies(
                scene, DEFAULT_SNR_DB, option_sets, arguments.runs
            )
    print("Clips within 10% of their range, in %.\n")
    tables = (
        ("SNR (dB)", SNRS_DB, accuracy_by_snr),
        (f"Features, at {DEFAULT_SNR_DB} dB", FEATURE_COUNTS, accuracy_by_count),
    )
    with create_panels(arguments.plot, 2) as panel_axes:
        for axes, (title, x_values, series) in zip(panel_axes, tables, strict=True):
            rows = [
                (name, *(f"{value:.1f}" for value in values)) for name, values in series.items()
            ]
            print_table((title, *map(str, x_values)), rows)
            for name, values in series.items():
                axes.plot(x_values, values, "o-", label=name)
            axes.set(xlabel=title, ylabel="Within 10% (%)", ylim=(0, 102))


if __name__ == "__main__":
    run_experiment(main, __doc__, default_run_count=1, uses_recordings=False)
