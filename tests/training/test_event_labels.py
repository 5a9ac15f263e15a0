import numpy as np
import pytest

from rtacoustic.recognize.event_scorer import EventCalibration, EventScorer
from rtacoustic.training.event_labels import ScoredEvents, calibrate_events, count_event_outcomes

LABELS = ("background", "cat", "dog")


def test_unheard_sound_is_not_background():
    scorer = EventScorer(LABELS, EventCalibration((0.5,) * 3))
    assert scorer.score_event(np.array([0.5, 0.1, 0, 0.2, 0.2])).label == "background"
    label, confidence = scorer.score_event(np.array([0.2, 0.1, 0, 0, 0.7]))
    assert (label, confidence) == ("cat", pytest.approx(0.1))


def test_calibration_recovers_probabilities_and_keeps_held_out_events():
    rng = np.random.default_rng(0)
    posteriors = np.zeros((4000, 5))
    posteriors[:, 2] = rng.uniform(0.05, 0.95, 4000)
    posteriors[:, 4] = 1 - posteriors[:, 2]
    odds = np.square(posteriors[:, 2] / posteriors[:, 4])  # the true odds: a slope of 2
    events = ScoredEvents(np.where(rng.random(4000) < odds / (1 + odds), 2, -1), posteriors)
    scorer = EventScorer(LABELS, calibrate_events(LABELS, events))
    result = scorer.score_event(np.array([0, 0, 0.75, 0, 0.25]))
    assert result == ("dog", pytest.approx(0.9, abs=0.02))
    rates = count_event_outcomes(scorer, events)
    assert rates.correct_count / rates.event_count == pytest.approx(0.93, abs=0.01)
