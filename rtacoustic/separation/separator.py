"""Online separation of tracked sources: STFT, spatial filter and overlap-add.

The filter is adaptive, yet the audio must not depend on when it was first requested. So it starts
again at fixed frames, from the last seconds of input, and unrequested frames are only queued: a
late request processes those since the last restart.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtacoustic.array.geometry import Geometry, select_band_hz
from rtacoustic.config import Config
from rtacoustic.dsp.fft import irfft_rows, rfft_rows
from rtacoustic.dsp.frames import make_hann_window
from rtacoustic.dsp.jit import Floats
from rtacoustic.messages.internal import SteeringTarget
from rtacoustic.separation.kernels import MvdrSettings
from rtacoustic.separation.spatial_filter import SpatialFilter
from rtacoustic.stage import WindowSpec

_FRAME_S = 0.064
_HISTORY_S = 4.0  # from which a restarted filter learns; also the longest onset
_MAX_RESTART_INTERVAL_S = 20.0
_MAX_QUEUED_VALUES = 1 << 23  # shortens the interval at high sample rates


class SeparatedBlock(NamedTuple):
    """Consecutive samples of one track."""

    track_id: int
    first_sample: int  # counted from the separator's first input sample
    samples: Floats
    is_last: bool


class _Frame(NamedTuple):
    index: int  # type: ignore[assignment]  # the frame is hops index - 1 and index
    hops: tuple[Floats, Floats]  # each (channels, hop)
    targets: Mapping[int, SteeringTarget]


class _Step(NamedTuple):
    """The work for one frame."""

    frame: _Frame
    replayed_frames: Sequence[_Frame]  # to process first: a restart's history, or a track's onset
    restart_mask: bytes | None  # the usable channels, if the filter restarts


class SourceSeparator:
    """Turns hops of array samples into each track's samples, one hop late."""

    def __init__(self, config: Config, rate_hz: int, mvdr: MvdrSettings | None = None) -> None:
        """With `mvdr`, the output is distortionless, but keeps more of the other sources."""
        self._mvdr = mvdr
        self._geometry, self._band_hz = (
            Geometry.from_config(config),
            select_band_hz(config, rate_hz),
        )
        self.hop = 1 << max(round(math.log2(_FRAME_S * rate_hz / 2)), 4)
        self._frame_spec = WindowSpec(rate_hz, 2 * self.hop, self.hop)
        self._taper = np.sqrt(make_hann_window(2 * self.hop))
        self._tapers = self._taper * self._geometry.polarities.astype(np.float32)[:, None]
        self._hop_s = self.hop / rate_hz
        max_queued_s = _MAX_QUEUED_VALUES / (rate_hz * self._geometry.sensor_count)
        self._restart_interval_s = min(max(max_queued_s, _HISTORY_S), _MAX_RESTART_INTERVAL_S)
        self.reset_state()

    def reset_state(self) -> None:
        self._history: deque[_Frame] = deque(maxlen=math.ceil(_HISTORY_S / self._hop_s))
        silence = np.zeros((self._geometry.sensor_count, self.hop), np.float32)
        self._last_frame = _Frame(-1, (silence, silence), {})
        self._steps: list[_Step] = []
        self._restart_index, self._healthy_mask = 0, b""
        self._overlaps: dict[int, Floats] = {}  # the second half of each track's last frame

    def append_hop(
        self, samples: Floats, targets: Mapping[int, SteeringTarget], healthy: NDArray[np.bool_]
    ) -> None:
        """Queue `samples` (channels, hop). `targets`, by track id, must not be modified later."""
        previous = self._last_frame
        frame = _Frame(previous.index + 1, (previous.hops[1], samples.copy()), targets)
        if not previous.targets:
            self._steps.clear()
            self._overlaps.clear()
        elif self._steps and self._steps[-1].restart_mask is not None:
            del self._steps[:-1]
            self._overlaps.clear()
        if targets or previous.targets:
            self._steps.append(self._plan_step(frame, healthy.tobytes()))
        self._history.append(frame)
        self._last_frame = frame

    def separate_hop(self) -> list[SeparatedBlock]:
        """Return the blocks that the last hop completes. A track's first block has its onset."""
        blocks: list[SeparatedBlock] = []
        for step in self._steps:
            blocks = self._run_step(step)
        self._steps.clear()
        return blocks

    def _plan_step(self, frame: _Frame, healthy_mask: bytes) -> _Step:
        previous_targets = self._last_frame.targets
        must_restart = bool(frame.targets) and (
            not previous_targets
            or healthy_mask != self._healthy_mask
            or (frame.index - self._restart_index) * self._hop_s >= self._restart_interval_s
        )
        if must_restart:
            self._restart_index, self._healthy_mask = frame.index, healthy_mask
        new_ids = frame.targets.keys() - previous_targets.keys()
        if not (must_restart or new_ids):
            return _Step(frame, (), None)
        replayed_frames = []
        for position, earlier in enumerate(list(self._history)):
            age_s = (frame.index - earlier.index) * self._hop_s
            onsets = {
                track_id: target
                for track_id, target in frame.targets.items()
                if track_id in new_ids and age_s <= target.onset_s
            }
            if onsets:
                earlier = earlier._replace(targets={**earlier.targets, **onsets})
                self._history[position] = earlier
            if onsets or must_restart:
                replayed_frames.append(earlier)
        return _Step(frame, replayed_frames, healthy_mask if must_restart else None)

    def _run_step(self, step: _Step) -> list[SeparatedBlock]:
        frame, hop = step.frame, self.hop
        if step.restart_mask is not None:
            healthy = np.frombuffer(step.restart_mask, bool)
            channels = np.flatnonzero(healthy) if healthy.any() else np.arange(len(healthy))
            self._filter = SpatialFilter(self._geometry, channels, self._frame_spec, self._band_hz)
        # Running tracks keep their overlap, so that a changed filter is cross-faded.
        onsets: dict[int, list[Floats]] = {i: [] for i in frame.targets if i not in self._overlaps}
        for earlier in step.replayed_frames:
            for track_id, samples in self._filter_frame(earlier).items():
                if track_id in onsets:
                    onsets[track_id].append(self._add_overlap(track_id, samples))
        first_sample = (frame.index - 1) * hop
        blocks = [
            SeparatedBlock(track_id, first_sample, self._overlaps.pop(track_id), True)
            for track_id in list(self._overlaps)
            if track_id not in frame.targets
        ]
        for track_id, samples in self._filter_frame(frame).items():
            samples, start = self._add_overlap(track_id, samples), first_sample
            if onset := onsets.get(track_id):
                samples, start = np.concatenate([*onset, samples]), start - len(onset) * hop
            blocks.append(SeparatedBlock(track_id, max(start, 0), samples[max(-start, 0) :], False))
        return blocks

    def _filter_frame(self, frame: _Frame) -> dict[int, Floats]:
        """Return each track's tapered frame."""
        samples = (np.concatenate(frame.hops, axis=1) * self._tapers)[self._filter.channels]
        spectra = np.empty((len(samples), self.hop + 1), np.complex64)
        rfft_rows(samples, spectra)
        source_spectra = self._filter.filter_frame(spectra, frame.targets, self._mvdr)
        outputs = np.empty((len(source_spectra), 2 * self.hop), np.float32)
        if frame.targets:
            irfft_rows(source_spectra, outputs)
        return dict(zip(frame.targets, outputs * self._taper, strict=True))

    def _add_overlap(self, track_id: int, samples: Floats) -> Floats:
        completed = samples[: self.hop] + self._overlaps.get(track_id, np.float32(0))
        self._overlaps[track_id] = samples[self.hop :]
        return completed
