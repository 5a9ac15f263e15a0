"""A lock-free single-producer, single-consumer ring buffer of audio.

The writer is compiled and makes no Python calls, so neither the GIL nor the garbage collector can
delay it. It never blocks: if the reader lags too far, unread samples are overwritten.
"""

from collections import deque
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.core.ccallback import CFunc

from rtacoustic.capture.clock import MONOTONIC_CLOCK_ID, WriteRecord
from rtacoustic.capture.native import (
    address_to_pointer,
    load_fenced,
    read_clock_ns,
    store_release,
    write_byte,
)
from rtacoustic.capture.wakeup_pipe import WakeupPipe
from rtacoustic.dsp.jit import Floats, Ints, create_disk_cache, kernel

_CAPACITY_S = 6
_MIN_CAPACITY_S = 2
_MAX_BYTES = 64 * 2**20
_RECORD_CAPACITY = 8192
_INPUT_OVERFLOW = 2  # PortAudio's paInputOverflow

# Field indices of the int64 header, the writer's only state.
(
    _WRITTEN_COUNT,
    _RECORD_COUNT,
    _WAKEUP_THRESHOLD,
    _SAMPLES_ADDRESS,
    _RECORDS_ADDRESS,
    _CAPACITY,
    _CHANNEL_COUNT,
    _STRIDE,
    _WAKEUP_FD,
) = range(9)
_FIELD_COUNT = 9


@kernel
def _append_block(
    header_address: int, block_address: int, frame_count: int, time_ns: int, overflow: int
) -> None:
    """Copy a block and its write record, publish the counts, and wake the reader if required."""
    header = numba.carray(address_to_pointer(header_address), _FIELD_COUNT, np.int64)
    capacity, channel_count, written_count = (
        header[_CAPACITY],
        header[_CHANNEL_COUNT],
        header[_WRITTEN_COUNT],
    )
    samples = numba.carray(
        address_to_pointer(header[_SAMPLES_ADDRESS]), (capacity, channel_count), np.float32
    )
    records = numba.carray(
        address_to_pointer(header[_RECORDS_ADDRESS]), (_RECORD_CAPACITY, 3), np.int64
    )
    block = numba.carray(
        address_to_pointer(block_address), (frame_count, header[_STRIDE]), np.float32
    )
    row = written_count % capacity
    for frame in range(frame_count):
        for channel in range(channel_count):
            samples[row, channel] = block[frame, channel]
        row = row + 1 if row + 1 < capacity else 0
    record_index = header[_RECORD_COUNT] % _RECORD_CAPACITY
    records[record_index, 0], records[record_index, 1], records[record_index, 2] = (
        written_count + frame_count,
        time_ns,
        overflow,
    )
    store_release(header, _WRITTEN_COUNT, written_count + frame_count)
    store_release(header, _RECORD_COUNT, header[_RECORD_COUNT] + 1)
    if written_count + frame_count >= load_fenced(header, _WAKEUP_THRESHOLD):
        write_byte(header[_WAKEUP_FD])


@kernel
def _load_header_field(header: Ints, field: int) -> int:
    value: int = load_fenced(header, field)
    return value


def _handle_audio_block(
    block_address: int, _output: int, frame_count: int, _time: int, flags: int, header_address: int
) -> int:
    _append_block(
        header_address,
        block_address,
        frame_count,
        read_clock_ns(MONOTONIC_CLOCK_ID),
        flags & _INPUT_OVERFLOW,
    )
    return 0  # paContinue


@cache
def compile_portaudio_callback() -> Any:
    """Compile a PaStreamCallback (at `.address`) whose user data is `RingBuffer.address`."""
    callback = CFunc(_handle_audio_block, ((numba.int64,) * 6, numba.int32), locals={}, options={})
    callback._cache = create_disk_cache(_handle_audio_block)
    callback.compile()
    return callback


