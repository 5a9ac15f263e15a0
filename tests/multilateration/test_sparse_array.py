"""Onset multilateration through the pipeline, against the truth of simulated and real scenes."""

import math
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from rtacoustic import Config, Pipeline
from rtacoustic.array.profile import ArrayProfile
from rtacoustic.config.acoustics import Medium
from rtacoustic.config.events import EventSettings
from rtacoustic.config.geometry import Array, Locate, Region
from rtacoustic.config.models import ModelUse
from rtacoustic.messages.codec import encode_json_lines
from rtacoustic.messages.stream import Stream
from rtacoustic.simulate.sounds import synthesize_sound
from tools.accuracy.distributed import analyze_audio, match_fixes, measure_gunshots
from tools.accuracy.distributed_scenes import SCENES, make_sweep, render_scene

TOPICS = ("delays", "bearing", "fix", "track", "event")


def run_scene(scene, **sections):
    """Return the messages by topic; of each event, the last."""
    config = replace(scene.config, **sections)
    messages, _ = analyze_audio(config, scene.samples, scene.rate_hz, TOPICS)
    by_topic = {topic: [m for m in messages if m.topic == topic] for topic in TOPICS}
    phases = [event.phase for event in by_topic["event"]]
    assert phases.count("start") == phases.count("end")
    return by_topic | {"event": [event for event in by_topic["event"] if event.phase == "end"]}


@pytest.fixture(scope="module")
def scene():
    return render_scene(np.random.default_rng(0))


@pytest.mark.parametrize(
    "name",
    ["echoes", "missed arrivals", "dead sensor", "rapid rounds", "two at once", "birds", "whales"],
)
def test_each_sound_has_one_fix_and_event_within_its_bound(name):
    scene = SCENES[name](np.random.default_rng(0))
    messages = run_scene(scene)
    matches, false_count = match_fixes(scene, messages["fix"])
    assert (len(matches), false_count) == (len(scene.sounds), 0)
    assert all(error_m < bound_m < 0.05 * scene.size_m for error_m, bound_m in matches)
    fixes, events = (sorted((m.start_s, m.x_m) for m in messages[t]) for t in ("fix", "event"))
    assert fixes == events


def test_noise_with_zero_padding_and_unequal_levels_gives_nothing():
    scene = render_scene(np.random.default_rng(0), emissions=(), duration_s=10)
    scene.samples[:] *= [1, 100, 1, 0.003, 1, 1]
    for sensor in range(6):
        scene.samples[: 5000 * sensor, sensor] = 0
    pipeline = Pipeline(scene.config, scene.rate_hz, 6, topics=TOPICS)
    assert pipeline.process(scene.samples) == []
    assert pipeline.health == ["ok"] * 6
    assert pipeline.flush() == []


@pytest.mark.parametrize("sample_count", [1, 100, 2000, 7000])
def test_start_of_a_short_stream_is_no_onset(scene, sample_count):
    assert analyze_audio(scene.config, scene.samples[:sample_count], scene.rate_hz)[0] == []


def test_shots_in_digital_silence_are_located():
    scene, noise = (
        render_scene(np.random.default_rng(0), echo_count=0, emissions=emissions)
        for emissions in (((1.5, 0),), ())
    )
    scene.samples[np.abs(scene.samples - noise.samples) < 1e-6] = 0
    assert len(match_fixes(scene, run_scene(scene)["fix"])[0]) == 1


def test_max_gap_joins_the_rounds_of_a_burst():
    scene = SCENES["rapid rounds"](np.random.default_rng(0))
    messages = run_scene(scene, event=EventSettings(max_gap_s=0.5))
    assert (len(messages["fix"]), len(messages["event"])) == (8, 1)


def test_bearing_delays_and_track_describe_the_same_sound(scene):
    messages, sensors_m = run_scene(scene), np.array(scene.config.array.positions_m)
    for index, (_, source_m) in enumerate(scene.sounds):
        bearing, delays = messages["bearing"][index], messages["delays"][index]
        x_m, y_m, _ = source_m - sensors_m.mean(axis=0)
        assert (
            abs(bearing.azimuth_deg - math.degrees(math.atan2(y_m, x_m)) % 360) < bearing.error_deg
        )
        ranges_m = np.linalg.norm(sensors_m - source_m, axis=1)
        expected_s = np.diff(ranges_m[np.array(delays.pairs) - 1]).ravel() / 343.2
        assert delays.delays_s == pytest.approx(expected_s, abs=0.03)
    assert [(t.id, t.ended) for t in messages["track"]] == [(1, 0), (2, 0), (1, 1), (2, 1)]
    assert [event.track for event in messages["event"]] == [1, 2]


def test_event_has_the_duration_band_and_level_at_its_clearest_sensor():
    make_sound = lambda rate_hz, rng: make_sweep(rate_hz, rng, (1000, 2000), 0.5, 0.05)  # noqa: E731
    scene = render_scene(
        np.random.default_rng(1), make_sound=make_sound, emissions=((1.5, 0),), echo_count=0
    )
    (event,) = run_scene(scene)["event"]
    samples = scene.samples[:, event.channel - 1]
    assert (event.start_s, event.end_s) == pytest.approx((1.5, 2.0), abs=0.05)
    assert (event.low_hz, event.high_hz) == pytest.approx((1050, 1950), rel=0.15)
    assert event.peak_db == pytest.approx(20 * np.log10(np.abs(samples).max()), abs=0.5)
    assert event.sel_db == pytest.approx(10 * np.log10(samples @ samples / scene.rate_hz), abs=1)


