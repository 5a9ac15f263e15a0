"""The node registry: which nodes are usable for fusion, and diagnostics for the others."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

from rtacoustic.fusion.nodes import MESSAGE_TIMEOUT_S, Node
from rtacoustic.fusion.rays import PoseError
from rtacoustic.messages.base import Message

TOO_FEW_NODES = object()  # problem key for fewer than two usable nodes

_NODE_TIMEOUT_S = 4.0  # a node is dropped after this long without a message
_PROBLEM_RETENTION_S = 60.0  # how long a dropped or inconsistent node is reported
_CLOCK_TOLERANCE_S = 0.3  # maximum offset from the other nodes' clocks
_CLOCK_DEBOUNCE_S = 1.5  # how long clocks must differ before a node is excluded
_MAX_REPLAY_LAG_S = 10.0  # the longest that two replays wait for one that started late
_MAX_OUTLIER_COUNT = 40  # consecutive outlier windows before a node's pose is reported


class NodeRegistry:
    """Nodes keyed by name and stream id, because several may share a host name."""

    def __init__(self, pose_error: PoseError) -> None:
        self.usable_nodes: list[Node] = []  # with a pose and a valid clock
        self.is_replaying = False  # True if all nodes with a pose replay files
        self._pose_error = pose_error
        self._nodes: dict[tuple[str, str], Node] = {}
        self._dropped_nodes: dict[object, tuple[str, float]] = {}  # identity: (name, drop time)
        self._clock_errors_s: dict[Node, float] = {}
        self._pending_clock_faults: set[Node] = set()
        self._pending_since_s = -math.inf

    @property
    def is_ready(self) -> bool:
        """True if there are at least two usable nodes and no clock fault is pending."""
        return len(self.usable_nodes) >= 2 and self._pending_clock_faults == set(
            self._clock_errors_s
        )

    def handle_message(self, message: Message, now_s: float) -> None:
        key = message.node, message.stream
        if key not in self._nodes:
            self._nodes[key] = Node(message.node, self._pose_error)
        self._nodes[key].handle_message(message, now_s)

    def update_usable_nodes(self, now_s: float) -> None:
        """Update `usable_nodes` from the nodes' poses and clock offsets."""
        nodes_with_pose = [
            node for node in self._nodes.values() if node.pose and node.stream_start_s is not None
        ]
        self.is_replaying = all(node.status and node.status.replay for node in nodes_with_pose)
        clock_errors_s = {} if self.is_replaying else _find_clock_errors_s(nodes_with_pose)
        if set(clock_errors_s) != self._pending_clock_faults:
            self._pending_clock_faults, self._pending_since_s = set(clock_errors_s), now_s
        if not clock_errors_s or now_s - self._pending_since_s >= _CLOCK_DEBOUNCE_S:
            self._clock_errors_s = clock_errors_s
        for node in self._clock_errors_s:
            node.windows.clear()
        self.usable_nodes = [node for node in nodes_with_pose if node not in self._clock_errors_s]

    def compute_watermark_s(self, now_s: float) -> float:
        """Return the lowest watermark of the usable nodes.

        Nodes more than `_MAX_REPLAY_LAG_S` behind the second most advanced are ignored.
        """
        watermarks_s = sorted(
            (node.compute_watermark_s(now_s) for node in self.usable_nodes), reverse=True
        )
        return min(
            watermark_s
            for watermark_s in watermarks_s
            if watermark_s >= watermarks_s[1] - _MAX_REPLAY_LAG_S
        )

    def drop_timed_out_nodes(self, now_s: float, processed_until_s: float) -> None:
        """Drop nodes without recent messages.

        A stopped stream is kept longer if it has windows after `processed_until_s`.
        """
        for key, node in list(self._nodes.items()):
            timeout_s = _NODE_TIMEOUT_S
            if node.status and node.status.state == "stopping":
                timeout_s = (
                    _MAX_REPLAY_LAG_S
                    if node.find_window_after(processed_until_s)
                    else MESSAGE_TIMEOUT_S
                )
            if now_s - node.last_received_s > timeout_s:
                self._dropped_nodes[_get_identity(node)] = self._format_node_name(node), now_s
                del self._nodes[key]
        active_identities = set(map(_get_identity, self._nodes.values()))
        self._dropped_nodes = {
            identity: (display_name, dropped_s)
            for identity, (display_name, dropped_s) in self._dropped_nodes.items()
            if identity not in active_identities and now_s - dropped_s < _PROBLEM_RETENTION_S
        }

    def collect_problems(self, now_s: float) -> dict[object, str]:
        """Return operator messages, under keys that are stable while each problem persists."""
        problems: dict[object, str] = {}
        for node in self._nodes.values():
            for kind, text in self._diagnose_node(node, now_s):
                problems[node, kind] = f"{self._format_node_name(node)} {text}"
        for identity, (display_name, _) in self._dropped_nodes.items():
            problems[identity] = f"{display_name} has dropped out"
        for a, b in combinations(self.usable_nodes, 2):
            are_concurrent = (
                abs(a.last_received_s - b.last_received_s) < 1
            )  # else one node, restarted
            if are_concurrent and a.centre_m == b.centre_m:
                key = "origin_wgs84" if a.status and a.status.origin_wgs84 else "origin_m"
                problems[a, b] = f"nodes '{a.name}' and '{b.name}' have the same array.{key}"
        if len(self.usable_nodes) < 2:
            problems[TOO_FEW_NODES] = f"a fix needs two usable nodes, not {len(self.usable_nodes)}"
        return problems

    def _format_node_name(self, node: Node) -> str:
        """Return the node's name, with its origin if another node has the same name."""
        name, origin_m = _get_identity(node)
        is_name_shared = sum(other.name == name for other in self._nodes.values()) > 1
        return f"node '{name}'" + (f" at {list(origin_m)}" if is_name_shared and origin_m else "")

    def _diagnose_node(self, node: Node, now_s: float) -> Iterator[tuple[str, str]]:
        if node.status and node.pose is None:
            is_wgs84 = any(n.status and n.status.origin_wgs84 for n in self._nodes.values())
            settings = {
                "origin_wgs84" if is_wgs84 else "origin_m": node.status.origin_m,
                "heading_deg": node.status.heading_deg,
            }
            missing_keys = [key for key, value in settings.items() if value is None]
            yield (
                "pose",
                f"is left out: set {' and '.join(f'array.{key}' for key in missing_keys)} there",
            )
        if (clock_error_s := self._clock_errors_s.get(node)) is not None:
            sign_text = "ahead" if clock_error_s > 0 else "behind (or its messages are that late)"
            yield (
                "clock",
                f"is left out: its clock is {abs(clock_error_s):.1f} s {sign_text}; run NTP on all",
            )
        if node.has_mirror_ambiguity:
            yield (
                "mirror",
                "is left out: its bearings may be mirror images; set array.facing there, "
                "or repair its faulty channel",
            )
        if (
            node.outlier_count >= _MAX_OUTLIER_COUNT
            and now_s - node.last_outlier_s < _PROBLEM_RETENTION_S
        ):
            advice = "unless the sound is in line with the nodes, check origin_m and heading_deg"
            yield "misses", f"keeps disagreeing with the others: {advice}"
        if (
            self.is_ready
            and node in self.usable_nodes
            and node.compute_watermark_s(now_s) < self.compute_watermark_s(now_s)
        ):
            yield "late", "is left out: its replay began too late; start them all together"


def _get_identity(node: Node) -> tuple[str, tuple[float, ...] | None]:
    """Return the node's name and origin, which are stable across restarts."""
    origin_m = node.status.origin_m if node.status else None
    return node.name, tuple(origin_m) if origin_m else None


def _find_clock_errors_s(nodes: Sequence[Node]) -> dict[Node, float]:
    """Return the offset of each faulty clock from the majority's; positive means ahead.

    Ties go to a synchronised clock, then to the one closest to the local clock.
    """
    offsets_s = {node: node.clock_offset_s for node in nodes}

    def rank_clock(node: Node) -> tuple[int, bool, float]:
        agreeing_count = sum(
            abs(offset_s - offsets_s[node]) <= _CLOCK_TOLERANCE_S for offset_s in offsets_s.values()
        )
        return agreeing_count, bool(node.status and node.status.clock_synced), -abs(offsets_s[node])

    reference_offset_s = offsets_s[max(nodes, key=rank_clock)] if nodes else 0.0
    return {
        node: offset_s - reference_offset_s
        for node, offset_s in offsets_s.items()
        if abs(offset_s - reference_offset_s) > _CLOCK_TOLERANCE_S
    }
