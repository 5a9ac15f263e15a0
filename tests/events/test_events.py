import numpy as np
import pytest

from rtacoustic.array.angles import spherical_to_cartesian
from rtacoustic.config import Config
from rtacoustic.config.acoustics import Calibration
from rtacoustic.config.geometry import Array, Locate, Region
from rtacoustic.config.models import ModelUse
from rtacoustic.files.audio import read_audio
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.simulate.dataset import write_dataset
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.render import SceneRenderer
from rtacoustic.simulate.room import Room, convolve_responses
from rtacoustic.simulate.scene_file import Scene, Source
from rtacoustic.simulate.sounds import synthesize_sound
from rtacoustic.training.classifier import train_classifier
from rtacoustic.training.options import TrainOptions

RATE_HZ = 16000
COMPACT_ARRAY = Array(
    positions_m=((-0.032, 0), (0, -0.032), (0.032, 0), (0, 0.032)), heading_deg=90
)


@pytest.fixture(scope="module")
def classifier_config(tmp_path_factory):
    """A config whose classifier is trained on horn, speech and drone, with siren as background."""
    directory = tmp_path_factory.mktemp("dataset")
    sources = [Source(sound=kind) for kind in ("horn", "speech", "drone")]
    sources.append(Source(sound="siren", label="background"))
    scene = Scene(tuple(sources), seconds=1.5, snr_db=(15, 35), takes=12, separate=True, seed=1)
    write_dataset(SceneRenderer(scene), directory)
    training = train_classifier(directory, TrainOptions(augment=2, evaluate=False))
    training.classifier.save(directory / "model.safetensors")
    return Config(classify=ModelUse(model=directory / "model.safetensors"))


def render_scene(duration_s, *sources, array=None):
    (recording,) = SceneRenderer(Scene(sources, seconds=duration_s, array=array))
    return recording.samples


def make_source(kind, start_s, duration_s=None, **source_options):
    return Source(sound=kind, start_s=start_s, seconds=duration_s, **source_options)


def detect_events(samples, config=None, rate_hz=RATE_HZ):
    """Return all event messages, asserting the phase order start, continue..., end for each id."""
    samples = samples.reshape(len(samples), -1)
    pipeline = Pipeline(config or Config(), rate_hz, samples.shape[1], topics=["event"])
    events = pipeline.process(samples) + pipeline.flush()
    for event_id in {event.id for event in events}:
        phases = [event.phase for event in events if event.id == event_id]
        assert phases == ["start", *["continue"] * (len(phases) - 2), "end"]
    return events


def detect_completed_events(samples, config=None, rate_hz=RATE_HZ):
    end_events = [
        event for event in detect_events(samples, config, rate_hz) if event.phase == "end"
    ]
    return sorted(end_events, key=lambda event: event.start_s)


def get_intervals_s(events):
    return np.array([(event.start_s, event.end_s) for event in events])


def generate_white_noise(duration_s, rate_hz=RATE_HZ):
    return 1e-3 * np.random.default_rng(0).standard_normal(round(duration_s * rate_hz), np.float32)


def test_each_source_yields_one_event_with_correct_interval():
    sources = (
        make_source("speech", 1, 3),
        make_source("noise", 5.5, 0.05),
        make_source("drone", 7, 6),
        make_source("siren", 15),
    )
    events = detect_completed_events(render_scene(18, *sources))
    assert get_intervals_s(events) == pytest.approx(
        np.array([(1, 4), (5.5, 5.55), (7, 13), (15, 18)]), abs=0.15
    )
    assert {(event.label, event.confidence, event.azimuth_deg) for event in events} == {(None,) * 3}


def test_start_event_is_emitted_at_onset():
    samples = render_scene(6, make_source("drone", 2))
    (event,) = Pipeline(Config(), RATE_HZ, 1, topics=["event"]).process(
        samples[: round(2.2 * RATE_HZ)]
    )
    assert (event.phase, event.start_s) == ("start", pytest.approx(2, abs=0.03))


