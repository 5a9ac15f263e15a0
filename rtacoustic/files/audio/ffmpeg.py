"""Decoding of compressed audio and video containers, through PyAV (FFmpeg).

Their headers give wrong lengths or none, and seeking by timestamp is approximate. One decoding pass
therefore counts the frames and records packets from which decoding can resume at a known frame.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from rtacoustic.errors import InputError
from rtacoustic.files.audio.blocks import Samples
from rtacoustic.files.audio.packets import (
    DEMUXERS,
    PacketDecoder,
    convert_samples,
    decode_packet,
    view_samples,
)
from rtacoustic.files.audio.timeline import Segment
from rtacoustic.files.audio.truncation import is_truncated

_SEEK_INTERVAL_S = 2.0  # also the pre-roll, in which the decoder's state converges


class _SeekPoint(NamedTuple):
    stored_frame: int  # the first that the packet decodes to
    byte_offset: int  # of the packet, which is the first at this offset
    pts: int


class FfmpegDecoder:
    """Decodes the first audio stream of a file. Each read reopens the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rate_hz = self.channel_count = self.frame_count = 0
        self.segments: list[Segment] = []
        self.warnings: list[str] = []
        # One array for each field of `_SeekPoint`: the indices of a whole archive stay in memory.
        self._seek_columns = [array("q") for _ in _SeekPoint._fields]
        with self._open_container() as container:
            if (stream_count := len(container.streams.audio)) > 1:
                self.warnings.append(f"has {stream_count} audio streams; reading only the first")
            decoder = PacketDecoder(container)
            self._build_index(container, decoder)
        self.comment = decoder.tags.get("comment", "")
        self.is_end_damaged = decoder.is_end_damaged
        self._end_error, self._channel_order = decoder.end_error, decoder.channel_order
        if not self.frame_count:
            raise InputError(f"cannot read {path} as audio (no packet can be decoded)")

    def read_blocks(self, block_size: int, start: int, stop: int) -> Iterator[Samples]:
        """Yield the stored frames from `start` to `stop`, in blocks of at most `block_size`."""
        arrays: list[Any] = []
        end_frame = start
        for first_frame, frame in self._decode_from(start):
            if first_frame + frame.samples <= start:
                continue
            arrays.append(view_samples(frame)[end_frame - first_frame : stop - first_frame])
            end_frame += len(arrays[-1])
            while start < end_frame and (end_frame - start >= block_size or end_frame == stop):
                samples = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
                arrays, start = [samples[block_size:]], min(start + block_size, end_frame)
                yield convert_samples(samples[:block_size], self._channel_order)
            if start == stop:
                break
        if start < stop:
            raise InputError(f"{self._path} is damaged after {start / self.rate_hz:.1f} s")
        if self._end_error and stop == self.frame_count:
            raise InputError(f"{self._path} {self._end_error}")

    def _build_index(self, container: Any, decoder: PacketDecoder) -> None:
        """Decode every packet, to set the format, the length, the segments and the seek points."""
        previous_offset, first_packet, last_packet = -1, None, None
        for packet, frames, gap_frame_count in decoder.iter_packets():
            if frames:
                first_packet, last_packet = packet if first_packet is None else first_packet, packet
                self.rate_hz, self.channel_count = decoder.rate_hz, decoder.channel_count
                if packet.pos != previous_offset:
                    self._add_seek_point(packet)
                self._append_frames(sum(frame.samples for frame in frames), gap_frame_count)
            previous_offset = packet.pos
        if decoder.has_timestamp_reset:
            for column in self._seek_columns:
                column.clear()
        if decoder.damage_count:
            self.warnings.append(
                f"has {decoder.damage_count} damaged or missing part(s), the first at "
                f"{decoder.first_damage_s:.1f} s; each is treated as a gap"
            )
        # `decoders` compares a FLAC file with its header.
        if last_packet is not None and not decoder.end_error and container.format.name != "flac":
            duration_s = self.segments[-1].end_frame / self.rate_hz
            if (
                decoder.is_end_damaged
                or last_packet.is_corrupt
                or is_truncated(self._path, container, first_packet, duration_s)
            ):
                self.warnings.append(
                    f"is truncated or unfinished; reading the {duration_s:.1f} s that it contains"
                )

    def _add_seek_point(self, packet: Any) -> None:
        previous_frame = self._seek_columns[0][-1] if self._seek_columns[0] else 0
        is_due = self.frame_count - previous_frame >= _SEEK_INTERVAL_S * self.rate_hz
        if is_due and packet.pos is not None and packet.pts is not None and packet.is_keyframe:
            point = _SeekPoint(self.frame_count, packet.pos, packet.pts)
            for column, value in zip(self._seek_columns, point, strict=True):
                column.append(value)

    def _append_frames(self, frame_count: int, gap_frame_count: int) -> None:
        if gap_frame_count or not self.segments:
            end_frame = self.segments[-1].end_frame if self.segments else 0
            self.segments.append(Segment(end_frame + gap_frame_count, self.frame_count, 0))
        first_frame, first_stored_frame, previous_count = self.segments[-1]
        self.segments[-1] = Segment(first_frame, first_stored_frame, previous_count + frame_count)
        self.frame_count += frame_count

    def _decode_from(self, start: int) -> Iterator[tuple[int, Any]]:
        """Yield (first stored frame, PyAV frame), beginning at or before stored frame `start`."""
        index = bisect_right(self._seek_columns[0], start) - 1
        if index >= 2:
            seek_point, preroll_point, first_point = map(
                _SeekPoint,
                *(column[index - 2 : index + 1] for column in self._seek_columns),
                strict=True,
            )
            # If the approximate seek overshoots, demultiplex from the start without decoding.
            for pts in (seek_point.pts, None):
                with self._open_container() as container:
                    if packets := _seek_packets(container, pts, preroll_point, first_point):
                        yield from _index_frames(packets, first_point.stored_frame)
                        return
        with self._open_container() as container:
            yield from _index_frames(container.demux(audio=0), 0)

    @contextmanager
    def _open_container(self) -> Iterator[Any]:
        try:
            with (
                self._path.open("rb") as file,
                av.open(file, "r", container_options={"format_whitelist": DEMUXERS}) as container,
            ):
                if not container.streams.audio:
                    raise InputError(f"{self._path} contains no audio")
                if container.streams.audio[0].codec_context is None:
                    raise InputError(f"cannot read {self._path} as audio (unsupported codec)")
                yield container
        except av.FFmpegError:
            raise InputError(
                f"cannot read {self._path} as audio (unrecognised format or damaged header)"
            ) from None
        except OSError as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}") from None


def _seek_packets(
    container: Any, pts: int | None, preroll_point: _SeekPoint, first_point: _SeekPoint
) -> Iterator[Any] | None:
    """Return the packets from `first_point`, having decoded those from `preroll_point`.

    Returns None if seeking to `pts` does not arrive before `preroll_point`.
    """
    with suppress(av.FFmpegError):
        if pts is not None:
            container.seek(pts, stream=container.streams.audio[0])
        packets = container.demux(audio=0)
        is_before_preroll, byte_offset = False, -1
        for packet in packets:
            byte_offset = byte_offset if packet.pos is None else packet.pos
            if byte_offset < preroll_point.byte_offset:
                is_before_preroll = True
            elif not is_before_preroll or byte_offset > first_point.byte_offset:
                break
            elif byte_offset == first_point.byte_offset:
                return chain([packet], packets)
            else:
                decode_packet(packet)
    return None


def _index_frames(packets: Iterator[Any], first_frame: int) -> Iterator[tuple[int, Any]]:
    for packet in packets:
        for frame in decode_packet(packet) or ():
            yield first_frame, frame
            first_frame += frame.samples
