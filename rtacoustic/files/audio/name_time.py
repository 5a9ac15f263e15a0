"""Start times in file names."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from rtacoustic.errors import InputError

_LETTER = r"[^\W\d_]"
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTH_NAMES, 1) for length in (3, 4, 9)
}
_YEAR = r"(?P<year>(?:19|20)\d\d)"
_MONTH_NAME = rf"(?<!{_LETTER})(?P<month>[A-Za-z]{{3,9}})"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_SEPARATOR = r"[-_.,\s]{0,2}"
# Every reading of a date. If several fit, the name is ambiguous.
_DATE_REGEXES = (
    rf"{_YEAR}[-_.]?(?P<month>\d\d)[-_.]?(?P<day>\d\d)",
    rf"{_YEAR}[-_. 年](?P<month>\d\d?)[-_. 月](?P<day>\d\d?)(?!\d)日?",
    rf"(?P<day>\d\d?)[-_. ](?P<month>\d\d?)[-_. ]{_YEAR}",
    rf"(?P<month>\d\d?)[-_. ](?P<day>\d\d?)[-_. ]{_YEAR}",
    rf"(?P<day>\d\d)(?P<month>\d\d){_YEAR}",
    rf"(?P<month>\d\d)(?P<day>\d\d){_YEAR}",
    rf"{_DAY}{_SEPARATOR}{_MONTH_NAME}{_SEPARATOR}{_YEAR}",
    rf"{_MONTH_NAME}{_SEPARATOR}{_DAY}[-_.,\s]{{1,2}}{_YEAR}",
    rf"{_YEAR}{_SEPARATOR}{_MONTH_NAME}{_SEPARATOR}{_DAY}",
)
_SOUNDTRAP_REGEX = r"(?<=\d\.)(?P<year>\d\d)(?P<month>\d\d)(?P<day>\d\d)(?=\d{6}(?!\d))"
_SHORT_YEAR_REGEX = (
    r"(?<!\d)\d\d([-.]?)[0-3]\d\1\d\d[-_T ][0-2]\d[-_.]?[0-5]\d(?:[-_.]?[0-5]\d)?(?!\d)"
)
_FRACTION = r"(?:[.,](?P<fraction>\d{1,9}))?"
_MERIDIEM_TEXT = r"[-_\s]?[AaPp](?:\.\s?)?[Mm](?![^\W_])"
_MERIDIEM = rf"(?P<meridiem>{_MERIDIEM_TEXT})?"
# Chinese, Japanese and Korean locales write it before the time.
_LEADING_MERIDIEM_REGEX = r"[\W_]{0,3}(AM|PM|上午|下午|午前|午後|오전|오후)(?=[\W_]?\d)"
_AFTERNOON_REGEX = "[Pp]|下午|午後|오후"
_PUNCTUATION = r"(?:[\W_]{0,3}|[\W_]?T|[\W_]{1,2}(?i:at|time)[\W_]?)"
_WORDS = rf"(?:[\W_]{{1,3}}{_LETTER}++\d*+){{0,3}}?[\W_]{{1,3}}"
# The first that fits after the date is used. Six digits after a word may be a serial number.
_TIME_REGEXES = (
    rf"{_PUNCTUATION}(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d){_FRACTION}",
    rf"{_PUNCTUATION}(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)(?P<fraction>\d{{3}}|\d{{6}})",
    rf"{_PUNCTUATION}(?P<hour>\d\d)[-_.:h](?P<minute>\d\d)[-_.:m](?P<second>\d\d){_FRACTION}s?",
    rf"{_WORDS}(?P<hour>\d\d?)[-_.:h時 ](?P<minute>\d\d)[-_.:m分 ](?P<second>\d\d){_FRACTION}s?",
    rf"{_WORDS}(?P<hour>\d\d?)[-_.:]?(?P<minute>\d\d)(?P<second>\d\d)?(?={_MERIDIEM_TEXT})",
    rf"{_WORDS}(?P<hour>\d\d?)[:h](?P<minute>\d\d)(?![-_.:]\d\d(?!\d))",
    rf"{_PUNCTUATION}(?P<hour>\d\d)[-.:](?P<minute>\d\d)(?![-_.:]\d\d(?!\d))",
    r"T(?P<hour>\d\d)(?P<minute>\d\d)(?![-_.:]\d\d(?!\d))",
)
_SIGN = r"(?P<sign>[-+\u2212\u2013]|(?i:plus|minus)[_ ]?)"
_OFFSET = _SIGN + r"(?P<hours>{})(?:[-_.:]?(?P<minutes>00|30|45)|\.(?P<half>5))?(?!\.?\d)"
_NAMED_ZONE_REGEX = rf"(?<!{_LETTER})(?i:UTC|GMT)(?:[_ ]?{_OFFSET.format(r'\d\d?')}|(?!{_LETTER}))"
# What remains of an offset that has no sign or is out of range, as in UTC2 or UTC-25.
_INVALID_OFFSET_REGEX = r"[_ ]?\+|(?:[_ ]?[-\u2212\u2013]|[.:])?\d{1,4}(?!\d)(?![-_.]\d\d[-_.]\d\d)"
_OFFSET_REGEX = rf"[_ ]?[(\[]?{_OFFSET.format(r'\d\d')}"
_FRACTIONAL_WESTERN_OFFSETS_MIN = (-150, -210, -270, -570)  # Newfoundland, Venezuela, Marquesas
# Abbreviations with one meaning in hours from UTC; not CST, IST or BST, which have several.
_ZONE_OFFSETS_H = {
    **{"CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11, "NZST": 12},
    **{"NZDT": 13, "EST": -5, "EDT": -4, "MDT": -6, "PDT": -7, "AKST": -9, "AKDT": -8, "HST": -10},
}
_END_TIME_TOLERANCE_S = 2.0
_FORMAT_ADVICE = "describe the name with --time-format"


class NameTime(NamedTuple):
    """The result of parsing a name: a time, a reason why there is none or no zone, or neither."""

    time: datetime | None = None
    span: tuple[int, int] = (0, 0)  # of the timestamp in the file's stem
    problem: str | None = None


def parse_name_time(stem: str, duration_s: float) -> NameTime:
    """Find the start time in `stem`, the name of a recording that lasts `duration_s`."""
    if not re.search(r"\d{4}|\d\d[-.]\d\d[-.]\d\d", stem):
        return NameTime()
    readings = sorted(_iter_readings(stem, duration_s), key=lambda reading: reading.span)
    if not readings:
        if match := re.search(_SHORT_YEAR_REGEX, stem):
            return NameTime(problem=f"'{match[0]}' has no four-digit year; {_FORMAT_ADVICE}")
        if match := re.search(
            r"(?<!\d)(?:19|20)\d\d-?[01]\d-?[0-3]\d[-_T ]([0-2]\d[0-5]\d)(?!\d)", stem
        ):
            return NameTime(problem=f"'{match[1]}' may be a time or a counter; {_FORMAT_ADVICE}")
        return NameTime()
    first = readings[0]
    assert first.time
    for other in readings[1:]:
        assert other.time
        difference_s = (
            other.time.replace(tzinfo=None) - first.time.replace(tzinfo=None)
        ).total_seconds()
        is_separate = other.span[0] >= first.span[1]
        if is_separate and abs(difference_s - duration_s) <= _END_TIME_TOLERANCE_S:
            first = first._replace(span=(first.span[0], other.span[1]))
            assert first.time
        elif difference_s and (is_separate or other.span[0] == first.span[0]):
            return NameTime(
                problem=f"the name could mean {first.time} or {other.time}; {_FORMAT_ADVICE}"
            )
    return first


def _iter_readings(stem: str, duration_s: float) -> Iterator[NameTime]:
    for regex in (*_DATE_REGEXES, _SOUNDTRAP_REGEX):
        # The lookahead finds overlapping matches too.
        for match in re.finditer(rf"(?<!\d)(?=(?P<date>{regex}))", stem):
            year, month = int(match["year"]), match["month"].lower()
            try:
                day = date(
                    year + 2000 if year < 100 else year,
                    int(month) if month.isdigit() else _MONTH_NUMBERS[month],
                    int(match["day"]),
                )
            except KeyError, ValueError:
                continue
            if day.year >= 1970 and (parsed := _parse_time_of_day(stem, match.end("date"))):
                local_time = datetime.combine(day, parsed[0])
                is_iso = stem[match.end("date")] == "T"
                end_time = local_time + timedelta(seconds=duration_s)
                zone, end, problem = _parse_zone(stem, parsed[1], is_iso, end_time)
                yield NameTime(local_time.replace(tzinfo=zone), (match.start(), end), problem)


def _parse_time_of_day(stem: str, position: int) -> tuple[time, int] | None:
    """Return the time that follows the date at `position`, and the index of its end."""
    if leading := re.compile(_LEADING_MERIDIEM_REGEX).match(stem, position):
        position = leading.end() - 1  # a separator replaces the meridiem's last character
        stem = f"{stem[:position]} {stem[leading.end() :]}"
    for regex in _TIME_REGEXES:
        if match := re.compile(rf"{regex}(?!\d){_MERIDIEM}").match(stem, position):
            fields = match.groupdict()
            hour, microseconds = (
                int(match["hour"]),
                (fields.get("fraction") or "").ljust(6, "0")[:6],
            )
            meridiem = match["meridiem"] or (leading and leading[1])
            if meridiem and 1 <= hour <= 12:
                hour = hour % 12 + 12 * bool(re.search(_AFTERNOON_REGEX, meridiem))
            with suppress(ValueError):
                second = int(fields.get("second") or 0)
                return time(hour, int(match["minute"]), second, int(microseconds)), match.end()
    return None


def _parse_zone(
    stem: str, position: int, is_iso: bool, end_time: datetime
) -> tuple[tzinfo | None, int, str | None]:
    """Return the zone of the time that ends at `position`, the timestamp's end, and any problem."""
    rest = stem[position:]
    if re.match(rf"Z(?!{_LETTER})", rest):
        return UTC, position + 1, None
    if (match := re.match(_OFFSET_REGEX, rest)) and (zone := _make_zone(match)):
        is_negative = match["sign"] == "-"
        if is_negative and match["minutes"] is None:
            problem = f"'{match[0]}' may be a UTC offset or a counter, so it is ignored"
            return None, position, problem if is_iso else None
        if is_negative and not is_iso and match[0] == f"-{end_time:%H%M}":
            return None, position + match.end(), None  # a range, such as 063000-0700
        return zone, position + match.end(), None
    if match := re.search(_NAMED_ZONE_REGEX, stem):
        zone = _make_zone(match) if match["sign"] else UTC
        if zone is None or re.match(_INVALID_OFFSET_REGEX, stem[match.end() :]):
            return None, position, "the UTC offset in the name is invalid, so it is ignored"
        return zone, match.end() if 0 <= match.start() - position <= 2 else position, None
    if (match := re.match(r"[-_ ]?([A-Z]{3,4})(?![^\W_])", rest)) and match[1] in _ZONE_OFFSETS_H:
        return timezone(timedelta(hours=_ZONE_OFFSETS_H[match[1]])), position + match.end(), None
    return None, position, None


