"""`rtacoustic train locator`."""

from pathlib import Path
from typing import Annotated
lazy from dataclasses import replace

import typer

from rtacoustic.cli._options import ConfigOption, SeedOption
from rtacoustic.cli._progress import show_progress
from rtacoustic.files.output_names import check_output_path
lazy from rtacoustic.array.geometry import Geometry, select_band_hz
lazy from rtacoustic.array.region import Region, estimate_timing_error_s
lazy from rtacoustic.config import load_config
lazy from rtacoustic.locate.position.network_training import DEFAULT_FIT_OPTIONS, train_locator
lazy from rtacoustic.training.array.locator_survey import compute_survey_error_m, measure_survey

_ASSUMED_RATE_HZ = 16_000  # used only for the timing noise, if input.sample_rate is unset


def run_locator_training(
    config_path: ConfigOption,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="MODEL", help="The model file to write.")
    ],
    survey: Annotated[
        Path | None,
        typer.Option(metavar="CSV", help="Recordings at known positions: file,x_m,y_m[,z_m]."),
    ] = None,
    seed: SeedOption = 0,
) -> None:
    """Train a network that maps TDOAs to positions in locate.region_m.

    The TDOAs are simulated from the array geometry with timing noise, and measured from a survey if
    one is given.
    """
    config = load_config(config_path)
    region = Region.from_config(config, Geometry.from_config(config))
    configured_band_hz = config.locate.band_hz
    timing_std_s = estimate_timing_error_s(
        configured_band_hz or select_band_hz(config, config.input.sample_rate or _ASSUMED_RATE_HZ)
    )
    region.require_resolvable(timing_std_s)
    check_output_path(output, "model", [config_path, survey])
    with show_progress() as progress:
        survey_data = None if survey is None else measure_survey(survey, config, region, progress)
        locator = train_locator(
            region,
            timing_std_s,
            survey_data,
            replace(DEFAULT_FIT_OPTIONS, seed=seed),
            progress=lambda epoch: progress("Training", epoch.number, epoch.max_epochs),
        )
    locator.save(output)
    print(f"Wrote {output}")
    print(
        f"Median error on exact delays from held-out positions: "
        f"{1000 * locator.header.median_error_m:.2f} mm"
    )
    if survey_data is not None:
        print(
            f"Median error on the survey's {survey_data.recording_count} recordings, which it was "
            f"trained on: {1000 * compute_survey_error_m(locator, survey_data):.1f} mm"
        )
