"""Fusion of synthetic bearings computed from known positions, with a simulated clock."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np
import pytest

from rtacoustic.fusion.core import BearingFusion
from rtacoustic.fusion.rays import PoseError
from rtacoustic.messages.scene import Track
from rtacoustic.messages.status import Status
from rtacoustic.messages.what import Classification
from rtacoustic.messages.where import Bearing

NOW_S, HOP_S = 1.8e9, 0.128
SENSOR_POSITIONS_M = [(-0.032, 0, 0), (0, -0.032, 0), (0.032, 0, 0), (0, 0.032, 0)]


@dataclass
class SimulatedSource:
    position: object  # (x, y, z) in metres, or a function of time that returns it
    label: str | None = None
    active_interval_s: tuple = (0, math.inf)

    def get_position(self, time_s):
        return np.array(self.position(time_s) if callable(self.position) else self.position, float)


@dataclass
class SimulatedNode:
    """A node that reports each source's direction as an azimuth in its own array frame."""

    name: str
    origin_m: tuple
    heading_deg: float | None = 90.0
    start_time_s: float = 0.0
    clock_offset_s: float = 0.0
    online_interval_s: tuple = (0, math.inf)
    bearing_bias_deg: object = 0.0  # a constant, or a function of time
    noise_deg: float = 0.0
    audible_sources: list | None = None
    label_topic: str = "track"
    status_overrides: dict = field(default_factory=dict)
    bearing_overrides: dict = field(default_factory=dict)

    def generate_messages(self, sources, duration_s, rng):
        lag_s = self.start_time_s if self.status_overrides.get("replay") else 0.0
        for step in range(int(duration_s / HOP_S)):
            start_s, now_s = step * HOP_S, self.start_time_s + (step + 2) * HOP_S
            if not self.online_interval_s[0] <= now_s < self.online_interval_s[1]:
                continue
            batch = list(
                self._generate_window_messages(sources, start_s, now_s - HOP_S - lag_s, rng)
            )
            if step % 8 == 0:
                batch.insert(0, self._build_status(start_s + 2 * HOP_S))
            for message in batch:
                message.node, message.stream = self.name, f"{self.origin_m}{self.start_time_s}"
                clock_offset_s = (
                    self.clock_offset_s(now_s)
                    if callable(self.clock_offset_s)
                    else self.clock_offset_s
                )
                timestamp_s = NOW_S + self.start_time_s + message.start_s + clock_offset_s
                message.time = datetime.fromtimestamp(timestamp_s, UTC)
                yield now_s, message

    def _build_status(self, time_s):
        fields = {"state": "running", "load": 0, "lost_s": 0, "channels": [], "clock_synced": None}
        fields |= {
            "positions_m": SENSOR_POSITIONS_M,
            "origin_m": self.origin_m,
            "heading_deg": self.heading_deg,
        }
        return Status(start_s=time_s, end_s=time_s, **fields | self.status_overrides)

    def _generate_window_messages(self, sources, start_s, centre_s, rng):
        interval = {"start_s": start_s, "end_s": start_s + 2 * HOP_S}
        label_messages = []
        for rank, source in enumerate(self.audible_sources or sources):
            emission_s = (
                centre_s - np.linalg.norm(source.get_position(centre_s) - self.origin_m) / 343
            )
            if not source.active_interval_s[0] <= emission_s < source.active_interval_s[1]:
                continue
            east, north, up = source.get_position(emission_s) - self.origin_m
            compass_deg = math.degrees(math.atan2(east, north))
            bearing_bias_deg = (
                self.bearing_bias_deg(centre_s)
                if callable(self.bearing_bias_deg)
                else self.bearing_bias_deg
            )
            noise = rng.normal(0, self.noise_deg, 2)
            angles = {
                "azimuth_deg": ((self.heading_deg or 0) - compass_deg + bearing_bias_deg + noise[0])
                % 360,
                "elevation_deg": math.degrees(math.atan2(up, math.hypot(east, north))) + noise[1],
                "error_deg": 1.96 * self.noise_deg or 2.0,
                "elevation_error_deg": 1.96 * self.noise_deg or 2.0,
                "compass_deg": None,
            }
            fields = angles | {"strength": 0.8, "rank": rank, "ambiguity": "mirror"}
            yield Bearing(**interval, **fields | self.bearing_overrides)
            prediction = {"label": source.label, "confidence": 0.9}
            if source.label and self.label_topic == "track":
                label_messages.append(Track(**interval, id=rank, **angles, **prediction))
            elif source.label:
                label_messages.append(Classification(**interval, scores={}, **prediction))
        yield from label_messages


