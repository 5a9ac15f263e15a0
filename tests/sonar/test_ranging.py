"""Ranger tests on an image-source model that shares no code with the waveguide simulator."""

import json
import re

import numpy as np
import pytest
import soxr

from rtacoustic import Config, Pipeline
from rtacoustic.config.models import ModelUse
from rtacoustic.files.audio import write_audio
from rtacoustic.simulate.sounds import SOUNDS, synthesize_sound
from rtacoustic.sonar.ranger import Ranger
from rtacoustic.training.options import TrainOptions
from rtacoustic.training.ranger import train_ranger

RATE_HZ = 2000
BINS_HZ = np.fft.rfftfreq(2 * RATE_HZ, 1 / RATE_HZ)


def simulate_clip(range_m, rng, duration_s=1.5):
    """Simulate coloured noise with tonals at 10 dB SNR, received at `range_m`.

    The source is at 20 m depth and the receiver at 60 m, in 100 ± 1 m of water.
    """
    image_orders, image_signs = np.repeat(np.arange(-5, 6), 2), np.tile([1, -1], 11)
    path_lengths_m = np.hypot(
        range_m, 2 * image_orders * rng.uniform(99, 101) + image_signs * 20 - 60
    )
    gains = image_signs * (-0.8) ** np.abs(image_orders) / path_lengths_m
    source = (
        rng.normal(size=(len(BINS_HZ), 2))
        @ [1, 1j]
        * (BINS_HZ > 50)
        * (BINS_HZ + 1) ** -rng.random()
    )
    source[rng.integers(len(BINS_HZ), size=6)] *= 10
    signal = np.fft.irfft(
        source * (np.exp(-2j * np.pi * np.outer(BINS_HZ, path_lengths_m) / 1500) @ gains)
    )
    return (
        0.03
        * (signal / signal.std() + 0.316 * rng.normal(size=len(signal)))[
            : int(duration_s * RATE_HZ)
        ]
    )


