"""Message serialisation: ZeroMQ multipart messages and JSON Lines."""

from collections.abc import Iterable, Sequence

import msgspec
lazy import numpy as np

from rtacoustic.errors import InputError, suggest_name
from rtacoustic.messages.base import ArrayMessage, Message
from rtacoustic.messages.click import Click
from rtacoustic.messages.scene import Audio, Event, Track
from rtacoustic.messages.sound import Features, Level, Sonar, Spectrum
from rtacoustic.messages.status import Status
from rtacoustic.messages.what import Classification, Range
from rtacoustic.messages.where import Bearing, Delays, Fix

MESSAGE_TYPES: dict[str, type[Message]] = {
    str(message_type.__struct_config__.tag): message_type
    for message_type in (
        *(Features, Delays, Bearing, Fix, Classification, Range),
        *(Track, Audio, Event, Click, Level, Sonar, Spectrum, Status),
    )
}
TOPICS = tuple(MESSAGE_TYPES)
DEFAULT_TOPICS = tuple(topic for topic in TOPICS if not MESSAGE_TYPES[topic].is_high_volume)
PRIVATE_TOPICS = frozenset(topic for topic in TOPICS if MESSAGE_TYPES[topic].is_private)

# The hook converts numpy arrays and scalars to lists and numbers; NaN and infinity become null.
_encoder = msgspec.json.Encoder(enc_hook=lambda value: value.tolist())


def parse_topics(names: str | Iterable[str]) -> tuple[str, ...]:
    """Validate and deduplicate topic names, given as an iterable or a comma-separated string."""
    items = names.split(",") if isinstance(names, str) else names
    topics = tuple(dict.fromkeys(item.strip().lower() for item in items if item.strip()))
    if not topics:
        raise InputError(f"no topic is named; choose from {', '.join(TOPICS)}")
    for topic in topics:
        if topic not in MESSAGE_TYPES:
            raise InputError(f"unknown topic '{topic}'; {suggest_name(topic, TOPICS)}")
    return topics


def encode_json_lines(messages: Iterable[Message]) -> bytes:
    """Encode one message per line, with any array as nested lists under `values`."""
    return _encoder.encode_lines(messages)


def encode_multipart(message: Message) -> list[bytes]:
    """Return the parts: topic, JSON object and, for an array, little-endian float32 bytes."""
    topic = message.topic.encode()
    if not isinstance(message, ArrayMessage):
        return [topic, _encoder.encode(message)]
    header = msgspec.structs.replace(message, values=msgspec.UNSET)
    return [topic, _encoder.encode(header), message.values.astype("<f4", copy=False).tobytes()]


def decode_multipart(parts: Sequence[bytes]) -> Message:
    """Invert `encode_multipart`. Raises ValueError for malformed parts or an unknown topic."""
    message_type = MESSAGE_TYPES.get(parts[0].decode())
    if message_type is None or len(parts) != (3 if issubclass(message_type, ArrayMessage) else 2):
        raise ValueError(f"not an rtacoustic message: {parts[0][:40]!r}")
    try:
        message = msgspec.json.decode(parts[1], type=message_type)
    except msgspec.DecodeError as error:
        raise ValueError(f"damaged '{parts[0].decode()}' message: {error}") from None
    if isinstance(message, ArrayMessage):
        message.values = np.frombuffer(parts[2], "<f4").reshape(message.shape)
    return message
