"""Open-set scoring by Mahalanobis distance to a class, independent of the network."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from rtacoustic.dsp.jit import Floats, Ints
from rtacoustic.neural.model_file import LoadedModel
from rtacoustic.neural.scaling import fit_scaling

_MAX_ROWS_PER_CLASS = 1000
_SHRINKAGE = 0.3  # toward the pooled variance, since few recordings give noisy estimates


@dataclass(frozen=True, eq=False)
class OpenSetScorer:
    """One diagonal Gaussian per class over the standardised features.

    The field names are stored in model files, with the prefix `familiarity.`.
    """

    centre: Floats  # (features,)
    gain: Floats  # (features,)
    means: Floats  # (classes, features)
    precisions: Floats  # (classes, features)

    @classmethod
    def fit(cls, features: Floats, class_indices: Ints, class_count: int) -> Self:
        """Fit to `features` (rows, features) and `class_indices` (rows,). A class may be empty."""
        permutation = np.random.default_rng(0).permutation(len(class_indices))
        sampled_rows = np.concatenate(
            [
                permutation[class_indices[permutation] == k][:_MAX_ROWS_PER_CLASS]
                for k in range(class_count)
            ]
        )
        features, class_indices = features[sampled_rows], class_indices[sampled_rows]
        scaling = fit_scaling(features)
        centre, gain = scaling.centre.astype(np.float32), scaling.inverse_scale.astype(np.float32)
        standardised = (features - centre) * gain
        class_weights = (class_indices == np.arange(class_count)[:, None]).astype(np.float32)
        class_weights /= np.maximum(class_weights.sum(axis=1, keepdims=True), 1)
        means = class_weights @ standardised
        standardised -= means[class_indices]
        variances = class_weights @ np.square(standardised)
        variances += _SHRINKAGE * (variances.mean(axis=0) - variances) + 0.02
        return cls(centre, gain, means, 1 / variances)

    @classmethod
    def load(cls, model: LoadedModel[Any], feature_count: int, class_count: int) -> Self:
        """Load the arrays that `export_arrays` wrote to a model file."""
        matrix_shape, vector_shape = (class_count, feature_count), (feature_count,)
        shapes = (vector_shape, vector_shape, matrix_shape, matrix_shape)
        return cls(
            *(
                model.get_array(f"familiarity.{field.name}", shape).astype(np.float32)
                for field, shape in zip(fields(cls), shapes, strict=True)
            )
        )

    def export_arrays(self) -> dict[str, Floats]:
        return {f"familiarity.{field.name}": getattr(self, field.name) for field in fields(self)}

    def standardise_features(self, features: Floats) -> Floats:
        return (features - self.centre) * self.gain

    def compute_similarity(self, standardised: Floats, class_indices: Ints) -> Floats:
        """Return -log of each row's squared Mahalanobis distance to its class, per feature.

        It is near 0 for a typical member of the class and decreases for outliers.
        """
        squared_distances = np.vecdot(
            np.square(standardised - self.means[class_indices]), self.precisions[class_indices]
        )
        similarity: Floats = -np.log(squared_distances / standardised.shape[1] + np.float32(1e-6))
        return similarity
