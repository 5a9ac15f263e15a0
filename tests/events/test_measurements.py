import msgspec
import numpy as np
import pytest
from scipy.signal import butter, sosfilt

from rtacoustic import Config, InputError, Pipeline
from rtacoustic.config.acoustics import Calibration
from rtacoustic.config.events import EventSettings
from rtacoustic.config.geometry import Array, Locate
from rtacoustic.config.models import ModelUse
from rtacoustic.simulate.sounds import synthesize_sound

RATE_HZ = 16000
SQUARE_M = ((-0.032, 0), (0, -0.032), (0.032, 0), (0, 0.032))


def pad_sound(sound, start_s, duration_s):
    start = round(start_s * RATE_HZ)
    return np.pad(sound, (start, round(duration_s * RATE_HZ) - start - len(sound)))


def render_plane_wave(sound, azimuth_deg, positions_m=SQUARE_M):
    direction = np.array([np.cos(np.radians(azimuth_deg)), np.sin(np.radians(azimuth_deg))])
    advances_s = np.array(positions_m) @ direction / 343.2
    phases = 2j * np.pi * np.fft.rfftfreq(len(sound), 1 / RATE_HZ)[:, None] * advances_s
    return np.fft.irfft(np.fft.rfft(sound)[:, None] * np.exp(phases), len(sound), axis=0)


def render_two_sources(rng, kinds):
    """Return the first kind from 2 to 8 s at 40°, and the second from 4 to 10 s at 200°."""
    samples = 2e-4 * rng.standard_normal((12 * RATE_HZ, 4))
    for seed, (kind, start_s, azimuth_deg) in enumerate(zip(kinds, (2, 4), (40, 200), strict=True)):
        sound = 0.02 * synthesize_sound(kind, 6, RATE_HZ, 100 + seed)
        samples += render_plane_wave(pad_sound(sound, start_s, 12), azimuth_deg)
    return samples


@pytest.mark.parametrize("snr_db", [12, 30])
def test_levels_and_band_match_those_of_the_sound_alone(find_events, rng, snr_db):
    filter_sections = butter(12, (1000, 3000), "bandpass", fs=RATE_HZ, output="sos")
    sound = sosfilt(filter_sections, pad_sound(rng.standard_normal(RATE_HZ), 3, 6))
    sound *= 1e-3 * 10 ** (snr_db / 20)  # the same spectral density as the noise, times the SNR
    config = Config(calibration=Calibration(full_scale_db=120))
    (event,) = find_events(sound + 1e-3 * rng.standard_normal(len(sound)), config)
    assert event.sel_db == pytest.approx(120 + 10 * np.log10(sound @ sound / RATE_HZ), abs=0.3)
    assert event.snr_db == pytest.approx(snr_db, abs=1)
    assert (event.low_hz, event.high_hz) == pytest.approx((1100, 2900), abs=80)


