"""Sequential decoding of standard input or a FIFO, as its audio arrives."""

import logging
import os
import re
import select
import struct
import warnings
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import av
import numpy as np

from rtacoustic.errors import InputError
from rtacoustic.files.audio.blocks import IndexedBlock
from rtacoustic.files.audio.discovery import format_path
from rtacoustic.files.audio.packets import DEMUXERS, PacketDecoder, convert_samples, view_samples

logger = logging.getLogger(__name__)

_MIN_BLOCK_S = 0.1
_READ_BYTES = 1 << 16
_STOP_POLL_INTERVAL_S = 0.2
_WAV_SIGNATURE = re.compile(rb"(RIFF|RF64)....WAVE", re.DOTALL)
_TRAILER_SIGNATURE = re.compile(rb"LIST|id3 |ID3[ \x02-\x04]|guan|iXML|bext|cue ")


class PipeReader:
    """Reads `path` once. Construction blocks until the first audio arrives.

    The input ends early once `is_stopped` returns True.
    """

    def __init__(self, path: Path, is_stopped: Callable[[], bool]) -> None:
        self.name = "standard input" if path == Path("-") else format_path(path)
        self._path, self._is_stopped = path, is_stopped
        self.rate_hz = self.channel_count = 0
        blocks = self._decode_blocks()
        if (first_block := next(blocks, None)) is None:
            raise InputError(f"{self.name} contains no audio")
        self.blocks: Iterator[IndexedBlock] = chain([first_block], blocks)

    def _decode_blocks(self) -> Iterator[IndexedBlock]:
        # `ignore_length` applies only to WAV.
        warnings.filterwarnings("ignore", category=av.error.UnusedOptionWarning, module=__name__)
        options = {
            "format_whitelist": DEMUXERS,
            "ignore_length": "1",
            "analyzeduration": "500000",  # microseconds
            "max_probe_packets": "1",
        }
        try:
            # A blocking open of a FIFO could not be stopped; `select` waits for its writer instead.
            descriptor = (
                os.dup(0)
                if self._path == Path("-")
                else os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            )
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from None
        try:
            if os.isatty(descriptor):
                raise InputError(f"{self.name} is a terminal; pipe audio into it")
            source = _ByteSource(descriptor, self._is_stopped)
            with av.open(source, "r", container_options=options) as container:
                if container.streams.audio and container.streams.audio[0].codec_context:
                    yield from self._join_frames(PacketDecoder(container))
            if source.problem:
                raise InputError(f"{self.name} {source.problem}")
        except av.FFmpegError:
            raise InputError(
                f"cannot read {self.name} as audio; send a format with a header that needs no "
                "seeking, such as WAV (arecord -t wav), FLAC, Ogg or MP3"
            ) from None
        finally:
            os.close(descriptor)

    def _join_frames(self, decoder: PacketDecoder) -> Iterator[IndexedBlock]:
        """Yield the decoded frames in blocks of at least `_MIN_BLOCK_S`, except before a gap."""
        arrays: list[np.ndarray] = []
        start_frame = end_frame = 0

        def flush_block() -> Iterator[IndexedBlock]:
            nonlocal start_frame
            if arrays:
                samples = convert_samples(np.concatenate(arrays), decoder.channel_order)
                yield IndexedBlock(start_frame, samples)
            arrays.clear()
            start_frame = end_frame

        for _, frames, gap_frame_count in decoder.iter_packets():
            self.rate_hz, self.channel_count = decoder.rate_hz, decoder.channel_count
            if gap_frame_count:
                logger.warning(
                    "%s is damaged at %.1f s; treating %.2f s as a gap",
                    *(self.name, end_frame / self.rate_hz, gap_frame_count / self.rate_hz),
                )
                end_frame += gap_frame_count
                yield from flush_block()
            arrays += map(view_samples, frames)
            end_frame += sum(frame.samples for frame in frames)
            if end_frame - start_frame >= _MIN_BLOCK_S * self.rate_hz:
                yield from flush_block()
        yield from flush_block()
        if decoder.end_error:
            raise InputError(f"{self.name} {decoder.end_error}")


