"""Backpropagation: forward and backward passes over one block of rows.

Arrays are (units, rows), so that numpy's inner loops run along the long axis. Every layer's input
ends in a row of ones, so that the matrix products include the biases.
"""

import numpy as np

from rtacoustic.neural.arrays import Array
from rtacoustic.neural.layers import NetworkLayout
from rtacoustic.neural.regularization import Dropout


class BackpropWorkspace:
    """Buffers for blocks of `row_count` rows; call `forward` before the other methods."""

    def __init__(self, layout: NetworkLayout, row_count: int, dtype: np.dtype) -> None:
        self._layout = layout
        self._hidden_activations = [
            np.ones((unit_count + 1, row_count), dtype) for unit_count in layout.sizes[1:-1]
        ]
        self.activation_derivatives = [
            np.empty((unit_count, row_count), dtype) for unit_count in layout.sizes[1:-1]
        ]
        self._deltas = [np.empty_like(derivative) for derivative in self.activation_derivatives]
        self.layer_inputs: list[Array] = []  # per layer: (inputs + 1, rows)

    def forward(self, layers: list[Array], inputs: Array, dropout: Dropout | None = None) -> Array:
        """Return the scores (outputs, rows) for `inputs` (inputs + 1, rows)."""
        self.layer_inputs = [inputs, *self._hidden_activations]
        for index, derivative in enumerate(self.activation_derivatives):
            activations = self._hidden_activations[index][:-1]
            np.matmul(layers[index].T, self.layer_inputs[index], out=activations)
            self._layout.apply_activation(activations)
            self._layout.compute_activation_derivative(activations, out=derivative)
            if dropout:
                mask = dropout.sample_mask(activations.shape)
                activations *= mask
                derivative *= mask
        scores: Array = layers[-1].T @ self.layer_inputs[-1]
        return scores

    def backward(self, layers: list[Array], delta: Array, out: list[Array]) -> None:
        """Backpropagate the score gradient `delta` (outputs, rows) into `out`, per layer."""
        for index in range(len(layers) - 1, 0, -1):
            np.matmul(self.layer_inputs[index], delta.T, out=out[index])
            delta = np.matmul(layers[index][:-1], delta, out=self._deltas[index - 1])
            delta *= self.activation_derivatives[index - 1]
        np.matmul(self.layer_inputs[0], delta.T, out=out[0])

    def compute_jacobian(self, layers: list[Array], delta: Array, out: list[Array]) -> None:
        """Like `backward`, but per row: each array of `out` is (inputs + 1, outputs, rows)."""
        for index in range(len(layers) - 1, -1, -1):
            np.multiply(self.layer_inputs[index][:, None, :], delta, out=out[index])
            if index:
                delta = np.matmul(layers[index][:-1], delta, out=self._deltas[index - 1])
                delta *= self.activation_derivatives[index - 1]

    def compute_second_derivative(self, layers: list[Array], direction: list[Array]) -> Array:
        """Return the scores' second directional derivative along `direction`, (outputs, rows)."""
        first_derivative: Array = direction[0].T @ self.layer_inputs[0]
        second_derivative = np.zeros_like(first_derivative)
        for index, activation_derivative in enumerate(self.activation_derivatives, start=1):
            if self._layout.activation == "tanh":
                second_derivative -= (
                    2 * self.layer_inputs[index][:-1] * first_derivative * first_derivative
                )
            second_derivative *= activation_derivative
            first_derivative *= activation_derivative
            weights, layer_direction = layers[index][:-1].T, direction[index].T
            second_derivative = weights @ second_derivative + 2 * (
                layer_direction[:, :-1] @ first_derivative
            )
            first_derivative = (
                weights @ first_derivative + layer_direction @ self.layer_inputs[index]
            )
        return second_derivative