def test_beep_has_its_own_direction_over_a_broadband_source(find_events, rng):
    times_s = np.arange(RATE_HZ // 2) / RATE_HZ
    beep = pad_sound(0.02 * np.sin(2 * np.pi * 2200 * times_s) * np.hanning(len(times_s)), 5, 8)
    samples = render_plane_wave(0.008 * rng.standard_normal(8 * RATE_HZ), 40)
    samples += render_plane_wave(beep, 250) + 2e-4 * rng.standard_normal(samples.shape)
    fan, event = find_events(samples, Config(array=Array(positions_m=SQUARE_M)))
    assert fan.azimuth_deg == pytest.approx(40, abs=2)
    assert abs(event.azimuth_deg - 250) < min(event.error_deg, 10)


def test_simultaneous_sources_are_separate_events_with_their_tracks(rng):
    config = Config(array=Array(positions_m=SQUARE_M), locate=Locate(max_sources=2))
    pipeline = Pipeline(config, RATE_HZ, 4, topics=["event", "track"])
    messages = pipeline.process(render_two_sources(rng, ("speech", "speech"))) + pipeline.flush()
    events = [m for m in messages if m.topic == "event" and m.phase == "end"]
    tracks_deg = {m.id: m.azimuth_deg for m in messages if m.topic == "track" and m.heard}
    intervals_s = np.array([(event.start_s, event.end_s) for event in events])
    assert intervals_s == pytest.approx(np.array([(2, 8), (4, 10)]), abs=0.4)
    assert [event.azimuth_deg for event in events] == pytest.approx([40, 200], abs=3)
    assert [tracks_deg[event.track] for event in events] == pytest.approx([40, 200], abs=5)


def test_simultaneous_sources_get_their_own_labels_at_any_block_length(rng, small_classifier):
    config = Config(
        array=Array(positions_m=SQUARE_M),
        locate=Locate(max_sources=2),
        classify=ModelUse(model=small_classifier),
    )
    samples, results = render_two_sources(rng, ("drone", "speech")), []
    pipeline = Pipeline(config, RATE_HZ, 4, topics=["event"])
    for block_length in (len(samples), 777):
        pipeline.restart()
        events = [
            event
            for start in range(0, len(samples), block_length)
            for event in pipeline.process(samples[start : start + block_length])
        ]
        results.append([msgspec.structs.replace(e, stream="") for e in events + pipeline.flush()])
    assert results[0] == results[1]
    labels = [(e.label, round(e.azimuth_deg, -1)) for e in results[0] if e.phase == "end"]
    assert labels == [("drone", 40), ("speech", 200)]


def test_line_array_reports_the_mirror_azimuth(find_events, rng):
    line_m = ((-0.05, 0), (0, 0), (0.05, 0))
    sound = pad_sound(0.02 * synthesize_sound("speech", 2, RATE_HZ), 2, 5)
    samples = render_plane_wave(sound, 250, line_m) + 2e-4 * rng.standard_normal((len(sound), 3))
    (event,) = find_events(samples, Config(array=Array(positions_m=line_m)))
    assert event.ambiguity == "cone"
    assert (event.azimuth_deg, event.alternate_azimuth_deg) == pytest.approx((110, 250), abs=2)


@pytest.mark.parametrize("onset_s", [2.0, 2.11, 2.24, 2.37, 2.49])
@pytest.mark.parametrize(("has_model", "max_latency_s"), [(False, 0.5), (True, 1.0)])
def test_start_has_direction_and_label_within_latency(
    rng, small_classifier, onset_s, has_model, max_latency_s
):
    classify = ModelUse(model=small_classifier if has_model else None)
    sound = pad_sound(0.02 * synthesize_sound("drone", 2, RATE_HZ, 100), onset_s, 5)
    samples = render_plane_wave(sound, 300) + 2e-4 * rng.standard_normal((len(sound), 4))
    config = Config(array=Array(positions_m=SQUARE_M), classify=classify)
    pipeline = Pipeline(config, RATE_HZ, 4, topics=["event"])
    (event,) = pipeline.process(samples[: round((onset_s + max_latency_s) * RATE_HZ)])
    assert (event.start_s, event.azimuth_deg) == pytest.approx((onset_s, 300), rel=0.015)
    assert (event.label is not None) == has_model


@pytest.mark.parametrize(
    ("min_confidence", "expected_labels"),
    [(None, ["horn", "drone"]), (1.0, []), ({"horn": 1.0}, ["unknown", "drone"])],
)
def test_min_confidence_drops_or_unlabels_events(
    find_events, rng, small_classifier, min_confidence, expected_labels
):
    samples = 2e-4 * rng.standard_normal(12 * RATE_HZ)
    for kind, start_s in (("horn", 2), ("drone", 7)):
        samples += pad_sound(0.05 * synthesize_sound(kind, 3, RATE_HZ, 100), start_s, 12)
    config = Config(
        classify=ModelUse(model=small_classifier),
        event=EventSettings(min_confidence=min_confidence),
    )
    assert [event.label for event in find_events(samples, config)] == expected_labels


def test_min_confidence_for_an_absent_label_or_model_is_refused(small_classifier):
    settings = EventSettings(min_confidence={"Horn": 0.9})
    with pytest.raises(InputError, match="did you mean 'horn'"):
        Pipeline(Config(classify=ModelUse(model=small_classifier), event=settings), RATE_HZ, 1)
    with pytest.raises(InputError, match="needs a model"):
        Pipeline(Config(event=settings), RATE_HZ, 1)
