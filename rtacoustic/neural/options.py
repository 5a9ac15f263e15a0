"""Training hyperparameters. Does not import numpy, so that the CLI can list them quickly."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from rtacoustic.errors import InputError

Activation = Literal["tanh", "relu"]
ScalingKind = Literal["standard", "range", "none"]
Precision = Literal["float32", "float64"]

DEFAULT_EPOCHS = {
    "gd": 1000,
    "momentum": 500,
    "adaptive": 500,
    "rprop": 100,
    "rprop-harris": 100,
    "cgf": 200,
    "scg": 200,
    "lm": 100,
    "bayes": 100,
    "adam": 30,
}
MIN_ADAM_STEPS = 1000  # by default, so that a small data set gets more epochs
OPTIMIZERS = tuple(DEFAULT_EPOCHS)
# These solve a linear system with one unknown per parameter, always in float64.
SECOND_ORDER_OPTIMIZERS = ("lm", "bayes")
# The other optimisers compare successive losses, which dropout makes stochastic.
DROPOUT_OPTIMIZERS = ("gd", "momentum", "rprop", "rprop-harris", "adam")

MAX_HIDDEN_LAYERS = 32
MAX_PARAMETERS = 10_000_000


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The network architecture and the training hyperparameters."""

    hidden: tuple[int, ...] = (128,)  # units in each hidden layer
    activation: Activation = "tanh"
    optimizer: str = "rprop"
    epochs: int | None = None  # default: DEFAULT_EPOCHS
    l2: float = 0.0  # adds l2 / 2 * sum(weight ** 2) to the mean loss; bayes estimates it
    dropout: float = 0.0  # dropout probability of hidden units
    input_dropout: float = 0.0  # dropout probability of inputs
    mixup: float = 0.0  # Adam only: mixing fractions are drawn from Beta(mixup, mixup)
    learning_rate: float | None = None  # for RPROP, the initial step; default: per optimiser
    batch_size: int = 128  # Adam's mini-batch size; the other optimisers are full-batch
    anneal: bool = True  # cosine annealing of Adam's learning rate to zero
    early_stopping_epochs: int | None = None  # consecutive, without a lower validation loss
    goal: float = 0.0  # stop when the training loss is at most this
    scaling: ScalingKind = "standard"  # of inputs and continuous targets; range is [-1, 1]
    pca_variance_fraction: float | None = None  # explained by the retained components
    dtype: Precision = "float32"
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in (
            ("optimizer", OPTIMIZERS),
            ("activation", get_args(Activation)),
            ("scaling", get_args(ScalingKind)),
            ("dtype", get_args(Precision)),
        ):
            self._check_option(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        self._check_option(
            "hidden",
            len(self.hidden) <= MAX_HIDDEN_LAYERS
            and all(unit_count > 0 for unit_count in self.hidden),
            f"at most {MAX_HIDDEN_LAYERS} layers of at least one unit",
        )
        for name in ("epochs", "learning_rate", "batch_size", "early_stopping_epochs"):
            value = getattr(self, name)
            self._check_option(name, value is None or 0 < value < math.inf, "a number above 0")
        for name in ("l2", "mixup", "goal", "seed"):
            self._check_option(name, 0 <= getattr(self, name) < math.inf, "0 or more")
        for name in ("dropout", "input_dropout"):
            self._check_option(
                name, 0 <= getattr(self, name) < 1, "a probability from 0 to under 1"
            )
            self._check_option(
                name,
                getattr(self, name) == 0 or self.optimizer in DROPOUT_OPTIMIZERS,
                f"0 with {self.optimizer}, or an optimizer among {', '.join(DROPOUT_OPTIMIZERS)}",
            )
        self._check_option(
            "pca_variance_fraction",
            self.pca_variance_fraction is None or 0 < self.pca_variance_fraction <= 1,
            "a fraction of the variance above 0 and up to 1, such as 0.85",
        )

    def _check_option(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise InputError(f"{name} cannot be {getattr(self, name)!r}: use {expected}")

    def get_max_epochs(self, row_count: int) -> int:
        """Return the epoch limit for a training set of `row_count` rows."""
        min_epochs = (
            MIN_ADAM_STEPS / self.count_batches(row_count) if self.optimizer == "adam" else 0
        )
        return self.epochs or max(DEFAULT_EPOCHS[self.optimizer], math.ceil(min_epochs))

    def count_batches(self, row_count: int) -> int:
        return math.ceil(row_count / self.batch_size)

    @property
    def precision(self) -> Precision:
        return "float64" if self.optimizer in SECOND_ORDER_OPTIMIZERS else self.dtype
