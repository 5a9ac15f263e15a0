"""A simulated device that plays files in real time."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from rtacoustic.capture.clock import get_monotonic_s
from rtacoustic.capture.ring import RingBuffer
from rtacoustic.capture.source import CaptureSource
from rtacoustic.capture.wakeup_pipe import WakeupPipe
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Floats
from rtacoustic.errors import InputError
from rtacoustic.files.audio import Recording, find_audio_files, format_path
from rtacoustic.files.audio.blocks import IndexedBlock, resample_indexed_blocks

logger = logging.getLogger(__name__)

_MAX_BLOCK_S = 0.5  # the longest block that is decoded or written at once


class ReplaySource(CaptureSource):
    """Plays files back to back as one stream, at their highest rate unless one is configured.

    It writes only while the reader is in `wait_for_audio`, so a slow reader causes backpressure,
    never a dropout. At any `speed`, timestamps are the start time plus the duration played. A gap
    in a recording advances the stream's time, but is not waited for.
    """

    is_live = False

    def __init__(self, paths: Sequence[Path], speed: float = 1.0, loop: bool = False) -> None:
        if not speed > 0:
            raise InputError(f"a speed of {speed:g} is invalid; use a positive value, such as 1")
        self._paths = list(find_audio_files(paths))
        self.damaged_paths: set[Path] = set()  # files that decoded only in part
        self._speed = speed
        self._loop = loop
        self._start_time_s: float | None = None
        self._played_count = 0
        self._decoded_samples: Floats = np.zeros((0, 0), np.float32)

    def open(self, config: Config, wakeup_pipe: WakeupPipe) -> None:
        first, *others = recordings = [Recording(path) for path in self._paths]
        for other in others:
            if other.channel_count != first.channel_count:
                raise InputError(
                    f"{other.path} has {other.channel_count} channels but {first.path} has "
                    f"{first.channel_count}; replay them separately"
                )
        self._wakeup_pipe = wakeup_pipe
        self.name = format_path(first.path.name)
        rate_hz = config.input.sample_rate or max(recording.rate_hz for recording in recordings)
        self.ring = RingBuffer(rate_hz, first.channel_count, wakeup_pipe)
        self._blocks = self._decode_blocks(recordings, self.ring)

    def start_capture(self) -> None:
        if self._start_time_s is None:
            self._start_time_s = get_monotonic_s()

    def wait_for_audio(self, timeout_s: float) -> None:
        ring = self.ring
        if ring is None or self._start_time_s is None:
            self._wakeup_pipe.wait(timeout_s)
            return
        target_count = min(
            ring.wakeup_threshold, self._played_count + int(_MAX_BLOCK_S * ring.rate_hz)
        )
        self._decode_until(target_count + 1)  # prefetch, so that decoding adds no latency
        target_count = min(target_count, self._played_count + len(self._decoded_samples))
        playback_rate_hz = ring.rate_hz * self._speed
        self._wakeup_pipe.wait(
            min(timeout_s, self._start_time_s + target_count / playback_rate_hz - get_monotonic_s())
        )
        elapsed_count = (
            math.inf
            if math.isinf(playback_rate_hz)
            else (get_monotonic_s() - self._start_time_s) * playback_rate_hz
        )
        sample_count = int(min(elapsed_count, target_count)) - self._played_count
        if sample_count > 0:
            block, self._decoded_samples = (
                self._decoded_samples[:sample_count],
                self._decoded_samples[sample_count:],
            )
            self._played_count += sample_count
            ring.wakeup_threshold = np.iinfo(np.int64).max  # no wakeup: this thread is the reader
            ring.write(block, self._start_time_s + self._played_count / ring.rate_hz)
        self.has_ended = len(self._decoded_samples) == 0

    def close(self) -> None:
        self.ring = None

    def _decode_until(self, sample_count: int) -> None:
        while self._played_count + len(self._decoded_samples) < sample_count:
            block = next(self._blocks, None)
            if block is None:
                return
            self._decoded_samples = (
                np.concatenate((self._decoded_samples, block))
                if len(self._decoded_samples)
                else block
            )

    def _decode_blocks(self, recordings: Sequence[Recording], ring: RingBuffer) -> Iterator[Floats]:
        while True:
            previous_count = self._played_count + len(self._decoded_samples)
            # Consecutive files share a resampler, to avoid a discontinuity between them.
            for rate_hz, same_rate_recordings in groupby(
                recordings, lambda recording: recording.rate_hz
            ):
                blocks, end_frame = self._read_blocks(same_rate_recordings), 0
                for block in resample_indexed_blocks(blocks, rate_hz, ring.rate_hz):
                    if block.first_frame > end_frame:
                        ring_index = self._played_count + len(self._decoded_samples)
                        ring.known_gaps.append((ring_index, block.first_frame - end_frame))
                    end_frame = block.end_frame
                    yield block.samples
            if not self._loop or self._played_count + len(self._decoded_samples) == previous_count:
                return

    def _read_blocks(self, recordings: Iterable[Recording]) -> Iterator[IndexedBlock]:
        end_frame = 0
        for recording in recordings:
            self.name, offset = format_path(recording.path.name), end_frame
            try:
                for block in recording.iter_indexed_blocks(int(_MAX_BLOCK_S * recording.rate_hz)):
                    end_frame = offset + block.end_frame
                    yield IndexedBlock(offset + block.first_frame, block.samples)
            except InputError as error:
                if recording.path not in self.damaged_paths:
                    logger.error("%s", error)
                self.damaged_paths.add(recording.path)
