"""Grouping and alignment of the files that are the channels of one take, for `--as-channels`."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from rtacoustic.errors import InputError
from rtacoustic.files.audio import Recording
from rtacoustic.files.audio.metadata_time import BWF_SOURCE, get_timecode
from rtacoustic.files.audio.multi_file import count_common_frames
from rtacoustic.files.audio.start_time import StartTime

# A track number with its label: Tr2, ch_03, mic1, or TASCAM's S12.
TRACK_REGEX = r"(?i:(?<![a-z])(?:tr|trk|track|ch|chan|channel|mic|input)[-_ ]?\d+)|(?<=\d)S\d+"
_TIMECODE_TOLERANCE_S = 3.0  # between an offset by timecodes and one by start times

logger = logging.getLogger(__name__)


class Track(NamedTuple):
    """One file of a take."""

    name: str  # the path as given on the command line
    recording: Recording
    start: StartTime


class Take(NamedTuple):
    """Files that were recorded together, and the interval that all of them cover."""

    tracks: Sequence[Track]
    first_frames: tuple[int, ...]  # of that interval, in each file
    frame_count: int
    start: datetime | None


def require_comparable_times(tracks: Sequence[Track], option: str) -> None:
    """Raise InputError if only some of the `tracks` have a time zone."""
    names = {bool(time.tzinfo): track.name for track in tracks if (time := track.start.time)}
    if len(names) > 1:
        raise InputError(
            f"{option} cannot compare the time of {names[True]}, which has a zone, with that of "
            f"{names[False]}, which has none; give --timezone with the recorder's offset, "
            "such as +02:00"
        )


def group_tracks(tracks: Sequence[Track]) -> list[list[Track]]:
    """Partition `tracks` into takes, by time if all have one and else by name. Order is kept."""
    starts = {index: time for index, track in enumerate(tracks) if (time := track.start.time)}
    if len(starts) < len(tracks):
        return _group_by_name(tracks)
    require_comparable_times(tracks, "--as-channels")
    groups: list[list[int]] = []
    common_end_s = min_duration_s = 0.0  # of the last group
    for index in sorted(starts, key=starts.__getitem__):
        start_s = (starts[index] - starts[0]).total_seconds()
        duration_s = tracks[index].recording.duration_s
        # Consecutive takes may seem to overlap slightly, as their times are rounded.
        if groups and common_end_s - start_s > min(min_duration_s, duration_s) / 2:
            groups[-1].append(index)
            common_end_s = min(common_end_s, start_s + duration_s)
            min_duration_s = min(min_duration_s, duration_s)
        else:
            groups.append([index])
            common_end_s, min_duration_s = start_s + duration_s, duration_s
    return [[tracks[index] for index in sorted(group)] for group in groups]


def _group_by_name(tracks: Sequence[Track]) -> list[list[Track]]:
    """Group names that differ only in the track, if some track occurs in several groups."""
    for regex in (TRACK_REGEX, r"\d+(?=[^\d/]*$)", r"(?i)(?<![a-z])(?:l|r|left|right)$", r"[^/]+$"):
        groups: dict[str, list[Track]] = defaultdict(list)
        track_ids = set()
        for track in tracks:
            name = str(track.recording.path.with_suffix(""))
            if not (matches := list(re.finditer(regex, name))):
                break
            groups[name[: matches[-1].start()] + name[matches[-1].end() :]].append(track)
            track_ids.add(matches[-1][0])
        else:
            if len(groups) == 1 and len(track_ids) == len(tracks):
                break
            if len(groups) < len(tracks) and len(track_ids) < len(tracks):
                return list(groups.values())
    return [list(tracks)]


def align_tracks(tracks: Sequence[Track]) -> Take:
    """Return the interval that the files of one take have in common."""
    recordings = [track.recording for track in tracks]
    first, rate_hz = tracks[0], recordings[0].rate_hz
    starts = [time for track in tracks if (time := track.start.time)]
    is_timed = len(starts) == len(tracks)
    for name, recording, _ in tracks[1:]:
        if recording.rate_hz != rate_hz or (
            not is_timed and recording.frame_count != first.recording.frame_count
        ):
            raise InputError(
                f"{name} ({recording.frame_count} samples at {recording.rate_hz} Hz) and "
                f"{first.name} ({first.recording.frame_count} at {rate_hz} Hz) "
                "are not channels of one recording"
                + ("" if is_timed else ", or lack the start times that would align them")
            )
    offsets = _compute_start_offsets(tracks, starts) if is_timed else [0] * len(tracks)
    first_frames = tuple(max(offsets) - offset for offset in offsets)
    frame_count = count_common_frames(recordings, first_frames)
    if frame_count <= 0 and len(tracks) > 1:
        raise InputError(f"{first.name} and the other channels have no interval in common")
    if omitted_count := max(recording.frame_count for recording in recordings) - frame_count:
        logger.warning(
            "%s and %d more: aligned by start time, omitting up to %.3f s outside the overlap",
            *(first.name, len(tracks) - 1, omitted_count / rate_hz),
        )
    start = first.start.time and first.start.time + timedelta(seconds=first_frames[0] / rate_hz)
    return Take(tracks, first_frames, frame_count, start)


def _compute_start_offsets(tracks: Sequence[Track], starts: Sequence[datetime]) -> list[int]:
    """Return the frames from the first track's start to each track's."""
    rate_hz = tracks[0].recording.rate_hz
    offsets = [round((start - starts[0]).total_seconds() * rate_hz) for start in starts]
    if all(track.start.source == BWF_SOURCE for track in tracks):
        timecodes = [get_timecode(track.recording) or 0 for track in tracks]
        timecode_offsets = [timecode - timecodes[0] for timecode in timecodes]
        # An editor stamps each track of a mix with the time at which it was exported.
        is_export = (
            not any(timecode_offsets) and len({t.recording.frame_count for t in tracks}) == 1
        )
        is_shared_timecode = any(timecodes) and all(
            abs(by_timecode - by_time) <= _TIMECODE_TOLERANCE_S * rate_hz
            for by_timecode, by_time in zip(timecode_offsets, offsets, strict=True)
        )
        if is_export or is_shared_timecode:
            return timecode_offsets
    if any(offsets):
        logger.warning(
            "%s: the channels share no timecode, so their start times limit the accuracy of delays",
            tracks[0].name,
        )
    return offsets
