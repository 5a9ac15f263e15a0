"""Conversion of messages to flat table rows with one scalar per cell."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import lru_cache

import msgspec

from rtacoustic.config import Config
from rtacoustic.messages.base import Message, Row
from rtacoustic.messages.codec import MESSAGE_TYPES
from rtacoustic.pipeline.features import get_feature_names
lazy from rtacoustic.recognize.classifier import Classifier

_COMMON_COLUMNS = ("file", "time", "start_s", "end_s")


def get_columns(topic: str, config: Config) -> tuple[str, ...]:
    """Return the CSV column names for `topic`."""
    if topic == "features":
        return (*_COMMON_COLUMNS, "channel", *get_feature_names(config.features.n_mfcc))
    if topic == "class" and config.classify.model:
        score_columns = (
            f"score_{label}" for label in Classifier.load(config.classify.model).labels
        )
        return (*_COMMON_COLUMNS, "label", "confidence", *score_columns)
    message_type = MESSAGE_TYPES[topic]
    return (*_COMMON_COLUMNS, *(message_type.csv_columns or message_type.get_payload_fields()))


def flatten_message(message: Message) -> Iterator[Row]:
    """Yield the rows of `message`: one, or one per element for a long-format topic."""
    fields = msgspec.structs.asdict(message)
    for cells in message.generate_rows():
        row = fields | cells
        row |= _format_time_columns(message.time, message.start_s, row["start_s"], row["end_s"])
        yield row


@lru_cache(maxsize=1)  # consecutive rows usually have the same times
def _format_time_columns(
    origin: datetime | None, origin_s: float, start_s: float, end_s: float
) -> Row:
    """Return a row's time cells; `origin` is the time, UTC or naive, of stream time `origin_s`."""
    time = origin and origin + timedelta(seconds=start_s - origin_s)
    time_text = time and time.isoformat(timespec="microseconds").replace("+00:00", "Z")
    return {"time": time_text, "start_s": round(start_s, 9), "end_s": round(end_s, 9)}
