"""Multilayer perceptron: layout, parameters and inference."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Literal

import msgspec
import numpy as np
lazy from scipy.special import softmax

from rtacoustic.errors import InputError
from rtacoustic.neural.arrays import Array, multiply_rows
from rtacoustic.neural.options import MAX_HIDDEN_LAYERS, Activation
from rtacoustic.neural.scaling import Pca, Scaling

OutputKind = Literal["softmax", "linear"]


class NetworkLayout(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Layer sizes and activations, and each layer's offset in the flat parameter vector."""

    sizes: Annotated[  # inputs (after PCA), each hidden layer, outputs
        tuple[Annotated[int, msgspec.Meta(ge=1)], ...],
        msgspec.Meta(min_length=2, max_length=MAX_HIDDEN_LAYERS + 2),
    ]
    activation: Activation
    output: OutputKind

    @property
    def parameter_count(self) -> int:
        return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(self.sizes))

    def split_layers(self, parameters: Array) -> list[Array]:
        """Split axis 0 into one view per layer: (inputs + 1, outputs, ...), biases last."""
        layers, start = [], 0
        for fan_in, fan_out in pairwise(self.sizes):
            stop = start + (fan_in + 1) * fan_out
            layers.append(
                parameters[start:stop].reshape(fan_in + 1, fan_out, *parameters.shape[1:])
            )
            start = stop
        return layers

    def build_weight_mask(self) -> Array:
        """Return a mask (parameters,) that is True for weights and False for biases."""
        mask = np.ones(self.parameter_count, bool)
        for layer in self.split_layers(mask):
            layer[-1] = False
        return mask

    def initialize_parameters(self, rng: np.random.Generator) -> Array:
        """Return Glorot-uniform weights and zero biases, shape (parameters,)."""
        parameters = np.zeros(self.parameter_count)
        for layer in self.split_layers(parameters):
            limit = np.sqrt(6 / sum(layer[:-1].shape))
            layer[:-1] = rng.uniform(-limit, limit, layer[:-1].shape)
        return parameters

    def apply_activation(self, preactivations: Array) -> None:
        """Apply the hidden-layer activation function in place."""
        if self.activation == "tanh":
            np.tanh(preactivations, out=preactivations)
        else:
            np.maximum(preactivations, 0, out=preactivations)

    def compute_activation_derivative(self, activations: Array, out: Array) -> None:
        """Write the activation function's derivative to `out`, given its `activations`."""
        if self.activation == "tanh":
            np.subtract(1, np.square(activations, out=out), out=out)
        else:
            np.greater(activations, 0, out=out)


@dataclass(frozen=True, eq=False)
class Network:
    """A multilayer perceptron with its preprocessing and output scaling.

    Maps raw inputs to class probabilities or regression values. A row's result is independent of
    the other rows in its batch.
    """

    layout: NetworkLayout
    parameters: Array  # (layout.parameter_count,) float32 or float64
    pca: Pca | None
    input_scaling: Scaling  # applied after PCA
    output_scaling: Scaling  # the identity for a classifier

    @property
    def input_count(self) -> int:
        return len(self.pca.mean) if self.pca else self.layout.sizes[0]

    @property
    def output_count(self) -> int:
        return self.layout.sizes[-1]

    @cached_property
    def _layers(self) -> list[tuple[Array, Array]]:
        return [(layer[:-1], layer[-1]) for layer in self.layout.split_layers(self.parameters)]

    def preprocess_inputs(self, inputs: Array) -> Array:
        """Apply PCA and input scaling to raw `inputs` (rows, input_count)."""
        if inputs.ndim != 2 or inputs.shape[1] != self.input_count:
            raise InputError(
                f"the network takes rows of {self.input_count} inputs, not shape {inputs.shape}"
            )
        projected = self.pca.transform(inputs) if self.pca else inputs
        return self.input_scaling.transform(projected).astype(self.parameters.dtype, copy=False)

    def forward(self, inputs: Array) -> tuple[Array, Array]:
        """Return scores (rows, output_count) and last hidden activations (rows, units).

        Scores are float64: logits for a classifier, values in the targets' units for a regressor.
        """
        hidden = self.preprocess_inputs(inputs)
        for weights, biases in self._layers[:-1]:
            hidden = multiply_rows(hidden, weights)
            hidden += biases
            self.layout.apply_activation(hidden)
        weights, biases = self._layers[-1]
        return self.output_scaling.inverse_transform(
            multiply_rows(hidden, weights) + biases
        ), hidden

    def predict(self, inputs: Array) -> Array:
        """Return probabilities or values (rows, output_count) for raw (rows, input_count)."""
        scores, _ = self.forward(inputs)
        return softmax(scores, axis=-1) if self.layout.output == "softmax" else scores
