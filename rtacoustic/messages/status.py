"""The daemon's status message."""

from typing import Literal

from msgspec import Struct

from rtacoustic.messages.base import Message

ChannelHealth = Literal["ok", "dead", "clipped", "duplicate", "nan", "noisy"]
DaemonState = Literal["starting", "running", "waiting", "stopping"]


class StoreStatus(Struct, kw_only=True):
    events: int = 0  # stored since the store was opened
    dropped: int = 0  # events and clips that could not be stored
    used_gb: float = 0.0
    problem: str | None = None  # why the last write failed
    total: int | None = None  # events in the store, those of earlier runs included
    directory: str | None = None  # absolute, on the daemon's machine


class Status(Message, tag="status", kw_only=True):
    """`start_s` and `end_s` are both the current stream time."""

    state: DaemonState
    load: float  # the fraction of the time since the last status that was spent processing
    lost_s: float  # total from all causes; an outage is added when audio resumes
    channels: list[ChannelHealth]  # of each channel in use
    clock_synced: bool | None  # whether a time service disciplines the clock; null if unknown
    problem: str | None = None  # why it is waiting or skipping audio, or why a reload failed
    device: str | None = None
    replay: bool = False  # the device is simulated and plays files
    audio: bool = False  # the configuration allows the `audio` topic
    sample_rate: int | None = None
    store: StoreStatus | None = None  # null without a store
    sound_speed_mps: float | None = None
    positions_m: list[tuple[float, float, float]] | None = None
    facing: tuple[float, float, float] | None = None
    origin_m: tuple[float, float, float] | None = None
    heading_deg: float | None = None
    region_m: dict[str, tuple[float, float]] | None = None  # (min, max) of x, y and z
    origin_wgs84: tuple[float, float, float] | None = None  # of x = y = z = 0

    def format_fields(self) -> list[str]:
        faults = [
            f"channel {channel} {state}"
            for channel, state in enumerate(self.channels, 1)
            if state != "ok"
        ]
        store = self.store
        return [
            f"{self.node} {self.state}",
            f"load {self.load:.0%}",
            f"lost {self.lost_s:.2f} s",
            *faults,
            f"stored {store.events}, dropped {store.dropped}" if store else "",
            (store and store.problem) or "",
            self.problem or "",
        ]