class RingBuffer:
    """Stores the first `channel_count` of the `stride` channels in each written block."""

    def __init__(
        self,
        rate_hz: int,
        channel_count: int,
        wakeup_pipe: WakeupPipe,
        stride: int | None = None,
        buffer_s: float | None = 0.0,
    ) -> None:
        # The device's buffer duration; None if each write has an exact capture time and gap flag.
        self.buffer_s = buffer_s
        self.rate_hz = rate_hz
        self.channel_count = channel_count
        max_capacity = max(_MAX_BYTES // (4 * channel_count), _MIN_CAPACITY_S * rate_hz)
        capacity = min(_CAPACITY_S * rate_hz, max_capacity)
        # The reader's maximum lag in samples. The rest is headroom for the block being written.
        self.max_lag = capacity * 3 // 4
        self._samples = np.zeros((capacity, channel_count), np.float32)
        self._records = np.zeros((_RECORD_CAPACITY, 3), np.int64)
        self._read_record_count = 0
        # (sample index, samples missing before it), from a writer that knows its gaps exactly.
        self.known_gaps: deque[tuple[int, int]] = deque()
        self._wakeup_pipe = wakeup_pipe
        self._header = header = np.zeros(_FIELD_COUNT, np.int64)
        header[_SAMPLES_ADDRESS], header[_RECORDS_ADDRESS] = (
            self._samples.ctypes.data,
            self._records.ctypes.data,
        )
        header[_CAPACITY], header[_CHANNEL_COUNT], header[_STRIDE] = (
            capacity,
            channel_count,
            stride or channel_count,
        )
        header[_WAKEUP_FD], header[_WAKEUP_THRESHOLD] = wakeup_pipe.fd, 1
        self.address: int = header.ctypes.data
        self.write(np.zeros((0, stride or channel_count), np.float32), 0.0)
        self.read_new_records()  # with the write above, compiles both kernels before capture

    @property
    def written_count(self) -> int:
        """The total number of samples written."""
        return _load_header_field(self._header, _WRITTEN_COUNT)

    @property
    def wakeup_threshold(self) -> int:
        """Each write that leaves `written_count` at or above this signals the wakeup pipe."""
        return int(self._header[_WAKEUP_THRESHOLD])

    @wakeup_threshold.setter
    def wakeup_threshold(self, sample_count: int) -> None:
        self._header[_WAKEUP_THRESHOLD] = sample_count

    def write(self, block: Floats, time_s: float, overflow: bool = False) -> None:
        """Append `block` (samples, stride), whose last sample arrived at monotonic `time_s`."""
        block = np.ascontiguousarray(block, np.float32)
        assert block.shape[1] == self._header[_STRIDE]
        _append_block(
            self.address, block.ctypes.data, len(block), round(time_s * 1e9), int(overflow)
        )

    def read_new_records(self) -> list[WriteRecord]:
        """Return the write records since the last call; after an overrun, only the newest."""
        end = _load_header_field(self._header, _RECORD_COUNT)
        start, self._read_record_count = (
            max(self._read_record_count, end - _RECORD_CAPACITY * 3 // 4),
            end,
        )
        rows = _copy_circular_slice(self._records, start, end).tolist()
        return [
            WriteRecord(sample_count, time_ns / 1e9, overflow != 0)
            for sample_count, time_ns, overflow in rows
        ]

    def read(self, start: int, end: int) -> Floats | None:
        """Copy samples `start` to `end`; return None if the lag then exceeds `max_lag`."""
        block: Floats = _copy_circular_slice(self._samples, start, end)
        return block if self.written_count - start <= self.max_lag else None


def _copy_circular_slice(rows: Any, start: int, end: int) -> Any:
    """Copy rows `start` to `end` of a circular array."""
    first = start % len(rows)
    last = first + end - start
    if last <= len(rows):
        return rows[first:last].copy()
    return np.concatenate((rows[first:], rows[: last - len(rows)]))
