"""The one reader of audio files, for every format."""

import logging
import os
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from pathlib import Path

import numpy as np

from rtacoustic.config.section import MAX_CHANNELS, MAX_RATE_HZ, MIN_RATE_HZ
from rtacoustic.errors import InputError
from rtacoustic.files.audio import recorder_gaps, timeline
from rtacoustic.files.audio.blocks import IndexedBlock, Samples, index_blocks, resample_blocks
from rtacoustic.files.audio.decoders import get_file_version, open_decoder
from rtacoustic.files.audio.timeline import Segment
lazy from rtacoustic.files.audio.start_time import StartTime, TimeOptions, resolve_start_time

_MAX_FILLED_VALUE_COUNT = 1 << 28  # of the zeros with which `read_audio` fills gaps: 1 GiB

logger = logging.getLogger(__name__)


class Recording:
    """An audio file whose header has been parsed. Each read reopens the file.

    Frame indices and times count from the start of the recording and include its gaps, in which
    the recorder stored nothing. Those that are called "stored" are positions in the file.
    """

    def __init__(self, path: str | os.PathLike[str], warn: bool = True) -> None:
        self.path = Path(path)
        self._decoder, layout = open_decoder(self.path)
        self.rate_hz, self.channel_count = self._decoder.rate_hz, self._decoder.channel_count
        self.comment, self.chunks = self._decoder.comment, layout.chunks
        self.segments = self._decoder.segments
        self.harp_start_time: datetime | None = None
        if not self._decoder.frame_count:
            raise InputError(f"{self.path} contains no audio")
        if b"harp" in self.chunks:
            try:
                self.harp_start_time, self.rate_hz, self.segments = recorder_gaps.parse_harp_chunk(
                    self.chunks[b"harp"], self.chunks.get(b"fmt ", b""), self._decoder.frame_count
                )
            except ValueError as error:
                raise InputError(f"{self.path} has an invalid HARP header: {error}") from None
        elif self.channel_count == len(self.segments) == 1 and recorder_gaps.is_triggered_audiomoth(
            self.path.stem, self.comment
        ):
            self.segments = _scan_triggered_file(self.path, get_file_version(self.path))
        if not MIN_RATE_HZ <= self.rate_hz <= MAX_RATE_HZ or self.channel_count > MAX_CHANNELS:
            raise InputError(
                f"{self.path} has {self.channel_count} channels at {self.rate_hz} Hz; the limits "
                f"are {MAX_CHANNELS} channels and {MIN_RATE_HZ} to {MAX_RATE_HZ} Hz"
            )
        # A triggered file has no segments if nothing exceeded the recorder's threshold.
        self.frame_count = self.segments[-1].end_frame if self.segments else 0
        for warning in self._decoder.warnings if warn else ():
            logger.warning("%s %s", self.path, warning)

    @property
    def duration_s(self) -> float:
        return self.frame_count / self.rate_hz

    @property
    def stored_duration_s(self) -> float:
        return self._decoder.frame_count / self.rate_hz

    @property
    def has_gaps(self) -> bool:
        return self.segments != [Segment(0, 0, self._decoder.frame_count)]

    def resolve_start_time(self, options: TimeOptions | None = None) -> StartTime:
        """Return the start time from the metadata or the file name, with notes for the user."""
        return resolve_start_time(self, options or TimeOptions())

    def get_start_time(self) -> datetime | None:
        """Return the start time: UTC, naive if its zone is unknown, or None if there is none."""
        return self.resolve_start_time().time

    def get_recorded_intervals(self, start_s: float, end_s: float) -> list[tuple[float, float]]:
        """Return the parts of the interval from `start_s` to `end_s` that are not gaps."""
        if not self.has_gaps:
            return [(start_s, end_s)]
        start, stop = round(start_s * self.rate_hz), round(end_s * self.rate_hz)
        return [
            (segment.first_frame / self.rate_hz, segment.end_frame / self.rate_hz)
            for segment in timeline.iter_segments_in_range(self.segments, start, stop)
        ]

    def convert_to_stored_s(self, time_s: float) -> float:
        """Return the time at which an audio editor, which omits gaps, shows `time_s`."""
        if not (self.has_gaps and self.segments):
            return time_s
        return timeline.convert_to_stored_frame(self.segments, time_s * self.rate_hz) / self.rate_hz

    def convert_from_stored_s(self, stored_s: float, is_end: bool = False) -> float:
        """Invert `convert_to_stored_s`. At a gap, return its start if `is_end`, else its end."""
        if not (self.has_gaps and self.segments):
            return stored_s
        frame = timeline.convert_from_stored_frame(self.segments, stored_s * self.rate_hz, is_end)
        return frame / self.rate_hz

    def iter_indexed_blocks(
        self, block_size: int, start: int = 0, stop: int | None = None
    ) -> Iterator[IndexedBlock]:
        """Yield the recorded frames from `start` to `stop`, in blocks of at most `block_size`."""
        stop = self.frame_count if stop is None else stop
        for segment in timeline.iter_segments_in_range(self.segments, start, stop):
            first, end = (
                segment.first_stored_frame,
                segment.first_stored_frame + segment.frame_count,
            )
            yield from index_blocks(
                self._decoder.read_blocks(block_size, first, end), segment.first_frame
            )

    def iter_blocks(self, block_size: int, rate_hz: int | None = None) -> Iterator[Samples]:
        """Yield float32 (samples, channels) blocks of about `block_size` samples; gaps are zeros.

        They are resampled to `rate_hz` if it is given.
        """
        blocks = self._iter_filled_blocks(block_size, 0, self.frame_count)
        return resample_blocks(blocks, self.rate_hz, rate_hz, self.channel_count)

    def _iter_filled_blocks(self, block_size: int, start: int, stop: int) -> Iterator[Samples]:
        for block in self.iter_indexed_blocks(block_size, start, stop):
            yield from self._iter_zero_blocks(block_size, block.first_frame - start)
            yield block.samples
            start = block.end_frame
        if self.has_gaps:
            yield from self._iter_zero_blocks(block_size, stop - start)

    def _iter_zero_blocks(self, block_size: int, frame_count: int) -> Iterator[Samples]:
        for remaining_count in range(frame_count, 0, -block_size):
            yield np.zeros((min(block_size, remaining_count), self.channel_count), np.float32)


