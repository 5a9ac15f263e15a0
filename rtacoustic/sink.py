"""The contract between the daemon and its outputs."""

from typing import Protocol

from rtacoustic.messages.base import Message
lazy from rtacoustic.dsp.jit import Floats


class Sink(Protocol):
    """A destination for messages and, optionally, audio. No method may block."""

    def get_requested_topics(self) -> frozenset[str]:
        """Return the topics that the pipeline must produce for this sink."""

    def send_message(self, message: Message) -> None:
        """Handle `message`, or ignore it if its topic was not requested."""

    def append_audio(self, samples: Floats, first_sample: int, rate_hz: int) -> None:
        """Receive `samples` (samples, channels) before the messages computed from them."""
        return

    def flush_segment(self) -> None:
        """Handle a gap in the audio or the end of the stream."""
        return