def test_output_is_independent_of_block_length_and_survives_a_gap(scene):
    def encode_run(block_length):
        pipeline = Pipeline(scene.config, scene.rate_hz, 6, topics=TOPICS, stream=Stream("a", "b"))
        messages = []
        for origin in (0, 100 * scene.rate_hz):
            for start in range(0, len(scene.samples), block_length):
                messages += pipeline.process(scene.samples[start:][:block_length], origin + start)
        messages += pipeline.flush()
        times_s = [message.start_s for message in messages if message.topic == "fix"]
        assert times_s == pytest.approx([1.5, 4.5, 101.5, 104.5], abs=0.03)
        return encode_json_lines(messages)

    assert encode_run(777) == encode_run(10**6)


def test_channel_delays_are_removed(scene):
    delayed = scene._replace(samples=scene.samples.copy())
    delayed.samples[:, 2] = np.roll(scene.samples[:, 2], scene.rate_hz // 2)
    array = replace(scene.config.array, channel_delays_s=(0, 0, 0.5, 0, 0, 0))
    assert [len(delays.pairs) for delays in run_scene(delayed, array=array)["delays"]] == [15, 15]


def test_sound_outside_the_region_has_an_event_but_no_fix(scene):
    messages = run_scene(scene, locate=Locate(region_m=Region(x=(-50, 300), y=(-300, 300))))
    assert [source_m[0] > -50 for _, source_m in scene.sounds] == [True, False]
    assert len(messages["fix"]) == 1
    assert [event.x_m is not None for event in messages["event"]] == [True, False]


def test_sound_at_one_sensor_is_an_event_without_a_position():
    scene = render_scene(np.random.default_rng(0), emissions=((1.5, 0),), missed_count=5)
    (event,) = run_scene(scene)["event"]
    assert (event.x_m, event.channel) == (None, np.abs(scene.samples).max(axis=0).argmax() + 1)


def test_sensors_in_a_line_give_no_confident_mirror_image():
    sensors_m, source_m = np.array([[200.0 * k, 0] for k in range(4)]), np.array([250, -150])
    samples = np.random.default_rng(0).normal(0, 1e-3, (48_000, 4))
    samples[(8000 * (2 + np.hypot(*(sensors_m - source_m).T) / 343.2)).astype(int), range(4)] = 0.5
    for y_extent_m, is_ambiguous in (((-300, 300), True), ((-300, 0), False)):
        config = Config(
            array=Array(positions_m=tuple(map(tuple, sensors_m.tolist()))),
            locate=Locate(region_m=Region(x=(0, 600), y=y_extent_m)),
        )
        fixes, _ = analyze_audio(config, samples, 8000, ["fix"])
        assert all(math.dist((fix.x_m, fix.y_m), source_m) < fix.error_m for fix in fixes)
        assert is_ambiguous or fixes[0].error_m < 30


def test_classifier_labels_the_event(small_classifier):
    make_horn = lambda rate_hz, _: synthesize_sound("horn", 1.2, rate_hz, 99)  # noqa: E731
    scene = render_scene(
        np.random.default_rng(0), make_sound=make_horn, emissions=((1.5, 0),), rate_hz=16_000,
        echo_count=0, peak_snr_db=40,
    )  # fmt: skip
    events = run_scene(scene, classify=ModelUse(model=small_classifier))["event"]
    assert [(event.label, event.x_m is not None) for event in events] == [("horn", True)]


def test_detector_selects_and_labels_calls(small_detector):
    def render_sweep(band_hz, duration_s):
        make_sound = partial(make_sweep, band_hz=band_hz, duration_s=duration_s, taper_fraction=0.3)
        return render_scene(
            np.random.default_rng(0), make_sound=make_sound, emissions=((3.0, 0),), rate_hz=8000,
            echo_count=0, peak_snr_db=15,
        )  # fmt: skip

    detect = ModelUse(model=small_detector)
    call, distractor = render_sweep((900, 1500), 0.15), render_sweep((3000, 2500), 0.2)
    assert [event.label for event in run_scene(call, detect=detect)["event"]] == ["rise"]
    messages = run_scene(distractor, detect=detect)
    assert (len(messages["fix"]), messages["event"]) == (1, [])


@pytest.mark.parametrize(
    ("side_m", "kind", "onsets", "expected"),
    [
        *((20, "air", None, False), (30, "air", None, True), (30, "air", False, False)),
        *((100, "water", None, False), (150, "water", None, True), (10, "air", True, True)),
    ],
)
def test_profile_follows_the_travel_time_between_sensors(side_m, kind, onsets, expected):
    array = Array(positions_m=((0, 0), (side_m, 0), (side_m, side_m), (0, side_m)))
    config = Config(array=array, medium=Medium(kind=kind), locate=Locate(onsets=onsets))
    assert ArrayProfile.is_sparse(config) == expected


def test_real_gunshots_at_one_site(data_directory):
    rows = list(measure_gunshots(data_directory / "gunshots", ["FP3"]))
    assert all(row["errors_m"] and np.median(row["errors_m"]) < 15 for row in rows)
