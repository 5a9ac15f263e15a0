"""Separation of a stored event's source from its clip."""

import math
from collections.abc import Sequence

import numpy as np

from rtacoustic.array.angles import spherical_to_cartesian
from rtacoustic.dsp.jit import Floats
from rtacoustic.messages.internal import SteeringTarget
from rtacoustic.separation.separator import SourceSeparator
from rtacoustic.store.clip_layout import ClipLayout
from rtacoustic.store.event_table import StoredEvent

_MARGIN_S = 0.2  # a source is steered at from this long before its event until as long after


def separate_event(
    samples: Floats,
    rate_hz: int,
    layout: ClipLayout,
    event: StoredEvent,
    concurrent_events: Sequence[StoredEvent],
) -> Floats:
    """Return the source of `event` (samples,) from its clip's `samples` (samples, channels).

    The located `concurrent_events` of other tracks are suppressed. The pre-roll only trains the
    filter, so its output is silent.
    """
    separator = SourceSeparator(layout.make_config(), rate_hz)
    hop, sample_count = separator.hop, len(samples)
    if layout.channels:
        samples = samples[:, np.array(layout.channels) - 1]
    healthy = np.ptp(samples, axis=0) > 0
    interferers = [
        other
        for other in concurrent_events
        if other["azimuth_deg"] is not None
        and (other["track"] is None or other["track"] != event["track"])
    ]
    sources = [
        (e["id"], _make_target(e), e["start_s"], e["start_s"] + e["duration_s"])
        for e in interferers
    ]
    sources.append((event["id"], _make_target(event), event["start_s"], math.inf))
    clip_start_s = event["start_s"] - event["clip_offset_s"]
    output = np.zeros(sample_count + 2 * hop, np.float32)
    targets: dict[int, SteeringTarget] = {}
    for start in range(0, sample_count + hop, hop):
        time_s = clip_start_s + start / rate_hz
        active_targets = {
            event_id: target
            for event_id, target, start_s, end_s in sources
            if start_s - _MARGIN_S <= time_s < end_s + _MARGIN_S
        }
        if active_targets != targets:  # the filter steers again for each new mapping
            targets = active_targets
        hop_samples = samples[start : start + hop].T
        padding = ((0, 0), (0, hop - hop_samples.shape[1]))
        separator.append_hop(np.pad(hop_samples, padding), targets, healthy)
        for block in separator.separate_hop():
            if block.track_id == event["id"]:
                output[block.first_sample :][: len(block.samples)] = block.samples
    return output[:sample_count]


def _make_target(event: StoredEvent) -> SteeringTarget:
    direction = spherical_to_cartesian(event["azimuth_deg"], 1.0, event["elevation_deg"] or 0.0)
    position_m = None if event["x_m"] is None else (event["x_m"], event["y_m"], event["z_m"] or 0.0)
    return SteeringTarget(tuple(direction.tolist()), position_m, onset_s=0.0)
