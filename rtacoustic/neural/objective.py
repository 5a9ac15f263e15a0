"""The training objective: the weighted mean loss over a data set, plus the L2 penalty."""

from collections.abc import Iterator

import numpy as np

from rtacoustic.neural.arrays import Array, iter_blocks
from rtacoustic.neural.backprop import BackpropWorkspace
from rtacoustic.neural.layers import NetworkLayout
from rtacoustic.neural.losses import LOSSES
from rtacoustic.neural.options import FitOptions
from rtacoustic.neural.regularization import Dropout, Mixup

# A block's activations should fit in the CPU cache, yet have enough rows for efficient BLAS calls.
_VALUES_PER_BLOCK = 1 << 17
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 512, 8192


class Objective:
    """The loss and its derivatives with respect to the flat parameter vector, block by block.

    `inputs` is (rows, inputs + 1), scaled and ending in a column of ones; `targets` is
    (rows, outputs); `weights` is (rows,) and sums to 1. All have the parameters' dtype.
    """

    def __init__(
        self, layout: NetworkLayout, inputs: Array, targets: Array, weights: Array, l2: float = 0.0
    ) -> None:
        self.layout = layout
        self.row_count = len(inputs)
        self.l2 = l2
        self.penalty_mask = layout.build_weight_mask().astype(inputs.dtype)
        self._inputs, self._targets, self._weights = inputs, targets.T.copy(), weights
        self._loss_function = LOSSES[layout.output]
        cache_row_count = max(_MIN_BLOCK_ROWS, _VALUES_PER_BLOCK // sum(layout.sizes[1:]))
        self._block_size = min(cache_row_count, _MAX_BLOCK_ROWS, self.row_count)
        self._workspaces: dict[int, BackpropWorkspace] = {}
        self._dropout: Dropout | None = None
        self._input_dropout: Dropout | None = None
        self._mixup: Mixup | None = None

    def enable_stochastic_regularization(
        self, options: FitOptions, rng: np.random.Generator
    ) -> None:
        """Enable dropout in `compute_loss_and_gradient`, and mixup for its mini-batches."""
        max_mask_size = self._block_size * (max(self.layout.sizes) + 1)
        if options.dropout:
            self._dropout = Dropout(options.dropout, max_mask_size, self._inputs.dtype, rng)
        if options.input_dropout:
            self._input_dropout = Dropout(
                options.input_dropout, max_mask_size, self._inputs.dtype, rng
            )
        if options.mixup:
            self._mixup = Mixup(options.mixup, rng)

    def compute_penalty(self, parameters: Array) -> float:
        """Return l2 / 2 times the sum of the squared weights; biases are not penalised."""
        return (
            self.l2 / 2 * float((self.penalty_mask * parameters) @ parameters) if self.l2 else 0.0
        )

    def compute_loss(self, parameters: Array) -> float:
        """Return the loss over all rows, including the penalty."""
        loss = self.compute_penalty(parameters)
        for rows, _, scores in self._iter_forward_passes(self.layout.split_layers(parameters)):
            loss += self._loss_function.compute_loss_and_gradient(
                scores, self._targets[:, rows], self._weights[rows]
            )[0]
        return loss

    def evaluate_metrics(self, parameters: Array) -> tuple[float, float | None]:
        """Return the loss without the penalty and, for a classifier, the weighted accuracy."""
        loss = accuracy = 0.0
        for rows, _, scores in self._iter_forward_passes(self.layout.split_layers(parameters)):
            targets, weights = self._targets[:, rows], self._weights[rows]
            loss += self._loss_function.compute_loss_and_gradient(scores, targets, weights)[0]
            accuracy += float((scores.argmax(axis=0) == targets.argmax(axis=0)) @ weights)
        return loss, min(accuracy, 1.0) if self.layout.output == "softmax" else None

    def compute_loss_and_gradient(
        self, parameters: Array, batch_indices: Array | None = None
    ) -> tuple[float, Array]:
        """Return the loss and its gradient, or unbiased estimates from `batch_indices`."""
        layers = self.layout.split_layers(parameters)
        batch_size = self.row_count if batch_indices is None else len(batch_indices)
        gradient = self.penalty_mask * parameters
        gradient *= self.l2
        loss = float(gradient @ parameters) / 2
        block_gradient = np.empty_like(parameters)
        block_gradient_layers = self.layout.split_layers(block_gradient)
        for block in iter_blocks(batch_size, self._block_size):
            inputs, targets, weights = self._sample_block(
                block if batch_indices is None else batch_indices[block]
            )
            if batch_indices is not None:
                weights *= self.row_count / batch_size
            workspace = self._get_workspace(len(inputs))
            scores = workspace.forward(layers, inputs.T, self._dropout)
            block_loss, delta = self._loss_function.compute_loss_and_gradient(
                scores, targets, weights
            )
            workspace.backward(layers, delta, block_gradient_layers)
            loss += block_loss
            gradient += block_gradient
        return loss, gradient

    def compute_gauss_newton_matrix(self, parameters: Array) -> Array:
        """Return the Gauss-Newton matrix J'J of the unpenalised loss, (parameters, parameters).

        The Jacobian is built for one output and one block at a time, so memory use is independent
        of the row count.
        """
        layers = self.layout.split_layers(parameters)
        matrix = np.zeros((len(parameters), len(parameters)))
        for rows, workspace, scores in self._iter_forward_passes(layers, _MIN_BLOCK_ROWS):
            hessian_factor = self._loss_function.compute_hessian_factor(scores, self._weights[rows])
            jacobian = np.empty((len(parameters), scores.shape[1]))
            for output_index in range(len(scores)):
                workspace.compute_jacobian(
                    layers, hessian_factor[:, output_index], self.layout.split_layers(jacobian)
                )
                matrix += jacobian @ jacobian.T
        return matrix

    def project_second_derivative(self, parameters: Array, direction: Array) -> Array:
        """Return J' times the residuals' second derivative along `direction`, (parameters,)."""
        layers, layer_directions = (
            self.layout.split_layers(parameters),
            self.layout.split_layers(direction),
        )
        total, block_term = np.zeros_like(parameters), np.empty_like(parameters)
        for rows, workspace, scores in self._iter_forward_passes(layers):
            hessian_factor = self._loss_function.compute_hessian_factor(scores, self._weights[rows])
            residual_second_derivative = np.einsum(
                "skr,sr->kr",
                hessian_factor,
                workspace.compute_second_derivative(layers, layer_directions),
            )
            delta = np.einsum("skr,kr->sr", hessian_factor, residual_second_derivative)
            workspace.backward(layers, delta, self.layout.split_layers(block_term))
            total += block_term
        return total

    def _sample_block(self, rows: slice | Array) -> tuple[Array, Array, Array]:
        """Return the inputs, targets and weights of `rows`, after mixup and input dropout."""
        inputs, targets, weights = self._inputs[rows], self._targets[:, rows], self._weights[rows]
        if self._mixup and not isinstance(rows, slice):
            inputs, targets, weights = self._mixup.mix_batch(inputs, targets, weights)
        if self._input_dropout:
            inputs = inputs * self._input_dropout.sample_mask(inputs.shape)
            inputs[:, -1] = 1
        return inputs, targets, weights

    def _iter_forward_passes(
        self, layers: list[Array], block_size: int | None = None
    ) -> Iterator[tuple[slice, BackpropWorkspace, Array]]:
        for rows in iter_blocks(self.row_count, block_size or self._block_size):
            workspace = self._get_workspace(rows.stop - rows.start)
            yield rows, workspace, workspace.forward(layers, self._inputs[rows].T)

    def _get_workspace(self, row_count: int) -> BackpropWorkspace:
        if row_count not in self._workspaces:
            self._workspaces[row_count] = BackpropWorkspace(
                self.layout, row_count, self._inputs.dtype
            )
        return self._workspaces[row_count]
