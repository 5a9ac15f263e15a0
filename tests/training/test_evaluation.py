from pathlib import Path

import numpy as np
import pytest

from rtacoustic.files.labels import Clip
from rtacoustic.training.evaluation.classifier import (
    UNSEEN_CLASS,
    ClassifierEvaluation,
    PredictionSet,
)
from rtacoustic.training.reports.summary import format_evaluation_summary


def test_metrics_match_worked_example():
    first_class_probabilities = np.array([0.95, 0.35, 0.35, 0.65, 0.95, 0.55])
    windows = PredictionSet(
        true_classes=np.array([0, 0, 0, 1, 1, UNSEEN_CLASS]),
        probabilities=np.column_stack([first_class_probabilities, 1 - first_class_probabilities]),
        is_unknown=np.array([False, True, False, False, False, True]),
    )
    clips = [Clip(Path("a.wav"), label) for label in ("dog", "cat", "owl")]
    evaluation = ClassifierEvaluation(("dog", "cat"), windows, clips, np.array([0, 0, 0, 1, 1, 2]))
    assert evaluation.compute_confusion_matrix().tolist() == [[1, 0], [1, 0]]
    assert windows.filter_known_classes().compute_calibration_error() == pytest.approx(
        0.4 * 0.45 + 0.6 * 0.65
    )
    summary = format_evaluation_summary(evaluation)
    assert "(owl): 100.0% of their windows are unknown" in summary
    assert "80.0% of windows keep a label, and 25.0% of those are correct" in summary
    assert "50.0% of 2 clips (95% interval 9 to 91), 20.0% of 5 windows" in summary
