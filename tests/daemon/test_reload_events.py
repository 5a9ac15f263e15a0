"""Reloads and kills neither lose nor repeat events."""

import os
import signal
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from rtacoustic.capture.reader import AudioChunk
from rtacoustic.config import Config
from rtacoustic.daemon.event_handover import EventHandover
from rtacoustic.daemon.pipeline_builder import compute_config_fingerprint
from rtacoustic.daemon.relay import StreamProcessor
from rtacoustic.files.audio import write_audio
from rtacoustic.messages.scene import Event
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.sink import Sink
from rtacoustic.store.event_table import EventFilter, EventTable

RATE_HZ, PERIOD_S, ONSET_S, BURST_S = 8000, 3, 1.5, 0.6


def synthesize_bursts(burst_count):
    """Return (samples, 1) of noise with a 40 dB burst at ONSET_S of every period."""
    time_s = np.arange(burst_count * PERIOD_S * RATE_HZ) / RATE_HZ
    gains = np.where((time_s - ONSET_S) % PERIOD_S < BURST_S, 0.1, 0.001)
    return (gains * np.random.default_rng(0).standard_normal(len(gains)))[:, None].astype("f4")


class EventCollector(Sink):
    def __init__(self):
        self.events = []

    def get_requested_topics(self):
        return frozenset({"event"})

    def send_message(self, message):
        self.events.append(message)


def collect_events(config, samples, rate_hz, reload_interval_blocks):
    """Return the event messages for `samples`, processed in blocks of 0.1 s."""
    collector, block_length = EventCollector(), rate_hz // 10
    processor = StreamProcessor([collector], "node")
    for index, start in enumerate(range(0, len(samples), block_length)):
        if index % reload_interval_blocks == 0:
            processor.replace_pipeline(Pipeline(config, rate_hz, 1, topics=["event"]))
        chunk = AudioChunk(samples[start : start + block_length], start, start / rate_hz)
        processor._process_chunk(processor.pipeline, chunk)
    processor.switch_ring(None)
    return collector.events


@pytest.mark.parametrize("reload_interval_blocks", [3, 7, 31])
def test_each_sound_is_one_event_wherever_pipeline_is_replaced(reload_interval_blocks):
    events = collect_events(Config(), synthesize_bursts(20), RATE_HZ, reload_interval_blocks)
    assert [event.seq for event in events] == list(range(40))
    starts, ends = ([e for e in events if e.phase == phase] for phase in ("start", "end"))
    ends.sort(key=lambda event: event.start_s)
    assert [event.id for event in starts] == [event.id for event in ends]
    expected_s = ONSET_S + PERIOD_S * np.arange(20)
    assert [event.start_s for event in ends] == pytest.approx(expected_s, abs=0.15)
    assert [event.end_s for event in ends] == pytest.approx(expected_s + BURST_S, abs=0.2)


def make_event(event_id, phase, start_s, end_s, azimuth_deg=None):
    """Return an event with a constant level of 0 dB."""
    fields = {"label": None, "confidence": None, "peak_db": 0, "azimuth_deg": azimuth_deg}
    sel_db = 10 * np.log10(end_s - start_s)
    return Event(id=event_id, phase=phase, start_s=start_s, end_s=end_s, sel_db=sel_db, **fields)


def test_simultaneous_sources_are_resumed_by_direction():
    handover = EventHandover()
    old_events = [make_event(1, "end", 10, 50, 359), make_event(2, "end", 20, 50, 200)]
    assert handover.suspend_events(old_events, 50) == []
    for event_id, azimuth_deg in ((3, 195), (4, 2)):
        assert handover.filter_event(make_event(event_id, "start", 48, 49, azimuth_deg)) == []
    assert handover.end_expired_events(59) == []
    ends = [handover.filter_event(make_event(n, "end", 48, 57 + n))[0] for n in (3, 4)]
    assert [(event.id, event.start_s, event.end_s) for event in ends] == [(2, 20, 60), (1, 10, 61)]
    assert [event.sel_db for event in ends] == pytest.approx(10 * np.log10([40, 51]))
    assert handover.end_suspended_events() == []


