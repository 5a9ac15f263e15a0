"""Records that one stage passes to a later one. They are never published."""

from typing import Any, NamedTuple

from rtacoustic.messages.base import Message
from rtacoustic.messages.scene import Event


class LabelEvidence(Message, tag="label_evidence", kw_only=True):
    """The classifier's output for one window, in a form that can be averaged over an event."""

    values: Any  # a numpy vector, which `EventScorer` interprets
    track: int | None = None  # the separated source; None for the mixture


class Detection(Message, tag="detection", kw_only=True):
    """A call found by the detector. `start_s` to `end_s` is the stage window that reports it."""

    id: int  # the same in every record of one call
    onset_s: float  # the same in every record of one call
    offset_s: float  # so far; it never decreases
    label: str
    confidence: float
    is_final: bool  # the last record with this id


class ClickReport(Message, tag="click_report", kw_only=True):
    """The click stage's results for the event stage. `start_s` to `end_s` is the stage window."""

    searched_s: float  # every pulse before this time is in this record or an earlier one
    pulses: list[tuple[float, float | None]]  # peak time and azimuth of each, published or not
    events: list[Event]  # with the train's id in place of the event's


class SteeringTarget(NamedTuple):
    """Where one track's source is."""

    direction: tuple[float, ...]  # unit vector from the array's centre
    position_m: tuple[float, ...] | None
    onset_s: float  # if the track is new, how long ago its sound may have started


class Steering(Message, tag="steering", kw_only=True):
    """Every confirmed track at the end of one localisation window."""

    targets: dict[int, SteeringTarget]  # by track id
