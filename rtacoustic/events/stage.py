"""The pipeline stage that produces the `event` topic: one event for each sound."""

import math
from collections.abc import Sequence

from rtacoustic.array.geometry import Geometry
from rtacoustic.events.calls import CallFinder
from rtacoustic.events.direction import DirectionEstimator
from rtacoustic.events.foreground import ForegroundLocator
from rtacoustic.events.labels import EventLabeller, check_min_confidence
from rtacoustic.events.levels import LevelMeter
from rtacoustic.events.noise_floor import NoiseFloor
from rtacoustic.events.reporter import EventReporter
from rtacoustic.events.resources import EventResources
from rtacoustic.events.sounds import SoundFinder
from rtacoustic.events.spectrogram import Block, BlockAnalyser
from rtacoustic.levels.calibration import LevelCalibration
from rtacoustic.locate.stage import get_locate_window
from rtacoustic.messages.base import Message
from rtacoustic.messages.internal import Detection, LabelEvidence
from rtacoustic.messages.scene import Event, Track
from rtacoustic.messages.what import UNKNOWN
from rtacoustic.stage import Stage, StageContext, WindowBatch
lazy from rtacoustic.recognize.classifier import Classifier
lazy from rtacoustic.recognize.detector import Detector

_LOOK_AHEAD_BLOCK_COUNT = 6  # at the start, to find the floor beneath a sound that is already on


class EventStage(Stage):
    """Finds sounds by their level, or calls with a detector, and measures each."""

    topics = ("event",)
    upstream_topics = ("class", "bearing", "fix", "track", "label_evidence", "detection")

    def __init__(self, context: StageContext) -> None:
        config, rate_hz = context.config, context.sample_rate
        is_array = len(config.array.positions_m or ()) > 1
        # In step with the bearings, the daemon wakes once for both.
        locate_hop = get_locate_window(config, rate_hz).hop if is_array else None
        self._analyser = analyser = BlockAnalyser(rate_hz, config.event.band_hz, locate_hop)
        self.window, self._channel_count = analyser.window, context.channel_count
        classifier = Classifier.load(config.classify.model) if config.classify.model else None
        detector = None
        if config.detect.model:
            detector = Detector.load(config.detect.model).apply_settings(config.event)
        check_min_confidence(
            config.event, [label for m in (classifier, detector) if m for label in m.labels]
        )
        self._history_s = detector.max_latency_s + 1.0 if detector else 0.0
        self._finds_calls, self._finds_sounds = bool(detector), bool(classifier or not detector)
        self._resources = EventResources(
            config.event,
            analyser.hop_s,
            LevelMeter(analyser, LevelCalibration(config, context.channel_count)),
            ForegroundLocator(context, analyser, self._history_s) if is_array else None,
            DirectionEstimator(Geometry.from_config(config), config.array.heading_deg)
            if is_array
            else None,
            EventLabeller(classifier.event_scorer, config.event) if classifier else None,
            classifier.length / classifier.rate_hz if classifier else 0.0,
        )
        # Beside a detector, its calls would be reported again as unknown sounds.
        reports_unknown = not (detector or config.event.get_min_confidence(UNKNOWN))
        self._reporter = EventReporter(context, self._resources, reports_unknown=reports_unknown)
        self._reset_state()

    def process(self, batch: WindowBatch) -> list[Event]:
        events: list[Event] = []
        for i in range(batch.window_count):
            block = self._analyser.analyse_block(
                batch.get_samples(i), batch.healthy[i], *batch.get_times_s(i)
            )
            if self._finders:
                events += self._process_block(block, batch.upstream[i])
                self._floor.add_block(block)
            else:  # the first blocks wait for a noise floor
                self._floor.add_block(block)
                self._first_blocks.append((block, batch.upstream[i]))
                if len(self._first_blocks) == _LOOK_AHEAD_BLOCK_COUNT:
                    events += self._process_first_blocks()
        return events

    def finish(self, tail: WindowBatch) -> list[Event]:
        events: list[Event] = []
        if tail.sample_count:
            block = self._analyser.analyse_block(
                tail.get_samples(), tail.healthy[0], *tail.get_times_s()
            )
            if self._finders:
                events += self._process_block(block, ())
            else:
                self._floor.add_block(block)
                self._first_blocks.append((block, ()))
        if self._first_blocks:
            self._floor.use_available_blocks()
            events += self._process_first_blocks()
        self._add_upstream(tail.upstream[0])
        if self._sounds:
            self._sounds.close_events()
        for finder in self._finders:
            events += self._reporter.report_events(finder.events, math.inf)
        self._reset_state()
        return events

    def _reset_state(self) -> None:
        self._analyser.reset_state()
        if self._resources.locator:
            self._resources.locator.reset_state()
        self._floor = NoiseFloor(self._channel_count, self._analyser.white_powers)
        self._first_blocks: list[tuple[Block, Sequence[Message]]] = []
        self._sounds: SoundFinder | None = None
        self._calls: CallFinder | None = None
        self._finders: list[SoundFinder | CallFinder] = []

    def _process_first_blocks(self) -> list[Event]:
        blocks, self._first_blocks = self._first_blocks, []
        if self._finds_sounds:
            self._sounds = SoundFinder(blocks[0][0].start_s, self._floor, self._resources)
        if self._finds_calls:
            self._calls = CallFinder(self._resources, self._history_s)
        self._finders = [finder for finder in (self._sounds, self._calls) if finder]
        return [event for block in blocks for event in self._process_block(*block)]

    def _process_block(self, block: Block, upstream: Sequence[Message]) -> list[Event]:
        if self._resources.locator:
            self._resources.locator.add_block(block)
        if self._sounds:
            self._sounds.add_block(block, upstream)
        if self._calls:
            self._calls.add_block(block, self._floor.powers)
        self._add_upstream(upstream)
        return [
            event
            for finder in self._finders
            for event in self._reporter.report_events(finder.events, block.end_s)
        ]

    def _add_upstream(self, upstream: Sequence[Message]) -> None:
        if self._calls:
            self._calls.add_detections([m for m in upstream if isinstance(m, Detection)])
        if tracks := [m for m in upstream if isinstance(m, Track)]:
            for finder in self._finders:
                self._reporter.link_tracks(finder.events, tracks)
        if self._sounds:
            self._sounds.add_evidence([m for m in upstream if isinstance(m, LabelEvidence)])
