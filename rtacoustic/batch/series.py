"""Chains of consecutive takes from one recorder and track, for `--continuous`."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence

from rtacoustic.batch.takes import TRACK_REGEX, Take, Track, require_comparable_times

_CONTIGUITY_TOLERANCE_S = 1.5  # recorder timestamps have 1 s resolution
_DATE_REGEX = r"(?:19|20)\d\d[-_./]?\d\d(?:[-_./]?\d\d)?"
_TAKE_DIRECTORY_REGEX = r"(?i)(?<![a-z])(?:take|zoom)[-_ ]?\d+$|t\d+\.take$"

logger = logging.getLogger(__name__)


def chain_takes(takes: Sequence[Take]) -> list[list[Take]]:
    """Join each recorder's contiguous takes in time order, at the position of the first."""
    if untimed_names := [take.tracks[0].name for take in takes if not take.start]:
        logger.warning(
            "cannot join %d file(s) without a timestamp, such as %s",
            *(len(untimed_names), untimed_names[0]),
        )
    series: dict[object, list[int]] = defaultdict(list)
    for index, take in enumerate(takes):
        key = tuple(map(_get_series_key, take.tracks)) if take.start else index
        series[key].append(index)
    chains: dict[int, list[Take]] = {}
    for indices in series.values():
        require_comparable_times([takes[index].tracks[0] for index in indices], "--continuous")
        open_chains: list[list[Take]] = []
        for _, index in sorted((takes[index].start, index) for index in indices):
            take = takes[index]
            open_chains = [
                chain
                for chain in open_chains
                if _compute_gap_s(chain[-1], take) < _CONTIGUITY_TOLERANCE_S
            ]
            matches = [chain for chain in open_chains if _is_successor(chain[-1], take)]
            if len(matches) == 1:
                matches[0].append(take)
            else:
                chains[index] = [take]
                open_chains.append(chains[index])
    return [chains[index] for index in sorted(chains)]


def _get_series_key(track: Track) -> tuple[object, ...]:
    """Return what the files of one recorder and track have in common."""
    recording, name = track.recording, track.start.series_name
    if name is None:  # any number but the track's may count the takes
        name = re.sub(rf"({TRACK_REGEX})|\d+", lambda match: match[1] or "#", recording.path.stem)
    # Per-day and per-take directories belong to one deployment; per-site directories do not.
    directory = re.sub(_DATE_REGEX, "", str(recording.path.absolute().parent))
    directory = re.sub(_TAKE_DIRECTORY_REGEX, "", directory)
    return directory, name, recording.rate_hz, recording.channel_count


def _get_duration_s(take: Take) -> float:
    return take.frame_count / take.tracks[0].recording.rate_hz


def _compute_gap_s(previous: Take, take: Take) -> float:
    assert previous.start and take.start
    return (take.start - previous.start).total_seconds() - _get_duration_s(previous)


def _is_successor(previous: Take, take: Take) -> bool:
    """Return True if `take` starts as `previous` ends, and at most a take number has changed."""
    tolerance_s = min(_CONTIGUITY_TOLERANCE_S, _get_duration_s(previous) / 2)
    if abs(_compute_gap_s(previous, take)) >= tolerance_s:
        return False
    if take.tracks[0].start.series_name is not None:
        return True
    previous_numbers, numbers = (
        map(int, re.findall(r"\d+", value.tracks[0].recording.path.stem))
        for value in (previous, take)
    )
    steps = [new - old for old, new in zip(previous_numbers, numbers, strict=False) if new != old]
    return len(steps) <= 1 and all(step > 0 for step in steps)
