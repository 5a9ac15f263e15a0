"""`rtacoustic simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._progress import show_progress
from rtacoustic.cli._stopping import interrupt_on_sigterm
lazy from rtacoustic.simulate.dataset import write_dataset
lazy from rtacoustic.simulate.render import SceneRenderer
lazy from rtacoustic.simulate.scene_file import load_scene


def simulate_scene(
    scene: Annotated[
        Path, typer.Argument(metavar="SCENE", help="The scene (YAML): an array and its sources.")
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="A new or empty directory.")
    ],
) -> None:
    """Simulate recordings with ground truth, in the format that train and calibrate read."""
    renderer = SceneRenderer(load_scene(scene))
    with interrupt_on_sigterm(), show_progress() as progress:
        paths = write_dataset(renderer, output, progress)
    print(f"Wrote {len(paths)} recording{'s' * (len(paths) > 1)} and ground truth to {output}")
