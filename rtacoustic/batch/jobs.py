"""Planning of jobs from input paths. Each job is one contiguous audio stream."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from rtacoustic.batch.series import chain_takes
from rtacoustic.batch.takes import Take, Track, align_tracks, group_tracks
from rtacoustic.config import Config
from rtacoustic.errors import InputError
from rtacoustic.files.audio import Recording, format_path
from rtacoustic.files.audio.blocks import IndexedBlock
from rtacoustic.files.audio.start_time import TimeOptions
from rtacoustic.pipeline.channels import select_channels

logger = logging.getLogger(__name__)


class Part(NamedTuple):
    """One recording: a multichannel file, or one file per channel."""

    name: str  # the path as given on the command line
    paths: tuple[Path, ...]  # absolute
    duration_s: float  # gaps included
    start: datetime | None  # UTC, or naive if the zone is unknown
    first_frames: tuple[int, ...] = (0,)  # of each path, which align them
    stored_duration_s: float = 0.0  # of the first path, as an audio editor shows it
    has_gaps: bool = False


class Job(NamedTuple):
    """A sequence of contiguous recordings. Its repr is hashed into the resumption key."""

    parts: list[Part]
    rate_hz: int  # of the files
    channels: int
    timeline_s: float  # total stored duration of all preceding jobs
    pipe_blocks: Iterator[IndexedBlock] | None = None  # the audio, if it is not in files

    @property
    def duration_s(self) -> float:
        return sum(part.duration_s for part in self.parts)

    @property
    def offsets_s(self) -> list[float]:
        """The start time of each part within the stream."""
        return [0.0, *accumulate(part.duration_s for part in self.parts[:-1])]

    @property
    def stream_id(self) -> str:
        """An ID that is stable across machines and runs, so that outputs are comparable."""
        return hashlib.sha256(self.parts[0].name.encode()).hexdigest()[:12]


def plan_jobs(
    files: Sequence[Path],
    config: Config,
    *,
    as_channels: bool,
    continuous: bool,
    time_options: TimeOptions,
    on_error: Callable[[str], None],
) -> list[Job]:
    """Plan jobs from the file headers. Unusable files are reported to `on_error` and skipped."""
    tracks = []
    for path in files if as_channels else dict.fromkeys(files):
        try:
            recording = Recording(path)
        except InputError as error:
            on_error(str(error))
            if as_channels:  # without this file, the others would be the wrong channels
                return []
            continue
        tracks.append(
            Track(format_path(path), recording, recording.resolve_start_time(time_options))
        )
    _log_time_notes(tracks)
    groups = group_tracks(tracks) if as_channels else [[track] for track in tracks]
    if as_channels and len(groups) > 1:
        logger.info("--as-channels: %d files are %d takes", len(tracks), len(groups))
    takes = []
    for group in groups:
        try:
            if as_channels and len(group) == 1 < len(tracks):
                raise InputError(f"{group[0].name}: no other file was recorded with it")
            takes.append(_make_take(group, config))
        except InputError as error:
            on_error(str(error))
    jobs, timeline_s = [], 0.0
    for chain in chain_takes(takes) if continuous else [[take] for take in takes]:
        parts = [_make_part(take) for take in chain]
        jobs.append(Job(parts, *_get_audio_format(chain[0]), timeline_s))
        timeline_s += sum(part.stored_duration_s for part in parts)
    return jobs


def require_time_zones(jobs: Sequence[Job], reason: str) -> None:
    """Raise InputError, citing `reason`, if a job has a start time without a zone."""
    if naive := [job for job in jobs if (start := job.parts[0].start) and start.tzinfo is None]:
        raise InputError(
            f"{describe_jobs(naive)}: the start time has no zone, and {reason}; give "
            "the recorder's offset, as in --timezone UTC or --timezone +02:00"
        )


def describe_jobs(jobs: Sequence[Job]) -> str:
    """Name the first of `jobs`, and count the rest."""
    return jobs[0].parts[0].name + (f" and {len(jobs) - 1} more file(s)" if jobs[1:] else "")


def _log_time_notes(tracks: Sequence[Track]) -> None:
    """Log each kind of note once, because a deployment's files usually share it."""
    messages_by_kind = defaultdict(list)
    for track in tracks:
        for kind, note in track.start.notes.items():
            messages_by_kind[kind].append(f"{track.name}: {note}")
    for first_message, *others in messages_by_kind.values():
        suffix = f" (likewise for {len(others)} more file(s))" if others else ""
        logger.warning("%s%s", first_message, suffix)


def _get_audio_format(take: Take) -> tuple[int, int]:
    """Return the sample rate in Hz and the channel count."""
    channel_count = sum(track.recording.channel_count for track in take.tracks)
    return take.tracks[0].recording.rate_hz, channel_count


def _make_take(tracks: Sequence[Track], config: Config) -> Take:
    take = align_tracks(tracks)
    try:
        select_channels(config, *_get_audio_format(take))
    except InputError as error:
        raise InputError(f"{tracks[0].name}: {error}") from None
    return take


def _make_part(take: Take) -> Part:
    name, recording, _ = take.tracks[0]
    return Part(
        name,
        tuple(track.recording.path.absolute() for track in take.tracks),
        take.frame_count / recording.rate_hz,
        take.start,
        take.first_frames,
        recording.stored_duration_s,
        any(track.recording.has_gaps for track in take.tracks),
    )
