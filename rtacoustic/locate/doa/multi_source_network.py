"""A small network that maps recent spatial features to source log odds for each azimuth.

It is equivariant to rotations of the azimuth grid, so it serves any compact array. The training
tool calls the same functions, which therefore accept numpy arrays or torch tensors. Activations are
(channels, steps, azimuths).
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from rtacoustic.dsp.jit import Floats
from rtacoustic.locate.doa.spatial_features import AZIMUTH_COUNT

WEIGHTS_PATH = Path(__file__).with_suffix(".safetensors")
DECAY_FACTORS = (0.6, 0.92)  # per time step, one for each exponential moving average
RESIDUAL_BLOCK_COUNT = 4


class MultiSourceNetwork:
    """Streaming inference with the trained weights; holds the moving averages of one stream."""

    def __init__(self) -> None:
        self._weights = _load_weights()
        self._decay_factors = np.array(DECAY_FACTORS, np.float32).reshape(-1, 1, 1, 1)
        self._moving_sums = np.zeros(
            (len(DECAY_FACTORS), len(self._weights["own"]), 1, AZIMUTH_COUNT), np.float32
        )
        self._moving_counts = np.zeros_like(self._decay_factors)

    def decay_state(self, step_count: float) -> None:
        """Advance by `step_count` steps without input; infinity clears the state."""
        self._moving_sums *= self._decay_factors**step_count
        self._moving_counts *= self._decay_factors**step_count

    def process_step(self, azimuth_features: Floats, global_features: Floats) -> Floats:
        """Take one time step's features; return the source log odds, shape (azimuths,)."""
        embedding = encode_features(
            self._weights, azimuth_features[:, None], global_features[:, None, None]
        )
        self._moving_sums = self._decay_factors * self._moving_sums + embedding
        self._moving_counts = self._decay_factors * self._moving_counts + 1
        fill_fraction = (1 - DECAY_FACTORS[-1]) * self._moving_counts[-1]
        return np.asarray(
            compute_logits(
                self._weights,
                embedding,
                list(self._moving_sums / self._moving_counts),
                fill_fraction,
            )[0]
        )


@cache
def _load_weights() -> dict[str, Floats]:
    weights = expand_circulant_filters(load_file(WEIGHTS_PATH))
    return {name: np.ascontiguousarray(value) for name, value in weights.items()}


def expand_circulant_filters(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return `parameters` with each symmetric circular filter expanded to a circulant matrix."""
    index_distances = abs(np.arange(AZIMUTH_COUNT)[:, None] - np.arange(AZIMUTH_COUNT))
    circular_distances = np.minimum(index_distances, AZIMUTH_COUNT - index_distances)
    return {
        name: value[:, circular_distances] if name.startswith("around") else value
        for name, value in parameters.items()
    }


def encode_features(weights: dict[str, Any], azimuth_features: Any, global_features: Any) -> Any:
    """Return each step's embedding. The azimuth axis of `global_features` has length 1."""
    activations = _mix_channels(weights["own"], azimuth_features) + _mix_channels(
        weights["common"], global_features
    )
    return _apply_residual_block(weights, 0, activations)


def compute_logits(
    weights: dict[str, Any], embedding: Any, moving_averages: list[Any], fill_fraction: Any
) -> Any:
    """Return the source log odds, shape (steps, azimuths).

    `fill_fraction` (steps, 1) rises from 0 to 1 as the slowest moving average fills.
    """
    activations = embedding + weights["age"] * fill_fraction
    for index, moving_average in enumerate(moving_averages):
        activations = activations + _mix_channels(weights[f"memory{index}"], moving_average)
    for index in range(1, RESIDUAL_BLOCK_COUNT):
        activations = _apply_residual_block(weights, index, activations)
    return _mix_channels(weights["odds"], activations)[0] + weights["prior"]


def _apply_residual_block(weights: dict[str, Any], index: int, activations: Any) -> Any:
    """Apply a pointwise layer, a depthwise circular convolution and a second pointwise layer."""
    circulant, input_matrix, bias, output_matrix = (
        weights[f"{name}{index}"] for name in ("around", "inward", "bias", "outward")
    )
    hidden = (_mix_channels(input_matrix, activations) + bias).clip(min=0)
    return activations + _mix_channels(output_matrix, (hidden @ circulant).clip(min=-1))


def _mix_channels(matrix: Any, activations: Any) -> Any:
    """Apply `matrix` (outputs, channels) along the first axis: a pointwise convolution."""
    return (matrix @ activations.reshape(len(activations), -1)).reshape(-1, *activations.shape[1:])
