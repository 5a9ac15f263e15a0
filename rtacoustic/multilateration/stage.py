"""The pipeline stage of a sparse array: for each sound a fix, a bearing, a track and an event."""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np
from msgspec.structs import replace

from rtacoustic.array.angles import compute_angles_deg, convert_to_compass_deg
from rtacoustic.dsp.jit import Floats
from rtacoustic.events.spectrogram import BlockAnalyser
from rtacoustic.messages.base import Message
from rtacoustic.messages.internal import Detection
from rtacoustic.messages.scene import Event
from rtacoustic.messages.where import Bearing, Delays, Fix
from rtacoustic.multilateration.association import OnsetAssociator
from rtacoustic.multilateration.correlation import MAX_TEMPLATE_S
from rtacoustic.multilateration.events import SoundEventReporter
from rtacoustic.multilateration.grid import TdoaGrid
from rtacoustic.multilateration.history import BlockHistory
from rtacoustic.multilateration.hypotheses import HypothesisSearch
from rtacoustic.multilateration.locator import SoundLocator
from rtacoustic.multilateration.onsets import OnsetPicker
from rtacoustic.multilateration.site import build_region, select_onset_band_hz
from rtacoustic.multilateration.solver import Multilaterator
from rtacoustic.multilateration.sound import Sound
from rtacoustic.multilateration.tracks import FixLinker
from rtacoustic.stage import Stage, StageContext, WindowBatch

_PICK_INTERVAL_BLOCK_COUNT = 4  # picking has a fixed cost for its look-ahead and look-back
_DIRECTION_FIELDS = ("azimuth_deg", "error_deg", "compass_deg", "ambiguity")


