"""Triangulation of several nodes' bearings into fixes. Consumes and returns messages; no I/O."""

import math
from collections import deque
from itertools import combinations

from rtacoustic.fusion.association import FusionWindow, associate_rays
from rtacoustic.fusion.nodes import WINDOW_MATCH_FRACTION
from rtacoustic.fusion.rays import PoseError, Ray
from rtacoustic.fusion.registry import NodeRegistry
from rtacoustic.fusion.triangulation import Triangulation
from rtacoustic.fusion.world_frame import WorldFrame
from rtacoustic.messages.base import Message
from rtacoustic.messages.status import Status
from rtacoustic.messages.stream import Stream
from rtacoustic.messages.where import Fix

TOPICS = ("bearing", "track", "class", "status")

_SOURCE_HISTORY_S = 2.0  # how long a fix helps to tell a source from a ghost intersection


class BearingFusion:
    """Fuses the bearings of several nodes.

    Pass every message to `handle_message` and call `compute_fixes` regularly. `now_s` is POSIX
    time.
    """

    def __init__(self, name: str, pose_error: PoseError) -> None:
        self._registry = NodeRegistry(pose_error)
        self._world_frame = WorldFrame()
        self._used_rays: deque[Ray] = deque(maxlen=1024)
        self._start_stream(name)

    def handle_message(self, message: Message, now_s: float) -> None:
        if isinstance(message, Status):
            message = self._world_frame.convert_status(message)
        self._registry.handle_message(message, now_s)

    def compute_fixes(self, now_s: float) -> list[Fix]:
        """Return the fixes of all windows for which every node has reported or timed out."""
        registry, fixes = self._registry, []
        registry.update_usable_nodes(now_s)
        if registry.is_ready:
            self._align_time_axes(now_s)
            pairs = combinations(registry.usable_nodes, 2)
            max_propagation_s = max(
                math.dist(a.centre_m, b.centre_m) / a.speed_mps for a, b in pairs
            )
            watermark_s = registry.compute_watermark_s(now_s) - max_propagation_s
            # Windows overlap by half, so the nearest centre is within a quarter of a window.
            while (
                window := self._find_next_window()
            ) and window.centre_s + window.length_s / 4 < watermark_s:
                fixes += self._fuse_window(window, now_s)
            for node in registry.usable_nodes:
                node.discard_windows(self._last_fused_s - max_propagation_s - _SOURCE_HISTORY_S)
        registry.drop_timed_out_nodes(now_s, self._next_window_after_s)
        return fixes

    def collect_problems(self, now_s: float) -> dict[object, str]:
        """Return `NodeRegistry.collect_problems` as of the last `compute_fixes` call."""
        return self._registry.collect_problems(now_s)

    def build_status(self, now_s: float) -> Status:
        position_s = max(self._last_fused_s, 0.0)
        status = Status(
            start_s=position_s,
            end_s=position_s,
            state="running" if len(self._registry.usable_nodes) >= 2 else "waiting",
            load=0.0,
            lost_s=0.0,
            channels=[],
            clock_synced=None,
            problem="; ".join(self.collect_problems(now_s).values()) or None,
            origin_wgs84=self._world_frame.origin_wgs84,
        )
        return self._stream.stamp_message(status)

    def _start_stream(self, name: str) -> None:
        self._stream = Stream(name)
        self._is_started = False
        self._epoch_s: float | None = None
        self._last_fused_s = self._next_window_after_s = -math.inf
        self._recent_sources: deque[tuple[float, Triangulation]] = deque(maxlen=64)

    def _align_time_axes(self, now_s: float) -> None:
        """Map all nodes to one time axis: the stream time of the fused output.

        Replays start at different times but their recordings did not, so they are aligned by stream
        time instead of by clock.
        """
        nodes, is_replaying = self._registry.usable_nodes, self._registry.is_replaying
        stream_starts_s = [node.stream_start_s or 0.0 for node in nodes]
        if not self._is_started:
            self._is_started, self._epoch_s = True, None if is_replaying else min(stream_starts_s)
        for node in nodes:
            node.epoch_s = self._epoch_s
        self._stream.set_time(0.0, max(stream_starts_s) if self._epoch_s is None else self._epoch_s)
        has_stepped_back = (
            max(node.compute_watermark_s(now_s) for node in nodes)
            < self._last_fused_s - _SOURCE_HISTORY_S
        )
        if has_stepped_back or is_replaying != (self._epoch_s is None):
            self._start_stream(self._stream.node)
            self._align_time_axes(now_s)

    def _find_next_window(self) -> FusionWindow | None:
        """Return the earliest window of any usable node after the last fused one."""
        windows = (
            FusionWindow(node, node.to_shared_time_s(node_window.centre), node_window.length_s)
            for node in self._registry.usable_nodes
            if (node_window := node.find_window_after(self._next_window_after_s))
        )
        return min(windows, key=lambda window: window.centre_s, default=None)

    def _fuse_window(self, window: FusionWindow, now_s: float) -> list[Fix]:
        nodes, centre_s = self._registry.usable_nodes, window.centre_s
        self._last_fused_s, self._next_window_after_s = (
            centre_s,
            centre_s + WINDOW_MATCH_FRACTION * window.length_s,
        )
        recent_sources = [
            source
            for fused_s, source in self._recent_sources
            if centre_s - fused_s < _SOURCE_HISTORY_S
        ]
        sources = associate_rays(window, nodes, recent_sources)
        detecting_nodes = [node for node in nodes if window.get_candidate_rays(node)]
        if len(detecting_nodes) >= 2:
            for node in detecting_nodes:
                node.record_consistency(
                    any(ray.node is node for source in sources for ray in source.rays), now_s
                )
        # With distant nodes, one transient spans several fusion windows that have the same rays.
        new_sources = [
            source for source in sources if not all(ray in self._used_rays for ray in source.rays)
        ]
        for source in new_sources:
            self._recent_sources.append((centre_s, source))
            self._used_rays.extend(source.rays)
        return [self._build_fix(source, rank, window) for rank, source in enumerate(new_sources)]

    def _build_fix(self, source: Triangulation, rank: int, window: FusionWindow) -> Fix:
        z_m, error_m = source.estimate_height_and_error_m()
        contributing_nodes = [ray.node for ray in source.rays]
        fix = Fix(
            start_s=window.centre_s - window.length_s / 2,
            end_s=window.centre_s + window.length_s / 2,
            x_m=source.x_m,
            y_m=source.y_m,
            z_m=z_m,
            error_m=error_m,
            method="fusion",
            frame="world",
            rank=rank,
            label=source.label,
            nodes=tuple(
                sorted(
                    node.name for node in self._registry.usable_nodes if node in contributing_nodes
                )
            ),
        )
        self._world_frame.convert_fix(fix)
        return self._stream.stamp_message(fix)