def run_fusion(nodes, *sources, duration_s=4.0, pose_error=(0.0, 0.0), seed=0):
    """Return the fixes, and every reported problem as one string."""
    rng = np.random.default_rng(seed)
    fusion, fixes, problems = BearingFusion("all", PoseError(*pose_error)), [], set()
    arrivals = [pair for node in nodes for pair in node.generate_messages(sources, duration_s, rng)]
    arrivals = sorted(arrivals, key=lambda pair: pair[0])[::-1]
    for now_s in np.arange(0, arrivals[0][0] + 1.5, 0.05).tolist():
        while arrivals and arrivals[-1][0] <= now_s:
            time_s, message = arrivals.pop()
            fusion.handle_message(message, NOW_S + time_s)
        fixes += fusion.compute_fixes(NOW_S + now_s)
        problems |= set(fusion.collect_problems(NOW_S + now_s).values())
    return fixes, "\n".join(sorted(problems))


def make_triangle_nodes(**overrides):
    poses = {"a": ((0, 0, 0), 90), "b": ((5, 0, 0), 0), "c": ((2.5, 4.33, 0), 217)}
    return [SimulatedNode(name, *pose, **overrides.get(name, {})) for name, pose in poses.items()]


def compute_errors_m(fixes, source):
    centres_s = (fix.time.timestamp() - NOW_S + HOP_S for fix in fixes)
    timed_fixes = zip(fixes, centres_s, strict=True)
    return np.array(
        [
            math.dist((fix.x_m, fix.y_m), source.get_position(time_s)[:2])
            for fix, time_s in timed_fixes
        ]
    )


STATIC_SOURCE = SimulatedSource((2, 1.5, 0))
MOVING_SOURCE = SimulatedSource(lambda time_s: (1 + 0.5 * time_s, 1.5, 0))


def test_two_node_fix_matches_hand_computed_position():
    # Node a faces north and node b faces west; both have the source 45° to their right.
    nodes = [
        SimulatedNode("a", (0, 0, 0), 0, bearing_overrides={"azimuth_deg": 315.0}),
        SimulatedNode("b", (4, 0, 0), 270, bearing_overrides={"azimuth_deg": 315.0}),
    ]
    fix = run_fusion(nodes, STATIC_SOURCE)[0][0]
    assert (fix.x_m, fix.y_m, fix.z_m) == (pytest.approx(2), pytest.approx(2), None)
    assert (fix.method, fix.frame, fix.node, fix.nodes) == ("fusion", "world", "all", ("a", "b"))


def test_rays_start_at_array_centroid_not_origin():
    offset_array = {
        "positions_m": [(x + 1, y, z) for x, y, z in SENSOR_POSITIONS_M],
        "origin_m": (5, -1, 0),
    }
    fixes, _ = run_fusion(make_triangle_nodes(b={"status_overrides": offset_array}), STATIC_SOURCE)
    assert {fix.nodes for fix in fixes} == {("a", "b", "c")}
    assert compute_errors_m(fixes, STATIC_SOURCE).max() < 1e-6


def test_staggered_nodes_yield_one_fix_per_window():
    fixes, problems = run_fusion(
        make_triangle_nodes(b={"start_time_s": 0.05}, c={"start_time_s": 0.1}), MOVING_SOURCE
    )
    assert 29 <= len(fixes) <= 33
    assert [fix.seq for fix in fixes] == list(range(len(fixes)))
    assert compute_errors_m(fixes, MOVING_SOURCE).max() < 0.06
    assert "node '" not in problems


