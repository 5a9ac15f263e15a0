import tracemalloc

import numpy as np
import pytest
from scipy.signal import lfilter

from rtacoustic import Config, InputError, Pipeline
from rtacoustic.config.events import EventSettings
from rtacoustic.messages.codec import decode_multipart, encode_multipart
from rtacoustic.messages.stream import Stream
from rtacoustic.simulate.sounds import synthesize_sound

RATE_HZ = 16000
TIMES_S = np.arange(70 * RATE_HZ) / RATE_HZ
CLAP_TIMES_S = np.arange(2.5, 69, 3)


def make_claps(rng, clap_times_s=CLAP_TIMES_S):
    samples = 1e-3 * rng.standard_normal(len(TIMES_S))
    for start in (np.asarray(clap_times_s) * RATE_HZ).astype(int):
        samples[start : start + 1600] += (
            0.2 * rng.standard_normal(1600) * np.exp(-np.arange(1600) / 300)
        )
    return samples


def make_tone(frequency_hz, start_s, end_s, amplitude=0.05):
    is_on = (start_s <= TIMES_S) & (end_s > TIMES_S)
    return amplitude * np.sin(2 * np.pi * frequency_hz * TIMES_S) * is_on


def split_by_duration(events):
    """Return the onsets of the short events, and the intervals of the others."""
    return (
        [event.start_s for event in events if event.end_s - event.start_s < 0.3],
        np.reshape([(e.start_s, e.end_s) for e in events if e.end_s - e.start_s >= 0.3], (-1, 2)),
    )


@pytest.mark.parametrize(
    ("noise_rms", "expected_intervals_s"),
    [
        (4e-3 * (TIMES_S > 19), [(19, 70)]),
        (5e-3 * (TIMES_S > 20.1), [(20.1, 70)]),
        (6e-3 * (TIMES_S < 30), [(0, 30)]),
        (6e-3 * ((TIMES_S + 3) % 16 > 8), [(5, 13), (21, 29), (37, 45), (53, 61), (69, 70)]),
        (1e-2 * 10 ** (-TIMES_S / 70), []),
    ],
    ids=["step", "step just before a clap", "step down", "cycling", "falling ramp"],
)
def test_each_clap_is_an_event_in_changing_noise(find_events, rng, noise_rms, expected_intervals_s):
    samples = make_claps(rng) + noise_rms * rng.standard_normal(len(TIMES_S))
    onsets_s, intervals_s = split_by_duration(find_events(samples))
    assert onsets_s == pytest.approx(CLAP_TIMES_S, abs=0.02)
    assert intervals_s == pytest.approx(np.reshape(expected_intervals_s, (-1, 2)), abs=0.15)


@pytest.mark.parametrize("kind", ["drone", "siren", "ship"])
def test_lasting_sound_is_one_event_and_claps_on_it_are_others(find_events, rng, kind):
    sound = 0.01 * synthesize_sound(kind, 70, RATE_HZ) * (abs(TIMES_S - 35.5) < 25.5)
    onsets_s, intervals_s = split_by_duration(find_events(make_claps(rng) + sound))
    assert onsets_s == pytest.approx(CLAP_TIMES_S, abs=0.02)
    assert intervals_s == pytest.approx(np.array([(10, 61)]), abs=0.1)


def test_sound_that_follows_a_stopped_one_does_not_prolong_it(find_events, rng):
    siren = 0.01 * synthesize_sound("siren", 70, RATE_HZ) * (abs(TIMES_S - 12) < 1.5)
    events = find_events(make_claps(rng, []) + make_tone(300, 7, 10) + siren)
    intervals_s = np.array([(event.start_s, event.end_s) for event in events])
    assert intervals_s == pytest.approx(np.array([(7, 10), (10.5, 13.5)]), abs=0.05)


def test_ship_passage_is_one_event(find_events, rng):
    times_s = np.arange(300 * RATE_HZ) / RATE_HZ
    ship = 0.03 * synthesize_sound("ship", 300, RATE_HZ) * 10 ** (-2 * abs(times_s / 150 - 1))
    (event,) = find_events(ship + 1e-3 * rng.standard_normal(len(ship)))
    assert event.start_s < 100 and event.end_s > 200


@pytest.mark.parametrize("silence_s", [(18.5, 19.5), (24, 35), (0, 2)])
def test_digital_silence_is_no_event_and_hides_no_later_one(find_events, rng, silence_s):
    samples = make_claps(rng) * ((silence_s[0] > TIMES_S) | (silence_s[1] < TIMES_S))
    expected_s = [time_s for time_s in CLAP_TIMES_S if not silence_s[0] < time_s < silence_s[1]]
    assert [e.start_s for e in find_events(samples)] == pytest.approx(expected_s, abs=0.02)


