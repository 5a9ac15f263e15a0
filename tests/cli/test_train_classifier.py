import json
import re
import shutil

import numpy as np
import pytest
from safetensors import safe_open

from rtacoustic.files.audio import write_audio
from rtacoustic.files.labels import read_labelled_clips
from rtacoustic.files.tables import write_table
from rtacoustic.recognize.classifier import Classifier
from rtacoustic.simulate.sounds import synthesize_sound

RATE_HZ = 4000
CLASSES = {"drone": "drone", "<b>claps&": "claps"}
FAST_OPTIONS = ("--augment", "1", "--epochs", "40", "--hidden", "16")


def write_recordings(directory, seeds, classes=CLASSES):
    for label, kind in classes.items():
        (directory / label).mkdir(parents=True)
        for seed in seeds:
            samples = 0.02 * synthesize_sound(kind, 2, RATE_HZ, seed)
            write_audio(directory / label / f"{seed}.wav", samples[:, None], RATE_HZ)
    return directory


@pytest.fixture(scope="module")
def training_directory(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("sounds"), range(4))


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "sounds.safetensors"


def parse_accuracy(result):
    assert result.code == 0, result.err
    return float(re.search(r"ccuracy: ([\d.]+)%", result.out.splitlines()[-1])[1])


def test_train_writes_report_and_model_evaluates_on_new_recordings(
    run_cli, training_directory, model_path, tmp_path
):
    report_path = tmp_path / "report.html"
    result = run_cli(
        "train",
        "classifier",
        training_directory,
        "-o",
        model_path,
        "--augment",
        "12",
        "--report",
        report_path,
    )
    assert parse_accuracy(result) == 100
    assert "4000 Hz" in result.out
    html = report_path.read_text(encoding="utf-8")
    for heading in ("Confusion", "Precision", "Learning curve", "Feature ranking", "Worst clips"):
        assert f"<h2>{heading}" in html
    assert "&lt;b&gt;claps&amp;" in html
    assert "<b>" not in html
    assert set(re.findall(r'(?:src|href)="(\w+)', html)) == {"data"}

    test_directory = write_recordings(
        tmp_path / "others", (8, 9), {"Drone": "drone", "tone": "tone"}
    )
    result = run_cli("evaluate", model_path, test_directory, "--report", report_path)
    assert parse_accuracy(result) == 100
    assert "lacks (tone): 100.0% of their windows are unknown" in result.out
    assert "optimistic" not in result.err
    assert (
        "trained on 8 of these 8 clips" in run_cli("evaluate", model_path, training_directory).err
    )


@pytest.mark.parametrize(
    ("options", "expected_output", "expected_fields"),
    [
        (
            "--features mfcc --pca 0.85 --optimizer rprop-harris --hidden 13",
            "30 mfcc features",
            {"features": "mfcc", "hidden": [13], "has_pca": True},
        ),
        (
            "--features timbre --select mrmr --select-count 5 --hidden 7,7,7",
            "Chosen by mrmr: ",
            {"features": "timbre", "hidden": [7, 7, 7], "input_count": 5, "has_pca": False},
        ),
        (
            "--optimizer lm --hidden 4 --epochs 8",
            "32 inputs",
            {"hidden": [4], "input_count": 32, "activation": "tanh"},
        ),
        (
            "--sample-rate 2000 --window-s 0.5 --patience 3 --epochs 30",
            "2000 Hz, 0.5 s",
            {"rate_hz": 2000, "length": 1000},
        ),
    ],
)
def test_train_options_are_applied_to_model(
    run_cli, training_directory, model_path, options, expected_output, expected_fields
):
    arguments = (training_directory, "-o", model_path, "--augment", "0", *options.split())
    result = run_cli("train", "classifier", *arguments)
    assert parse_accuracy(result) >= 75
    assert expected_output in result.out
    assert parse_accuracy(run_cli("evaluate", model_path, training_directory)) >= 85
    with safe_open(model_path, "numpy") as file:
        description, array_names = json.loads(file.metadata()["rtacoustic"]), file.keys()
    network = description["networks"][0]
    fields = description["header"] | network
    fields["input_count"], *fields["hidden"], _ = network["sizes"]
    fields["has_pca"] = "network0.pca_axes" in array_names
    assert {name: fields[name] for name in expected_fields} == expected_fields