@pytest.mark.parametrize("node_count", [2, 3])
@pytest.mark.parametrize("ambiguity", ["mirror", "none"])
def test_error_radius_has_95_percent_coverage(node_count, ambiguity):
    rng, is_covered = np.random.default_rng(1), []
    for seed in range(40):
        source = SimulatedSource(rng.uniform([-2, -2, 0], [7, 7, 2]))
        nodes = make_triangle_nodes()[:node_count]
        for node in nodes:
            node.noise_deg, node.bearing_overrides = rng.uniform(0.5, 3), {"ambiguity": ambiguity}
        for fix in run_fusion(nodes, source, duration_s=2, seed=seed)[0]:
            position = (fix.x_m, fix.y_m, source.position[2] if fix.z_m is None else fix.z_m)
            is_covered.append(math.dist(position, source.position) <= fix.error_m)
    assert len(is_covered) > 300
    assert 0.93 < np.mean(is_covered) < 0.99


def test_pose_uncertainty_increases_error_radius():
    exact_pose_fix, uncertain_pose_fix = (
        run_fusion(make_triangle_nodes(), STATIC_SOURCE, pose_error=pose_error)[0][0]
        for pose_error in ((0, 0), (0.1, 3))
    )
    assert uncertain_pose_fix.error_m > 3 * exact_pose_fix.error_m


@pytest.mark.parametrize(
    ("bearing_overrides", "status_overrides", "z_m"),
    [({"ambiguity": "none"}, {}, 3), ({}, {"facing": (0, 0, 1)}, 3), ({}, {}, None)],
)
def test_height_requires_unambiguous_elevations(bearing_overrides, status_overrides, z_m):
    overrides = {"bearing_overrides": bearing_overrides, "status_overrides": status_overrides}
    fix = run_fusion(
        make_triangle_nodes(a=overrides, b=overrides, c=overrides), SimulatedSource((2, 1.5, 3))
    )[0][0]
    assert fix.z_m == pytest.approx(z_m)


@pytest.mark.parametrize("position", [(2.5, 60, 0), (2.5, 0.1, 0), (12, 0.3, 0), (-4, 0, 0)])
def test_near_parallel_rays_yield_no_fix(position):
    assert run_fusion(make_triangle_nodes()[:2], SimulatedSource(position))[0] == []
    control_source = SimulatedSource((position[0], 6, 0))  # the rays intersect at over 15°
    fixes, _ = run_fusion(make_triangle_nodes()[:2], control_source)
    assert len(fixes) > 25 and compute_errors_m(fixes, control_source).max() < 1e-6


def test_third_node_resolves_source_on_baseline():
    source = SimulatedSource((2, 0, 0))
    fixes, _ = run_fusion(make_triangle_nodes(), source)
    assert len(fixes) > 25 and compute_errors_m(fixes, source).max() < 1e-6


def test_intersection_behind_node_yields_no_fix():
    assert run_fusion(make_triangle_nodes(b={"bearing_bias_deg": 180})[:2], STATIC_SOURCE)[0] == []
    assert len(run_fusion(make_triangle_nodes()[:2], STATIC_SOURCE)[0]) > 25


def test_biased_fourth_node_is_excluded_and_reported():
    fixes, problems = run_fusion(
        [*make_triangle_nodes(), SimulatedNode("d", (0, 5, 0), bearing_bias_deg=25)],
        STATIC_SOURCE,
        duration_s=7,
    )
    assert {fix.nodes for fix in fixes} == {("a", "b", "c")}
    assert compute_errors_m(fixes, STATIC_SOURCE).max() < 1e-6
    assert "'d' keeps disagreeing" in problems and "'a'" not in problems


@pytest.mark.parametrize("bearing_bias_deg", [0, 20, -30, 60, 120, 180])
def test_one_biased_node_of_three_yields_no_wrong_fix(bearing_bias_deg):
    fixes, _ = run_fusion(
        make_triangle_nodes(c={"bearing_bias_deg": bearing_bias_deg}), STATIC_SOURCE
    )
    assert all(compute_errors_m(fixes, STATIC_SOURCE) < 1e-6)
    if bearing_bias_deg in (0, 180):  # at 180°, the biased ray intersects neither of the others
        assert len(fixes) > 25


def test_recent_fix_identifies_biased_node_of_three():
    fixes, _ = run_fusion(
        make_triangle_nodes(c={"bearing_bias_deg": lambda time_s: 25 * (time_s > 1)}), STATIC_SOURCE
    )
    assert len(fixes) > 28 and fixes[-1].nodes == ("a", "b")
    assert compute_errors_m(fixes, STATIC_SOURCE).max() < 1e-6


