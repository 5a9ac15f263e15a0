"""Options shared by `train classifier`, `train detector` and `train ranger`."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._options import SeedOption
from rtacoustic.errors import InputError, suggest_name
from rtacoustic.files.output_names import check_output_path
from rtacoustic.neural.options import OPTIMIZERS, FitOptions
from rtacoustic.training.options import TrainOptions
from rtacoustic.training.selection.methods import SELECTION_METHODS
lazy from rtacoustic.config import load_config

ReportOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write a self-contained HTML report.")
]
ChannelConfigOption = Annotated[
    Path | None,
    typer.Option(
        "-c",
        "--config",
        metavar="CONFIG",
        help="Use the channels that this configuration selects.",
    ),
]


def make_training_command(
    train_model: Callable[[list[Path], Path, TrainOptions, Path | None], None],
    features_help: str = "",
    *,
    default_optimizer: str = "adam",
    excluded_options: Collection[str] = (),
) -> Callable[..., None]:
    """Build a command that calls `train_model(data, output, options, report)`.

    The docstring of `train_model` becomes the command's help text. `excluded_options` names the
    parameters that the command does not offer.
    """

    def run_training(
        data: Annotated[
            list[Path], typer.Argument(metavar="DATA", help="The labelled recordings.")
        ],
        output: Annotated[
            Path, typer.Option("-o", "--output", metavar="MODEL", help="The model file to write.")
        ],
        report: ReportOption = None,
        config_path: ChannelConfigOption = None,
        sample_rate: Annotated[
            int | None,
            typer.Option(
                metavar="HZ", min=1000, max=1_000_000, help="Default: the data's lowest rate."
            ),
        ] = None,
        window_s: Annotated[
            float | None, typer.Option(metavar="S", help="Analysis window length in seconds.")
        ] = None,
        features: Annotated[str | None, typer.Option(metavar="SET", help=features_help)] = None,
        augment: Annotated[
            int | None,
            typer.Option(
                metavar="N",
                min=0,
                max=100,
                help="Augmented copies per window; 0 for none. Default: more for less data.",
            ),
        ] = None,
        select: Annotated[
            str | None,
            typer.Option(
                metavar="METHOD", help=f"Select features by {', '.join(SELECTION_METHODS)}."
            ),
        ] = None,
        select_count: Annotated[
            int | None,
            typer.Option(
                metavar="N", min=1, help="Features to select. Default: by cross-validation."
            ),
        ] = None,
        pca: Annotated[
            float | None,
            typer.Option(metavar="FRACTION", help="Variance retained by PCA, such as 0.85."),
        ] = None,
        optimizer: Annotated[
            str | None,
            typer.Option(
                metavar="NAME", help=f"{', '.join(OPTIMIZERS)}. Default: {default_optimizer}."
            ),
        ] = None,
        hidden: Annotated[
            str | None, typer.Option(metavar="7,7,7", help="Units in each hidden layer.")
        ] = None,
        epochs: Annotated[
            int | None, typer.Option(metavar="N", min=1, help="Passes over the training rows.")
        ] = None,
        l2: Annotated[
            float | None, typer.Option(metavar="X", min=0, help="L2 regularisation strength.")
        ] = None,
        dropout: Annotated[
            float | None,
            typer.Option(metavar="FRACTION", help="Dropout rate of hidden units; 0 for none."),
        ] = None,
        early_stopping_epochs: Annotated[
            int | None,
            typer.Option(
                "--patience",
                metavar="N",
                min=1,
                help="Stop early after N epochs without improvement.",
            ),
        ] = None,
        balance: Annotated[
            bool, typer.Option(help="Weight all classes equally, regardless of their size.")
        ] = True,
        seed: SeedOption = 0,
    ) -> None:
        if select is not None and select not in SELECTION_METHODS:
            raise InputError(
                f"unknown selection method '{select}'; {suggest_name(select, SELECTION_METHODS)}"
            )
        if select_count and not select:
            raise InputError("--select-count needs a method; add --select mrmr, for example")
        if report and report.resolve() == output.resolve():
            raise InputError(f"{report} cannot be both the model and the report; rename one")
        options = TrainOptions(
            features=features,
            rate_hz=sample_rate,
            window_s=window_s,
            config=load_config(config_path) if config_path else None,
            augment=augment,
            select=select,
            select_count=select_count,
            pca_variance_fraction=pca,
            optimizer=optimizer,
            hidden=None if hidden is None else _parse_layer_sizes(hidden),
            epochs=epochs,
            l2=l2,
            dropout=dropout,
            early_stopping_epochs=early_stopping_epochs,
            balance_classes=balance,
            seed=seed,
        )
        options.build_fit_options(FitOptions(optimizer=default_optimizer))  # validate early
        check_output_path(output, "model", [*data, config_path])
        if report:
            check_output_path(report, "report", [*data, config_path])
        train_model(data, output, options, report)

    run_training.__doc__ = train_model.__doc__
    signature = inspect.signature(run_training)
    parameters = [p for p in signature.parameters.values() if p.name not in excluded_options]
    run_training.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return run_training


def get_single_path(data_paths: list[Path]) -> Path:
    if len(data_paths) > 1:
        raise InputError(f"this model takes one DATA, got {len(data_paths)}; list them in one CSV")
    return data_paths[0]


def _parse_layer_sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(size) for size in text.split(","))
    except ValueError:
        raise InputError(f"--hidden cannot be '{text}'; give sizes such as 128 or 7,7,7") from None
