"""Selection method names and options. Does not import numpy, so the CLI can list them quickly."""

from dataclasses import dataclass

SELECTION_METHODS = ("mrmr", "mrmr-quotient", "svm-rfe", "cso", "svm-rfe-cso")


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """Weighting of the subset fitness, and the search budget of the cat swarm."""

    accuracy_weight: float = 0.99  # in the fitness; the remainder rewards a small subset
    swarm_size: int = 10
    iteration_count: int = 30

    def compute_fitness(self, accuracy: float, selected_fraction: float) -> float:
        """Return the weighted sum of `accuracy` and the fraction of features removed."""
        return self.accuracy_weight * accuracy + (1 - self.accuracy_weight) * (
            1 - selected_fraction
        )