def _make_zone(match: re.Match[str]) -> tzinfo | None:
    """Return the offset in `match`, or None if no zone has it."""
    minutes = 60 * int(match["hours"]) + int(match["minutes"] or 0) + (30 if match["half"] else 0)
    minutes *= 1 if match["sign"][0] in "+Pp" else -1
    if minutes < 0 and minutes % 60 and minutes not in _FRACTIONAL_WESTERN_OFFSETS_MIN:
        return None
    return timezone(timedelta(minutes=minutes)) if -12 * 60 <= minutes <= 14 * 60 else None


def validate_time_format(time_format: str) -> str:
    """Return `time_format`; raise InputError unless it is a pattern for a date and an hour."""
    example = datetime(2027, 11, 23, 17, tzinfo=UTC)
    try:
        is_complete = bool(re.search("%[YyGFDcx]", time_format)) and example == datetime.strptime(
            example.strftime(time_format), time_format
        ).replace(tzinfo=UTC)
    except ValueError, re.PatternError:
        is_complete = False
    if not is_complete:
        raise InputError(
            f"--time-format '{time_format}' must be a strptime pattern with a year, a date and an "
            "hour (%H, or %I and %p), such as %d-%m-%Y_%H%M%S"
        )
    return time_format


def parse_formatted_time(path: Path, time_format: str) -> NameTime:
    """Find `time_format` in the stem of `path`. Each '/' in it includes one more directory."""
    directories = path.absolute().parent.parts[::-1][: time_format.count("/")][::-1]
    text = "/".join([*directories, path.stem])
    boundaries = [match.start() for match in re.finditer(r"(?<!\d)|(?!\d)", text)]
    readings: list[NameTime] = []
    for start, end in sorted(combinations(boundaries, 2), key=lambda span: span[0] - span[1]):
        if any(start < reading.span[1] and reading.span[0] < end for reading in readings):
            continue
        with suppress(ValueError):
            parsed = datetime.strptime(text[start:end], time_format)
            # strptime accepts unpadded fields, and would read 0630 as 06:03:00.
            formatted = parsed.strftime(time_format)
            if all(digits in formatted for digits in re.findall(r"\d{3,}", text[start:end])):
                readings.append(NameTime(parsed, (start, end)))
    if not readings:
        return NameTime(problem=f"the name does not match --time-format '{time_format}'")
    if len({reading.time for reading in readings}) > 1:
        return NameTime(
            problem=f"the name could mean {readings[0].time} or {readings[1].time}; "
            "add the text beside the time to --time-format"
        )
    start, end = (max(index - len(text) + len(path.stem), 0) for index in readings[0].span)
    return NameTime(readings[0].time, (start, end))
