"""The output of `separate`: one WAV file for each track, and a table of them."""

import cmath
import glob
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import soundfile

from rtacoustic.batch.formats import Encoder, OutputFormat
from rtacoustic.batch.jobs import Job
from rtacoustic.errors import InputError
from rtacoustic.files.tables import TableWriter
from rtacoustic.messages.base import Message
from rtacoustic.messages.scene import Audio, Track

TABLE_NAME = "tracks.csv"

_COLUMNS = ("file", "id", "start_s", "end_s", "azimuth_deg", "label")
_MAX_WAV_SAMPLE_COUNT = 10**9  # float32 samples that fit a 32-bit size field


@dataclass
class _OpenTrack:
    sound_file: Any = None
    name: str = ""
    start_s: float = 0.0
    end_s: float = 0.0
    azimuth_sum: complex = 0j  # of unit phasors, for the circular mean
    label_counts: Counter[str] = field(default_factory=Counter)


class TrackFiles(OutputFormat):
    """Writes audio to `directory` as it arrives. Its encoders return no lines."""

    topics = ("track", "audio")

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._tracks: defaultdict[int, _OpenTrack] = defaultdict(_OpenTrack)
        self.track_count = 0

    def open_table(self, jobs: Sequence[Job]) -> Self:
        """Create the table, or raise InputError if the output of `jobs` could replace a file."""
        directory = self._directory
        if directory.exists() and not directory.is_dir():
            raise InputError(f"{directory} is a file; -o takes a directory")
        self._prefixes = _choose_prefixes([job.parts[0].paths[0] for job in jobs])
        for pattern in (TABLE_NAME, *(f"{glob.escape(p)}*.wav" for p in self._prefixes.values())):
            for path in directory.glob(pattern):
                raise InputError(f"{path} exists; choose another directory, or move it away")
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._stream = (directory / TABLE_NAME).open(
                "x", buffering=1, encoding="utf-8", errors="surrogateescape", newline=""
            )
        except OSError as error:
            raise InputError(f"cannot write to {directory}: {error.strerror}") from None
        self._table = TableWriter(self._stream, _COLUMNS)
        return self

    def close(self) -> None:
        """Close the table, after completing the tracks that an interruption left open."""
        with self._stream:
            for track_id in list(self._tracks):
                self._close_track(track_id)

    def create_encoder(self, job: Job) -> Encoder:
        return partial(self._write_messages, job)

    def _write_messages(self, job: Job, messages: list[Message] | None) -> bytes:
        for message in messages or ():
            if isinstance(message, Audio):
                try:
                    self._write_audio(job, message)
                except soundfile.LibsndfileError as error:
                    raise OSError(f"cannot write to {self._directory}: {error}") from None
            elif isinstance(message, Track) and message.heard:
                track = self._tracks[message.id]
                if message.azimuth_deg is not None:
                    track.azimuth_sum += cmath.rect(1, math.radians(message.azimuth_deg))
                if message.label is not None:
                    track.label_counts[message.label] += 1
        return b""

    def _write_audio(self, job: Job, audio: Audio) -> None:
        track = self._tracks[audio.track]
        if track.sound_file is None:
            track.name = f"{self._prefixes[job.parts[0].paths[0]]}{audio.track}.wav"
            track.start_s, path = audio.start_s, self._directory / track.name
            path.parent.mkdir(parents=True, exist_ok=True)
            is_long = (job.duration_s - audio.start_s) * audio.sample_rate > _MAX_WAV_SAMPLE_COUNT
            track.sound_file = soundfile.SoundFile(
                os.fsencode(path),
                "x",
                audio.sample_rate,
                1,
                "FLOAT",
                format="RF64" if is_long else "WAV",
            )
        track.sound_file.write(audio.values)
        track.end_s = audio.end_s
        if audio.ended:
            self._close_track(audio.track)

    def _close_track(self, track_id: int) -> None:
        track = self._tracks.pop(track_id)
        if track.sound_file is None:
            return
        track.sound_file.close()
        azimuth_deg = round(math.degrees(cmath.phase(track.azimuth_sum)) % 360, 1) % 360
        cells = (
            *(track.name, track_id, round(track.start_s, 9), round(track.end_s, 9)),
            azimuth_deg if track.azimuth_sum else None,
            max(track.label_counts, key=track.label_counts.__getitem__, default=None),
        )
        self._table.write_row(dict(zip(_COLUMNS, cells, strict=True)))
        self.track_count += 1


def _choose_prefixes(paths: Sequence[Path]) -> dict[Path, str]:
    """Return the start of each recording's output names, which mirror the input directories."""
    resolved_paths = {path: Path(os.path.normpath(path)) for path in paths}
    root = os.path.commonpath([path.parent for path in resolved_paths.values()])
    names = {path: resolved.relative_to(root) for path, resolved in resolved_paths.items()}
    stem_counts = Counter(name.with_suffix("") for name in names.values())
    return {
        path: f"{name if stem_counts[name.with_suffix('')] > 1 else name.with_suffix('')}_track"
        for path, name in names.items()
    }
