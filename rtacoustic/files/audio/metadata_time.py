"""Start times that recorders write in a file's metadata or beside it."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone
from typing import TYPE_CHECKING
lazy from xml.etree import ElementTree

if TYPE_CHECKING:
    from rtacoustic.files.audio.recording import Recording

AUDIOMOTH_SOURCE = "the AudioMoth comment"
SOUNDTRAP_SOURCE = "the SoundTrap log"
BWF_SOURCE = "the BWF chunk"
_AUDIOMOTH_REGEX = (
    r"Recorded at (\d\d:\d\d:\d\d)(\.\d+)? (\d\d)/(\d\d)/(\d{4}) \(UTC(?:([+-])(\d\d?):?(\d\d)?)?\)"
)
_BEXT_REGEX = r"(\d{4})\D(\d\d)\D(\d\d)(\d\d)\D(\d\d)\D(\d\d)"
# A timecode this close to the origination time is the time of day, and is sample-accurate.
_TIMECODE_TOLERANCE_S = 2.0


def get_timecode(recording: Recording) -> int | None:
    """Return the BWF TimeReference, in frames since midnight, or None without a `bext` chunk."""
    field = recording.chunks.get(b"bext", b"")[338:346]
    return int.from_bytes(field, "little") if field else None


def _read_soundtrap_time(recording: Recording) -> datetime | None:
    log_path = recording.path.with_suffix(".log.xml")
    if not log_path.is_file():
        return None
    try:
        handlers = list(ElementTree.parse(log_path).iter("WavFileHandler"))
    except (ElementTree.ParseError, LookupError, OSError) as error:
        raise ValueError(str(error)) from None
    fields = {key: value for handler in handlers[::-1] for key, value in handler.items()}
    if "SamplingStartTimeUTC" not in fields:
        return None
    fraction = re.fullmatch(r"(\d{1,6}) us", fields.get("SamplingStartTimeSubS", ""))
    time = datetime.fromisoformat(fields["SamplingStartTimeUTC"]).replace(tzinfo=UTC)
    return time.replace(microsecond=int(fraction[1])) if fraction else time


def _read_guano_time(recording: Recording) -> datetime | None:
    if b"guan" not in recording.chunks:
        return None
    # Only this field is parsed, so that a malformed one of no use here does no harm.
    match = re.search(rb"(?m)^\s*Timestamp\s*:(.*)", recording.chunks[b"guan"])
    text = match[1].strip(b" \t\r\0").decode() if match else ""
    return datetime.fromisoformat(text) if text else None


def _read_audiomoth_time(recording: Recording) -> datetime | None:
    if not (match := re.search(_AUDIOMOTH_REGEX, recording.comment)):
        return None
    time_text, fraction, day, month, year, sign, hours, minutes = match.groups("")
    offset = timedelta(hours=int(hours or 0), minutes=int(minutes or 0))
    time = datetime.fromisoformat(f"{year}-{month}-{day}T{time_text}{fraction}")
    return time.replace(tzinfo=timezone(-offset if sign == "-" else offset))


def _read_bwf_time(recording: Recording) -> datetime | None:
    match = re.match(_BEXT_REGEX, recording.chunks.get(b"bext", b"")[320:338].decode("latin-1"))
    if not match or not int(match[1]):  # some writers fill the field with zeros
        return None
    time = datetime.fromisoformat("{}-{}-{}T{}:{}:{}".format(*match.groups()))
    timecode_s = (get_timecode(recording) or 0) / recording.rate_hz
    difference_s = timecode_s - (time.hour * 3600 + time.minute * 60 + time.second)
    return time + timedelta(
        seconds=difference_s if abs(difference_s) < _TIMECODE_TOLERANCE_S else 0
    )


# In order of precedence. Each returns None if its source is absent, or raises ValueError.
TIME_READERS: dict[str, Callable[[Recording], datetime | None]] = {
    "the HARP header": lambda recording: recording.harp_start_time,
    SOUNDTRAP_SOURCE: _read_soundtrap_time,
    AUDIOMOTH_SOURCE: _read_audiomoth_time,
    "the GUANO metadata": _read_guano_time,
    BWF_SOURCE: _read_bwf_time,
}