class _ByteSource:
    """A non-seekable file whose reads return whatever has arrived.

    A WAV header in a pipe is written before the length is known, so the audio continues past the
    declared length, unless metadata or another WAV header (arecord's, every 2 GiB) is there.
    """

    def __init__(self, descriptor: int, is_stopped: Callable[[], bool]) -> None:
        self._descriptor, self._is_stopped = descriptor, is_stopped
        self.problem: str | None = None  # why the input was cut short
        self._input, self._output = b"", b""
        self._chunks = self._iter_chunks()

    def read(self, size: int) -> bytes:
        self._output = self._output or next(self._chunks, b"")
        chunk, self._output = self._output[:size], self._output[size:]
        return chunk

    def _peek_bytes(self, size: int) -> bytes:
        """Return the next `size` bytes without consuming them; fewer at the end of the input."""
        while len(self._input) < size and not self._is_stopped():
            if select.select([self._descriptor], [], [], _STOP_POLL_INTERVAL_S)[0]:
                if not (chunk := os.read(self._descriptor, _READ_BYTES)):
                    break
                self._input += chunk
        return self._input[:size]

    def _take_bytes(self, size: int) -> Iterator[bytes]:
        while size > 0 and self._peek_bytes(1):
            chunk, self._input = self._input[:size], self._input[size:]
            size -= len(chunk)
            yield chunk

    def _iter_chunks(self) -> Iterator[bytes]:
        """Yield the input, without WAV trailers and without any WAV header but the first."""
        first_format = None
        while _WAV_SIGNATURE.match(self._peek_bytes(12)):
            fields: dict[bytes, bytes] = {}
            header_bytes = 0
            for chunk in self._take_wav_header(fields):
                header_bytes += len(chunk)
                if first_format is None:
                    yield chunk
            if first_format not in (None, fields.get(b"fmt ")):
                self.problem = "continues with a WAV of another format; analyze that separately"
                return
            first_format = fields.get(b"fmt ", b"")
            sizes = fields.get(b"ds64", b"")
            riff_bytes = int.from_bytes(sizes[:8] or fields[b"RIFF"], "little") + 8
            data_bytes = int.from_bytes(sizes[8:16] or fields.get(b"data", b""), "little")
            yield from self._take_bytes(data_bytes)
            trailer_bytes, padding_bytes = riff_bytes - header_bytes - data_bytes, data_bytes % 2
            following = self._peek_bytes(padding_bytes + 8)[padding_bytes:]
            is_declared_trailer = (
                re.match(rb"[\w ]{4}", following)
                and int.from_bytes(following[4:], "little") + 8 <= trailer_bytes < 2**24
            )
            is_padded_end = trailer_bytes == padding_bytes and following[:4] in (b"", b"RIFF")
            if is_declared_trailer or is_padded_end:
                for _ in self._take_bytes(trailer_bytes):
                    pass
            if _TRAILER_SIGNATURE.match(self._peek_bytes(5).lstrip(b"\0")):  # appended by an editor
                for _ in self._take_bytes(2**63):
                    pass
        yield from self._take_bytes(2**63)

    def _take_wav_header(self, fields: dict[bytes, bytes]) -> Iterator[bytes]:
        """Yield the bytes up to the samples, and store the sizes and the format in `fields`."""
        fields[b"RIFF"] = self._peek_bytes(8)[4:]
        yield from self._take_bytes(12)
        while len(chunk_header := self._peek_bytes(8)) == 8:
            chunk_id, size = struct.unpack("<4sI", chunk_header)
            yield from self._take_bytes(8)
            if chunk_id == b"data":
                fields[chunk_id] = chunk_header[4:]
                return
            if chunk_id in (b"fmt ", b"ds64"):
                fields[chunk_id] = self._peek_bytes(min(size, 64))
            yield from self._take_bytes(size + size % 2)
