"""Measure event F1 of `train detector` with no options, on real and simulated call sets."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import signal

from rtacoustic.files.audio import write_audio
from rtacoustic.training.detector import train_detector
from rtacoustic.training.evaluation.events import EventEvaluation, evaluate_events
from rtacoustic.training.options import TrainOptions
from tools.papers.common import print_table


class Sweep(NamedTuple):
    """A frequency sweep with a second harmonic. A label of None is an unlabelled distractor."""

    label: str | None
    duration_s: float
    start_hz: float
    end_hz: float
    pulse_count: int = 0  # of its amplitude modulation


class CallSet(NamedTuple):
    rate_hz: int
    channel_count: int  # each sound is on one channel only
    file_s: float
    file_count: int  # for training; as many again for testing
    mean_gap_s: float
    sweeps: tuple[Sweep, ...]  # drawn with equal probability


SIMULATED_SETS = {
    "bats": CallSet(
        *(192_000, 2, 4, 3, 0.08),
        (
            Sweep("steep", 0.02, 70e3, 30e3),
            Sweep("flat", 0.03, 28e3, 24e3),
            Sweep(None, 0.02, 20e3, 45e3),
        ),
    ),
    "whales": CallSet(
        *(2000, 1, 600, 3, 15),
        (Sweep("upcall", 1.2, 90, 220), Sweep("moan", 10, 45, 35), Sweep(None, 2, 250, 120)),
    ),
    "chips_and_trills": CallSet(
        *(16_000, 1, 60, 3, 0.8),
        (
            Sweep("chip", 0.05, 5000, 3000),
            Sweep("trill", 2.5, 3000, 3300, 30),
            Sweep(None, 0.4, 2500, 3500),
        ),
    ),
    "rare_owl": CallSet(
        *(8000, 1, 1200, 1, 4),
        (
            Sweep("hoot", 0.5, 420, 380),
            *(
                Sweep(None, s, hz, hz * ratio, pulses)
                for s, ratio, pulses in ((0.1, 1, 0), (0.5, 1.6, 0), (1.5, 0.9, 12))
                for hz in (200, 300, 450, 700, 1100, 2000)
            ),
        ),
    ),
}
SNR_RANGE_DB = (5, 25)  # in the octave around the sweep


def render_recording(call_set, rng):
    """Return samples (samples, channels) and the (start_s, end_s, label) of each call."""
    rate_hz, sample_count = call_set.rate_hz, round(call_set.file_s * call_set.rate_hz)
    times_s = np.arange(sample_count) / rate_hz
    noise_filter = [1], [1, -rng.uniform(0.5, 0.95)]
    samples = signal.lfilter(
        *noise_filter, rng.standard_normal((call_set.channel_count, sample_count))
    )
    samples *= 10 ** (0.2 * np.sin(2 * np.pi * times_s / rng.uniform(20, 90)))  # +-4 dB
    calls, start_s = [], rng.exponential(call_set.mean_gap_s)
    while True:
        sweep = call_set.sweeps[rng.integers(len(call_set.sweeps))]
        duration_s, pitch_ratio = sweep.duration_s * rng.uniform(0.7, 1.4), rng.uniform(0.93, 1.07)
        start, length = round(start_s * rate_hz), round(duration_s * rate_hz)
        if start + length > sample_count:
            return (samples.T * 10 ** rng.uniform(-4, -2.7)).astype(np.float32), calls
        frequencies_hz = pitch_ratio * np.geomspace(sweep.start_hz, sweep.end_hz, length)
        phases = 2 * np.pi * frequencies_hz.cumsum() / rate_hz
        sound = np.sin(phases) + 0.3 * np.sin(2 * phases) * (frequencies_hz < rate_hz / 4)
        sound *= signal.windows.tukey(length, 0.2)
        sound *= np.cos(np.linspace(0, np.pi * sweep.pulse_count, length)) ** 2
        centre_hz = frequencies_hz[length // 2]
        response = abs(signal.freqz(*noise_filter, [centre_hz], fs=rate_hz)[1][0])
        noise_rms = response * np.sqrt(0.707 * centre_hz / (rate_hz / 2))
        sound *= noise_rms * 10 ** (rng.uniform(*SNR_RANGE_DB) / 20) / sound.std()
        samples[rng.integers(call_set.channel_count), start : start + length] += sound
        if sweep.label:
            calls.append((start_s, start_s + duration_s, sweep.label))
        start_s += duration_s + call_set.mean_gap_s * (0.1 + rng.exponential(0.9))


def write_simulated_set(directory, call_set, seed):
    directory.mkdir(parents=True)
    for index in range(call_set.file_count):
        samples, calls = render_recording(call_set, np.random.default_rng([seed, index]))
        write_audio(directory / f"{index}.wav", samples, call_set.rate_hz)
        lines = (f"{start_s:.6f}\t{end_s:.6f}\t{label}\n" for start_s, end_s, label in calls)
        (directory / f"{index}.txt").write_text("".join(lines))
    return directory


def copy_recordings(directory, paths):
    directory.mkdir(parents=True)
    for path in paths:
        shutil.copy(path, directory)
        shutil.copy(path.with_suffix(".txt"), directory)
    return directory


def prepare_splits(name, data_directory, directory, seed):
    """Return the (training, test) directories of each fold of the set `name`."""
    if name in SIMULATED_SETS:
        return [
            [
                write_simulated_set(directory / str(i), SIMULATED_SETS[name], 2 * seed + i)
                for i in (0, 1)
            ]
        ]
    paths = sorted((data_directory / name).glob("*.flac"))
    parts = (paths[::2], paths[1::2]) if name == "piha" else (paths[:20], paths[20:])
    first, second = (copy_recordings(directory / str(i), part) for i, part in enumerate(parts))
    return [(first, second), (second, first)] if name == "piha" else [(first, second)]


def pool_evaluations(evaluations):
    recordings = [entry for evaluation in evaluations for entry in evaluation.recordings]
    events = [scored for evaluation in evaluations for scored in evaluation.events]
    return EventEvaluation(evaluations[0].labels, recordings, events)


def measure_set(name, data_directory, directory, seed):
    held_out, tests, training_s = [], [], 0.0
    for training_directory, test_directory in prepare_splits(name, data_directory, directory, seed):
        started_s = time.process_time()
        training = train_detector(training_directory, TrainOptions(seed=seed))
        training_s += time.process_time() - started_s
        training.detector.save(directory / "model.safetensors")
        held_out.append(training.evaluation)
        tests.append(evaluate_events(directory / "model.safetensors", test_directory))
    test, predicted = pool_evaluations(tests), pool_evaluations(held_out).compute_metrics()
    metrics = test.compute_metrics()
    onset_errors_s = [abs(event.start_s - call.start_s) for _, event, call in test.events if call]
    return [
        name,
        f"{predicted.call_count // len(tests)}, {metrics.call_count}",
        *(
            f"{value:.3f}"
            for value in (predicted.f1, metrics.f1, metrics.precision, metrics.recall)
        ),
        f"{metrics.false_events_per_hour:.0f}",
        f"{1000 * np.median(onset_errors_s):.0f}",
        f"{training_s / len(tests):.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", choices=["piha", "finch", *SIMULATED_SETS])
    parser.add_argument("--data", type=Path, help="directory of the public recordings")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    names = arguments.sets or [*(["piha", "finch"] if arguments.data else []), *SIMULATED_SETS]
    if not arguments.data and not SIMULATED_SETS.keys() >= set(names):
        parser.error("piha and finch need --data")
    headings = ["Set", "Calls: training, test", "F1 from train", "Test F1", "Precision", "Recall"]
    headings += ["False an hour", "Onset error (ms)", "Training CPU (s)"]
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            headings,
            (
                measure_set(name, arguments.data, Path(directory, name), arguments.seed)
                for name in names
            ),
        )


if __name__ == "__main__":
    main()