def test_tones_between_digital_silence_are_one_event_each(find_events):
    _, intervals_s = split_by_duration(
        events := find_events(make_tone(1000, 8, 10) + make_tone(1000, 30, 33))
    )
    assert len(events) == 2
    assert intervals_s == pytest.approx(np.array([(8, 10), (30, 33)]), abs=0.03)


def test_sound_on_any_channel_is_found_beside_louder_noise(find_events, rng):
    samples = 0.05 * rng.standard_normal((len(TIMES_S), 4))
    samples[:, 2] = make_claps(rng)
    events = find_events(samples)
    assert [event.start_s for event in events] == pytest.approx(CLAP_TIMES_S, abs=0.02)
    assert {event.channel for event in events} == {3}


@pytest.mark.parametrize("pole", [0, 0.999], ids=["white", "rumble"])
def test_five_minutes_of_stationary_noise_yield_no_event(find_events, rng, pole):
    assert find_events(lfilter([1e-3], [1, -pole], rng.standard_normal(300 * RATE_HZ))) == []


@pytest.mark.parametrize(
    ("settings", "expected_onsets_s"),
    [
        ({}, [5, 6.5, 20, 30]),
        ({"band_hz": (2000, 4000)}, [20]),
        ({"threshold_db": 30}, [5, 6.5, 20]),
        ({"min_duration_s": 1}, [20, 30]),
        ({"max_gap_s": 1.5}, [5, 20, 30]),
    ],
)
def test_settings_select_events(find_events, rng, settings, expected_onsets_s):
    tones = make_tone(500, 5, 5.5) + make_tone(500, 6.5, 7) + make_tone(500, 30, 32, 0.003)
    tones = lfilter([0.02], [1, -1.9, 0.94], tones)  # a resonance, which removes the clicks
    samples = make_claps(rng, []) + tones + make_tone(3000, 20, 22)
    events = find_events(samples, Config(event=EventSettings(**settings)))
    assert [event.start_s for event in events] == pytest.approx(expected_onsets_s, abs=0.03)


def test_low_band_lengthens_frames_to_find_infrasound(find_events, rng):
    samples = make_claps(rng, []) + make_tone(20, 30, 32, 0.003)
    (event,) = find_events(samples, Config(event=EventSettings(band_hz=(12, 40))))
    assert (event.start_s, event.end_s) == pytest.approx((30, 32), abs=0.2)
    assert event.low_hz < 20 < event.high_hz


def test_band_above_nyquist_is_refused():
    with pytest.raises(InputError, match=r"event\.band_hz starts at 9000 Hz"):
        Pipeline(Config(event=EventSettings(band_hz=(9000, 12000))), RATE_HZ, 1, topics=["event"])


def test_memory_is_flat_under_an_endless_sound(rng):
    pipeline = Pipeline(Config(), RATE_HZ, 1, topics=["event"])
    samples = make_claps(rng) + 0.01 * rng.standard_normal(len(TIMES_S))
    pipeline.process(make_claps(rng))
    tracemalloc.start()
    sizes = []
    for _ in range(5):
        assert pipeline.process(samples)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 30_000


@pytest.mark.parametrize("seed", range(12))
def test_any_input_gives_well_formed_events_at_any_block_length(seed):
    rng = np.random.default_rng(seed)
    rate_hz, channel_count = int(rng.choice([1000, 11025, 44100])), int(rng.integers(1, 4))
    settings = EventSettings(
        band_hz=(None, (0, 20), (300, 310), (100, 1e6))[seed % 4],
        max_gap_s=(None, 0.0, 2.0)[seed % 3],
    )
    pieces = [
        rng.choice([0, 1e-9, 1e-3, 1e-3, 1e-3, 0.1, 1e4])
        * rng.standard_normal((round(rate_hz * 10 ** rng.uniform(-3, 0.7)), channel_count))
        for _ in range(30)
    ]
    samples = np.concatenate(pieces)
    samples[rng.integers(len(samples), size=3), 0] = np.nan
    pipeline = Pipeline(Config(event=settings), rate_hz, channel_count, topics=["event"])
    results = []
    for block_length in (len(samples), int(rng.integers(100, 5000))):
        pipeline.restart(Stream("node", "stream"))
        starts = range(0, len(samples), block_length)
        events = [e for start in starts for e in pipeline.process(samples[start:][:block_length])]
        results.append(events + pipeline.flush())
    assert results[0] == results[1] != []
    for event in results[0]:
        assert decode_multipart(encode_multipart(event)) == event  # so every number is finite
        assert 0 <= event.start_s < event.end_s <= len(samples) / rate_hz + 1e-9
    for length in (1, 2, 50):
        pipeline.restart()
        assert pipeline.process(samples[:length]) + pipeline.flush() == []