@lru_cache(maxsize=256)  # training reopens a file for each excerpt
def _scan_triggered_file(path: Path, file_version: tuple[int, ...]) -> list[Segment]:
    decoder, layout = open_decoder(path)
    return recorder_gaps.find_audiomoth_segments(
        decoder.read_blocks, decoder.frame_count, layout.data_offset
    )


def read_audio(
    path: str | os.PathLike[str],
    rate_hz: int | None = None,
    start_s: float = 0.0,
    end_s: float | None = None,
) -> tuple[Samples, int]:
    """Read `path` from `start_s` to `end_s`, resampled to `rate_hz` if it is given.

    Returns float32 (samples, channels), with zeros in any gaps, and its sample rate in Hz.
    """
    recording = Recording(path)
    native_rate_hz, frame_count = recording.rate_hz, recording.frame_count
    start = round(start_s * native_rate_hz)
    stop = frame_count if end_s is None else min(frame_count, round(end_s * native_rate_hz))
    if not 0 <= start < stop:
        raise InputError(
            f"{path} lasts {recording.duration_s:.3f} s and has no audio from {start_s} s"
            + ("" if end_s is None else f" to {end_s} s")
        )
    segments = timeline.iter_segments_in_range(recording.segments, start, stop)
    gap_frame_count = stop - start - sum(segment.frame_count for segment in segments)
    if gap_frame_count * recording.channel_count > _MAX_FILLED_VALUE_COUNT:
        raise InputError(
            f"{path} has {gap_frame_count / native_rate_hz:.0f} s of gaps, too many to read at "
            "once; select a shorter interval"
        )
    blocks = recording._iter_filled_blocks(1 << 18, start, stop)
    chunks = list(resample_blocks(blocks, native_rate_hz, rate_hz, recording.channel_count))
    if not chunks:
        raise InputError(f"{path} contains no audio")
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks), rate_hz or native_rate_hz
