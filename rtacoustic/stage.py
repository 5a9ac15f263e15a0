"""The contract between the pipeline and its stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtacoustic.config import Config
from rtacoustic.dsp.jit import Floats
from rtacoustic.messages.base import Message
from rtacoustic.messages.stream import Stream


class WindowSpec(NamedTuple):
    """A stage's analysis window: `length` samples every `hop` samples, at `rate_hz`."""

    rate_hz: int
    length: int
    hop: int


@dataclass(slots=True)
class StageContext:
    """The constructor argument of every stage."""

    config: Config
    sample_rate: int  # of the input
    channel_count: int  # after selection by input.channels
    topics: frozenset[str]  # every topic that a subscriber or a later stage may request
    stream: Stream  # replaced for each file, so do not cache it


@dataclass(slots=True)
class WindowBatch:
    """Consecutive complete windows. `buffer` is borrowed: copy data that must outlive the call."""

    window: WindowSpec
    buffer: Floats  # (channels, capacity), C-contiguous and finite
    offset: int  # the column of `buffer` at which the first window starts
    sample_count: int  # samples from `offset` that belong to this batch
    window_count: int  # 0 in the tail passed to `Stage.finish`
    first_window_index: int  # counted from the start of the stream or the last gap
    origin_s: float  # start time of window 0
    healthy: NDArray[np.bool_]  # (windows, channels) at each window's end; one row in a tail
    upstream: Sequence[Sequence[Message]]  # messages of `upstream_topics` per window; one in a tail
    requested_topics: AbstractSet[str]  # topics that a subscriber or a later stage consumes

    def get_samples(self, i: int = 0) -> Floats:
        """Return window `i` as a (channels, samples) view; in a tail, the remaining samples."""
        start = self.offset + i * self.window.hop
        return self.buffer[
            :, start : min(start + self.window.length, self.offset + self.sample_count)
        ]

    def get_times_s(self, i: int = 0) -> tuple[float, float]:
        """Return `start_s` and `end_s` of window `i`; in a tail, of the remaining samples."""
        rate_hz, length, hop = self.window
        start = (self.first_window_index + i) * hop
        end = start + min(length, self.sample_count)
        return self.origin_s + start / rate_hz, self.origin_s + end / rate_hz


class Stage(ABC):
    """Converts windows to messages, with no I/O, threads or clock.

    The output must not depend on how the windows are grouped into batches.
    """

    window: WindowSpec
    topics: tuple[str, ...]
    # Topics consumed from earlier stages. Each window receives the messages that end after the
    # previous window and no later than itself, by end time. Topics without a producer are absent.
    upstream_topics: tuple[str, ...] = ()
    # Slow, optional initialisation. It may run on another thread, so it must publish its result
    # with a single attribute assignment.
    background_task: Callable[[], None] | None = None

    @abstractmethod
    def process(self, batch: WindowBatch) -> Sequence[Message]:
        """Return the messages for the windows of `batch`, in order."""

    def finish(self, tail: WindowBatch) -> Sequence[Message]:
        """At a gap or the end of the stream, emit pending results and reset all state.

        `tail` starts where the next window would have, and is shorter than one (possibly empty).
        """
        return ()
