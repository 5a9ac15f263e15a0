"""Per-node fusion state: pose, clock offset, buffered windows and their labels."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from rtacoustic.array.angles import wrap_angle_deg
from rtacoustic.fusion.rays import Pose, PoseError, Ray
from rtacoustic.messages.base import Message
from rtacoustic.messages.scene import Track
from rtacoustic.messages.status import Status
from rtacoustic.messages.what import BACKGROUND, UNKNOWN, Classification
from rtacoustic.messages.where import Bearing

MESSAGE_TIMEOUT_S = 0.5  # allowance for a message in transit
WINDOW_MATCH_FRACTION = 0.45  # windows match if their centres are within this fraction of a window

_MAX_WINDOW_COUNT = 4096  # buffered per node while other nodes catch up
_DEFAULT_SOUND_SPEED_MPS = 343.0
_CLOCK_HISTORY_S = 5.0
_CLOCK_STEP_S = 0.1
_MAX_LABEL_AGE_S = 1.0
_MAX_GAP_S = 0.3
_MIN_LABEL_CONFIDENCE = 0.5
_TRACK_GATE_DEG = 15.0


class NodeTimestamp(NamedTuple):
    stream_s: float  # seconds in the node's stream
    clock_s: float  # POSIX time on the node's clock


@dataclass(eq=False)
class NodeWindow:
    """The bearings, tracks and prediction of one window of one node."""

    centre: NodeTimestamp
    length_s: float
    prediction: Classification | None  # for the whole mixture
    bearings: list[Bearing] = field(default_factory=list)
    tracks: list[Track] = field(default_factory=list)
    rays: list[Ray] | None = None  # built lazily, after the labels have arrived


class Node:
    """The state of one node's message stream.

    Shared time is the node's clock minus `epoch_s`, or its stream time if `epoch_s` is None.
    """

    def __init__(self, name: str, pose_error: PoseError) -> None:
        self.name = name
        self.status: Status | None = None
        self.pose: Pose | None = None
        self.last_received_s = 0.0  # arrival of its last message, on the local clock
        self.stream_start_s: float | None = None  # POSIX time of stream time 0
        self.epoch_s: float | None = None
        self.windows: deque[NodeWindow] = deque(maxlen=_MAX_WINDOW_COUNT)
        self.has_mirror_ambiguity = False  # of its last bearing
        self.outlier_count, self.last_outlier_s = 0, 0.0  # consecutive windows that fit no fix
        self._pose_error = pose_error
        self._watermark, self._watermark_received_s = NodeTimestamp(-math.inf, -math.inf), 0.0
        self._window_s = 0.0
        self._clock_offsets: deque[tuple[float, float]] = deque(maxlen=256)
        self._prediction: Classification | None = None

    @property
    def centre_m(self) -> tuple[float, float, float]:
        assert self.pose is not None
        return self.pose.centre_m

    @property
    def speed_mps(self) -> float:
        return (self.status and self.status.sound_speed_mps) or _DEFAULT_SOUND_SPEED_MPS

    @property
    def clock_offset_s(self) -> float:
        """Its clock minus the local clock, from the recent message with the lowest latency."""
        since_s = self._clock_offsets[-1][0] - _CLOCK_HISTORY_S
        return max(
            clock_offset_s for time_s, clock_offset_s in self._clock_offsets if time_s >= since_s
        )

    def handle_message(self, message: Message, now_s: float) -> None:
        """Update the node's state with `message`, received at local POSIX time `now_s`."""
        self.last_received_s = now_s
        match message:
            case Status():
                self.status, self.pose = message, None
                if message.origin_m is not None and message.heading_deg is not None:
                    self.pose = Pose(message, self._pose_error)
                self._advance_watermark(message, now_s)
            case Bearing():
                self._window_s = message.end_s - message.start_s
                self.has_mirror_ambiguity = self.pose is not None and self.pose.may_be_mirrored(
                    message
                )
                if centre := self._advance_watermark(message, now_s):
                    self._get_or_create_window(centre, message).bearings.append(message)
            case Track() if not message.ended:
                # Bearings may be a few windows ahead of tracks.
                windows = (
                    candidate
                    for candidate in reversed(self.windows)
                    if candidate.bearings[0].end_s <= message.end_s
                )
                if (window := next(windows, None)) and window.bearings[0].end_s == message.end_s:
                    window.tracks.append(message)
            case Classification():
                self._prediction = message

    def to_shared_time_s(self, timestamp: NodeTimestamp) -> float:
        return timestamp.stream_s if self.epoch_s is None else timestamp.clock_s - self.epoch_s

    def compute_watermark_s(self, now_s: float) -> float:
        """Return the watermark: the shared time before which no more windows are expected.

        It advances in real time after `MESSAGE_TIMEOUT_S` without messages.
        """
        return self.to_shared_time_s(self._watermark) + max(
            0.0, now_s - self._watermark_received_s - MESSAGE_TIMEOUT_S
        )

    def find_window_after(self, time_s: float) -> NodeWindow | None:
        return next(
            (window for window in self.windows if self.to_shared_time_s(window.centre) > time_s),
            None,
        )

    def get_rays_at(self, time_s: float, tolerance_s: float = 0.0) -> list[Ray]:
        """Return the rays of the window nearest to shared `time_s`; empty if none is close."""
        nearest_window, min_distance_s = None, math.inf
        for window in self.windows:
            if (distance_s := abs(self.to_shared_time_s(window.centre) - time_s)) > min_distance_s:
                break
            nearest_window, min_distance_s = window, distance_s
        if not (
            nearest_window
            and self.pose
            and min_distance_s < WINDOW_MATCH_FRACTION * nearest_window.length_s + tolerance_s
        ):
            return []
        if nearest_window.rays is None:
            rays = (
                self.pose.build_ray(self, bearing, _find_label(nearest_window, bearing))
                for bearing in nearest_window.bearings
            )
            nearest_window.rays = list(filter(None, rays))
        return nearest_window.rays

    def record_consistency(self, is_consistent: bool, now_s: float) -> None:
        self.outlier_count, self.last_outlier_s = (
            (0, 0.0) if is_consistent else (self.outlier_count + 1, now_s)
        )

    def discard_windows(self, before_s: float) -> None:
        while self.windows and self.to_shared_time_s(self.windows[0].centre) < before_s:
            self.windows.popleft()

    def _advance_watermark(self, message: Message, now_s: float) -> NodeTimestamp | None:
        """Update the clock offset and watermark; return the centre of the message's last window."""
        if message.time is None:
            return None
        stream_start_s = message.time.timestamp() - message.start_s
        if (
            self.stream_start_s is not None
            and abs(stream_start_s - self.stream_start_s) > _CLOCK_STEP_S
        ):
            self._clock_offsets.clear()
        self.stream_start_s = stream_start_s
        self._clock_offsets.append((now_s, stream_start_s + message.end_s - now_s))
        centre_s = message.end_s - self._window_s / 2
        self._watermark, self._watermark_received_s = (
            NodeTimestamp(centre_s, stream_start_s + centre_s),
            now_s,
        )
        return self._watermark

    def _get_or_create_window(self, centre: NodeTimestamp, bearing: Bearing) -> NodeWindow:
        """Return the window that `bearing` belongs to, appending a new one if necessary."""
        elapsed_s = centre.clock_s - self.windows[-1].centre.clock_s if self.windows else math.inf
        if elapsed_s < -_CLOCK_STEP_S:
            self.windows.clear()  # the clock stepped back, so they would lie in the future
        elif bearing.rank > 0 and elapsed_s < WINDOW_MATCH_FRACTION * self._window_s:
            return self.windows[-1]
        elif elapsed_s > _MAX_GAP_S + self._window_s:
            self._prediction = None  # it may describe the source before the gap
        self.windows.append(NodeWindow(centre, self._window_s, self._prediction))
        return self.windows[-1]


def _find_label(window: NodeWindow, bearing: Bearing) -> str | None:
    """Return the label of the track nearest `bearing` or, for a single source, of the mixture."""

    def compute_separation_deg(track: Track) -> float:
        if track.azimuth_deg is None or bearing.azimuth_deg is None:
            return math.inf
        return abs(wrap_angle_deg(track.azimuth_deg - bearing.azimuth_deg))

    label_source: Track | Classification | None = min(
        window.tracks, key=compute_separation_deg, default=None
    )
    if not (
        isinstance(label_source, Track)
        and label_source.label
        and compute_separation_deg(label_source) < _TRACK_GATE_DEG
    ):
        label_source = window.prediction
        if (
            not label_source
            or len(window.bearings) > 1
            or label_source.end_s < window.centre.stream_s - _MAX_LABEL_AGE_S
        ):
            return None
    is_confident = (label_source.confidence or 0.0) >= _MIN_LABEL_CONFIDENCE
    return (
        label_source.label
        if is_confident and label_source.label not in (UNKNOWN, BACKGROUND)
        else None
    )
