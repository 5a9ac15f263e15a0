"""The start time of a recording, reconciled from its metadata, its name and the user's options."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import TYPE_CHECKING, NamedTuple
from zoneinfo import ZoneInfo

from rtacoustic.errors import InputError
from rtacoustic.files.audio.metadata_time import AUDIOMOTH_SOURCE, SOUNDTRAP_SOURCE, TIME_READERS
from rtacoustic.files.audio.name_time import (
    NameTime,
    parse_formatted_time,
    parse_name_time,
    validate_time_format,
)

if TYPE_CHECKING:
    from rtacoustic.files.audio.recording import Recording

_NAME_SOURCE = "the name"
_AGREEMENT_TOLERANCE_S = 2.0  # most sources have 1 s resolution
_ZONE_STEP_S, _MAX_ZONE_OFFSET_S = 15 * 60, 14 * 3600
_MAX_PARENT_DURATION_S = 24 * 3600  # of a file that was split


class TimeOptions(NamedTuple):
    """The user's description of the recordings' timestamps."""

    zone: tzinfo | None = None  # of the times that state none
    time_format: str | None = None  # a strptime pattern for file names


class StartTime(NamedTuple):
    """A recording's start time, and how it was determined."""

    time: datetime | None  # UTC, or naive if the zone is unknown
    source: str | None
    series_name: str | None  # the file's stem without its timestamp; None if it has none
    notes: dict[str, str]  # messages for the user, by a key that similar ones share


class _Candidate(NamedTuple):
    source: str
    time: datetime

    def __str__(self) -> str:
        return f"{self.time} from {self.source}"


def resolve_start_time(recording: Recording, options: TimeOptions) -> StartTime:
    """Choose among the times that `recording` states, and note every disagreement."""
    notes: dict[str, str] = {}
    candidates = _read_metadata_candidates(recording, notes)
    name = _parse_name(recording, options.time_format)
    if name.problem and (options.time_format or not candidates):
        notes["name"] = name.problem if name.time or candidates else f"no time: {name.problem}"
    stem = recording.path.stem
    series_name = stem[: name.span[0]] + stem[name.span[1] :] if name.time else None
    for other in candidates[1:]:
        if not _is_same_time(candidates[0].time, other.time, options.zone):
            notes[other.source] = f"using {candidates[0]}, which takes precedence over {other}"
    chosen = candidates[0] if candidates else None
    if name.time:
        named = _Candidate(_NAME_SOURCE, name.time)
        chosen = _reconcile_with_name(chosen, named, options, notes) if chosen else named
    if chosen is None:
        return StartTime(None, None, series_name, notes)
    return StartTime(_apply_zone(chosen, options.zone, notes), chosen.source, series_name, notes)


def _read_metadata_candidates(recording: Recording, notes: dict[str, str]) -> list[_Candidate]:
    candidates = []
    for source, read_time in TIME_READERS.items():
        try:
            if time := read_time(recording):
                candidates.append(_Candidate(source, _validate_year(time)))
        except ValueError as error:
            notes[f"invalid {source}"] = f"ignoring the time in {source}: {error}"
    return candidates


def _validate_year(time: datetime) -> datetime:
    if not 1970 <= time.year < 2200:
        raise ValueError(f"the year {time.year} is outside 1970 to 2199")
    return time


def _parse_name(recording: Recording, time_format: str | None) -> NameTime:
    stem = recording.path.stem
    if time_format:
        name = parse_formatted_time(recording.path, time_format)
        try:
            return name._replace(time=name.time and _validate_year(name.time))
        except ValueError as error:
            return NameTime(problem=str(error))
    if "AudioMoth" in recording.comment:  # its tools append milliseconds as _123
        stem = re.sub(r"(?<=\d{8}_\d{6})_(?=\d{3}$)", ".", stem)
    return parse_name_time(stem, recording.duration_s)


def _subtract_times(time: datetime, other: datetime) -> float:
    """Return `time` - `other` in seconds, by their clock readings unless both have a zone."""
    if not (time.tzinfo and other.tzinfo):
        time, other = time.replace(tzinfo=None), other.replace(tzinfo=None)
    return (time - other).total_seconds()