class MultilaterationStage(Stage):
    """Picks onsets on each sensor, associates them, and reports each sound at its emission time."""

    topics = ("delays", "bearing", "fix", "track", "event")
    upstream_topics = ("detection",)

    def __init__(self, context: StageContext) -> None:
        self._context, config = context, context.config
        self._region = region = build_region(config)
        self._geometry = region.geometry
        self._band_hz = select_onset_band_hz(config, context.sample_rate)
        self._analyser = BlockAnalyser(context.sample_rate, config.event.band_hz)
        self.window = self._analyser.window
        self._picker = OnsetPicker(context.sample_rate, self._band_hz, context.channel_count)
        self._solver, self._grid = Multilaterator(region), TdoaGrid(region)
        self._reporter = SoundEventReporter(context, self._analyser)
        self._linker = FixLinker(lambda: context.stream.allocate_id("track"))
        self._reset_state()

    def process(self, batch: WindowBatch) -> list[Message]:
        messages: list[Message] = []
        for i in range(batch.window_count):
            self._add_block(batch, i)
            if len(self._unpicked) == _PICK_INTERVAL_BLOCK_COUNT:
                messages += self._report_sounds(batch.origin_s, is_last=False)
        return messages

    def finish(self, tail: WindowBatch) -> list[Message]:
        self._add_block(tail, 0)
        messages = list(self._report_sounds(tail.origin_s, is_last=True))
        self._reset_state()
        return messages

    def _reset_state(self) -> None:
        self._analyser.reset_state()
        self._picker.reset_state()
        self._reporter.reset_state()
        self._unpicked: list[Floats] = []
        self._detections: list[Detection] = []
        self._history = history = BlockHistory(self._analyser, self._geometry.sensor_count)
        self._associator = OnsetAssociator(
            self._geometry,
            HypothesisSearch(self._solver, self._grid),
            SoundLocator(self._solver, self._grid, history, self._band_hz),
            history,
        )

    def _add_block(self, batch: WindowBatch, i: int) -> None:
        samples, healthy = batch.get_samples(i), batch.healthy[i]
        self._unpicked.append(samples * healthy[:, None])
        self._detections += [m for m in batch.upstream[i] if isinstance(m, Detection)]
        if samples.size:
            start, rate_hz = (batch.first_window_index + i) * self.window.hop, self.window.rate_hz
            times_s = start / rate_hz, (start + samples.shape[1]) / rate_hz
            self._history.add_block(self._analyser.analyse_block(samples, healthy, *times_s))

    def _report_sounds(self, origin_s: float, *, is_last: bool) -> Iterator[Message]:
        samples, self._unpicked = np.concatenate(self._unpicked, axis=1), []
        onsets = self._picker.process_samples(samples, is_last=is_last)
        delays_s = self._geometry.channel_delays_s
        for onset in onsets:
            onset.time_s -= float(delays_s[onset.sensor])
        known_until_s = math.inf if is_last else self._picker.complete_s - delays_s.max()
        for sound in self._associator.process_onsets(onsets, known_until_s):
            yield from self._report_sound(sound, origin_s)
        complete_s = self._associator.complete_s
        oldest_s = min(complete_s, self._reporter.oldest_arrival_s)
        self._reporter.add_detections(self._detections, origin_s + oldest_s)
        self._detections = []
        yield from self._reporter.report_events(self._history, complete_s, origin_s)
        yield from self._linker.end_tracks(origin_s + complete_s)
        self._history.discard_before(oldest_s - self._geometry.max_delay_s - 3 * MAX_TEMPLATE_S)

    def _report_sound(self, sound: Sound, origin_s: float) -> Iterator[Message]:
        region = self._region
        has_fix = region.is_resolved(sound.point_m, sound.error_m) and (
            region.compute_distance_outside_m(sound.point_m) <= sound.error_m
        )
        # Without a range the emission time is unknown. A sound may precede the first sample.
        start_s = max(origin_s + (sound.emission_s if has_fix else sound.first_arrival_s), 0.0)
        end_s = max(origin_s + float(sound.arrivals_s[sound.is_measured].max()), start_s)
        event = Event(
            start_s=start_s,
            end_s=end_s,
            id=0,
            phase="start",
            label=None,
            confidence=None,
            peak_db=-math.inf,
        )
        if math.isfinite(sound.error_m):
            bearing = self._build_bearing(sound, start_s, end_s)
            if self._context.config.locate.is_azimuth_ignored(bearing.azimuth_deg):
                return
            yield _build_delays(sound, start_s, end_s)
            yield bearing
            event = replace(event, **{name: getattr(bearing, name) for name in _DIRECTION_FIELDS})
            if has_fix:
                x_m, y_m, z_m = sound.point_m.tolist()
                fix = Fix(
                    start_s=start_s,
                    end_s=end_s,
                    x_m=x_m,
                    y_m=y_m,
                    z_m=z_m,
                    error_m=sound.error_m,
                    method="geometry",
                    frame="array",
                )
                track = self._linker.link_fix(fix, bearing)
                yield from (fix, track)
                event = replace(
                    event, x_m=x_m, y_m=y_m, z_m=z_m, error_m=fix.error_m, track=track.id
                )
        self._reporter.open_event(self._history, sound, event)

    def _build_bearing(self, sound: Sound, start_s: float, end_s: float) -> Bearing:
        """Return the direction from the centroid of the sensors to the sound."""
        azimuth_deg, _ = compute_angles_deg(sound.point_m - self._geometry.centre_m)
        return Bearing(
            start_s=start_s,
            end_s=end_s,
            azimuth_deg=azimuth_deg,
            elevation_deg=None,
            error_deg=sound.azimuth_error_deg,
            elevation_error_deg=None,
            strength=float(sound.is_measured.mean()),
            rank=0,
            ambiguity="cone" if self._geometry.shape == "line" else "none",
            compass_deg=convert_to_compass_deg(azimuth_deg, self._context.config.array.heading_deg),
        )


def _build_delays(sound: Sound, start_s: float, end_s: float) -> Delays:
    pairs = list(combinations(np.flatnonzero(sound.is_measured).tolist(), 2))
    return Delays(
        start_s=start_s,
        end_s=end_s,
        pairs=[(first + 1, second + 1) for first, second in pairs],
        delays_s=[float(sound.arrivals_s[b] - sound.arrivals_s[a]) for a, b in pairs],
        strengths=[float(sound.correlations[a] * sound.correlations[b]) for a, b in pairs],
    )
