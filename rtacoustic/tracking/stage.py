"""The pipeline stage that produces the `track` topic: labelled source tracks."""

import math
from collections.abc import Sequence

from rtacoustic.array.angles import convert_to_compass_deg
from rtacoustic.array.geometry import Geometry
from rtacoustic.locate.stage import get_locate_window
from rtacoustic.messages.base import Message
from rtacoustic.messages.internal import LabelEvidence, Steering
from rtacoustic.messages.scene import Track
from rtacoustic.messages.what import Classification
from rtacoustic.stage import Stage, StageContext, WindowBatch
from rtacoustic.tracking.observation import collect_observations
from rtacoustic.tracking.steering import build_steering_targets
from rtacoustic.tracking.track_classifier import TrackClassifier
from rtacoustic.tracking.track_state import TrackState
from rtacoustic.tracking.tracker import Tracker


class TrackStage(Stage):
    """Reports the `max_sources` most recently detected tracks; unreported ones keep their ids."""

    topics = ("track", "label_evidence", "steering")
    upstream_topics = ("bearing", "fix", "class")

    def __init__(self, context: StageContext) -> None:
        self._config = config = context.config
        self.window = get_locate_window(config, context.sample_rate)
        geometry = Geometry.from_config(config)
        centre_m, min_range_m = geometry.centre_m.tolist(), geometry.aperture_m / 2
        self._tracker = Tracker(
            self.window.hop / self.window.rate_hz,
            lambda: context.stream.allocate_id("track"),
            lambda position_m: max(math.dist(position_m, centre_m), min_range_m),
        )
        self._track_classifier = TrackClassifier(config, self.window)
        self._window_times_s = (0.0, 0.0)

    def process(self, batch: WindowBatch) -> Sequence[Message]:
        messages: list[Message] = []
        for i, upstream_messages in enumerate(batch.upstream):
            self._window_times_s = batch.get_times_s(i)
            ended_targets = self._tracker.process_window(
                collect_observations(upstream_messages), self._window_times_s[1]
            )
            confirmed_targets = [
                target for target in self._tracker.targets if target.id is not None
            ]
            start_s, end_s = self._window_times_s
            if "steering" in batch.requested_topics or self._track_classifier.separates_tracks:
                steering_targets = build_steering_targets(confirmed_targets, start_s, end_s)
                messages.append(Steering(start_s=start_s, end_s=end_s, targets=steering_targets))
                self._track_classifier.separate_window(batch, i, steering_targets)
            for message in upstream_messages:
                if isinstance(message, Classification):
                    evidence = self._track_classifier.label_tracks(confirmed_targets, message)
                    messages += [
                        LabelEvidence(start_s=start_s, end_s=end_s, values=values, track=target.id)
                        for target, values in evidence.items()
                    ]
            if "track" in batch.requested_topics:
                messages += [self._build_track_message(target, True) for target in ended_targets]
                messages += [
                    self._build_track_message(target, False)
                    for target in self._select_most_recent(confirmed_targets)
                ]
        return messages

    def finish(self, tail: WindowBatch) -> Sequence[Track]:
        confirmed_targets = [target for target in self._tracker.targets if target.id is not None]
        for message in tail.upstream[0]:
            if isinstance(message, Classification):
                self._track_classifier.label_tracks(confirmed_targets, message)
        tracks = [self._build_track_message(target, True) for target in confirmed_targets]
        self._tracker.targets.clear()
        self._track_classifier.clear_audio()
        return tracks

    def _select_most_recent(self, targets: list[TrackState]) -> list[TrackState]:
        max_count = self._config.locate.max_sources
        if len(targets) <= max_count:
            return targets
        most_recent = sorted(targets, key=lambda target: -target.last_detected_s)[:max_count]
        return [target for target in targets if target in most_recent]

    def _build_track_message(self, target: TrackState, ended: bool) -> Track:
        azimuth, elevation = target.azimuth, target.elevation
        azimuth_deg = azimuth.value % 360 % 360 if azimuth else None
        track = Track(
            start_s=self._window_times_s[0],
            end_s=self._window_times_s[1],
            id=target.id or 0,
            azimuth_deg=azimuth_deg,
            elevation_deg=elevation.value if elevation else None,
            error_deg=min(azimuth.error_bound, 180.0) if azimuth else None,
            elevation_error_deg=min(elevation.error_bound, 180.0) if elevation else None,
            compass_deg=convert_to_compass_deg(azimuth_deg, self._config.array.heading_deg),
            label=target.votes.label,
            confidence=target.votes.confidence,
            heard=target.last_detected_s == self._window_times_s[1],
            ended=ended,
            ambiguity=target.last_bearing.ambiguity,
            alternate_azimuth_deg=target.compute_alternate_azimuth_deg(),
        )
        if target.position:
            track.x_m, track.y_m, track.z_m = (axis_filter.value for axis_filter in target.position)
            track.error_m = max(axis_filter.error_bound for axis_filter in target.position)
        return track
