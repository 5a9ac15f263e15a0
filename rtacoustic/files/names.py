"""File names for the recordings that rtacoustic writes."""

import re
from datetime import UTC, datetime

_MAX_FIELD_LENGTH = 40


def make_recording_name(start_time: datetime, *fields: str) -> str:
    """Return a WAV file name: `start_time` in a format that `analyze` parses, then `fields`.

    Only letters and digits of `fields` are kept, so any text is safe.
    """
    start_time = start_time.astimezone(UTC)
    sanitized_fields = (
        "-".join(re.findall(r"[^\W_]+", field))[:_MAX_FIELD_LENGTH].rstrip("-") for field in fields
    )
    timestamp = f"{start_time:%Y%m%dT%H%M%S}.{start_time.microsecond // 1000:03}Z"
    return "_".join([timestamp, *filter(None, sanitized_fields)]) + ".wav"
