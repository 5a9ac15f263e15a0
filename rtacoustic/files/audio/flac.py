"""FLAC structure that libsndfile does not check or expose (RFC 9639)."""

import os
from typing import BinaryIO, NamedTuple

_STREAM_SIGNATURES = (b"fLaC\x00\x00\x00\x22", b"fLaC\x80\x00\x00\x22")
_APPLICATION_BLOCK_TYPE = 2
_MAX_BLOCK_COUNT = 256
_READ_AHEAD_BYTES = 1 << 17  # more than libFLAC buffers


class FlacLayout(NamedTuple):
    """The declared length, and the WAV chunks that `flac --keep-foreign-metadata` preserved."""

    declared_frame_count: int  # 0 if the encoder did not finish
    is_length_confirmed: bool  # the file's last frame ends at `declared_frame_count`
    chunks: dict[bytes, bytes]


def read_layout(file: BinaryIO) -> FlacLayout | None:
    """Parse the metadata blocks and the last frame header; return None if `file` is not FLAC."""
    file.seek(0)
    header = file.read(42)
    if len(header) < 42 or not header.startswith(_STREAM_SIGNATURES):
        return None
    block_frames = int.from_bytes(header[10:12])
    declared_count = int.from_bytes(header[21:26]) & (1 << 36) - 1
    chunks, position, is_last = {}, 42, header[4] & 0x80
    for _ in range(_MAX_BLOCK_COUNT):
        file.seek(position)
        if is_last or len(block_header := file.read(16)) < 16:
            break
        is_last, size = block_header[0] & 0x80, int.from_bytes(block_header[1:4])
        if block_header[0] & 0x7F == _APPLICATION_BLOCK_TYPE and block_header[4:8] == b"riff":
            chunks[block_header[8:12]] = file.read(max(size - 12, 0))
        position += 4 + size
    # No frame is larger than its samples at 32 bits, plus headers.
    max_frame_bytes = int.from_bytes(header[15:18]) or 4 * block_frames * (
        (header[20] >> 1 & 7) + 1
    )
    file.seek(max(position, os.fstat(file.fileno()).st_size - max_frame_bytes - 1024))
    end_frame = _find_last_frame_end(file.read(), block_frames)
    return FlacLayout(declared_count, end_frame == declared_count, chunks)


def has_further_stream(file: BinaryIO) -> bool:
    """Return True if another FLAC stream starts at the position that the decoder has reached."""
    file.seek(max(file.tell() - _READ_AHEAD_BYTES, 1))
    content = file.read(2 * _READ_AHEAD_BYTES)
    return any(signature in content for signature in _STREAM_SIGNATURES)


def _find_last_frame_end(tail: bytes, block_frames: int) -> int | None:
    """Return the sample count at the end of the last frame whose header is in `tail`."""
    position = len(tail)
    while (position := tail.rfind(b"\xff", 0, position)) >= 0:
        header = tail[position : position + 16]
        if header[1:2] in (b"\xf8", b"\xf9") and (
            end_frame := _parse_frame_end(header.ljust(16, b"\0"), block_frames)
        ):
            return end_frame
    return None


def _parse_frame_end(header: bytes, block_frames: int) -> int | None:
    """Return the sample count at the end of a frame, or None if `header` fails its CRC."""
    size_code, rate_code = divmod(header[2], 16)
    prefix_length = 8 - (header[4] ^ 0xFF).bit_length()  # the number is coded as in UTF-8
    number, position = header[4] & 0x7F >> prefix_length, 4 + max(prefix_length, 1)
    for byte in header[5:position]:
        number = number << 6 | byte & 0x3F
    if size_code in (6, 7):
        frame_count = int.from_bytes(header[position : position + size_code - 5]) + 1
        position += size_code - 5
    else:
        frame_count = 192 if size_code == 1 else (144 if size_code < 6 else 1) << size_code
    crc = 0
    for byte in header[: position + {12: 1, 13: 2, 14: 2}.get(rate_code, 0) + 1]:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    is_variable_size = header[1] & 1
    return None if crc else number * (1 if is_variable_size else block_frames) + frame_count
