"""Data association across nodes: grouping rays by source, and rejecting ghost intersections."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from rtacoustic.fusion.nodes import Node
from rtacoustic.fusion.rays import Ray
from rtacoustic.fusion.triangulation import (
    GATE_SIGMAS,
    Triangulation,
    are_labels_compatible,
    intersect_rays,
    is_degenerate_pair,
    triangulate_rays,
)


class FusionWindow(NamedTuple):
    """One window of `reference_node`, centred at `centre_s` on the shared time axis."""

    reference_node: Node
    centre_s: float
    length_s: float

    def get_candidate_rays(self, node: Node) -> list[Ray]:
        """Return the rays of `node` for this window, allowing for any propagation delay."""
        baseline_m = math.dist(node.centre_m, self.reference_node.centre_m)
        return node.get_rays_at(self.centre_s, baseline_m / node.speed_mps)

    def get_delay_compensated_rays(self, hypothesis: Triangulation, node: Node) -> list[Ray]:
        """Return the rays of `node` at the arrival time of a sound emitted at `hypothesis`."""
        node_range_m, reference_range_m = (
            math.dist(endpoint.centre_m[:2], (hypothesis.x_m, hypothesis.y_m))
            for endpoint in (node, self.reference_node)
        )
        return node.get_rays_at(self.centre_s + (node_range_m - reference_range_m) / node.speed_mps)


def associate_rays(
    window: FusionWindow, nodes: Sequence[Node], recent_sources: list[Triangulation]
) -> list[Triangulation]:
    """Return the unambiguous source positions, best first; `recent_sources` break ties."""
    hypotheses, degenerate_pairs = _generate_hypotheses(window, nodes)
    sources: list[Triangulation] = []
    while hypotheses:
        max_ray_count = max(len(hypothesis.rays) for hypothesis in hypotheses)
        best_supported = [
            hypothesis for hypothesis in hypotheses if len(hypothesis.rays) == max_ray_count
        ]
        selected = _select_hypothesis(
            best_supported, degenerate_pairs if max_ray_count == 2 else [], recent_sources
        )
        if selected is None:
            break
        # Any two spurious rays intersect somewhere, so beside a source with more rays, a pair is
        # accepted only if both rays have labels.
        is_corroborated = max_ray_count > 2 or all(ray.label for ray in selected.rays)
        if selected.is_well_conditioned and (
            is_corroborated or all(len(source.rays) == 2 for source in sources)
        ):
            sources.append(selected)
        hypotheses = [
            candidate
            for candidate in hypotheses
            if not _have_common_ray(candidate.rays, selected.rays)
        ]
        degenerate_pairs = [
            pair for pair in degenerate_pairs if not _have_common_ray(pair, selected.rays)
        ]
    return sources


def _generate_hypotheses(
    window: FusionWindow, nodes: Sequence[Node]
) -> tuple[list[Triangulation], list[tuple[Ray, Ray]]]:
    """Return each consistent set of rays, and the consistent pairs that give no position."""
    hypotheses: dict[frozenset[Ray], Triangulation] = {}
    degenerate_pairs = []
    node_rays = [(node, ray) for node in nodes for ray in window.get_candidate_rays(node)]
    for (first_node, a), (second_node, b) in combinations(node_rays, 2):
        if first_node is second_node or not are_labels_compatible(a.label, b.label):
            continue
        if any(a in rays and b in rays for rays in hypotheses):
            continue
        initial_estimate = intersect_rays(a, b)
        if initial_estimate is None:
            if is_degenerate_pair(a, b):
                degenerate_pairs.append((a, b))
            continue
        first_ray = _find_closest_ray(
            a, window.get_delay_compensated_rays(initial_estimate, first_node)
        )
        second_ray = _find_closest_ray(
            b, window.get_delay_compensated_rays(initial_estimate, second_node)
        )
        if (
            first_ray
            and second_ray
            and are_labels_compatible(first_ray.label, second_ray.label)
            and (hypothesis := intersect_rays(first_ray, second_ray))
        ):
            for node in nodes:
                if node is not first_node and node is not second_node:
                    hypothesis = _extend_hypothesis(
                        hypothesis, window.get_delay_compensated_rays(hypothesis, node)
                    )
            hypotheses[frozenset(hypothesis.rays)] = hypothesis
    return list(hypotheses.values()), degenerate_pairs


def _find_closest_ray(ray: Ray, rays: list[Ray]) -> Ray | None:
    return max(rays, key=lambda other: math.cos(other.angle_rad - ray.angle_rad), default=None)


def _extend_hypothesis(hypothesis: Triangulation, candidates: list[Ray]) -> Triangulation:
    """Add the best-fitting of one node's `candidates` to `hypothesis`, if any passes the gate."""
    extensions = (
        triangulate_rays((*hypothesis.rays, ray), hypothesis.x_m, hypothesis.y_m)
        for ray in candidates
        if are_labels_compatible(ray.label, hypothesis.label)
    )
    consistent = [
        extension
        for extension in extensions
        if extension and extension.chi_square - hypothesis.chi_square < GATE_SIGMAS**2
    ]
    return min(consistent, key=lambda extension: extension.chi_square, default=hypothesis)


def _select_hypothesis(
    best_supported: list[Triangulation],
    degenerate_pairs: list[tuple[Ray, Ray]],
    recent_sources: list[Triangulation],
) -> Triangulation | None:
    """Return a hypothesis without competitors, or the only competitor near a recent source."""
    for hypothesis in sorted(best_supported, key=lambda candidate: candidate.chi_square):
        competitors = [
            other
            for other in best_supported
            if len(set(other.rays) - set(hypothesis.rays)) < 2
            and not _is_near(other, hypothesis, 1.0)
        ]
        if not competitors and not any(
            _have_common_ray(pair, hypothesis.rays) for pair in degenerate_pairs
        ):
            return hypothesis
        if _is_near_recent_source(hypothesis, recent_sources) and not any(
            _is_near_recent_source(competitor, recent_sources) for competitor in competitors
        ):
            return hypothesis
    return None


def _have_common_ray(rays: Sequence[Ray], other_rays: Sequence[Ray]) -> bool:
    return not set(rays).isdisjoint(other_rays)


def _is_near(a: Triangulation, b: Triangulation, sigma_count: float) -> bool:
    gate_m = 2 * sigma_count * min(a.axis_stds_m[0], b.axis_stds_m[0])
    return math.hypot(a.x_m - b.x_m, a.y_m - b.y_m) < gate_m


def _is_near_recent_source(hypothesis: Triangulation, recent_sources: list[Triangulation]) -> bool:
    return any(
        _is_near(hypothesis, source, 2.0) and are_labels_compatible(hypothesis.label, source.label)
        for source in recent_sources
    )