def test_train_is_deterministic_for_same_seed(run_cli, training_directory, model_path):
    model_contents = []
    for seed in (1, 1, 2):
        run_cli(
            "train",
            "classifier",
            training_directory,
            "-o",
            model_path,
            *FAST_OPTIONS,
            "--seed",
            seed,
        )
        model_contents.append(model_path.read_bytes())
    assert model_contents[0] == model_contents[1] != model_contents[2]


def test_uninformative_labels_score_near_chance(run_cli, tmp_path, model_path):
    # Each recording is easy to memorise, so leakage between folds would give a high accuracy.
    write_recordings(tmp_path, range(24), {"drone": "drone"})
    rows = [{"file": f"drone/{seed}.wav", "label": "ab"[seed % 2]} for seed in range(24)]
    write_table(tmp_path / "labels.csv", rows)
    assert (
        parse_accuracy(run_cli("train", "classifier", tmp_path, "-o", model_path, *FAST_OPTIONS))
        <= 75
    )


def test_one_recording_per_class_trains_without_held_out_accuracy(run_cli, tmp_path, model_path):
    result = run_cli(
        "train",
        "classifier",
        write_recordings(tmp_path / "once", [0]),
        "-o",
        model_path,
        "--augment",
        "30",
    )
    assert result.out.splitlines()[-1].startswith("No held-out accuracy")
    unseen_samples = 0.02 * synthesize_sound("drone", 4, RATE_HZ, 0)[-RATE_HZ:]
    assert Classifier.load(model_path).classify(unseen_samples).label == "drone"


@pytest.mark.parametrize(("label_format", "name"), [("raven", "all.txt"), ("audacity", "walk.txt")])
def test_exported_labels_round_trip(
    run_cli, training_directory, model_path, tmp_path, label_format, name
):
    run_cli("train", "classifier", training_directory, "-o", model_path, "--augment", "4")
    samples = 1e-5 * np.random.default_rng(0).standard_normal(9 * RATE_HZ)
    samples[3 * RATE_HZ : 6 * RATE_HZ] += 0.02 * synthesize_sound("drone", 3, RATE_HZ, 0)
    write_audio(tmp_path / "walk.wav", samples[:, None], RATE_HZ)
    export_options = ("--format", label_format, "-o", tmp_path / name)
    assert (
        run_cli("analyze", tmp_path / "walk.wav", "--model", model_path, *export_options).code == 0
    )
    (clip,) = [clip for clip in read_labelled_clips(tmp_path) if clip.label == "drone"]
    assert clip.path.samefile(tmp_path / "walk.wav")
    assert (clip.start_s, clip.end_s) == pytest.approx((3, 6), abs=0.6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--optimizer adma", "adam"),
        ("--features ritch", "rich"),
        ("--select mrm", "mrmr"),
        ("--hidden 7x7", "7,7,7"),
        ("--pca 85", "0.85"),
        ("--window-s 0", "--window-s"),
    ],
)
def test_invalid_option_error_suggests_correction(
    run_cli, training_directory, model_path, options, message
):
    result = run_cli("train", "classifier", training_directory, "-o", model_path, *options.split())
    assert (result.code, result.out, model_path.exists()) == (2, "", False)
    assert message in result.err


def test_invalid_data_is_rejected_before_training(
    run_cli, training_directory, model_path, tmp_path
):
    copied_directory = shutil.copytree(training_directory, tmp_path / "data")
    assert (
        "looks like a recording"
        in run_cli(
            "train", "classifier", copied_directory, "-o", copied_directory / "drone/0.wav"
        ).err
    )
    (copied_directory / "drone/cut.wav").write_bytes(b"RIFF")
    result = run_cli("train", "classifier", copied_directory, "-o", model_path)
    assert result.code == 2
    assert "cut.wav" in result.err
    assert "Computing" not in result.err
    shutil.rmtree(copied_directory / "drone")
    assert "two classes" in run_cli("train", "classifier", copied_directory, "-o", model_path).err


def test_esc10_held_out_fold_reaches_90_percent_accuracy(
    run_cli, data_directory, model_path, tmp_path
):
    clips = read_labelled_clips(data_directory / "esc10")
    for name, folds in (("train", "1234"), ("test", "5")):
        rows = [{"file": clip.path, "label": clip.label} for clip in clips if clip.fold in folds]
        write_table(tmp_path / f"{name}.csv", rows)
    run_cli("train", "classifier", tmp_path / "train.csv", "-o", model_path, "--augment", "1")
    assert parse_accuracy(run_cli("evaluate", model_path, tmp_path / "test.csv")) >= 90