def write_dataset(directory, ranges_m, seed):
    rng, lines = np.random.default_rng(seed), ["file,range_m"]
    for index, range_m in enumerate(ranges_m):
        write_audio(directory / f"{index}.wav", simulate_clip(range_m, rng), RATE_HZ)
        lines.append(f"{index}.wav,{range_m}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def training_labels(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("sea"), np.linspace(1000, 5000, 400), 0)


@pytest.fixture(scope="module")
def model_path(training_labels):
    path = training_labels.with_name("site.safetensors")
    train_ranger(training_labels, TrainOptions(evaluate=False)).ranger.save(path)
    return path


def run_range_stage(model_path, clips, rate_hz=RATE_HZ):
    pipeline = Pipeline(Config(range=ModelUse(model=model_path)), rate_hz, 1, topics=["range"])
    for samples in clips:
        pipeline.restart()
        yield pipeline.process(samples) + pipeline.flush()


def test_ranger_is_accurate_and_calibrated_on_unseen_sources(model_path):
    rng = np.random.default_rng(1)
    true_ranges_m = rng.uniform(1000, 5000, 200)
    results = zip(
        run_range_stage(model_path, (simulate_clip(true_m, rng) for true_m in true_ranges_m)),
        true_ranges_m,
        strict=True,
    )
    estimates = [
        (m.range_m, m.low_m, m.high_m, true_m) for messages, true_m in results for m in messages
    ]
    range_m, low_m, high_m, expected_m = np.array(estimates).T
    relative_errors = np.abs(range_m / expected_m - 1)
    assert len(estimates) >= 192
    assert np.mean(relative_errors <= 0.1) >= 0.99
    assert relative_errors.mean() <= 0.02
    assert np.mean((low_m <= expected_m) & (expected_m <= high_m)) >= 0.9
    assert np.median(high_m / low_m) < 1.15


def test_ranger_rejects_noise_other_sounds_and_out_of_range_sources(model_path):
    rng = np.random.default_rng(2)
    sourceless = [np.zeros(6000), np.full(6000, 0.2), *(0.01 * rng.normal(size=(50, 3000)))]
    assert not any(run_range_stage(model_path, sourceless))
    other_sounds = [
        0.03 * synthesize_sound(kind, 1.5, RATE_HZ, seed) for kind in SOUNDS for seed in range(5)
    ]
    out_of_range = [simulate_clip(range_m, rng) for range_m in np.linspace(7000, 9000, 50)]
    for outliers in (other_sounds, out_of_range):
        assert sum(map(len, run_range_stage(model_path, outliers))) <= 0.1 * len(outliers)


def test_range_is_invariant_to_gain_dc_sample_rate_and_duration(model_path):
    signal = simulate_clip(2500, np.random.default_rng(3))
    messages = [
        *run_range_stage(model_path, [signal, 1e-3 * signal + 0.1, signal[:2000]]),
        *run_range_stage(model_path, [soxr.resample(signal, RATE_HZ, 44100)], 44100),
    ]
    assert [m.range_m for (m,) in messages] == pytest.approx([2500] * 4, rel=0.04)


def test_analyze_and_evaluate_accept_ranger_model(run_cli, model_path, tmp_path):
    labels_path = write_dataset(tmp_path, [1500, 2200, 4000], 4)
    result = run_cli("analyze", tmp_path, "--model", model_path, "--topics", "range")
    estimated_m = [json.loads(line)["range_m"] for line in result.out.splitlines()]
    assert estimated_m == pytest.approx([1500, 2200, 4000], rel=0.05)
    result = run_cli("evaluate", model_path, labels_path, "--report", tmp_path / "report.html")
    assert "Accuracy: 100.0% of 3 windows within 10%" in result.out
    assert "Estimate against truth" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "layer_sizes"),
    [
        (
            "--features timbre --select mrmr --select-count 8 --hidden 16,16 --augment 1",
            (8, 16, 16),
        ),
        ("--optimizer lm --hidden 4 --augment 0", (32, 4)),
    ],
)
def test_train_ranger_applies_classifier_options(run_cli, tmp_path, options, layer_sizes):
    labels_path, model_path = (
        write_dataset(tmp_path, np.linspace(1000, 5000, 40), 5),
        tmp_path / "m.safetensors",
    )
    extra_args = ("--epochs", 2, "--report", tmp_path / "report.html", *options.split())
    result = run_cli("train", "ranger", labels_path, "-o", model_path, *extra_args)
    assert re.search(r"Held-out accuracy: [\d.]+% of 40 windows", result.out)
    assert "often wrong" in result.err
    assert Ranger.load(model_path).network.layout.sizes[:-1] == layer_sizes
    assert "Learning curve" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("ranges_m", "option", "expected_message"),
    [
        ([2000] * 6, (), "every recording is at 2000 m"),
        ([1000, 2000], (), "needs at least 5"),
        ([1000, -5], (), "must be above 0"),
        ([1000, 2000], ("--features", "fringe"), "fringes"),
    ],
)
def test_train_ranger_reports_invalid_input(run_cli, tmp_path, ranges_m, option, expected_message):
    result = run_cli(
        "train", "ranger", write_dataset(tmp_path, ranges_m, 6), "-o", tmp_path / "m", *option
    )
    assert result.code == 2
    assert expected_message in " ".join(result.err.split())
    assert not (tmp_path / "m").exists()


def test_sea_demo_reports_class_range_and_blade_count(run_cli):
    result = run_cli("demo", "sea", "--speed", 20)
    accuracy_line, error_line, shaft_line = result.out.splitlines()[-3:]
    assert int(re.match(r"Accuracy: (\d+)%", accuracy_line)[1]) >= 90
    assert float(re.match(r"Range error: mean ([\d.]+)%", error_line)[1]) <= 2
    assert float(re.match(r"Shaft rate: ([\d.]+) Hz, 4 blades", shaft_line)[1]) == pytest.approx(
        2.9, 0.02
    )