@pytest.mark.parametrize(
    "bearing_overrides",
    [{"ambiguity": "aliased"}, {"ambiguity": "cone"}, {"azimuth_deg": None}, {"error_deg": 80}],
)
def test_unreliable_bearing_is_excluded(bearing_overrides):
    fixes, _ = run_fusion(
        make_triangle_nodes(c={"bearing_overrides": bearing_overrides}), STATIC_SOURCE
    )
    assert {fix.nodes for fix in fixes} == {("a", "b")}


def test_planar_array_reduced_to_a_line_is_excluded_despite_facing():
    faulty = {
        "bearing_overrides": {"ambiguity": "cone", "alternate_azimuth_deg": 10.0},
        "status_overrides": {"facing": (0, 0, 1)},
    }
    fixes, problems = run_fusion(make_triangle_nodes(c=faulty), STATIC_SOURCE)
    assert {fix.nodes for fix in fixes} == {("a", "b")} and "faulty channel" in problems


def test_linear_or_vertical_array_is_used_only_with_known_side():
    vertical_array = {"positions_m": [(x, 0, y) for x, y, _ in SENSOR_POSITIONS_M]}
    fixes, problems = run_fusion(
        make_triangle_nodes(c={"status_overrides": vertical_array}), STATIC_SOURCE
    )
    assert fixes[0].nodes == ("a", "b") and "array.facing" in problems
    known_side = {
        "bearing_overrides": {"ambiguity": "cone"},
        "status_overrides": {"facing": (0, 1, 0)},
    }
    assert run_fusion(make_triangle_nodes(c=known_side), STATIC_SOURCE)[0][0].nodes == (
        "a",
        "b",
        "c",
    )


@pytest.mark.parametrize("label_topic", ["track", "class"])
def test_rays_with_different_labels_are_not_associated(label_topic):
    horn, drone = SimulatedSource((2, 1.5, 0), "horn"), SimulatedSource((3, 3, 0), "drone")
    nodes = make_triangle_nodes(
        a={"audible_sources": [horn], "label_topic": label_topic},
        b={"audible_sources": [drone], "label_topic": label_topic},
    )
    # Fixes may occur only before the first label arrives.
    assert all(fix.start_s < 0.1 for fix in run_fusion(nodes[:2], horn)[0])
    drone.label = "horn"  # control: the same rays with equal labels
    assert len(run_fusion(nodes[:2], horn)[0]) > 25


def test_labels_disambiguate_two_sources_with_two_nodes():
    positions = {"horn": (2, 2, 0), "drone": (3.5, 2.5, 0)}
    assert run_fusion(make_triangle_nodes()[:2], *map(SimulatedSource, positions.values()))[0] == []
    fixes, _ = run_fusion(
        make_triangle_nodes()[:2],
        *(SimulatedSource(position, label) for label, position in positions.items()),
    )
    assert (
        sum(fix.label == "horn" for fix in fixes) == sum(fix.label == "drone" for fix in fixes) > 25
    )
    assert all(math.dist((fix.x_m, fix.y_m), positions[fix.label][:2]) < 1e-6 for fix in fixes)


def test_three_nodes_locate_two_unlabelled_sources():
    fixes, _ = run_fusion(make_triangle_nodes(), STATIC_SOURCE, SimulatedSource((3.5, 2.5, 0)))
    assert {(round(fix.x_m, 3), round(fix.y_m, 3)) for fix in fixes} == {(2, 1.5), (3.5, 2.5)}


@pytest.mark.parametrize(("second_start_s", "expects_fixes"), [(1.3, False), (0.3, True)])
def test_rays_are_associated_only_if_simultaneous(second_start_s, expects_fixes):
    first = SimulatedSource((2, 1.5, 0), active_interval_s=(0, 1))
    second = SimulatedSource((3, 3, 0), active_interval_s=(second_start_s, 3))
    nodes = make_triangle_nodes(a={"audible_sources": [first]}, b={"audible_sources": [second]})
    assert bool(run_fusion(nodes[:2], first)[0]) == expects_fixes


