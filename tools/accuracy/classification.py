"""Measure the classifier, with default options, on the public recordings."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy.signal import butter, fftconvolve, sosfilt
from threadpoolctl import threadpool_limits

from rtacoustic.features.model_input import compute_level_db
from rtacoustic.files.audio import read_audio
from rtacoustic.files.labels import Clip, read_labelled_clips
from rtacoustic.messages.what import UNKNOWN
from rtacoustic.recognize.classifier import OpenSetScoreSmoother
from rtacoustic.training.classifier import train_classifier, train_on_clips, train_on_examples
from rtacoustic.training.confidence import ScorerRows
from rtacoustic.training.datasets.examples import open_recordings
from rtacoustic.training.datasets.windows import PAUSE_THRESHOLD_DB
from rtacoustic.training.evaluation.classifier import UNSEEN_CLASS, ClassifierEvaluation
from rtacoustic.training.options import TrainOptions

ResultLines = Iterator[tuple[str, str]]
NO_EVALUATION = TrainOptions(evaluate=False)


@cache
def train_cached(data_directory: Path, **options):
    return train_classifier(data_directory, TrainOptions(**options))


def format_metrics(evaluation: ClassifierEvaluation) -> str:
    windows = evaluation.windows.filter_known_classes()
    return (
        f"{evaluation.accuracy:.1%} of clips, {windows.is_correct.mean():.1%} of windows, "
        f"{1 - windows.is_unknown.mean():.1%} keep a label, "
        f"calibration error {windows.compute_calibration_error():.1%}"
    )


def retrain_on_subset(training, predicate: Callable[[Clip], bool], options=NO_EVALUATION):
    """Train a classifier on the clips that satisfy `predicate`, reusing their features."""
    examples = training.examples
    rows = np.flatnonzero(
        np.array([predicate(clip) for clip in examples.clips])[examples.clip_indices]
    )
    subset = examples.select_rows(examples.filter_self_contained(rows))
    return train_on_examples(subset, training.classifier.features, options).classifier


def evaluate_subset(
    training, classifier, predicate: Callable[[Clip], bool]
) -> ClassifierEvaluation:
    """Evaluate `classifier` on the clips that satisfy `predicate`."""
    examples, labels = training.examples, classifier.labels
    truth = [
        labels.index(clip.label) if clip.label in labels else UNSEEN_CLASS
        for clip in examples.clips
    ]
    rows = np.flatnonzero(
        np.array([predicate(clip) for clip in examples.clips])[examples.clip_indices]
    )
    scorers = [ScorerRows(classifier.scorer, rows)]
    truth = np.array(truth)[examples.clip_indices]
    return ClassifierEvaluation.from_scorers(
        labels, examples, truth, scorers, classifier.calibration
    )


def classify_windows(classifier, samples, reference=None):
    """Return a prediction for each window, except windows that are silent in `reference`."""
    samples, memory = samples.astype(np.float32), OpenSetScoreSmoother()
    reference = samples if reference is None else reference
    starts = range(0, max(len(reference) - classifier.length, 0) + 1, classifier.hop)
    windows = [slice(start, start + classifier.length) for start in starts]
    levels_db = [compute_level_db(reference[window]) for window in windows]
    predictions = [classifier.classify(samples[window], memory) for window in windows]
    return list(
        itertools.compress(predictions, np.array(levels_db) >= max(levels_db) - PAUSE_THRESHOLD_DB)
    )


def format_clip_metrics(clips, predictions) -> str:
    is_correct = [
        max(
            clip_predictions[0].scores,
            key=lambda label: sum(prediction.scores[label] for prediction in clip_predictions),
        )
        == clip.label
        for clip, clip_predictions in zip(clips, predictions, strict=True)
    ]
    is_accepted = [
        prediction.label != UNKNOWN
        for clip_predictions in predictions
        for prediction in clip_predictions
    ]
    return f"{np.mean(is_correct):.1%} of clips, {np.mean(is_accepted):.1%} of windows keep a label"


def folds(data_directory: Path) -> ResultLines:
    for name in ("esc10", "fsdd"):
        yield (
            f"{name}, its own folds",
            format_metrics(train_cached(data_directory / name).evaluation),
        )


def seeds(data_directory: Path) -> ResultLines:
    for name, seed in itertools.product(("esc10", "fsdd"), (1, 2, 3)):
        training = train_classifier(data_directory / name, TrainOptions(seed=seed))
        yield f"{name}, seed {seed}", format_metrics(training.evaluation)


def recipes(data_directory: Path) -> ResultLines:
    variants = (
        {"features": "mfcc"},
        {"features": "timbre"},
        {"augment": 0},
        {"optimizer": "rprop"},
    )
    for name, options in itertools.product(("esc10", "fsdd"), variants):
        training = train_classifier(data_directory / name, TrainOptions(**options))
        yield f"{name}, {options}", format_metrics(training.evaluation)


def unknown(data_directory: Path) -> ResultLines:
    """Open-set rejection: ten trials, each holding out three random classes and one fold."""
    training, rng, results = train_cached(data_directory / "esc10"), np.random.default_rng(0), []
    for fold in "1234512345":
        held_out_labels = sorted(rng.choice(training.classifier.labels, 3, replace=False).tolist())

        def is_training_clip(clip, held_out_labels=held_out_labels, fold=fold):
            return clip.label not in held_out_labels and clip.fold != fold

        classifier = retrain_on_subset(training, is_training_clip, TrainOptions())
        windows = evaluate_subset(
            training,
            classifier,
            lambda clip, is_training_clip=is_training_clip: not is_training_clip(clip),
        ).windows
        is_unseen = windows.true_classes == UNSEEN_CLASS
        results.append(
            (windows.is_unknown[is_unseen].mean(), 1 - windows.is_unknown[~is_unseen].mean())
        )
        yield (
            f"without {', '.join(held_out_labels)}",
            "{:.1%} unknown, {:.1%} kept".format(*results[-1]),
        )
    yield "mean of these", "{:.1%} unknown, {:.1%} kept".format(*np.mean(results, axis=0))


def few(data_directory: Path) -> ResultLines:
    """Train on four clips per class from one fold; test on the other four folds."""
    training = train_cached(data_directory / "esc10")
    for fold in "123":
        clips = [clip for clip in training.examples.clips if clip.fold == fold]
        clips_by_label = [
            [clip for clip in clips if clip.label == label] for label in training.classifier.labels
        ]
        classifier = train_on_clips(
            [clip for label_clips in clips_by_label for clip in label_clips[::2]]
        ).classifier
        evaluation = evaluate_subset(
            training, classifier, lambda clip, fold=fold: clip.fold != fold
        )
        yield f"esc10, 40 clips of fold {fold}", format_metrics(evaluation)


def elsewhere(data_directory: Path) -> ResultLines:
    """Fold 5 at other gains, with measured office reverberation and noise, and band-limited."""
    training = train_cached(data_directory / "esc10")
    classifier = retrain_on_subset(training, lambda clip: clip.fold != "5", TrainOptions())
    rate_hz = classifier.rate_hz
    clips = [clip for clip in training.examples.clips if clip.fold == "5"]
    sounds = [read_audio(clip.path, rate_hz)[0][:, 0] for clip in clips]
    impulse_responses = [
        read_audio(path, rate_hz)[0][:, 7]
        for path in sorted(data_directory.glob("polimi_rir/*.wav"))
    ]
    room_noise = read_audio(min(data_directory.glob("room_noise/*.flac")), rate_hz)[0][:, 0]
    bandpass = partial(sosfilt, butter(2, (300, 4000), "bandpass", fs=rate_hz, output="sos"))

    def add_room_noise(sound):
        return sound + np.resize(room_noise, len(sound)) * sound.std() / room_noise.std() / 10

    def add_reverberation(sound, i):
        return fftconvolve(sound, impulse_responses[i % len(impulse_responses)])[: len(sound)]

    def match_level(sound, reference):
        return sound * reference.std() / sound.std()

    conditions = {
        "as recorded": lambda sound, i: sound,
        "in a measured office": lambda sound, i: match_level(add_reverberation(sound, i), sound),
        "through a 300-4000 Hz microphone": lambda sound, i: bandpass(sound),
        "in real room noise at 20 dB SNR": lambda sound, i: add_room_noise(sound),
        "all three": lambda sound, i: match_level(
            bandpass(add_room_noise(add_reverberation(sound, i))), sound
        ),
    }
    for name, transform in conditions.items():
        predictions = [
            classify_windows(classifier, transform(sound, i), sound)
            for i, sound in enumerate(sounds)
        ]
        yield f"esc10 fold 5, {name}", format_clip_metrics(clips, predictions)
    labels = {
        gain_db: np.array(
            [
                prediction.label
                for sound in sounds
                for prediction in classify_windows(classifier, sound * 10 ** (gain_db / 20))
            ]
        )
        for gain_db in (0, -30, 30)
    }
    for gain_db in (-30, 30):
        yield (
            f"gain {gain_db:+} dB",
            f"{np.mean(labels[gain_db] == labels[0]):.1%} keep their prediction",
        )
    white_noise = np.random.default_rng(0).standard_normal(10 * rate_hz)
    for name, sound in {
        "room noise alone": room_noise,
        "16-bit dither": np.round(white_noise / 2) / 2**15,
    }.items():
        yield (
            name,
            f"{np.mean([p.label == UNKNOWN for p in classify_windows(classifier, sound)]):.0%} "
            "unknown",
        )


def ships(data_directory: Path) -> ResultLines:
    """Classify 21 hydrophone recordings: train on the first 60% of each, test on the rest."""
    clips = read_labelled_clips(data_directory / "deepship2")
    split_times_s = {
        path: 0.6 * recording.duration_s for path, recording in open_recordings(clips).items()
    }
    training_clips = [
        Clip(path, path.stem, end_s=split_s) for path, split_s in split_times_s.items()
    ]
    classifier = train_on_clips(training_clips).classifier
    outcomes = [
        (
            max(prediction.scores, key=prediction.scores.get) == clip.label,
            prediction.label != UNKNOWN,
        )
        for clip in training_clips
        for prediction in classify_windows(
            classifier, read_audio(clip.path, start_s=clip.end_s)[0][:, 0]
        )
    ]
    text = "{:.1%} of windows, {:.1%} keep a label".format(*np.mean(outcomes, axis=0))
    yield "deepship2, one recording a class", text


def speed(data_directory: Path) -> ResultLines:
    training = train_cached(data_directory / "esc10")
    window = read_audio(training.examples.clips[2].path, end_s=1)[0][:, 0].copy()
    cpu_times_s = []
    for _ in range(500):
        start_s = time.process_time()
        training.classifier.classify(window)
        cpu_times_s.append(time.process_time() - start_s)
    yield "a 1 s window at 16 kHz", f"{1e3 * np.median(cpu_times_s):.2f} ms of CPU (median)"


def main() -> None:
    parts = {
        part.__name__: part
        for part in (folds, unknown, elsewhere, few, ships, speed, seeds, recipes)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="the directory of public recordings"
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="default: all")
    arguments = parser.parse_args()
    with threadpool_limits(1):
        for name in arguments.only:
            for case, result in parts[name](arguments.data):
                print(f"{case:55} {result}", flush=True)


if __name__ == "__main__":
    main()
