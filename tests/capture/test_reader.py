"""Dropout detection and timestamping. Each sample's value is its true index in the stream."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from rtacoustic.capture.clock import is_clock_synced, monotonic_to_posix_s
from rtacoustic.capture.reader import CaptureReader
from rtacoustic.capture.ring import RingBuffer
from rtacoustic.capture.wakeup_pipe import WakeupPipe

RATE_HZ, BLOCK_LENGTH = 8000, 80
MARGIN_S = 0.02  # discarded after a dropout, whose exact position is unknown


class SimulatedDevice:
    def __init__(self, drift=0.0):
        self.ring = RingBuffer(RATE_HZ, 1, WakeupPipe())
        self.reader = CaptureReader(self.ring)
        self.actual_rate_hz = RATE_HZ * (1 + drift)
        self.captured_count, self.now_s, self.chunks = 0, 0.0, []
        self.rng = np.random.default_rng(0)

    def capture_blocks(self, duration_s, overflow=False, read=True, blocks_per_burst=1):
        for _ in range(round(duration_s * RATE_HZ / BLOCK_LENGTH)):
            block = np.arange(
                self.captured_count, self.captured_count + BLOCK_LENGTH, dtype=np.float32
            )[:, None]
            self.captured_count += BLOCK_LENGTH
            delivery_sample = (
                self.captured_count
                + -(self.captured_count // BLOCK_LENGTH) % blocks_per_burst * BLOCK_LENGTH
            )
            self.now_s = max(
                self.now_s, delivery_sample / self.actual_rate_hz + self.rng.exponential(0.001)
            )
            self.ring.write(block, self.now_s, overflow)
            overflow = False
            while read and (chunk := self.reader.read()):
                self.chunks.append(chunk)

    def drop_samples(self, duration_s):
        self.captured_count += round(duration_s * RATE_HZ)

    def assert_stream_matches(self, expected_lost_s, tolerance_s=0.003):
        """Assert that no chunk hides a dropout, and that the last has the true index and time."""
        for previous_chunk, chunk in zip(self.chunks, self.chunks[1:], strict=False):
            assert (np.diff(chunk.samples[:, 0]) == 1).all()
            if chunk.first_sample == previous_chunk.end_sample:
                assert chunk.samples[0, 0] == previous_chunk.samples[-1, 0] + 1
        last_chunk = self.chunks[-1]
        assert last_chunk.samples[-1, 0] == self.captured_count - 1
        assert last_chunk.first_sample == pytest.approx(
            last_chunk.samples[0, 0], abs=tolerance_s * RATE_HZ
        )
        assert last_chunk.time_s == pytest.approx(
            monotonic_to_posix_s(int(last_chunk.samples[0, 0]) / self.actual_rate_hz), abs=0.03
        )
        assert self.reader.lost_count / RATE_HZ == pytest.approx(
            expected_lost_s, abs=tolerance_s if expected_lost_s else 0
        )


@pytest.mark.parametrize("lost_s", [0.03, 0.4, 60])
@pytest.mark.parametrize("read", [True, False])
def test_unflagged_dropout_is_detected_and_counted(lost_s, read):
    device = SimulatedDevice()
    device.capture_blocks(1)
    device.capture_blocks(1, read=read)
    device.drop_samples(lost_s)
    device.capture_blocks(1, read=read)
    device.capture_blocks(1)
    device.assert_stream_matches(lost_s + MARGIN_S)


def test_flagged_dropout_shorter_than_jitter_is_counted():
    device = SimulatedDevice()
    device.capture_blocks(1)
    device.drop_samples(0.004)
    device.capture_blocks(1, overflow=True)
    device.assert_stream_matches(0.004 + MARGIN_S, tolerance_s=0.001)


def test_closely_spaced_dropouts_are_both_counted():
    device = SimulatedDevice()
    device.capture_blocks(1)
    for _ in range(2):
        device.drop_samples(0.1)
        device.capture_blocks(0.15)
    device.capture_blocks(3)
    device.assert_stream_matches(2 * (0.1 + MARGIN_S))


@pytest.mark.parametrize("stall_s", [0.1, 1.4, 4])
def test_delayed_delivery_loses_no_samples(stall_s):
    device = SimulatedDevice()
    device.capture_blocks(1)
    device.now_s += stall_s
    device.capture_blocks(stall_s + 1)
    device.assert_stream_matches(0)


def test_stall_longer_than_device_buffer_counts_as_dropout():
    device = SimulatedDevice()
    device.capture_blocks(1)
    device.now_s += 1
    device.capture_blocks(0.3)
    device.drop_samples(0.7)
    device.capture_blocks(2)
    # The position of the dropout within the delayed audio is unknown, so all of it is discarded.
    device.assert_stream_matches(1.0, tolerance_s=MARGIN_S)


def test_burst_delivery_loses_no_samples():
    device = SimulatedDevice()
    device.capture_blocks(10, blocks_per_burst=25)
    device.assert_stream_matches(0)


@pytest.mark.parametrize("drift", [-1e-3, 1e-3])
def test_timestamps_track_sample_clock_drift(drift):
    device = SimulatedDevice(drift)
    device.capture_blocks(120)  # 120 ms of accumulated drift
    device.assert_stream_matches(0)


def test_system_clock_step_changes_timestamps_but_not_indices(monkeypatch):
    device, original_time = SimulatedDevice(), time.time
    device.capture_blocks(1)
    previous_chunk = device.chunks[-1]
    monkeypatch.setattr(time, "time", lambda: original_time() + 1e8)
    device.capture_blocks(1)
    device.assert_stream_matches(0)
    assert device.chunks[-1].time_s - previous_chunk.time_s == pytest.approx(1e8 + 1, abs=0.1)


def test_reader_skips_to_newest_sample_after_overrun():
    device = SimulatedDevice()
    device.capture_blocks(1)
    device.capture_blocks(100, read=False)  # more writes than the ring buffer has records
    device.capture_blocks(1)
    device.assert_stream_matches(100.01)
    assert device.reader.overrun_count == 1


def test_new_ring_buffer_continues_stream_indices():
    device = SimulatedDevice()
    device.capture_blocks(1)
    device.drop_samples(7)
    device.ring = RingBuffer(RATE_HZ, 1, WakeupPipe())
    device.reader.switch_ring(device.ring)
    device.capture_blocks(1)
    device.assert_stream_matches(7)


@pytest.mark.parametrize(("state", "expected"), [(0, True), (1, True), (5, False), (-1, None)])
def test_is_clock_synced_interprets_adjtimex_state(monkeypatch, state, expected):
    """In adjtimex(2), 0 is TIME_OK, 1 is a pending leap second, 5 is TIME_ERROR, -1 is failure."""
    assert is_clock_synced() is not None  # the real system call succeeds
    libc = SimpleNamespace(adjtimex=lambda _: state)
    monkeypatch.setattr("rtacoustic.capture.clock._libc", libc)
    assert is_clock_synced() is expected
