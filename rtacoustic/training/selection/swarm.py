"""Cat swarm optimisation (CSO; Chu, Tsai and Pan, 2006) over feature subsets.

Each agent (cat) has a position with one coordinate per column. Its subset is the columns whose
coordinate exceeds `SELECTION_THRESHOLD`.
"""

from collections.abc import Callable, Iterator

import numpy as np

from rtacoustic.neural.arrays import Array

SELECTION_THRESHOLD = 0.5
MIXTURE_RATIO = 0.15  # MR: fraction of the agents in tracing mode
SEEKING_POOL_SIZE = 5  # SMP; one candidate is the unchanged position (SPC)
MUTATION_FRACTION = 0.8  # CDC
SEEKING_RANGE = 0.15  # SRD
ACCELERATION, MAX_VELOCITY = 2.0, 0.5
POSITION_BOUNDS = (0.25, 0.75)  # a few seeking steps can cross the threshold from either bound


def encode_ranking(ranking: Array, subset_size: int) -> Array:
    """Return the position that selects `ranking[:subset_size]`, with margins by rank distance.

    Columns ranked near the cut-off are closest to the threshold, so they change state first.
    """
    position = np.empty(len(ranking))
    position[ranking] = SELECTION_THRESHOLD + (subset_size - 0.5 - np.arange(len(ranking))) / (
        4 * subset_size
    )
    return position.clip(*POSITION_BOUNDS)


class CatSwarmOptimizer:
    """Maximises `compute_fitness` over subsets of `size_limits[0]` to `size_limits[1]` columns."""

    def __init__(
        self,
        compute_fitness: Callable[[Array], float],
        size_limits: tuple[int, int],
        rng: np.random.Generator,
    ) -> None:
        self._compute_fitness, self._size_limits, self._rng = compute_fitness, size_limits, rng
        self._fitness_cache: dict[bytes, float] = {}
        self._best_position, self._best_fitness = np.empty(0), -np.inf

    def iterate_best_subsets(self, positions: Array) -> Iterator[Array]:
        """Start from `positions` (cats, columns); yield the best subset after each iteration."""
        positions, velocities = positions.copy(), np.zeros_like(positions)
        tracing_count = max(1, round(MIXTURE_RATIO * len(positions)))
        for position in positions:
            self._evaluate_position(position)
        while True:
            for rank, cat_index in enumerate(self._rng.permutation(len(positions))):
                if rank < tracing_count:
                    self._apply_tracing_mode(positions[cat_index], velocities[cat_index])
                else:
                    velocities[cat_index] = 0  # seeking mode has no velocity
                    self._apply_seeking_mode(positions[cat_index])
            yield self._decode_subset(self._best_position)

    def _apply_tracing_mode(self, position: Array, velocity: Array) -> None:
        velocity += (
            self._rng.random(len(position)) * ACCELERATION * (self._best_position - position)
        )
        velocity.clip(-MAX_VELOCITY, MAX_VELOCITY, out=velocity)
        position[:] = (position + velocity).clip(*POSITION_BOUNDS)
        self._evaluate_position(position)

    def _apply_seeking_mode(self, position: Array) -> None:
        shape = (SEEKING_POOL_SIZE, len(position))
        changes = self._rng.choice([-SEEKING_RANGE, SEEKING_RANGE], shape)
        changes *= self._rng.random(shape) < MUTATION_FRACTION
        candidates = (position * (1 + changes)).clip(*POSITION_BOUNDS)
        candidates[0] = position
        fitness_values = np.array([self._evaluate_position(candidate) for candidate in candidates])
        selection_weights = (
            fitness_values - fitness_values.min()
            if np.ptp(fitness_values)
            else np.ones(SEEKING_POOL_SIZE)
        )
        position[:] = self._rng.choice(candidates, p=selection_weights / selection_weights.sum())

    def _decode_subset(self, position: Array) -> Array:
        subset_size = np.clip(np.count_nonzero(position > SELECTION_THRESHOLD), *self._size_limits)
        return np.sort(np.argsort(-position, kind="stable")[:subset_size])

    def _evaluate_position(self, position: Array) -> float:
        subset = self._decode_subset(position)
        key = subset.tobytes()
        if key not in self._fitness_cache:
            self._fitness_cache[key] = self._compute_fitness(subset)
        if self._fitness_cache[key] > self._best_fitness:
            self._best_position, self._best_fitness = position.copy(), self._fitness_cache[key]
        return self._fitness_cache[key]