def test_event_that_is_not_resumed_ends_at_switch():
    handover, event = EventHandover(), make_event(1, "end", 10, 50)
    handover.suspend_events([event], 50)
    assert [handover.end_expired_events(now_s) for now_s in (51, 56, 57)] == [[], [event], []]


def test_duplicate_is_reported_only_after_switch():
    handover = EventHandover()
    handover.filter_event(make_event(1, "end", 48.5, 49))
    handover.suspend_events([], 50)
    assert handover.filter_event(make_event(2, "start", 48.5, 49)) == []
    messages = handover.filter_event(make_event(2, "end", 48.5, 53))
    assert [(m.phase, m.start_s, m.end_s) for m in messages] == [("start", 50, 53), ("end", 50, 53)]


def test_fingerprint_changes_when_model_is_rewritten(tmp_path, wait_until):
    config = Config(classify=replace(Config().classify, model=tmp_path / "model"))
    config.classify.model.write_text("old")
    fingerprint = compute_config_fingerprint(config)
    assert compute_config_fingerprint(config) == fingerprint
    wait_until(
        lambda: (
            config.classify.model.write_text("new")
            and compute_config_fingerprint(config) != fingerprint
        )
    )


def test_sighup_and_sigkill_in_loop_lose_and_repeat_no_event(daemon_process, tmp_path, wait_until):
    """Set KILL_COUNT in the environment for a longer run."""
    write_audio(tmp_path / "bursts.wav", synthesize_bursts(4), RATE_HZ)

    def write_config(max_gb):
        live_path = daemon_process.config_path
        daemon_process.config_path = tmp_path / "next.yaml"
        store = {"directory": "store", "max_gb": max_gb}
        daemon_process.write_config(array={}, store=store).replace(live_path)
        daemon_process.config_path = live_path

    def read_rows():
        with closing(EventTable(tmp_path / "store")) as table:
            # A restart clears the clip columns of a clip whose writing was interrupted.
            return [row | {"clip_offset_s": None} for row in table.iter_events(EventFilter())]

    earlier_rows = []
    for kill_index in range(int(os.environ.get("KILL_COUNT", 2))):
        write_config(1)
        arguments = ("replay", tmp_path / "bursts.wav", "--loop", "--wait-for-subscriber")
        daemon_process.start_daemon(*arguments, "--speed", 8, topics=["event"])
        for index in range(8):  # each SIGHUP, and the SIGKILL, is sent while an event is open
            start = daemon_process.wait_for_message("event", phase="start")
            write_config(2 + index - (index % 3 == 2))  # every third reload changes nothing
            daemon_process.process.send_signal(signal.SIGHUP)
        key = start["stream"], start["id"]
        wait_until(lambda key=key: key in {(row["stream"], row["id"]) for row in read_rows()})
        daemon_process.process.kill()
        daemon_process.process.wait()
        daemon_process.socket.close()
        assert "reloaded" in daemon_process.log
        rows = read_rows()
        assert rows[: len(earlier_rows)] == earlier_rows
        onsets_s = [row["start_s"] for row in rows[len(earlier_rows) :]]
        assert len(onsets_s) >= 8, kill_index
        assert onsets_s == pytest.approx(ONSET_S + PERIOD_S * np.arange(len(onsets_s)), abs=0.15)
        earlier_rows = rows


@pytest.mark.parametrize("reload_interval_s", [1.3, 2.9])
def test_labelled_events_are_unchanged_by_reloads(
    small_classifier, simulate_sound, reload_interval_s
):
    config = Config(classify=replace(Config().classify, model=small_classifier))
    sounds = [
        simulate_sound(kind, 1.5, pad_before_s=2, pad_after_s=1.5) for kind in ("horn", "drone") * 4
    ]
    samples = np.concatenate(sounds)[:, :1].astype("f4")
    ends = [
        event
        for event in collect_events(config, samples, 16000, round(reload_interval_s * 10))
        if event.phase == "end"
    ]
    assert [event.label for event in ends] == ["horn", "drone"] * 4
    assert [event.start_s for event in ends] == pytest.approx(2 + 5 * np.arange(8), abs=0.15)
    assert [event.end_s for event in ends] == pytest.approx(3.5 + 5 * np.arange(8), abs=0.3)
