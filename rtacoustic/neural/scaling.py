"""Feature scaling and PCA, fitted on the training set and stored with the network."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rtacoustic.neural.arrays import Array, iter_blocks, multiply_rows
from rtacoustic.neural.options import ScalingKind


@dataclass(frozen=True, eq=False)
class Scaling:
    """Maps each column to `(value - centre) / scale`, and a constant column to 0."""

    centre: Array  # (columns,) float64
    scale: Array  # (columns,) float64

    @cached_property
    def inverse_scale(self) -> Array:
        inverse_scale: Array = np.divide(
            1.0, self.scale, out=np.zeros_like(self.scale), where=self.scale > 0
        )
        return inverse_scale

    def transform(self, rows: Array) -> Array:
        scaled: Array = (rows - self.centre) * self.inverse_scale
        return scaled

    def inverse_transform(self, scaled: Array) -> Array:
        rows: Array = scaled * self.scale + self.centre
        return rows


def fit_scaling(rows: Array, kind: ScalingKind = "standard") -> Scaling:
    """Scale (rows, columns) to zero mean and unit variance, to [-1, 1], or not at all."""
    if kind == "none":
        return Scaling(np.zeros(rows.shape[1]), np.ones(rows.shape[1]))
    minimum, maximum = rows.min(axis=0).astype(np.float64), rows.max(axis=0).astype(np.float64)
    if kind == "range":
        centre, scale = (maximum + minimum) / 2, (maximum - minimum) / 2
    else:
        centre = rows.mean(axis=0, dtype=np.float64)
        sum_of_squares = sum(
            np.square(rows[block] - centre).sum(axis=0) for block in iter_blocks(len(rows))
        )
        scale = np.sqrt(sum_of_squares / len(rows))
    # A column that varies only by rounding error is treated as constant, not amplified.
    resolution = 4 * np.finfo(np.result_type(rows.dtype, np.float32)).eps
    return Scaling(centre, np.where(maximum - minimum > resolution * np.abs(centre), scale, 0.0))


@dataclass(frozen=True, eq=False)
class Pca:
    """Projects rows onto their principal components, in order of decreasing variance."""

    mean: Array  # (columns,) float64
    axes: Array  # (columns, components) float64; includes the columns' standardisation

    def transform(self, rows: Array) -> Array:
        return multiply_rows(rows - self.mean, self.axes)


def fit_pca(rows: Array, variance_fraction: float) -> Pca:
    """Fit the fewest principal components that explain `variance_fraction` of the variance.

    The columns of `rows` (rows, columns) are standardised first, so the result is independent of
    their units.
    """
    scaling = fit_scaling(rows)
    scatter_matrix = np.zeros((rows.shape[1], rows.shape[1]))
    for block in iter_blocks(len(rows)):
        scaled = scaling.transform(rows[block])
        scatter_matrix += scaled.T @ scaled
    variances, axes = np.linalg.eigh(scatter_matrix)
    cumulative_variance = np.cumsum(variances[::-1])
    # The tolerance keeps a fraction of 1 from including components that are only rounding error.
    component_count = 1 + int(
        np.argmax(cumulative_variance >= (variance_fraction - 1e-9) * cumulative_variance[-1])
    )
    axes = axes[:, ::-1][:, :component_count]
    # An eigenvector's sign is arbitrary; normalise it so that every LAPACK gives the same model.
    axes = axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(component_count)])
    return Pca(scaling.centre, np.ascontiguousarray(scaling.inverse_scale[:, None] * axes))
