import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.preprocessing import minmax_scale, scale

from rtacoustic.neural.scaling import fit_pca, fit_scaling

rng = np.random.default_rng(0)
ROWS = rng.standard_normal((5000, 12)) @ rng.standard_normal((12, 12)) * np.logspace(-5, 3, 12) + 1


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("standard", scale(ROWS)), ("range", minmax_scale(ROWS, (-1, 1))), ("none", ROWS)],
)
def test_scaling_matches_scikit_learn_and_is_invertible(kind, expected):
    scaling = fit_scaling(ROWS, kind)
    np.testing.assert_allclose(scaling.transform(ROWS), expected, atol=1e-8)
    np.testing.assert_allclose(scaling.inverse_transform(scaling.transform(ROWS)), ROWS)


def test_column_constant_up_to_rounding_maps_to_zero():
    rows = np.array([[0, 0.1], [0, np.nextafter(np.float32(0.1), np.float32(1))]], np.float32)
    np.testing.assert_array_equal(fit_scaling(rows).transform(np.array([[5.0, 5.0]])), 0)


@pytest.mark.parametrize("variance_fraction", [0.1, 0.85, 0.99])
def test_pca_matches_scikit_learn(variance_fraction):
    expected = PCA(variance_fraction, svd_solver="full").fit_transform(scale(ROWS))
    np.testing.assert_allclose(
        fit_pca(ROWS, variance_fraction).transform(ROWS), expected, atol=1e-7
    )


def test_pca_with_full_variance_keeps_only_rank_components():
    assert fit_pca(np.hstack([ROWS[:, :3], 2 * ROWS[:, :3]]), 1.0).axes.shape == (6, 3)
