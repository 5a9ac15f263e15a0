"""Settings for the click detector."""

from typing import Annotated

from msgspec import Meta

from rtacoustic.config.section import Channel, Pair, Section
from rtacoustic.errors import InputError

BandEdgeHz = Annotated[float, Meta(ge=100, le=1e7)]


class ClickSettings(Section, frozen=True):
    band_hz: Pair[BandEdgeHz] = (20_000.0, 180_000.0)  # cut off below the Nyquist frequency
    threshold_db: Annotated[float, Meta(ge=10, le=100)] = 13.0  # of the envelope, over the noise
    # The longest pulse, and the shortest interval between two.
    max_duration_s: Annotated[float, Meta(ge=1e-4, le=0.05)] = 0.001
    max_interval_s: Annotated[float, Meta(ge=0.01, le=2)] = 0.5  # within a train
    max_isolated_per_s: Annotated[float, Meta(ge=0, le=1e4)] = 5.0  # clicks in no train
    # To detect on, among those in use. Default: an array's first healthy one; otherwise all.
    channel: Channel | None = None

    def __post_init__(self) -> None:
        if self.band_hz[1] < 1.01 * self.band_hz[0]:
            raise InputError(
                f"band_hz is {list(self.band_hz)}; give [low, high] with high at least 1% above low"
            )