@pytest.mark.parametrize("rate_hz", [2000, 44100, 192000])
def test_transient_has_calibrated_peak_level_at_any_sample_rate(rate_hz):
    samples = generate_white_noise(3, rate_hz) + 0.2
    samples[rate_hz : rate_hz + rate_hz // 20] += 0.1 * np.sin(np.arange(rate_hz // 20) * np.pi / 2)
    (event,) = detect_completed_events(
        samples, Config(calibration=Calibration(full_scale_db=120)), rate_hz
    )
    assert (event.start_s, event.peak_db) == (
        pytest.approx(1, abs=0.05),
        pytest.approx(100, abs=0.5),
    )


def test_sustained_source_and_overlapping_transient_are_separate_events():
    rate_hz, duration_min = 2000, 20
    samples = generate_white_noise(60 * duration_min + 30, rate_hz)
    samples[10 * rate_hz : -15 * rate_hz] += 0.01 * synthesize_sound(
        "drone", 60 * duration_min + 5, rate_hz
    )
    samples[300 * rate_hz : 300 * rate_hz + 100] += 0.1 * synthesize_sound("noise", 0.05, rate_hz)
    events = detect_events(samples, rate_hz=rate_hz)
    continue_times_s = [event.end_s for event in events if event.phase == "continue"]
    assert continue_times_s == pytest.approx(10 + 60 * np.arange(1, duration_min + 1), abs=0.3)
    end_events = [event for event in events if event.phase == "end"]
    assert get_intervals_s(end_events) == pytest.approx(
        np.array([(300, 300.05), (10, 60 * duration_min + 15)]), abs=0.2
    )


def test_slow_level_ramp_is_not_absorbed_into_noise_floor():
    rate_hz = 2000
    gain = 10 ** np.linspace(-3.5, -1.5, 300 * rate_hz)
    (event,) = detect_completed_events(
        generate_white_noise(300, rate_hz) + gain * synthesize_sound("drone", 300, rate_hz),
        rate_hz=rate_hz,
    )
    assert event.end_s == pytest.approx(300, abs=0.2)


@pytest.mark.parametrize("condition", ["silence", "offset", "hiss", "late start", "dropout", "hum"])
def test_background_only_input_yields_no_event(condition):
    samples = generate_white_noise(30) * (condition not in ("silence", "offset")) + 0.1 * (
        condition == "offset"
    )
    samples[:4000] *= condition != "late start"
    samples[100_000:104_000] *= condition != "dropout"
    samples += (
        (condition == "hum") * 0.03 * np.sin(2 * np.pi * 50 * np.arange(len(samples)) / RATE_HZ)
    )
    assert detect_events(samples) == []


def test_recorded_noise_yields_no_event_and_each_utterance_yields_one(data_directory):
    noise, rate_hz = read_audio(data_directory / "room_noise/indoor_noise.flac")
    assert detect_events(noise, rate_hz=rate_hz) == []
    paths = sorted(data_directory.glob("dry/cmu*"))
    assert paths
    for path in paths:
        speech = np.pad(read_audio(path, RATE_HZ)[0], ((RATE_HZ, RATE_HZ), (0, 0)))
        assert len(detect_completed_events(add_noise(speech, 20))) == 1, path.name


@pytest.mark.parametrize(("kind", "duration_s"), [("speech", 4), ("drone", 4), ("noise", 0.2)])
def test_source_active_at_stream_start_is_detected_by_level(kind, duration_s):
    events = detect_completed_events(render_scene(7, make_source(kind, 0, duration_s)))
    assert get_intervals_s(events) == pytest.approx(np.array([(0, duration_s)]), abs=0.3)


def test_continuous_source_is_detected_by_bearing_or_label(classifier_config):
    samples = render_scene(6, make_source("drone", 0, azimuth_deg=40), array=COMPACT_ARRAY)
    (located_event,), (labelled_event,) = (
        detect_completed_events(samples, Config(array=COMPACT_ARRAY)),
        detect_completed_events(samples, classifier_config),
    )
    assert (located_event.azimuth_deg, located_event.compass_deg) == pytest.approx((40, 50), abs=2)
    assert labelled_event.label == "drone"
    assert get_intervals_s([located_event, labelled_event]) == pytest.approx(
        np.array([(0, 6)] * 2), abs=0.01
    )


def test_transient_over_sustained_source_has_its_own_azimuth():
    sources = (
        make_source("drone", 0, azimuth_deg=40),
        make_source("clap", 4, azimuth_deg=200, level_db=-10),
    )
    events = detect_completed_events(
        render_scene(7, *sources, array=COMPACT_ARRAY), Config(array=COMPACT_ARRAY)
    )
    assert [event.azimuth_deg for event in events] == pytest.approx([40, 200], abs=4)


def test_reverberant_claps_yield_one_event_each():
    sensors_m = [(*point, 0) for point in COMPACT_ARRAY.positions_m]
    impulse_responses = Room((7, 6, 3), 0.6, (-3.2, -2.7, -1.2)).compute_impulse_responses(
        RATE_HZ, spherical_to_cartesian(130, 2), sensors_m
    )
    clap_train = np.concatenate(
        [synthesize_sound("clap", 0.6, RATE_HZ, seed) for seed in range(20)]
    )
    samples = add_noise(
        convolve_responses(0.003 * np.pad(clap_train, RATE_HZ), impulse_responses), 30
    )
    start_events = [
        event
        for event in detect_events(samples, Config(array=COMPACT_ARRAY))
        if event.phase == "start"
    ]
    assert [event.start_s for event in start_events] == pytest.approx(
        1 + 0.6 * np.arange(20), abs=0.04
    )
    assert [event.azimuth_deg for event in start_events] == pytest.approx([130] * 20, abs=5)


def test_event_has_position_when_region_is_configured():
    array = Array(positions_m=((0, 0), (5, 0), (5, 5), (0, 5)))
    config = Config(array=array, locate=Locate(region_m=Region((0, 5), (0, 5)), method="geometry"))
    events = detect_events(
        render_scene(3, make_source("clap", 1.5, at_m=(1, 3)), array=array), config
    )
    assert len(events) == 2
    for event in events:
        assert (event.x_m, event.y_m) == pytest.approx((1, 3), abs=0.05)


def test_labels_merge_and_split_events_and_background_yields_none(classifier_config):
    sources = (
        *(make_source("horn", 1, 1.5), make_source("speech", 3, 2), make_source("speech", 5.7, 2)),
        *(
            make_source("siren", 10, 3),
            make_source("drone", 15, 4),
            make_source("horn", 19, 4),
            make_source("clap", 26),
        ),
    )
    events = detect_completed_events(render_scene(29, *sources), classifier_config)
    assert [event.label for event in events][:4] == ["horn", "speech", "drone", "horn"]
    expected = np.array([(1, 2.5), (3, 7.7), (15, 19), (19, 23), (26, 26.05)])
    assert get_intervals_s(events) == pytest.approx(expected, abs=0.55)
    assert min(event.confidence for event in events[:4]) > 0.5


def test_source_in_nonstationary_background_yields_event(classifier_config):
    sources = make_source("siren", 1), make_source("horn", 6, 1.5, level_db=-10)
    (event,) = detect_completed_events(render_scene(12, *sources), classifier_config)
    assert (event.label, event.start_s, event.end_s) == (
        "horn",
        pytest.approx(6, abs=0.6),
        pytest.approx(7.5, abs=0.6),
    )


def test_white_noise_yields_no_event_with_model_not_trained_on_noise(classifier_config):
    assert detect_events(generate_white_noise(10), classifier_config) == []


def test_clip_shorter_than_model_window_yields_event(classifier_config):
    assert [
        event.label
        for event in detect_completed_events(
            render_scene(0.8, make_source("horn", 0)), classifier_config
        )
    ] == ["horn"]


def test_stream_gap_ends_event_and_ids_keep_incrementing():
    samples, pipeline = (
        render_scene(3, make_source("drone", 1)),
        Pipeline(Config(), RATE_HZ, 1, topics=["event"]),
    )
    events = pipeline.process(samples) + pipeline.process(samples, first_sample=10 * RATE_HZ)
    assert [(event.id, event.phase, round(event.start_s)) for event in events] == [
        *((1, "start", 1), (1, "end", 1), (2, "start", 11))
    ]
