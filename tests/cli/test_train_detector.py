import json
import re

import numpy as np
import pytest

from rtacoustic.files.audio import write_audio
from tools.accuracy.detector import Sweep, prepare_splits, write_simulated_set

FAST_OPTIONS = ("--hidden", "24", "--epochs", "40")


def parse_f1(result, title="Events"):
    assert result.code == 0, result.err
    return float(re.search(rf"^{title}: F1 ([\d.]+)", result.out, re.M)[1])


def compute_analyze_f1(run_cli, model_path, directory):
    """Score the output of `analyze` against the label files, without the product's scorer."""
    match_count = total_count = 0
    for label_path in directory.glob("*.txt"):
        [audio_path] = set(directory.glob(f"{label_path.stem}.*")) - {label_path}
        result = run_cli("analyze", audio_path, "--model", model_path, "--topics", "event")
        events = [json.loads(line) for line in result.out.splitlines()]
        events = [e for e in events if e["phase"] == "end" and e["label"] not in (None, "unknown")]
        calls = [line.split("\t") for line in label_path.read_text().splitlines()]
        total_count += len(events) + len(calls)
        for start_s, end_s, label in calls:
            for event in events:
                starts_s, ends_s = (
                    (float(start_s), event["start_s"]),
                    (float(end_s), event["end_s"]),
                )
                overlap = (min(ends_s) - max(starts_s)) / (max(ends_s) - min(starts_s))
                if overlap > 0.3 and event["label"] == label:
                    match_count += 1
                    events.remove(event)
                    break
    return 2 * match_count / total_count


@pytest.fixture(scope="module")
def test_directory(tmp_path_factory, call_set):
    return write_simulated_set(tmp_path_factory.mktemp("calls") / "test", call_set, seed=1)


def test_train_and_evaluate_predict_analyze_on_stereo_recordings(run_cli, tmp_path, call_set):
    stereo_set = call_set._replace(channel_count=2)
    training, test = (write_simulated_set(tmp_path / str(i), stereo_set, i) for i in (2, 3))
    model_path, report_path = tmp_path / "calls.safetensors", tmp_path / "report.html"
    result = run_cli(
        "train", "detector", training, "-o", model_path, "--report", report_path, *FAST_OPTIONS
    )
    assert "3 folds of whole recordings" in result.out
    assert "warning" not in result.err.lower()
    report = report_path.read_text()
    assert "Threshold curve" in report
    assert "&lt;b&gt;fall&amp;" in report
    assert "<b>" not in report
    analyze_f1 = compute_analyze_f1(run_cli, model_path, test)
    assert analyze_f1 > 0.9
    assert parse_f1(result, "Held-out events") == pytest.approx(analyze_f1, abs=0.1)
    assert parse_f1(run_cli("evaluate", model_path, test)) == pytest.approx(analyze_f1, abs=1e-3)


def test_evaluate_predicts_analyze_for_a_classifier(
    run_cli, tmp_path, small_detector, test_directory
):
    model_path, report_path = tmp_path / "classes.safetensors", tmp_path / "report.html"
    training = small_detector.parent / "training"
    run_cli("train", "classifier", training, "-o", model_path, "--augment", "1", *FAST_OPTIONS)
    result = run_cli("evaluate", model_path, test_directory, "--report", report_path)
    assert parse_f1(result) == pytest.approx(
        compute_analyze_f1(run_cli, model_path, test_directory), abs=1e-3
    )
    assert "Accuracy: " in result.out
    assert "Threshold curve" in report_path.read_text()


def test_evaluate_applies_the_configured_threshold(
    run_cli, tmp_path, small_detector, test_directory
):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(
        f"detect: {{model: {small_detector}}}\nevent: {{min_confidence: {{rise: 1}}}}"
    )
    result = run_cli("evaluate", small_detector, test_directory, "-c", config_path)
    assert "rise: F1 0.000, precision n/a, recall 0.000" in result.out
    assert 0.3 < parse_f1(result) < 0.9
    assert (
        "classes <b>fall&, rise, at 8000 Hz"
        in run_cli("check", "-c", config_path, "--no-device").out
    )


def test_evaluate_warns_of_training_recordings(run_cli, small_detector, test_directory):
    assert (
        "optimistic" in run_cli("evaluate", small_detector, small_detector.parent / "training").err
    )
    assert "optimistic" not in run_cli("evaluate", small_detector, test_directory).err


def test_a_partly_labelled_recording_warns_and_trains_once_marked(
    run_cli, tmp_path, call_set, test_directory
):
    directory = write_simulated_set(
        tmp_path / "long", call_set._replace(file_s=60, file_count=1), 4
    )
    label_path, model_path = directory / "0.txt", tmp_path / "calls.safetensors"
    lines = label_path.read_text().splitlines(keepends=True)[:16]
    label_path.write_text("".join(lines))
    result = run_cli("train", "detector", directory, "-o", model_path, "--epochs", "1")
    assert re.search("partly labelled.*'annotated'", result.err)
    label_path.write_text("".join(lines) + f"0\t{lines[-1].split()[1]}\tannotated\n")
    result = run_cli("train", "detector", directory, "-o", model_path, *FAST_OPTIONS)
    assert "partly labelled" not in result.err
    assert "time spans of the same recordings" in result.out
    assert parse_f1(run_cli("evaluate", model_path, test_directory)) > 0.9


def test_a_recording_with_scattered_unlabelled_calls_warns(run_cli, tmp_path, call_set):
    one_class = call_set._replace(file_count=5, sweeps=(Sweep("rise", 0.15, 900, 1500),))
    directory = write_simulated_set(tmp_path / "calls", one_class, 5)
    lines = (directory / "2.txt").read_text().splitlines(keepends=True)
    (directory / "2.txt").write_text("".join(lines[::7]))
    result = run_cli(
        "train", "detector", directory, "-o", tmp_path / "m.safetensors", *FAST_OPTIONS
    )
    assert re.findall(r"(\d)\.wav looks partly labelled", result.err) == ["2"]


@pytest.mark.parametrize(
    ("labels", "amplitude", "problem"),
    [
        (["owl", "owl"], 0.1, "label at least 3"),
        (["1", "2", "3"], 0.1, "3 different labels for 3 calls"),
        (["owl"] * 4, 0.0, "is silent"),
    ],
)
def test_unusable_data_is_refused(run_cli, tmp_path, labels, amplitude, problem):
    write_audio(
        tmp_path / "a.wav", np.random.default_rng(0).normal(0, amplitude, (40_000, 1)), 4000
    )
    (tmp_path / "a.txt").write_text(
        "".join(f"{2 * i}\t{2 * i + 1}\t{name}\n" for i, name in enumerate(labels))
    )
    result = run_cli("train", "detector", tmp_path, "-o", tmp_path / "m.safetensors")
    assert (result.code, problem in result.err) == (2, True), result.err
    assert not (tmp_path / "m.safetensors").exists()


def test_finch_syllables_with_no_options(run_cli, tmp_path, data_directory):
    [(training, test)] = prepare_splits("finch", data_directory, tmp_path, seed=0)
    run_cli("train", "detector", training, "-o", tmp_path / "finch.safetensors")
    assert parse_f1(run_cli("evaluate", tmp_path / "finch.safetensors", test)) >= 0.98
