"""Detection of files that end before their audio does, as after an interrupted copy."""

import os
import re
from pathlib import Path
from typing import Any

from rtacoustic.files.audio.packets import DEMUXERS_WITHOUT_TIMESTAMPS

_DURATION_TOLERANCE_S = 0.25  # headers may count an encoder's delay and padding
_MAX_MPEG_FRAME_BYTES, _MAX_OGG_PAGE_BYTES = 2881, 65307
_OGG_HEADER_BYTES, _OGG_END_OF_STREAM_FLAG = 27, 4


def is_truncated(path: Path, container: Any, first_packet: Any, duration_s: float) -> bool:
    """Return True if the PyAV `container`, which decodes to `duration_s`, is incomplete."""
    name, stream = container.format.name, container.streams.audio[0]
    if name == "ogg":
        return not _has_final_ogg_page(path)
    # Without a header, FFmpeg estimates the duration from the bit rate.
    if name in DEMUXERS_WITHOUT_TIMESTAMPS and not _has_mpeg_header(path, first_packet.pos or 0):
        return False
    if stream.duration:
        declared_s = float(stream.duration * stream.time_base)
    elif container.duration and len(container.streams) == 1:
        declared_s = container.duration / 1e6 - max(container.start_time or 0, 0) / 1e6
    else:
        return False
    return bool(declared_s > duration_s + _DURATION_TOLERANCE_S)


def _has_mpeg_header(path: Path, audio_offset: int) -> bool:
    """Return True if the frame before byte `audio_offset` declares the number of frames."""
    with path.open("rb") as file:
        start = file.seek(max(audio_offset - _MAX_MPEG_FRAME_BYTES, 0))
        return bool(re.search(rb"(?:Xing|Info)\0\0\0|VBRI", file.read(audio_offset - start)))


def _has_final_ogg_page(path: Path) -> bool:
    """Return True if the last page is complete and has the end-of-stream flag (RFC 3533)."""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _MAX_OGG_PAGE_BYTES, 0))
        tail = file.read()
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < _OGG_HEADER_BYTES or not page[5] & _OGG_END_OF_STREAM_FLAG:
        return False
    body_offset = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
    return len(page) >= body_offset + sum(page[_OGG_HEADER_BYTES:body_offset])
