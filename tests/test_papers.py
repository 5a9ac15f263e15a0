"""Runs each paper's reproduction on synthetic signals at a reduced size."""

from dataclasses import replace

import pytest

from rtacoustic.training.augmentation import ranger
from tools.papers import bp_tdoa_position, mrmr_ranging, pca_rprop, svm_rfe_cso


@pytest.fixture
def run_reproduction(monkeypatch, capsys, tmp_path):
    """Return a function that runs a tool with overridden constants; it returns rows by heading."""

    def run_tool(tool, **constants):
        for name, value in constants.items():
            monkeypatch.setattr(tool, name, value)
        monkeypatch.setattr("sys.argv", ["paper", "--plot", str(tmp_path / "plot.png")])
        tool.run_experiment(tool.main, "", default_run_count=1)
        output = capsys.readouterr().out
        assert "synthetic" in output
        assert (tmp_path / "plot.png").stat().st_size
        rows = [line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("| ")]
        return {heading: cells for heading, *cells in rows}

    return run_tool


def test_mrmr_ranging_default_options_reach_75_percent_on_pulse(run_reproduction, monkeypatch):
    tool = mrmr_ranging
    overrides = {"hidden": (32,), "epochs": 20, "augment": 4}
    option_sets = {
        name: replace(getattr(tool, name), **overrides)
        for name in ("DEFAULT_OPTIONS", "PAPER_OPTIONS")
    }
    monkeypatch.setattr(ranger, "_OUTLIER_COUNT_RANGE", (60, 60))
    rows = run_reproduction(
        tool,
        TRAIN_CLIP_COUNT=40,
        TEST_CLIP_COUNT=20,
        SNRS_DB=(20,),
        FEATURE_COUNTS=(),
        **option_sets,
    )
    assert float(rows["Default, pulse"][0]) >= 75


def test_svm_rfe_cso_classifies_with_fewer_features(run_reproduction):
    tool = svm_rfe_cso
    methods = {
        "all features": None,
        "selected": ("svm-rfe-cso", replace(tool.SMALL_SEARCH, iteration_count=2)),
    }
    rows = run_reproduction(tool, METHODS=methods, SEGMENT_LENGTH=tool.RATE_HZ)
    feature_count, _, accuracy, _ = rows["selected"]
    assert float(feature_count) <= tool.FEATURE_COUNT / 3
    assert float(accuracy.split()[0]) > 90


def test_pca_rprop_outperforms_gradient_descent(run_reproduction):
    tool = pca_rprop
    optimizer_settings = [("gd", (0.1,)), ("rprop-harris", (None,))]
    rows = run_reproduction(
        tool,
        OPTIMIZER_SETTINGS=optimizer_settings,
        FIT_OPTIONS=replace(tool.FIT_OPTIONS, epochs=40),
    )
    descent_accuracy, rprop_accuracy = (
        float(rows[name][0].split()[0]) for name in ("gd, rate 0.1", "rprop-harris")
    )
    assert rprop_accuracy > max(descent_accuracy, 80)


def test_bp_tdoa_position_error_is_below_10_mm_for_exact_delays(run_reproduction):
    tool = bp_tdoa_position
    sweeps = {
        "NEURON_COUNTS": (3,),
        "LAYER_COUNTS": (1,),
        "POINT_COUNTS": (100,),
        "OPTIMIZERS": ("lm",),
    }
    rows = run_reproduction(
        tool,
        BEST_OPTIONS=replace(tool.BEST_OPTIONS, epochs=60),
        SECOND_ORDER_EPOCH_COUNT=10,
        **sweeps,
    )
    assert float(rows["exact"][3]) < 10
