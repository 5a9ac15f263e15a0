"""Reading and writing of uncompressed audio and FLAC, through libsndfile."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

from rtacoustic.errors import InputError
from rtacoustic.files.atomic import replace_atomically
from rtacoustic.files.audio import flac, riff
from rtacoustic.files.audio.blocks import Samples
from rtacoustic.files.audio.timeline import Segment

_RECOVERY_BLOCK_SIZE = 1024
# libsndfile corrects the data size of an AIFF or AU file, and reports that only in its log.
_DATA_SIZE_LOG_REGEX = r"(?:SSND|Data Size) *: (\d+) \(should be (\d+)\)"


class SndfileDecoder:
    """Decodes a file whose header gives its length. Each read reopens the file."""

    def __init__(self, path: Path, layout: riff.RiffLayout) -> None:
        self._path, self._layout = path, layout
        with self._open_sound_file() as (_, sound_file):
            self.rate_hz: int = sound_file.samplerate
            self.channel_count: int = sound_file.channels
            self.frame_count = riff.count_frames(sound_file, layout)
            self.comment: str = sound_file.comment
            self._is_pcm16: bool = sound_file.subtype == "PCM_16"
            self._is_flac: bool = sound_file.format == "FLAC"
            sizes = re.search(_DATA_SIZE_LOG_REGEX, sound_file.extra_info)
        self.segments = [Segment(0, 0, self.frame_count)]
        self.warnings: list[str] = []
        if layout.is_length_stale:
            self.warnings.append("was not closed properly; reading all the audio in it")
        elif layout.is_truncated or (sizes and int(sizes[1]) > int(sizes[2])):
            self.warnings.append(
                "is shorter than its header declares; reading the "
                f"{self.frame_count / self.rate_hz:.1f} s that it contains"
            )

    def read_blocks(self, block_size: int, start: int, stop: int) -> Iterator[Samples]:
        """Yield the stored frames from `start` to `stop`, in blocks of at most `block_size`."""
        with self._open_sound_file() as (file, sound_file), suppress(soundfile.LibsndfileError):
            if start:
                sound_file.seek(start)
            while start < stop and len(
                block := self._read_block(sound_file, min(block_size, stop - start))
            ):
                start += len(block)
                yield block
            if self._is_flac and start == self.frame_count and flac.has_further_stream(file):
                raise InputError(
                    f"{self._path} is several FLAC files concatenated, and only the first "
                    f"{start / self.rate_hz:.1f} s can be read; use the original files"
                )
            return
        if block_size <= _RECOVERY_BLOCK_SIZE:
            raise InputError(f"{self._path} is damaged after {start / self.rate_hz:.1f} s")
        yield from self.read_blocks(_RECOVERY_BLOCK_SIZE, start, stop)  # recover the valid part

    def _read_block(self, sound_file: Any, block_size: int) -> Samples:
        # numpy converts 16-bit samples several times as fast as libsndfile.
        block: Samples = sound_file.read(block_size, "int16" if self._is_pcm16 else "float32", True)
        return np.multiply(block, 1 / 32768, dtype=np.float32) if self._is_pcm16 else block

    @contextmanager
    def _open_sound_file(self) -> Iterator[tuple[BinaryIO, Any]]:
        try:
            with (
                self._path.open("rb", buffering=0) as file,
                riff.open_sound_file(file, self._layout) as sound_file,
            ):
                yield file, sound_file
        except OSError as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}") from None
        except soundfile.LibsndfileError as error:
            reason = error.error_string.rstrip(".")
            raise InputError(f"cannot read {self._path} as audio ({reason})") from None


def write_audio(
    path: Path, samples: NDArray[np.floating[Any]], rate_hz: int, subtype: str | None = None
) -> None:
    """Write atomically in the format of the suffix: by default 24-bit for FLAC, else float."""
    subtype = subtype or ("PCM_24" if path.suffix.lower() == ".flac" else "FLOAT")
    with replace_atomically(path) as temporary_path:
        try:
            soundfile.write(temporary_path, samples, rate_hz, subtype)
        except soundfile.LibsndfileError as error:
            raise OSError(f"cannot write {path}: {error.error_string}") from None
