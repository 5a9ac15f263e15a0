"""The choice of a decoder for a file, by its content."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from rtacoustic.errors import InputError
from rtacoustic.files.audio import flac, riff
from rtacoustic.files.audio.blocks import Samples
from rtacoustic.files.audio.sndfile import SndfileDecoder
from rtacoustic.files.audio.timeline import Segment
lazy from rtacoustic.files.audio.ffmpeg import FfmpegDecoder

# libsndfile opens Ogg and MPEG audio, but may stop early without an error.
_FFMPEG_SIGNATURES = (b"OggS", b"ID3", b"\xff")
_MPEG_FORMAT_TAGS = (0x50, 0x55)
_UNCOMPRESSED_FORMAT_TAGS = (1, 3)


class Decoder(Protocol):
    """Random access to the frames that a file stores."""

    rate_hz: int
    channel_count: int
    frame_count: int
    comment: str
    segments: list[Segment]
    warnings: list[str]  # each continues a sentence that starts with the file's path

    def read_blocks(self, block_size: int, start: int, stop: int) -> Iterator[Samples]:
        """Yield the stored frames from `start` to `stop`, in blocks of at most `block_size`."""


def open_decoder(path: Path) -> tuple[Decoder, riff.RiffLayout]:
    """Return a decoder for `path`, and its RIFF layout, which is empty for other containers."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a directory or a pipe; specify an audio file")
    try:
        with path.open("rb", buffering=0) as file:
            signature = file.read(4)
            layout, flac_layout = riff.read_layout(file), flac.read_layout(file)
        if flac_layout:
            return _open_flac_decoder(path, flac_layout, layout), riff.RiffLayout(
                flac_layout.chunks
            )
        if (
            not signature.startswith(_FFMPEG_SIGNATURES)
            and layout.format_tag not in _MPEG_FORMAT_TAGS
        ):
            try:
                return SndfileDecoder(path, layout), layout
            except InputError:
                if layout.format_tag in _UNCOMPRESSED_FORMAT_TAGS or not signature:
                    raise
        return _index_file(path, get_file_version(path)), layout
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def get_file_version(path: Path) -> tuple[int, ...]:
    """Return a cache key that changes whenever the file at `path` does."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=256)  # training reopens a file for each excerpt
def _index_file(path: Path, file_version: tuple[int, ...]) -> FfmpegDecoder:
    return FfmpegDecoder(path)


def _open_flac_decoder(
    path: Path, flac_layout: flac.FlacLayout, layout: riff.RiffLayout
) -> Decoder:
    if flac_layout.is_length_confirmed:
        return SndfileDecoder(path, layout)
    decoder = _index_file(path, get_file_version(path))
    declared_count, actual_count = flac_layout.declared_frame_count, decoder.segments[-1].end_frame
    if declared_count > actual_count and decoder.is_end_damaged:
        return SndfileDecoder(path, layout)  # the header is right, and the file is truncated
    warning = (
        f"declares {declared_count / decoder.rate_hz:.1f} s in its header; reading the "
        f"{actual_count / decoder.rate_hz:.1f} s that it contains"
    )
    if declared_count not in (0, actual_count) and warning not in decoder.warnings:
        decoder.warnings.append(warning)
    return decoder
