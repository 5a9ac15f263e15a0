"""What a clip's channels are, which is stored with it because the configuration may change."""

from typing import Literal, Self

from msgspec import Struct

from rtacoustic.array.profile import ArrayProfile
from rtacoustic.config import Config
from rtacoustic.config.acoustics import Medium
from rtacoustic.config.geometry import Array, Locate


class ClipLayout(Struct, frozen=True, omit_defaults=True):
    """The settings that select a clip's channels and steer a beamformer on them."""

    channels: tuple[int, ...] | None = None  # input.channels
    positions_m: tuple[tuple[float, ...], ...] | None = None  # None if they cannot be steered
    channel_delays_s: tuple[float, ...] | None = None
    inverted: tuple[int, ...] = ()
    medium: Literal["air", "water"] = "air"
    sound_speed_mps: float | None = None
    band_hz: tuple[float, float] | None = None  # locate.band_hz

    @classmethod
    def from_config(cls, config: Config) -> Self:
        array, channels = config.array, tuple(config.input.channels or ()) or None
        if (
            array.positions_m is None
            or len(array.positions_m) < 2
            or ArrayProfile.is_sparse(config)
        ):
            return cls(channels)
        return cls(
            channels,
            tuple(tuple(map(float, point)) for point in array.positions_m),
            array.channel_delays_s,
            array.inverted,
            config.medium.kind,
            float(config.medium.speed_mps),
            config.locate.band_hz,
        )

    def make_config(self) -> Config:
        """Return a configuration for the channels in use."""
        return Config(
            array=Array(
                self.positions_m, channel_delays_s=self.channel_delays_s, inverted=self.inverted
            ),
            medium=Medium(kind=self.medium, sound_speed_mps=self.sound_speed_mps),
            locate=Locate(band_hz=self.band_hz),
        )

    def get_clip_channel(self, channel: int | None) -> int:
        """Return the clip's channel for `channel` among those in use; both count from 1."""
        channel = channel or 1
        if self.channels is None:
            return channel
        return self.channels[min(channel, len(self.channels)) - 1]  # a reload may have removed it