def test_transient_with_long_propagation_delays_yields_one_fix():
    nodes = [
        SimulatedNode("a", (0, 0, 0)),
        SimulatedNode("b", (300, 0, 0)),
        SimulatedNode("c", (150, 260, 0)),
    ]
    transient = SimulatedSource((40, 50, 0), active_interval_s=(1, 1 + HOP_S))
    (fix,), _ = run_fusion(nodes, transient)
    assert fix.nodes == ("a", "b", "c") and compute_errors_m([fix], transient) < 1e-6


@pytest.mark.parametrize(
    ("clock_offset_s", "expected_message"), [(0.6, "0.6 s ahead"), (-3600, "3600.0 s behind")]
)
def test_node_with_clock_offset_is_excluded_and_reported(clock_offset_s, expected_message):
    fixes, problems = run_fusion(
        make_triangle_nodes(b={"clock_offset_s": clock_offset_s}), MOVING_SOURCE
    )
    assert (
        f"node 'b' is left out: its clock is {expected_message}" in problems
        and "'a'" not in problems
    )
    assert len(fixes) > 28 and {fix.nodes for fix in fixes} == {("a", "c")}
    assert compute_errors_m(fixes, MOVING_SOURCE).max() < 0.02


def test_clock_tie_prefers_synchronised_then_local_clock():
    fixes, problems = run_fusion(make_triangle_nodes(b={"clock_offset_s": 5})[:2], MOVING_SOURCE)
    assert fixes == [] and "node 'b' is left out" in problems
    synced = {"clock_offset_s": 5, "status_overrides": {"clock_synced": True}}
    assert "node 'a' is left out" in run_fusion(make_triangle_nodes(b=synced)[:2], MOVING_SOURCE)[1]


def test_node_is_readmitted_after_clock_correction():
    fixes, _ = run_fusion(
        make_triangle_nodes(c={"clock_offset_s": lambda time_s: -1e8 * (time_s < 3)}),
        MOVING_SOURCE,
        duration_s=6,
    )
    assert (fixes[0].nodes, fixes[-1].nodes) == (("a", "b"), ("a", "b", "c"))
    assert compute_errors_m(fixes, MOVING_SOURCE).max() < 0.02


def test_fixes_continue_after_all_clocks_step_back():
    overrides = {"clock_offset_s": lambda time_s: -600 * (time_s > 2)}
    fixes, _ = run_fusion(
        make_triangle_nodes(a=overrides, b=overrides, c=overrides), STATIC_SOURCE, duration_s=6
    )
    assert sum(fix.time.timestamp() < NOW_S for fix in fixes) > 25
    assert min(fix.start_s for fix in fixes) >= -1e-6


def test_fusion_continues_through_node_dropout_and_restart():
    nodes = [
        *make_triangle_nodes(c={"online_interval_s": (0, 2)}),
        SimulatedNode("c", (2.5, 4.33, 0), 217, start_time_s=8),
    ]
    fixes, problems = run_fusion(nodes, STATIC_SOURCE, duration_s=10)
    assert np.diff([fix.start_s for fix in fixes]).max() < 1.5 * HOP_S
    node_counts = [
        len(next(fix for fix in fixes if fix.start_s > time_s).nodes) for time_s in (1, 5, 9)
    ]
    assert node_counts == [3, 2, 3] and "node 'c' has dropped out" in problems


class DisconnectedNode(SimulatedNode):
    """A node whose stream time stalls after 1 s, while its status timestamps keep advancing."""

    def generate_messages(self, *arguments):
        for now_s, message in super().generate_messages(*arguments):
            if now_s < 1:
                yield now_s, message
            elif isinstance(message, Status):
                message.start_s = message.end_s = 0.9
                yield now_s, message


def test_stale_bearing_of_disconnected_node_is_not_reused():
    fixes, _ = run_fusion(
        [make_triangle_nodes()[0], DisconnectedNode("b", (5, 0, 0))], MOVING_SOURCE, duration_s=8
    )
    assert fixes and max(fix.start_s for fix in fixes) < 1


