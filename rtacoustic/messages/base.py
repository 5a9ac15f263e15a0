"""The envelope fields common to all messages."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, ClassVar

from msgspec import UNSET, Struct, UnsetType

Row = dict[str, Any]  # CSV cells by column name


class Message(Struct, tag_field="topic", kw_only=True):
    """A subclass declares a topic: its name (the tag), fields, terminal line and CSV rows.

    A stage sets `start_s`, `end_s` and the payload; `Stream.stamp_message` sets the rest.
    """

    is_high_volume: ClassVar[bool] = False  # output only on request
    is_private: ClassVar[bool] = False  # produced and sent only for those who name the topic
    is_stateful: ClassVar[bool] = False  # has ids, which must be ended when a pipeline is replaced
    # Replaces the payload fields in a long-format CSV, whose lists expand to several rows.
    csv_columns: ClassVar[tuple[str, ...]] = ()

    v: int = 1
    node: str = ""
    stream: str = ""  # changes with each start or file
    seq: int = 0  # sequence number within the topic, from 0
    start_s: float  # since the stream's first sample, lost samples included
    end_s: float
    time: datetime | None = None  # of start_s: UTC, or naive if a recording has no zone
    file: str | UnsetType = UNSET  # only from `analyze`

    @property
    def topic(self) -> str:
        return str(self.__struct_config__.tag)

    def format_fields(self) -> list[str]:
        """Return the parts of the terminal line. Empty strings are omitted."""
        return [f"{name} {getattr(self, name)}" for name in self.get_payload_fields()]

    def generate_rows(self) -> Iterator[Row]:
        """Yield, for each CSV row, the cells that add to or replace the message's fields."""
        yield {
            name: " ".join(map(str, value))
            for name in self.__struct_fields__
            if isinstance(value := getattr(self, name), list)
        }

    @classmethod
    def get_payload_fields(cls) -> tuple[str, ...]:
        """Return the names of the fields that are not part of the envelope."""
        return cls.__struct_fields__[len(Message.__struct_fields__) :]


class ArrayMessage(Message, kw_only=True):
    """A message with a float32 array, which is sent as a binary part after the JSON."""

    shape: tuple[int, ...]
    values: Any = UNSET  # a numpy array of that shape

    is_high_volume = True

    def format_fields(self) -> list[str]:
        return [" × ".join(map(str, self.shape))]
