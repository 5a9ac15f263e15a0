"""The model file contents that the classifier and the ranger have in common."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rtacoustic.dsp.jit import Ints
from rtacoustic.errors import InputError
from rtacoustic.features.base import WindowFeatures
from rtacoustic.neural.layers import Network
from rtacoustic.neural.model_file import LoadedModel


def extract_feature_network(
    model: LoadedModel[Any], features: WindowFeatures, stored_versions: Iterable[int]
) -> tuple[Network, Ints]:
    """Return the model's only network, and the indices of the `features` that are its inputs.

    Raises InputError if the model was trained with another version of `features`, or is damaged.
    """
    if set(stored_versions) != {features.version}:
        raise InputError(
            f"{model.path} was trained with an incompatible feature version; train it again"
        )
    model.check_integrity(len(model.networks) == 1, "it must contain exactly one network")
    network = model.networks[0]
    columns = model.get_array("columns", (network.input_count,)).astype(np.int64)
    model.check_integrity(
        np.all((columns >= 0) & (columns < len(features.names))),
        "its columns array is out of range for the feature set",
    )
    return network, columns
