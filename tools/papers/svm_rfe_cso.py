"""Reproduce "SVM-RFE-CSO feature selection": classify ships at 0 dB SNR from 30 mean MFCCs."""

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import rtacoustic
from rtacoustic.files.audio import find_audio_files, read_audio
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.sounds import synthesize_sound
from rtacoustic.training.selection.methods import SearchOptions
from rtacoustic.training.selection.select import select_features
from tools.papers.common import create_panels, format_percent, print_table, run_experiment

RATE_HZ = 32_000
SEGMENT_LENGTH = RATE_HZ // 4
FEATURE_COUNT = 30
TRAINING_FRACTION = 0.6
LARGE_SEARCH, SMALL_SEARCH = (
    SearchOptions(accuracy_weight=1, swarm_size=c, iteration_count=r)
    for c, r in ((20, 50), (5, 30))
)
METHODS = {
    "all features": None,
    "mrmr": ("mrmr", LARGE_SEARCH),
    "svm-rfe": ("svm-rfe", LARGE_SEARCH),
    "cso, 20 × 50": ("cso", LARGE_SEARCH),
    "svm-rfe-cso, 20 × 50": ("svm-rfe-cso", LARGE_SEARCH),
    "cso, 5 × 30": ("cso", SMALL_SEARCH),
    "svm-rfe-cso, 5 × 30": ("svm-rfe-cso", SMALL_SEARCH),
}


class SegmentFeatures(NamedTuple):
    features: np.ndarray  # (segments, FEATURE_COUNT)
    labels: np.ndarray  # (segments,) index of the source recording


def load_recordings(data_directory):
    if data_directory is None:
        return [synthesize_sound("drone", 15, RATE_HZ, seed) for seed in range(6)]
    return [
        read_audio(path, RATE_HZ)[0][:, 0]
        for path in find_audio_files([data_directory / "deepship2"])
    ]


def split_segments(recordings, seed):
    """Return (training, test) features from the start and the remainder of every recording."""
    rng, training, test = np.random.default_rng(seed), [], []
    for samples in recordings:
        # Normalise the RMS, so that the recording gain does not identify the ship.
        noisy = add_noise((samples - samples.mean()) / samples.std(), 0, rng)
        segments = noisy[: len(noisy) // SEGMENT_LENGTH * SEGMENT_LENGTH].reshape(
            -1, SEGMENT_LENGTH
        )
        means = [
            rtacoustic.mfcc(segment, RATE_HZ, 1024, 512, 40, FEATURE_COUNT).mean((0, 1))
            for segment in segments
        ]
        split_index = round(TRAINING_FRACTION * len(means))
        training.append(means[:split_index])
        test.append(means[split_index:])
    return [
        SegmentFeatures(
            np.concatenate(part), np.repeat(range(len(part)), [len(rows) for rows in part])
        )
        for part in (training, test)
    ]


def measure_accuracies(columns, training, test):
    """Return an RBF SVM's cross-validated accuracy on the selection rows, and its test accuracy."""
    svm = make_pipeline(StandardScaler(), SVC(C=10))
    selection_accuracy = cross_val_score(
        svm, training.features[:, columns], training.labels, cv=3
    ).mean()
    svm.fit(training.features[:, columns], training.labels)
    return selection_accuracy, svm.score(test.features[:, columns], test.labels)


def select_columns(method, search_options, training, **options):
    features, labels = training
    return select_features(
        method, features, labels, labels, search_options=search_options, **options
    )


def main(arguments):
    recordings = load_recordings(arguments.data)
    results, curves = defaultdict(list), defaultdict(list)
    for seed in range(arguments.runs):
        training, test = split_segments(recordings, seed)
        for method in ("svm-rfe", "mrmr"):
            ranking = select_columns(
                method, LARGE_SEARCH, training, feature_count=FEATURE_COUNT, seed=seed
            )
            curves[method].append(
                [
                    measure_accuracies(ranking[:size], training, test)[1]
                    for size in range(2, FEATURE_COUNT + 1, 2)
                ]
            )
        for name, method in METHODS.items():
            start_s = time.process_time()
            columns = (
                select_columns(*method, training, seed=seed) if method else np.arange(FEATURE_COUNT)
            )
            cpu_time_s = time.process_time() - start_s
            results[name].append(
                (len(columns), *measure_accuracies(columns, training, test), cpu_time_s)
            )
    print(
        f"{len(recordings)} recordings; {len(training.labels)} segments to train and "
        f"{len(test.labels)} to test; {arguments.runs} runs.\n"
    )
    columns = {name: np.transpose(rows) for name, rows in results.items()}
    print_table(
        ["Method", "Features", "Rows that chose them, %", "Test rows, %", "CPU, s"],
        (
            [
                name,
                f"{size.mean():.1f}",
                format_percent(selection_accuracy),
                format_percent(test_accuracy),
                f"{cpu_time_s.mean():.1f}",
            ]
            for name, (size, selection_accuracy, test_accuracy, cpu_time_s) in columns.items()
        ),
    )
    plot_results(arguments.plot, curves, columns)


def plot_results(path, curves, metrics):
    with create_panels(path, 2) as (size_axes, method_axes):
        for method, runs in curves.items():
            size_axes.plot(
                range(2, FEATURE_COUNT + 1, 2), 100 * np.mean(runs, axis=0), label=method
            )
        size_axes.set(xlabel="features kept", ylabel="test accuracy, %")
        for row, label in ((1, "selection"), (2, "test")):
            gains = [100 * (c[row] - metrics["all features"][row]).mean() for c in metrics.values()]
            method_axes.plot(gains[1:], list(metrics)[1:], "o", label=label)
        method_axes.set(xlabel="gain, points")


if __name__ == "__main__":
    run_experiment(main, __doc__, default_run_count=5)
