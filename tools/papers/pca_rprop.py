"""Reproduce "PCA and improved RPROP": classify single frames of four sounds from 20 MFCCs."""

from dataclasses import replace

import numpy as np

import rtacoustic
from rtacoustic.files.audio import read_audio
from rtacoustic.files.tables import read_table
from rtacoustic.neural.fit import fit_classifier
from rtacoustic.neural.options import FitOptions
from rtacoustic.simulate.sounds import synthesize_sound
from tools.papers.common import create_panels, format_percent, print_table, run_experiment

RATE_HZ = 16_000
# The four classes that are continuous throughout a clip, as music is.
ESC10_CLASSES = ("chainsaw", "helicopter", "rain", "sea_waves")
SYNTHETIC_CLASSES = ("drone", "horn", "siren", "noise")
FRAMES_PER_CLASS, TRAINING_FRAME_COUNT = 2000, 6400
FIT_OPTIONS = FitOptions(hidden=(13,), pca_variance_fraction=0.85, scaling="range", epochs=2000)
# The paper gives no learning rates, so gradient descent uses the default and the best of these.
LEARNING_RATES = (0.3, 1.0, 3.0, 10.0)
OPTIMIZER_SETTINGS = [
    *(
        (optimizer, learning_rates)
        for optimizer in ("gd", "momentum")
        for learning_rates in ((0.1,), LEARNING_RATES)
    ),
    ("rprop", (None,)),
    ("rprop-harris", (None,)),
]


def load_clips(data_directory):
    """Return (training, unseen) clips by class; each class has eight training clips."""
    if data_directory is None:
        return [
            [
                [synthesize_sound(kind, 5, RATE_HZ, seed) for seed in seeds]
                for kind in SYNTHETIC_CLASSES
            ]
            for seeds in (range(8), range(8, 16))
        ]
    rows = [row.cells for row in read_table(data_directory / "esc10" / "labels.csv").rows]
    return [
        [
            [
                read_audio(data_directory / "esc10" / row["file"], RATE_HZ)[0]
                for row in rows
                if row["label"] == label and row["fold"] in folds
            ]
            for label in ESC10_CLASSES
        ]
        for folds in ({"1"}, {"2", "3", "4", "5"})
    ]


def compute_mfcc_frames(clips_by_class):
    """Return the MFCCs of every frame, shape (frames, 20), for each class."""
    return [
        np.concatenate([rtacoustic.mfcc(clip, RATE_HZ)[:, 0] for clip in class_clips])
        for class_clips in clips_by_class
    ]


def sample_frames(frames_by_class, rng):
    """Return `FRAMES_PER_CLASS` random frames of each class and their labels, shuffled."""
    inputs = np.concatenate(
        [rng.choice(rows, FRAMES_PER_CLASS, replace=False) for rows in frames_by_class]
    )
    order = rng.permutation(len(inputs))
    return inputs[order], order // FRAMES_PER_CLASS


def run_trial(options, seen_frames, unseen_frames):
    """Return one fit and its accuracy on frames of unseen recordings."""
    rng = np.random.default_rng(options.seed)
    inputs, labels = sample_frames(seen_frames, rng)
    test_set = inputs[TRAINING_FRAME_COUNT:], labels[TRAINING_FRAME_COUNT:]
    fit = fit_classifier(
        inputs[:TRAINING_FRAME_COUNT], labels[:TRAINING_FRAME_COUNT], options, validation=test_set
    )
    inputs, labels = sample_frames(unseen_frames, rng)
    return fit, np.mean(fit.network.predict(inputs).argmax(axis=1) == labels)


def evaluate_optimizer(optimizer, learning_rates, seen_frames, unseen_frames, run_count):
    """Train `run_count` seeds at the learning rate with the lowest training loss.

    Returns the name, the layer sizes, accuracies and times in seconds of shape (runs, epochs), and
    each run's accuracy on unseen clips.
    """
    candidates = [
        replace(FIT_OPTIONS, optimizer=optimizer, learning_rate=rate) for rate in learning_rates
    ]
    options = min(
        candidates,
        key=lambda candidate: run_trial(candidate, seen_frames, unseen_frames)[0].history[-1].loss,
    )
    trials = [
        run_trial(replace(options, seed=seed), seen_frames, unseen_frames)
        for seed in range(run_count)
    ]
    curves = [[(e.validation_accuracy, e.cpu_time_s) for e in fit.history] for fit, _ in trials]
    name = f"{optimizer}, rate {options.learning_rate}" if options.learning_rate else optimizer
    layer_sizes = trials[0][0].network.layout.sizes
    return (
        name,
        layer_sizes,
        *np.transpose(curves, (2, 0, 1)),
        [unseen_accuracy for _, unseen_accuracy in trials],
    )


def format_convergence_time(fraction, accuracy, times_s):
    """Format the median time in ms at which a run first reaches `fraction` of its best accuracy."""
    epoch_indices = np.argmax(accuracy >= fraction * accuracy.max(axis=1, keepdims=True), axis=1)
    return f"{1000 * np.median(times_s[range(len(epoch_indices)), epoch_indices]):.1f}"


def main(arguments):
    seen_frames, unseen_frames = map(compute_mfcc_frames, load_clips(arguments.data))
    results = [
        evaluate_optimizer(*setting, seen_frames, unseen_frames, arguments.runs)
        for setting in OPTIMIZER_SETTINGS
    ]
    layer_sizes = "-".join(map(str, results[0][1]))
    print(
        f"A {layer_sizes} network after PCA; {FIT_OPTIONS.epochs} epochs; {arguments.runs} runs.\n"
    )
    print_table(
        ["Trainer", "Same clips, %", "Unseen clips, %", "To 90% of best, ms", "To 99%, ms"],
        (
            [
                name,
                format_percent(accuracy[:, -1]),
                format_percent(unseen_accuracy),
                *(format_convergence_time(fraction, accuracy, times_s) for fraction in (0.9, 0.99)),
            ]
            for name, _, accuracy, times_s, unseen_accuracy in results
        ),
    )
    with create_panels(arguments.plot, 2) as (time_axes, clip_axes):
        for name, _, accuracy, times_s, unseen_accuracy in results:
            time_axes.semilogx(1000 * times_s.mean(axis=0), 100 * accuracy.mean(axis=0), label=name)
            clip_axes.plot(100 * accuracy[:, -1], 100 * np.array(unseen_accuracy), ".")
        time_axes.set(xlabel="CPU time, ms", ylabel="same clips, %")
        clip_axes.set(xlabel="same clips, %", ylabel="unseen clips, %")


if __name__ == "__main__":
    run_experiment(main, __doc__, default_run_count=10)
