import numpy as np
import pytest

from rtacoustic import InputError
from rtacoustic.files.audio import write_audio
from rtacoustic.files.labels import read_labelled_clips
from rtacoustic.training.datasets.annotations import read_annotations, warn_if_labels_stop
from rtacoustic.training.evaluation.events import EventEvaluation, FoundEvent, match_events


def write_recording(directory, name, labels):
    samples = np.random.default_rng(0).normal(0, 0.1, (100_000, 1))
    write_audio(directory / f"{name}.wav", samples, 1000)
    (directory / f"{name}.txt").write_text(
        "".join(f"{a}\t{b}\t{label}\n" for a, b, label in labels)
    )


def test_spans_follow_the_reserved_labels(tmp_path, caplog):
    write_recording(tmp_path, "a", [(1, 2, "owl"), (40, 50, "unknown")])
    write_recording(
        tmp_path,
        "b",
        [(0, 10, "Annotated"), (1, 2, "Owl"), (20, 21, "owl"), (60, 70, "background")],
    )
    (tmp_path / "b.notes.txt").touch()
    write_recording(tmp_path, "c", [])
    a, b, c = read_annotations(tmp_path)
    assert (a.calls, a.spans) == ([(1, 2, "owl", ())], [(0, 40), (50, 100)])
    assert b.calls == [(1, 2, "owl", ()), (20, 21, "owl", ())]
    assert b.spans == [(0, 10), (20, 21), (60, 70)]
    assert (c.calls, c.spans) == ([], [(0, 100)])
    assert not caplog.records
    assert "annotated" not in {clip.label for clip in read_labelled_clips(tmp_path)}


@pytest.mark.parametrize(
    ("label", "problem"),
    [
        ((5, 5, "owl"), "point label"),
        ((5000, 6000, "owl"), "lasts 100.00 s"),
        ((90, 150, "owl"), "lasts 100.00 s"),
        ((10, 80, "owl"), "lasts over 60 s"),
        ((6, 5, "owl"), "cannot run from"),
        ((5, 6, ""), "label"),
    ],
)
def test_an_unusable_label_is_reported_with_its_file_and_line(tmp_path, label, problem):
    write_recording(tmp_path, "a", [(1, 2, "owl"), label])
    with pytest.raises(InputError, match=rf"a\.txt, line 2: .*{problem}"):
        read_annotations(tmp_path, max_call_s=60)


def test_a_csv_call_needs_an_end_time(tmp_path):
    write_recording(tmp_path, "a", [])
    (tmp_path / "calls.csv").write_text("file,label,start_s,end_s\na.wav,owl,1,2\na.wav,owl,3,\n")
    with pytest.raises(InputError, match=r"calls\.csv, line 3: 'owl' has no end time"):
        read_annotations(tmp_path / "calls.csv")


@pytest.mark.parametrize(
    ("interval_s", "marks", "should_warn"),
    [(2, [], True), (2, [(0, 20, "annotated")], False), (10, [], False)],
)
def test_labels_that_stop_early_give_a_warning(tmp_path, caplog, interval_s, marks, should_warn):
    calls = [(interval_s * i, interval_s * i + 1, "owl") for i in range(10)]
    write_recording(tmp_path, "a", calls + marks)
    warn_if_labels_stop(read_annotations(tmp_path))
    assert ("partly labelled" in caplog.text) == should_warn


def test_metrics_of_a_worked_example(tmp_path):
    calls = [(1, 2, "owl"), (3, 4, "owl"), (5, 6, "owl"), (7, 8, "fox")]
    write_recording(tmp_path, "a", [(0, 36, "annotated"), *calls])
    [annotated] = read_annotations(tmp_path)
    events = [
        FoundEvent(1.0, 1.5, "owl", 0.6),  # a second event for one call
        FoundEvent(1.5, 2.0, "owl", 0.9),
        FoundEvent(3.0, 3.29, "owl", 0.9),  # too little overlap
        FoundEvent(3.0, 6.0, "owl", 0.7),  # matches only one of two calls
        FoundEvent(7.0, 8.0, "owl", 0.9),  # the wrong label
        FoundEvent(50, 51, "owl", 0.9),  # outside the annotated span
    ]
    scored = match_events(annotated, events)
    evaluation = EventEvaluation(("fox", "owl"), [annotated], scored, scored)
    metrics = evaluation.compute_metrics()
    assert (metrics.precision, metrics.recall, metrics.f1) == (2 / 5, 2 / 4, 4 / 9)
    assert metrics.false_events_per_hour == 300
    assert evaluation.compute_metrics("fox")[:3] == (1, 0, 0)
    assert [m[1:3] for m in evaluation.compute_threshold_curve([0.65, 0.8])] == [(4, 2), (3, 1)]
    assert len(evaluation.find_missed_calls()) == 2
