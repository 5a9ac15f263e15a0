"""The click message."""

from rtacoustic.messages.base import Message
from rtacoustic.messages.field_text import format_direction
from rtacoustic.messages.where import Ambiguity


class Click(Message, tag="click", kw_only=True):
    """One short pulse. `start_s` to `end_s` is its duration at -10 dB."""

    peak_hz: float  # of its spectrum
    bandwidth_hz: float  # at -3 dB
    peak_to_peak_db: float  # within click.band_hz, on the scale of `level`
    snr_db: float  # the envelope's peak over the noise
    channel: int  # from 1, among those in use
    train: int | None = None  # from 1, unique within a stream; null for an isolated click
    interval_s: float | None = None  # since the previous click of its train
    skipped_count: int = 0  # isolated clicks left out since the previous message
    azimuth_deg: float | None = None
    elevation_deg: float | None = None
    error_deg: float | None = None  # 95% bound
    elevation_error_deg: float | None = None
    compass_deg: float | None = None
    ambiguity: Ambiguity | None = None  # null without a direction
    alternate_azimuth_deg: float | None = None

    def format_fields(self) -> list[str]:
        return [
            f"train #{self.train}" if self.train else "isolated",
            f"{self.peak_hz / 1e3:.1f} kHz, {self.peak_to_peak_db:.0f} dB p-p",
            f"interval {self.interval_s * 1e3:.1f} ms" if self.interval_s else "",
            format_direction(self),
        ]
