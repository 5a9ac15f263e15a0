"""The interface between the daemon and a real or simulated input device."""

from abc import ABC, abstractmethod

from rtacoustic.capture.ring import RingBuffer
from rtacoustic.capture.wakeup_pipe import WakeupPipe
from rtacoustic.config import Config


class CaptureSource(ABC):
    """Fills a ring buffer.

    No method blocks for long, and a change of any attribute signals the wakeup pipe.
    """

    name: str | None = None
    ring: RingBuffer | None = None  # None without a device; replaced at each reconnection
    problem: str | None = None  # why the device is unavailable
    is_live = True  # audio arrives in real time, without backpressure
    has_ended = False  # the last sample has been written to the ring buffer

    @abstractmethod
    def open(self, config: Config, wakeup_pipe: WakeupPipe) -> None:
        """Start connecting to the device. `ring` stays empty until `start_capture`."""

    @abstractmethod
    def start_capture(self) -> None:
        """Start capturing, now and after each reconnection."""

    @abstractmethod
    def wait_for_audio(self, timeout_s: float) -> None:
        """Block until the wakeup pipe is signalled or `timeout_s` elapses. Raises fatal errors."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def is_hung(self) -> bool:
        """Whether recovery probably requires a process restart."""
        return False


def get_required_channel_count(config: Config) -> int:
    """Return the minimum number of device channels that `config` requires."""
    return max(config.input.channels or [len(config.array.positions_m or ()) or 1])
