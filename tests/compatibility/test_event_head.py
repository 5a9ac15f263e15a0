"""A stored classifier with an event head opens and gives the results stored with it."""

import json
from pathlib import Path

import pytest

from rtacoustic.files.audio import read_audio
from rtacoustic.recognize.classifier import Classifier

FIXTURE_DIRECTORY = Path(__file__).with_name("event_head")


def test_model_gives_stored_event_label_and_threshold():
    expected = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
    classifier = Classifier.load(FIXTURE_DIRECTORY / "classifier.safetensors")
    _, evidence = classifier.classify_with_evidence(
        read_audio(FIXTURE_DIRECTORY / "horn.wav")[0][:, 0]
    )
    scorer = classifier.event_scorer
    assert scorer.score_event(evidence) == ("horn", pytest.approx(expected["confidence"], abs=1e-3))
    assert scorer.get_min_confidence("horn") == pytest.approx(expected["threshold"])
