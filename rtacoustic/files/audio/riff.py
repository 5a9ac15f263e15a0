"""WAV, RF64 and W64 metadata that libsndfile does not expose.

This covers recorders' metadata chunks, truncation, and audio beyond the declared length, which a
recorder leaves if it loses power before updating the header.
"""

import io
import os
import struct
from typing import Any, BinaryIO, NamedTuple

import soundfile

_MAX_CHUNK_COUNT = 256
_RETAINED_CHUNK_IDS = (b"bext", b"ds64", b"fmt ", b"guan", b"harp")
_MAX_CHUNK_BYTES = 1 << 22
_FORMAT_EXTENSIBLE = 0xFFFE
_SUBTYPES = {
    **{(1, 8): "PCM_U8", (1, 16): "PCM_16", (1, 24): "PCM_24", (1, 32): "PCM_32"},
    **{(3, 32): "FLOAT", (3, 64): "DOUBLE"},
}


class RiffLayout(NamedTuple):
    """Raw header chunks, and the byte offset and integrity of the data chunk."""

    chunks: dict[bytes, bytes]
    data_offset: int = 0
    data_bytes: int = 0  # as far as the file contains them
    is_length_stale: bool = False  # the header declares less than the file contains
    is_truncated: bool = False  # the header declares more than the file contains
    is_w64: bool = False

    @property
    def format_tag(self) -> int:
        """The codec: 1 for PCM, 3 for float, or 0 if there is no `fmt ` chunk."""
        fmt = self.chunks.get(b"fmt ", b"")
        return int.from_bytes(fmt[24:26] if self.is_extensible else fmt[:2], "little")

    @property
    def is_extensible(self) -> bool:
        return int.from_bytes(self.chunks.get(b"fmt ", b"")[:2], "little") == _FORMAT_EXTENSIBLE


def read_layout(file: BinaryIO) -> RiffLayout:
    """Parse the chunk list; return an empty layout if `file` is not a RIFF audio file."""
    file.seek(0)
    file_header, file_size = file.read(24), os.fstat(file.fileno()).st_size
    is_w64 = file_header[:4] == b"riff"  # 16-byte IDs that start with the RIFF ID; 64-bit sizes
    if not is_w64 and (file_header[:4] not in (b"RIFF", b"RF64") or file_header[8:12] != b"WAVE"):
        return RiffLayout({})
    chunk_header = struct.Struct("<4s12xQ" if is_w64 else "<4sI")
    position, alignment = (40, 8) if is_w64 else (12, 2)
    chunks: dict[bytes, bytes] = {}
    data_offset, data_bytes, is_length_stale, is_truncated = 0, 0, False, False
    for _ in range(_MAX_CHUNK_COUNT):
        if position + chunk_header.size > file_size:
            break
        file.seek(position)
        chunk_id, chunk_size = chunk_header.unpack(file.read(chunk_header.size))
        chunk_start = position + chunk_header.size
        chunk_size = max(chunk_size - chunk_header.size, 0) if is_w64 else chunk_size
        if chunk_id == b"data" and not data_offset:
            if file_header[:4] == b"RF64":
                chunk_size = int.from_bytes(chunks.get(b"ds64", b"")[8:16], "little")
            data_offset, is_truncated = chunk_start, chunk_start + chunk_size > file_size
            data_bytes = min(chunk_size, file_size - chunk_start)
            # Some recorders update the header periodically, so the size may be stale, not 0.
            is_stale = (
                chunk_size == 0
                or _get_declared_size(file_header, chunks) <= chunk_start + chunk_size + alignment
            )
            if is_stale and _is_audio(
                file, chunk_start + chunk_size + -chunk_size % alignment, file_size, chunk_header
            ):
                data_bytes, is_length_stale = file_size - chunk_start, True
                break
        elif chunk_id in _RETAINED_CHUNK_IDS:
            chunks[chunk_id] = file.read(min(chunk_size, _MAX_CHUNK_BYTES))
        position = chunk_start + chunk_size + -chunk_size % alignment
    return RiffLayout(chunks, data_offset, data_bytes, is_length_stale, is_truncated, is_w64)


def _get_declared_size(file_header: bytes, chunks: dict[bytes, bytes]) -> int:
    """Return the file size in bytes that the header declares."""
    if file_header[:4] == b"riff":
        return int.from_bytes(file_header[16:24], "little")
    size_field = chunks.get(b"ds64", b"")[:8] if file_header[:4] == b"RF64" else file_header[4:8]
    return int.from_bytes(size_field, "little") + 8


def _is_audio(file: BinaryIO, position: int, file_size: int, chunk_header: struct.Struct) -> bool:
    """Return True if the bytes at `position` are more audio, not a chunk or an ID3 tag."""
    if file_size - position < 256:
        return False
    file.seek(position)
    chunk_id, chunk_size = chunk_header.unpack(file.read(chunk_header.size))
    is_chunk = (
        chunk_id.replace(b" ", b"").replace(b"_", b"").isalnum()
        and chunk_size <= file_size - position
    )
    return not is_chunk and not chunk_id.startswith(b"ID3")


def open_sound_file(file: BinaryIO, layout: RiffLayout) -> Any:
    """Return a SoundFile for all audio in `file`, including any beyond the declared length."""
    fmt = layout.chunks.get(b"fmt ", b"")
    # libsndfile ignores the subformat of an extensible W64 file, and reads floats as integers.
    is_header_misread = layout.is_w64 and layout.is_extensible and layout.data_offset
    if (layout.is_length_stale or is_header_misread) and len(fmt) >= 16:
        channel_count, rate_hz, bit_depth = struct.unpack_from("<2xHI6xH", fmt)
        if (layout.format_tag, bit_depth) in _SUBTYPES and 0 < rate_hz < 2**31:
            data_view = _OffsetFile(file, layout.data_offset)
            subtype = _SUBTYPES[layout.format_tag, bit_depth]
            return soundfile.SoundFile(
                data_view, "r", rate_hz, channel_count, subtype, "LITTLE", "RAW"
            )
    # libsndfile closes the descriptor of a file that it rejects, even with closefd=False.
    return soundfile.SoundFile(os.dup(file.fileno()))


def count_frames(sound_file: Any, layout: RiffLayout) -> int:
    """Return the frame count of a result of `open_sound_file`, without any trailing chunks."""
    if sound_file.format != "RAW":
        return int(sound_file.frames)
    sample_bytes = int.from_bytes(layout.chunks[b"fmt "][14:16], "little") // 8
    return int(layout.data_bytes // (sample_bytes * sound_file.channels))


class _OffsetFile:
    """A read-only view of `file` that starts at byte `offset`."""

    def __init__(self, file: BinaryIO, offset: int) -> None:
        self._file, self._offset, self.read = file, offset, file.read
        file.seek(offset)

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        base_offset = self._offset if whence == io.SEEK_SET else 0
        return self._file.seek(position + base_offset, whence) - self._offset

    def tell(self) -> int:
        return self._file.tell() - self._offset