def test_windows_received_during_clock_fault_are_discarded():
    fixes, _ = run_fusion(
        make_triangle_nodes(b={"clock_offset_s": lambda time_s: -0.8 * (time_s < 4)})[:2],
        MOVING_SOURCE,
        duration_s=6,
    )
    assert fixes and compute_errors_m(fixes, MOVING_SOURCE).max() < 0.02


def test_staggered_replays_are_aligned_by_stream_time():
    staggered_replays = {
        name: {"start_time_s": time_s, "status_overrides": {"replay": True}}
        for name, time_s in {"a": 0, "b": 2.3, "c": 1.1}.items()
    }
    fixes, problems = run_fusion(
        make_triangle_nodes(**staggered_replays), MOVING_SOURCE, duration_s=6
    )
    assert len(fixes) > 40 and fixes[-1].nodes == ("a", "b", "c") and "clock" not in problems
    assert all(
        abs(fix.x_m - MOVING_SOURCE.get_position(fix.start_s + HOP_S)[0]) < 0.02 for fix in fixes
    )


def test_nodes_may_share_name_but_not_origin():
    nodes = make_triangle_nodes(b={"online_interval_s": (0, 1)})
    for node in nodes:
        node.name = "pi"
    fixes, problems = run_fusion(nodes, STATIC_SOURCE, duration_s=6)
    assert len(fixes[0].nodes) == 3 and "node 'pi' at [5, 0, 0] has dropped out" in problems
    fixes, problems = run_fusion(
        [SimulatedNode("a", (0, 0, 0)), SimulatedNode("b", (0, 0, 0), bearing_bias_deg=30)],
        STATIC_SOURCE,
    )
    assert fixes == [] and "same array.origin_m" in problems


def test_node_without_heading_is_excluded_and_reported():
    nodes = make_triangle_nodes()
    nodes[0].heading_deg = None
    fixes, problems = run_fusion(nodes, STATIC_SOURCE)
    assert fixes[0].nodes == ("b", "c") and "'a' is left out: set array.heading_deg" in problems


def fuse_random_bearings(seed):
    rng = np.random.default_rng(seed)
    nodes = []
    for name in "abcde":
        bearing_overrides = {"ambiguity": "none", "elevation_deg": rng.choice([-90.0, 0.0, 90.0])}
        bearing_overrides["error_deg"] = rng.choice([0.0, 1.0, 29.0])
        origin_m = tuple(rng.choice([0.0, 1.0, 1000.0], 3))
        nodes.append(
            SimulatedNode(
                name,
                origin_m,
                bearing_bias_deg=lambda _: 45 * rng.integers(8),
                bearing_overrides=bearing_overrides,
            )
        )
    fixes, _ = run_fusion(
        nodes, SimulatedSource((1, 1, 1)), SimulatedSource((0, 0, 5)), duration_s=3
    )
    return fixes


def test_random_bearings_and_layouts_yield_only_finite_fixes():
    fixes = [fix for seed in range(8) for fix in fuse_random_bearings(seed)]
    assert fixes
    values = [[fix.x_m, fix.y_m, fix.z_m or 0, fix.error_m] for fix in fixes]
    assert np.isfinite(values).all() and all(fix.error_m > 0 for fix in fixes)


def test_wgs84_origins_give_latitude_and_longitude():
    degrees_per_m = np.array([1 / 111_131.7, 1 / 78_846.8])  # at latitude 45°
    nodes = make_triangle_nodes()
    for node in nodes:
        origin_wgs84 = (*((45, 7) + degrees_per_m * node.origin_m[1::-1]), 0.0)
        node.status_overrides = {"origin_m": None, "origin_wgs84": origin_wgs84}
    nodes[0].start_time_s = 0.05  # fixes count from the first name, not from the first to connect
    local_node = SimulatedNode("d", (9, 9, 0))
    fixes, problems = run_fusion([*nodes, local_node], SimulatedSource((2, 1.5, 0)))
    assert (fixes[-1].x_m, fixes[-1].y_m) == pytest.approx((2, 1.5), abs=0.01)
    expected = (45, 7) + degrees_per_m * (1.5, 2)
    assert (fixes[-1].latitude_deg, fixes[-1].longitude_deg) == pytest.approx(expected, abs=1e-7)
    assert "'d' is left out: set array.origin_wgs84" in problems
