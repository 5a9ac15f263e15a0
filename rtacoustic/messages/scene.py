"""Track, audio and event messages, which combine labels and locations over time."""

from collections.abc import Iterator
from typing import Literal

from rtacoustic.messages.base import ArrayMessage, Message, Row
from rtacoustic.messages.field_text import (
    format_direction,
    format_label,
    format_position,
)
from rtacoustic.messages.where import Ambiguity


class Track(Message, tag="track", kw_only=True):
    """One tracked source in one localisation window. Angles and position are filtered."""

    id: int  # from 1; unique within a stream
    azimuth_deg: float | None
    elevation_deg: float | None
    error_deg: float | None  # 95% bound; grows while the source is undetected
    elevation_error_deg: float | None
    compass_deg: float | None
    x_m: float | None = None  # null without a recent fix
    y_m: float | None = None
    z_m: float | None = None
    error_m: float | None = None
    label: str | None = None  # of this source's separated signal; null until classified
    confidence: float | None = None  # the label's mean probability over the last seconds
    heard: bool = True  # false without a detection, when the angles are predicted
    ended: bool = False  # the last message with this id
    latitude_deg: float | None = None  # WGS84; null unless the array has a WGS84 position
    longitude_deg: float | None = None
    ambiguity: Ambiguity | None = None  # of its last bearing
    alternate_azimuth_deg: float | None = None  # the other azimuth that fits

    is_stateful = True

    def format_fields(self) -> list[str]:
        return [
            f"#{self.id}",
            format_label(self),
            format_direction(self),
            format_position(self),
            "ended" * self.ended,
        ]


class Audio(ArrayMessage, tag="audio", kw_only=True):
    """Consecutive samples of one track's separated sound. `shape` is (samples,)."""

    track: int
    sample_rate: int
    ended: bool = False  # the last message of this track

    is_private = is_stateful = True
    csv_columns = ("track", "value")

    def format_fields(self) -> list[str]:
        return [f"#{self.track}", f"{self.shape[0]} samples", "ended" * self.ended]

    def generate_rows(self) -> Iterator[Row]:
        for index, value in enumerate(self.values):
            start_s = self.start_s + index / self.sample_rate
            yield {"start_s": start_s, "end_s": start_s + 1 / self.sample_rate, "value": value}


class Event(Message, tag="event", kw_only=True):
    """One acoustic event. In every phase, `start_s` is its onset and `end_s` its end so far."""

    id: int  # from 1; unique within a stream
    phase: Literal["start", "continue", "end"]  # `continue` is sent every minute
    label: str | None  # null without a model; a later phase uses more audio and may differ
    confidence: float | None  # the label's mean probability
    peak_db: float  # the peak sample level so far, on the scale of `level`
    azimuth_deg: float | None = None  # at the onset, or the latest for a sustained sound
    elevation_deg: float | None = None
    error_deg: float | None = None  # 95% bound
    compass_deg: float | None = None
    x_m: float | None = None
    y_m: float | None = None
    z_m: float | None = None
    error_m: float | None = None  # 95% bound
    ambiguity: Ambiguity | None = None  # null without a direction
    alternate_azimuth_deg: float | None = None  # the other azimuth that fits
    track: int | None = None  # the id of this source's track
    channel: int | None = None  # from 1, among those in use: where the sound is clearest
    low_hz: float | None = None  # low_hz to high_hz holds 90% of the sound's energy
    high_hz: float | None = None
    snr_db: float | None = None  # in that band; null if the noise floor is unknown
    sel_db: float | None = None  # sound exposure level re 1 s, on the scale of `level`
    latitude_deg: float | None = None  # WGS84; null unless the array has a WGS84 position
    longitude_deg: float | None = None

    is_stateful = True

    def format_fields(self) -> list[str]:
        duration_and_peak = f"{self.end_s - self.start_s:.1f} s, peak {self.peak_db:.0f} dB"
        return [
            f"#{self.id} {self.phase}",
            format_label(self),
            duration_and_peak,
            format_direction(self),
            format_position(self),
        ]
