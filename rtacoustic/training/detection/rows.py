"""A bounded sample of training frames: calls, their edges, background and hard negatives."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.features.frame_context import compress_features, pool_context
from rtacoustic.neural.arrays import iter_blocks
from rtacoustic.neural.layers import Network
from rtacoustic.progress import ProgressCallback
from rtacoustic.training.detection.augmentation import generate_outliers, simulate_noise, vary_rows
from rtacoustic.training.detection.scales import ClassScale
from rtacoustic.training.detection.segments import Segment, SpectrogramStore

MINING_STRIDE = 3
NO_FOLD = -1  # of rows that are never held out

_MAX_CALL_ROW_COUNT, _MAX_ROWS_PER_CALL = 7000, 120
_EDGE_ROW_RATIO, _BACKGROUND_ROW_RATIO, _HARD_ROW_RATIO = 0.7, 1.0, 0.6  # to the call rows
_MIN_HARD_POSTERIOR = 0.1
_AUGMENTED_FRACTION = 0.75
_MAX_LOG_STRETCH = 0.15
_OUTLIER_ROW_RATIO, _NOISE_ROW_COUNT = 0.35, 1200


class FrameChoice(NamedTuple):
    """Frames of one segment, which may repeat."""

    frame_indices: Ints  # from the segment's start
    channel_indices: Ints
    targets: Ints  # 0 for background, else 1 + the class index


class TrainingRows(NamedTuple):
    features: Floats  # (rows, features)
    targets: Ints
    folds: Ints


class _CallFrames(NamedTuple):
    target: int
    start: int
    core_start: int
    core_end: int
    end: int
    channels: tuple[int, ...]


class FrameSampler:
    """Draws the training rows. Their number is bounded, whatever the length of the audio."""

    def __init__(
        self,
        store: SpectrogramStore,
        segments: Sequence[Segment],
        scales: Sequence[ClassScale],
        rng: np.random.Generator,
    ) -> None:
        self._store, self._segments, self._scales, self._rng = store, segments, scales, rng
        self._targets = {scale.label: 1 + index for index, scale in enumerate(scales)}
        counts = Counter(call.label for segment in segments for call in segment.calls)
        self._call_row_count = min(_MAX_CALL_ROW_COUNT, _MAX_ROWS_PER_CALL * counts.total())
        # A class gets rows in proportion to the square root of its call count.
        row_scale = self._call_row_count / sum(map(math.sqrt, counts.values()))
        self._rows_per_call = [0.0] + [row_scale / math.sqrt(counts[s.label] or 1) for s in scales]
        self._background_rate = (
            _BACKGROUND_ROW_RATIO * max(self._call_row_count, _MAX_CALL_ROW_COUNT / 2)
        ) / sum(segment.frame_count for segment in segments)
        self._call_channels: dict[tuple[Segment, _CallFrames], int] = {}
        self._hard_negatives: dict[Segment, FrameChoice] = {}

    @property
    def is_mining_useful(self) -> bool:
        """True if random rows leave out much of the background, or a call's channel is in doubt."""
        return self._background_rate < 1 / MINING_STRIDE or any(
            self._store.get_channel_count(segment) > 1 for segment in self._segments
        )

    def _locate_calls(self, segment: Segment) -> list[_CallFrames]:
        located = []
        for call in segment.calls:
            target = self._targets[call.label]
            margin_s = min(self._scales[target - 1].margin_s, 0.3 * (call.end_s - call.start_s))
            start, core_start, core_end, end = (
                round(self._store.layout.get_frame_index(time_s)) - segment.start_frame
                for time_s in (
                    call.start_s,
                    call.start_s + margin_s,
                    call.end_s - margin_s,
                    call.end_s,
                )
            )
            core_start = min(max(core_start, 0), segment.frame_count - 1)
            core_end = min(max(core_end, core_start + 1), segment.frame_count)
            located.append(
                _CallFrames(
                    target,
                    max(min(start, core_start), 0),
                    core_start,
                    core_end,
                    max(end, core_end),
                    call.channels,
                )
            )
        return located

    def _label_frames(self, segment: Segment, calls: Sequence[_CallFrames]) -> Ints:
        """Return each frame's target. Where calls overlap, the shorter one prevails."""
        targets = np.zeros(segment.frame_count, np.int64)
        for call in sorted(calls, key=lambda call: call.start - call.end):
            targets[call.core_start : call.core_end] = call.target
        return targets

    def mine_hard_negatives(self, network: Network, progress: ProgressCallback) -> None:
        """Keep the background frames that `network` most mistakes for calls, for `draw_rows`.

        Also assign each call to the channel on which `network` detects it best.
        """
        max_count = round(_HARD_ROW_RATIO * max(self._call_row_count, _MAX_CALL_ROW_COUNT / 2))
        candidates = np.zeros((0, 4))  # priority, segment, frame, channel
        for index, segment in enumerate(self._segments):
            progress("Mining hard negatives", index, len(self._segments))
            scores = 1 - self._store.score_segment(segment, network, MINING_STRIDE)[:, :, 0]
            calls = self._locate_calls(segment)
            rows = [slice(c.start // MINING_STRIDE, c.end // MINING_STRIDE + 1) for c in calls]
            for call, call_rows in zip(calls, rows, strict=True):
                self._call_channels[segment, call] = self._store.select_channel(
                    segment, call.channels, scores[call_rows].sum(axis=0, dtype=float)
                )
            for call_rows in rows:
                scores[call_rows] = 0
            frames, channels = np.nonzero(scores > _MIN_HARD_POSTERIOR)
            # Weighted reservoir sampling (Efraimidis and Spirakis, 2006).
            priorities = self._rng.random(len(frames)) ** (1 / scores[frames, channels])
            found = [priorities, np.full(len(frames), index), frames * MINING_STRIDE, channels]
            candidates = np.vstack([candidates, np.transpose(found)])
            candidates = candidates[np.argsort(-candidates[:, 0])[:max_count]]
        repeat_count = min(max_count // max(len(candidates), 1), MINING_STRIDE)
        kept = candidates[:, 1:].astype(np.int64).repeat(repeat_count, axis=0)
        for index in np.unique(kept[:, 0]).tolist():
            _, frames, channels = kept[kept[:, 0] == index].T
            self._hard_negatives[self._segments[index]] = FrameChoice(frames, channels, 0 * frames)

    def _draw_indices(self, start: int, end: int, mean_count: float) -> Ints:
        """Return a stratified sample of `range(start, end)` with `mean_count` expected members."""
        count = int(mean_count + self._rng.random())
        positions = (np.arange(count) + self._rng.random(count)) / max(count, 1)
        return start + (positions * (end - start)).astype(np.int64)

    def _choose_frames(self, segment: Segment, snr: Doubles) -> Iterator[FrameChoice]:
        """Yield frames of `segment`, given its SNR (frames, channels) summed over the bands."""
        calls = self._locate_calls(segment)
        targets = self._label_frames(segment, calls)
        channels = self._rng.integers(snr.shape[1], size=len(targets))
        contrast = snr - np.median(snr, axis=0)
        for call in calls:
            loudest_channel = self._store.select_channel(
                segment, call.channels, contrast[call.start : call.end].sum(axis=0)
            )
            channel = self._call_channels.get((segment, call), loudest_channel)
            channels[call.start : call.end] = channel
            row_count = self._rows_per_call[call.target]
            flank = max((call.end - call.start) // 4, 2)
            edge_count = row_count * _EDGE_ROW_RATIO / 2
            frames = np.concatenate(
                [
                    self._draw_indices(call.core_start, call.core_end, row_count),
                    self._draw_indices(call.start - flank, call.core_start, edge_count),
                    self._draw_indices(call.core_end, call.end + flank, edge_count),
                ]
            )
            frames = frames[(frames >= 0) & (frames < len(targets))]
            frames = frames[(targets[frames] == 0) | ((frames >= call.start) & (frames < call.end))]
            yield FrameChoice(frames, np.full(len(frames), channel), targets[frames])
        frames = self._draw_indices(0, len(targets), self._background_rate * len(targets))
        frames = frames[targets[frames] == 0]
        yield FrameChoice(frames, channels[frames], targets[frames])
        if segment in self._hard_negatives:
            yield self._hard_negatives[segment]

    def draw_rows(self) -> TrainingRows:
        """Return a new sample of rows, most of them augmented."""
        rng, context_edges = self._rng, np.array(self._store.layout.context_edges)
        pooled_parts, target_parts, fold_parts, varied_parts = [], [], [], []
        for segment in self._segments:
            snr, first_index = self._store.read_snr(segment)
            summed_snr = snr[first_index : first_index + segment.frame_count].sum(
                axis=2, dtype=float
            )
            frames, channels, targets = map(
                np.concatenate, zip(*self._choose_frames(segment, summed_snr), strict=True)
            )
            is_varied = rng.random(len(frames)) < _AUGMENTED_FRACTION
            stretch = np.exp(is_varied * rng.uniform(-1, 1, len(frames)) * _MAX_LOG_STRETCH)
            edges = np.round((context_edges - 0.5) * stretch[:, None] + 0.5).astype(np.int64)
            edges = np.where((np.diff(edges) > 0).all(axis=1)[:, None], edges, context_edges)
            for channel in np.unique(channels).tolist():
                rows = channels == channel
                pooled_parts.append(
                    pool_context(snr[:, channel], first_index + frames[rows], edges[rows])
                )
                target_parts.append(targets[rows])
                varied_parts.append(is_varied[rows])
                fold_parts.append(np.full(rows.sum(), segment.fold))
        pooled_db, targets, folds, is_varied = map(
            np.concatenate, (pooled_parts, target_parts, fold_parts, varied_parts)
        )
        del pooled_parts
        features = compress_features(pooled_db)
        noise = simulate_noise(self._store.layout, rng)[:, 0]
        noise_db = pool_context(
            noise, rng.integers(len(noise), size=_NOISE_ROW_COUNT), context_edges
        )
        # A row is mixed only with background of its own fold, so that validation stays unseen.
        for fold in np.unique(folds):
            background_rows = np.flatnonzero((folds == fold) & (targets == 0))
            varied_rows = np.flatnonzero((folds == fold) & is_varied)
            for block in iter_blocks(len(varied_rows) if len(background_rows) else 0):
                rows = varied_rows[block]
                interferers_db = pooled_db[rng.choice(background_rows, len(rows))]
                features[rows] = compress_features(
                    vary_rows(pooled_db[rows], interferers_db, rng.choice(noise_db, len(rows)), rng)
                )
        call_rows = np.flatnonzero(targets)
        outlier_rows = rng.choice(call_rows, round(_OUTLIER_ROW_RATIO * len(call_rows)))
        outliers_db = generate_outliers(
            pooled_db[outlier_rows], rng.choice(noise_db, len(outlier_rows)), context_edges, rng
        )
        del pooled_db
        return TrainingRows(
            np.vstack([features, compress_features(outliers_db), compress_features(noise_db)]),
            np.concatenate([targets, np.zeros(len(outlier_rows) + len(noise_db), np.int64)]),
            np.concatenate([folds, folds[outlier_rows], np.full(len(noise_db), NO_FOLD)]),
        )
