import numpy as np
import pytest
import soundfile
import yaml

from rtacoustic.errors import InputError
from rtacoustic.pipeline.core import Pipeline

FLOOR_REGION = {"x": [0, 10], "y": [0, 10], "z": 0}
SQUARE_REGION = {"x": [0, 5], "y": [0, 5], "z": 1.2}


def build_pipeline(config, **options):
    return Pipeline(config, sample_rate=16000, channels=4, topics=["fix"], **options)


def write_config(path, sensors, region):
    settings = {"array": {"positions_m": sensors.tolist()}, "medium": {"sound_speed_mps": 343}}
    path.write_text(yaml.safe_dump(settings | {"locate": {"region_m": region} if region else {}}))
    return path


def test_geometry_is_fallback_until_network_is_trained_and_cached(testbed, tmp_path, monkeypatch):
    monkeypatch.setenv("CACHE_DIRECTORY", f"{tmp_path}:/elsewhere")
    config = testbed.make_config(testbed.paper_array, region_m=FLOOR_REGION, method="network")
    samples = 0.05 * testbed.simulate_free_field(
        testbed.make_noise(), (2, 7, 0), testbed.paper_array, 20
    )
    first = build_pipeline(config, defer_background_tasks=True)
    assert {fix.method for fix in first.process(samples)} == {"geometry"}
    first.background_tasks.pop()()
    assert {fix.method for fix in first.process(samples)} == {"network"}

    second, errors_m = build_pipeline(config, defer_background_tasks=True), []
    assert not second.background_tasks
    for position in testbed.rng.uniform(0, 10, (12, 3)) * (1, 1, 0):
        second.restart()
        fixes = second.process(
            0.05
            * testbed.simulate_free_field(
                testbed.make_noise(0.3), position, testbed.paper_array, 20
            )
        )
        assert [fix.method for fix in fixes] == ["network"]
        errors_m += list(testbed.compute_position_errors(fixes, position))
    assert np.median(errors_m) < 0.01

    (cached,) = tmp_path.iterdir()
    cached.write_bytes(cached.read_bytes()[:-9])
    assert build_pipeline(config, defer_background_tasks=True).background_tasks


def test_network_needs_no_cache_and_dead_channel_falls_back_to_geometry(
    testbed, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CACHE_DIRECTORY", str(tmp_path / "file" / "cache"))
    samples = 0.05 * testbed.simulate_free_field(
        testbed.make_noise(4), (1, 2, 1.2), testbed.square_array
    )
    samples[16000:, 2] = 0
    fixes = build_pipeline(
        testbed.make_config(testbed.square_array, region_m=SQUARE_REGION, method="network")
    ).process(samples)
    assert (fixes[0].method, fixes[-1].method) == ("network", "geometry")
    assert testbed.compute_position_errors([fixes[0], fixes[-1]], (1, 2, 1.2)).max() < 0.01


def test_configured_model_is_used_or_rejected_with_reason(testbed, run_cli, tmp_path):
    model, config = tmp_path / "yard.safetensors", tmp_path / "yard.yaml"
    result = run_cli(
        "train",
        "locator",
        "-c",
        write_config(config, testbed.square_array, SQUARE_REGION),
        "-o",
        model,
    )
    assert result.code == 0
    assert "Median error" in result.out
    samples = testbed.simulate_free_field(testbed.make_noise(), (1, 2, 1.2), testbed.square_array)
    fixes = testbed.run_pipeline(
        testbed.make_config(testbed.square_array, model=model), samples, "fix"
    )
    assert {fix.method for fix in fixes} == {"network"}
    assert testbed.compute_position_errors(fixes, (1, 2, 1.2)).max() < 0.01
    for reason, incompatible_config in {
        "sensor 1 at": testbed.make_config(testbed.square_array + 0.01, model=model),
        "343 m/s": testbed.make_config(testbed.square_array, 1500, model=model),
        "does not cover": testbed.make_config(
            testbed.square_array, model=model, region_m=SQUARE_REGION | {"x": [0, 9]}
        ),
    }.items():
        with pytest.raises(InputError, match=reason):
            build_pipeline(incompatible_config)
    with pytest.raises(InputError, match="4 sensors"):
        testbed.run_pipeline(
            testbed.make_config(testbed.square_array[:3], model=model), samples[:, :3], "fix"
        )


def test_training_requires_region(testbed, run_cli, tmp_path):
    config = write_config(tmp_path / "c.yaml", testbed.square_array, None)
    result = run_cli("train", "locator", "-c", config, "-o", tmp_path / "m.safetensors")
    assert (result.code, "locate.region_m" in result.err) == (2, True)


def test_survey_corrects_sensor_position_errors_at_unsurveyed_positions(testbed, run_cli, tmp_path):
    true_sensors = testbed.square_array + testbed.rng.normal(0, 0.06, (4, 3)) * (1, 1, 0)
    rows = ["file,x_m,y_m"]
    for x in (0.5, 2.4, 4.5):
        for y in (0.5, 2.7, 4.5):
            samples = 0.05 * testbed.simulate_free_field(
                testbed.make_noise(0.6), (x, y, 1.2), true_sensors
            )
            soundfile.write(tmp_path / f"{x}_{y}.wav", samples, 16000)
            rows.append(f"{x}_{y}.wav,{x},{y}")
    survey, model = tmp_path / "survey.csv", tmp_path / "m.safetensors"
    survey.write_text("\n".join(rows))
    config = write_config(tmp_path / "c.yaml", testbed.square_array, SQUARE_REGION)
    assert run_cli("train", "locator", "-c", config, "--survey", survey, "-o", model).code == 0
    samples = testbed.simulate_free_field(testbed.make_noise(), (3.6, 1.4, 1.2), true_sensors)
    before = testbed.run_pipeline(
        testbed.make_config(testbed.square_array, region_m=SQUARE_REGION), samples, "fix"
    )
    after = testbed.run_pipeline(
        testbed.make_config(testbed.square_array, model=model), samples, "fix"
    )
    assert after[0].method == "network"
    assert testbed.compute_position_errors(before, (3.6, 1.4, 1.2)).min() > 0.02
    assert testbed.compute_position_errors(after, (3.6, 1.4, 1.2)).max() < 0.005

    survey.write_text("\n".join([*rows, "0.5_0.5.wav,4,4"]))
    result = run_cli("train", "locator", "-c", config, "--survey", survey, "-o", model)
    assert (result.code, "line 11" in result.err) == (2, True)
