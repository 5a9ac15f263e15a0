from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtacoustic.files.labels import Clip
from rtacoustic.training.datasets.examples import ExampleSet
from rtacoustic.training.datasets.splits import make_splits


def make_examples(clips, fingerprints=None):
    """Return an `ExampleSet` with one row per clip."""
    rows, zeros = np.arange(len(clips)), np.zeros(len(clips))
    fingerprints = rows if fingerprints is None else np.array(fingerprints)
    return ExampleSet(
        clips, fingerprints, zeros[:, None], rows, zeros == 0, zeros, zeros, rows, zeros
    )


CLIP_STRATEGY = st.tuples(
    st.integers(0, 20), st.integers(0, 20), st.integers(0, 40), st.integers(0, 2)
)


@given(st.lists(CLIP_STRATEGY, min_size=1, max_size=15))
def test_splits_are_disjoint_by_file_group_and_fingerprint(rows):
    files, groups, fingerprints, classes = np.array(rows).T
    clips = [Clip(Path(f"{file}.wav"), group=str(group)) for file, group, *_ in rows]
    splits = make_splits(make_examples(clips, fingerprints), classes)
    for split in splits:
        assert sorted([*split.train_rows, *split.held_out_rows]) == list(range(len(rows)))
        assert len(split.train_rows)
        for keys in (files, groups, fingerprints):
            assert set(keys[split.train_rows]).isdisjoint(keys[split.held_out_rows])
    held_out_rows = [row for split in splits for row in split.held_out_rows]
    assert len(held_out_rows) == len(set(held_out_rows))


@pytest.mark.parametrize("linked_by", ["file", "group", "fingerprint"])
def test_linked_rows_are_held_out_together_exactly_once(linked_by):
    keys = dict.fromkeys(("file", "group", "fingerprint"), range(10))
    keys[linked_by] = [row // 2 for row in range(10)]
    clips = [
        Clip(Path(f"{file}.wav"), group=str(group))
        for file, group in zip(keys["file"], keys["group"], strict=True)
    ]
    splits = make_splits(make_examples(clips, keys["fingerprint"]), np.zeros(10, int))
    assert sorted(split.held_out_rows.tolist() for split in splits) == [
        [row, row + 1] for row in range(0, 10, 2)
    ]


def test_splits_are_stratified_and_never_hold_out_single_recording_class():
    classes = np.array([0] * 10 + [1] * 5 + [2])
    splits = make_splits(make_examples([Clip(Path(f"{i}.wav")) for i in range(16)]), classes)
    assert [sorted(classes[split.held_out_rows]) for split in splits] == [[0, 0, 1]] * 5


def test_predefined_folds_are_used_without_group_leakage(caplog):
    rows = [("a", "1"), ("b", "1"), ("b", "2"), ("c", "2"), ("d", None)]
    clips = [Clip(Path(f"{i}.wav"), group=group, fold=fold) for i, (group, fold) in enumerate(rows)]
    splits = make_splits(make_examples(clips))
    assert [(s.name, s.train_rows.tolist(), s.held_out_rows.tolist()) for s in splits] == [
        ("1", [3, 4], [0, 1]),
        ("2", [0, 4], [2, 3]),
    ]
    assert "1.wav" in caplog.text
