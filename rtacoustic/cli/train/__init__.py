"""`rtacoustic train`."""

import typer

from rtacoustic.cli import add_command
from rtacoustic.cli.train import classifier, detector, locator, ranger

train_app = typer.Typer(
    help="Train a classifier, a detector, a ranger or a locator.", no_args_is_help=True
)
add_command(train_app, "classifier", classifier.run_classifier_training)
add_command(train_app, "detector", detector.run_detector_training)
add_command(train_app, "ranger", ranger.run_ranger_training)
add_command(train_app, "locator", locator.run_locator_training)