def _is_same_time(time: datetime, other: datetime, zone: tzinfo | None) -> bool:
    """Return True if the times agree as written, or with `zone` for one that has none."""
    localized = (value.replace(tzinfo=value.tzinfo or zone) for value in (time, other))
    differences_s = (_subtract_times(time, other), _subtract_times(*localized))
    return min(map(abs, differences_s)) <= _AGREEMENT_TOLERANCE_S


def _reconcile_with_name(
    embedded: _Candidate, named: _Candidate, options: TimeOptions, notes: dict[str, str]
) -> _Candidate:
    """Return the time to use, of the one in the metadata and the one in the name."""
    difference_s = _subtract_times(named.time, embedded.time)
    named_in_file_zone = named._replace(
        time=named.time.replace(tzinfo=named.time.tzinfo or embedded.time.tzinfo)
    )
    if abs(difference_s) <= _AGREEMENT_TOLERANCE_S:
        if named.time.microsecond and not embedded.time.microsecond:
            return named_in_file_zone
        zone = embedded.time.tzinfo or named.time.tzinfo
        return embedded._replace(time=embedded.time.replace(tzinfo=zone))
    if _is_same_time(embedded.time, named.time, options.zone):
        return _Candidate(
            embedded.source, embedded.time.replace(tzinfo=embedded.time.tzinfo or options.zone)
        )
    # An AudioMoth names its files in the zone of the comment; other recorders may not.
    is_zone_difference = (
        embedded.source != AUDIOMOTH_SOURCE
        and embedded.time.tzinfo is not None
        and named.time.tzinfo is None
        and abs(difference_s) <= _MAX_ZONE_OFFSET_S
        and abs(difference_s - round(difference_s / _ZONE_STEP_S) * _ZONE_STEP_S)
        <= _AGREEMENT_TOLERANCE_S
    )
    if options.time_format:
        chosen, reason = named, "--time-format selects the name"
    elif named.time.tzinfo and not embedded.time.tzinfo:
        chosen, reason = named, "only the name has a zone"
    elif is_zone_difference:
        if embedded.source == SOUNDTRAP_SOURCE:  # named in the zone of the offloading computer
            return embedded
        chosen, reason = embedded, "the name has no zone, and may be in another"
    elif 0 < difference_s < _MAX_PARENT_DURATION_S:
        chosen, reason = named_in_file_zone, "a part of a split file keeps the original's metadata"
    else:
        chosen, reason = embedded, "the recorder wrote it, and a name is more easily changed"
    rejected = named if chosen is embedded else embedded
    notes[reason] = f"using {chosen}, not {rejected}: {reason}"
    return chosen


def _apply_zone(chosen: _Candidate, zone: tzinfo | None, notes: dict[str, str]) -> datetime:
    """Return the time in UTC, or naive if neither it nor `zone` determines the offset."""
    time = chosen.time
    if time.tzinfo:
        # A time in UTC says nothing about the local zone, but is still not shifted by the option.
        if zone and time.astimezone(zone).utcoffset() != time.utcoffset():
            notes["zone"] = f"using {chosen}: --timezone applies only to times without a zone"
        return time.astimezone(UTC)
    if zone is None:
        return time
    if time.replace(tzinfo=zone).utcoffset() != time.replace(tzinfo=zone, fold=1).utcoffset():
        notes["transition"] = (
            f"{time} is repeated or skipped by a clock change in {zone}, so it is written without "
            "a zone; give the recorder's offset, as in --timezone +02:00"
        )
        return time
    return time.replace(tzinfo=zone).astimezone(UTC)


def parse_time_options(zone_text: str | None, time_format: str | None) -> TimeOptions:
    """Validate the values of `--timezone` and `--time-format`."""
    zone = parse_time_zone(zone_text) if zone_text else None
    return TimeOptions(zone, time_format and validate_time_format(time_format))


def parse_time_zone(text: str) -> tzinfo:
    """Parse a time zone name such as Europe/Oslo or UTC, or an offset such as +02:00."""
    try:
        if match := re.fullmatch(r"(?:UTC|GMT)?([+-])(\d\d?):?([0-5]\d)?", text.upper()):
            offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
            return timezone(-offset if match[1] == "-" else offset)
        return UTC if text.upper() in ("UTC", "Z") else ZoneInfo(text)
    except KeyError, ValueError, OSError:
        raise InputError(
            f"unknown time zone '{text}'; give a name (Europe/Oslo) or an offset (+02:00)"
        ) from None
