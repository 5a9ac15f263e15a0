"""`analyze` replaces only its own unedited output."""

import numpy as np
import pytest
import soundfile

from rtacoustic.batch import analysis

USER_LABEL = "1.0\t2.0\towl\n"


@pytest.fixture
def recording_path(tmp_path):
    samples = np.random.default_rng(0).normal(0, 1e-3, 4 * 8000)
    samples[16000:20000] *= 100
    soundfile.write(tmp_path / "night.wav", samples, 8000)
    return tmp_path / "night.wav"


@pytest.mark.parametrize("format_name", ["audacity", "raven", "csv", "jsonl"])
def test_only_unedited_output_is_replaced(run_cli, recording_path, format_name):
    output = recording_path.with_suffix(".txt")
    command = ("analyze", recording_path, "--topics=event", "--format", format_name, "-o", output)
    output.touch()  # as from mktemp
    assert [run_cli(*command).code for _ in range(2)] == [0, 0]
    original = output.read_text()
    edited = original.replace("2", "3")
    assert edited != original
    output.write_text(edited)
    result = run_cli(*command)
    assert (result.code, "--overwrite" in result.err, output.read_text()) == (2, True, edited)
    assert sorted(output.parent.iterdir()) == [output, recording_path]
    assert (run_cli(*command, "--overwrite").code, output.read_text()) == (0, original)
    assert run_cli(*command).code == 0


def test_labels_behind_symlink_are_preserved(run_cli, recording_path, tmp_path):
    (tmp_path / "mine").write_text(USER_LABEL)
    (tmp_path / "link").symlink_to("mine")
    assert run_cli("analyze", recording_path, "-o", tmp_path / "link").code == 2
    assert (tmp_path / "mine").read_text() == USER_LABEL


def test_labels_saved_during_run_are_preserved_and_run_resumes(
    run_cli, recording_path, tmp_path, monkeypatch
):
    recording_path.copy(tmp_path / "day.wav")
    output, analyze_jobs = tmp_path / "all.txt", analysis.analyze_jobs
    command = ("analyze", tmp_path, "--format", "raven")
    with monkeypatch.context() as patch:
        patch.setattr(
            analysis,
            "analyze_jobs",
            lambda *arguments: (analyze_jobs(*arguments), output.write_text(USER_LABEL)),
        )
        assert (run_cli(*command, "-o", output).code, output.read_text()) == (2, USER_LABEL)
    assert "resuming after 1" in run_cli(*command, "-o", output, "--overwrite").err
    assert output.read_text() == run_cli(*command).out


def test_min_confidence_overrides_configuration(
    run_cli, recording_path, tmp_path, monkeypatch, small_classifier
):
    (tmp_path / "lab.yaml").write_text("event: {min_confidence: {horn: 0.9}, threshold_db: 12}")
    tasks = []
    monkeypatch.setattr(analysis, "analyze_jobs", lambda task, *_: tasks.append(task))
    command = (
        "analyze",
        recording_path,
        "-c",
        tmp_path / "lab.yaml",
        "--model",
        small_classifier,
        "--min-confidence",
    )
    assert [run_cli(*command, value).code for value in (0, 80, "nan")] == [0, 2, 2]
    (task,) = tasks
    assert (task.config.event.min_confidence, task.config.event.threshold_db) == (0, 12)
