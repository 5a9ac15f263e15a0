"""Training options. Does not import numpy, so that the command line starts quickly."""

from dataclasses import dataclass, replace
from typing import Any

from rtacoustic.config import Config
from rtacoustic.neural.options import DROPOUT_OPTIMIZERS, SECOND_ORDER_OPTIMIZERS, FitOptions

_SECOND_ORDER_HIDDEN_SIZES = (16,)
_SECOND_ORDER_EPOCH_COUNT = 20


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """Options of `train classifier` and `train ranger`. None selects the trainer's default."""

    features: str | None = None
    rate_hz: int | None = None  # default: the lowest rate in the data
    window_s: float | None = None
    config: Config | None = None  # selects the channel of a multichannel recording
    augment: int | None = None  # augmented copies per window; default: more for less data
    select: str | None = None
    select_count: int | None = None  # default: chosen by cross-validation
    pca_variance_fraction: float | None = None
    optimizer: str | None = None
    hidden: tuple[int, ...] | None = None
    epochs: int | None = None
    l2: float | None = None
    dropout: float | None = None
    early_stopping_epochs: int | None = None
    balance_classes: bool = True
    seed: int = 0
    evaluate: bool = True  # False holds out one fold for calibration and skips scoring

    def build_fit_options(self, defaults: FitOptions) -> FitOptions:
        """Return `defaults` adapted to the selected optimiser and overridden by these options."""
        optimizer = self.optimizer or defaults.optimizer
        overrides: dict[str, Any] = {"optimizer": optimizer, "seed": self.seed}
        if optimizer != defaults.optimizer:
            overrides |= {"epochs": None, "learning_rate": None}
        if optimizer not in DROPOUT_OPTIMIZERS:
            overrides |= {"dropout": 0.0, "input_dropout": 0.0}
        if optimizer in SECOND_ORDER_OPTIMIZERS:
            overrides |= {"hidden": _SECOND_ORDER_HIDDEN_SIZES, "epochs": _SECOND_ORDER_EPOCH_COUNT}
            overrides["activation"] = "tanh"
        if self.dropout == 0 or self.select or self.pca_variance_fraction:
            overrides["input_dropout"] = 0.0  # reduced inputs have no redundancy
        for name in (
            "pca_variance_fraction",
            "hidden",
            "epochs",
            "l2",
            "dropout",
            "early_stopping_epochs",
        ):
            if getattr(self, name) is not None:
                overrides[name] = getattr(self, name)
        return replace(defaults, **overrides)
