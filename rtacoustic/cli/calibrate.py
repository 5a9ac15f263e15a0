"""`rtacoustic calibrate`."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from rtacoustic.cli._options import ConfigOption
from rtacoustic.cli._progress import show_progress
from rtacoustic.files.output_names import check_output_path
lazy from rtacoustic.array.geometry import Geometry
lazy from rtacoustic.config import Config, load_config
lazy from rtacoustic.files.config_file import save_config
lazy from rtacoustic.training.array.calibration import ArrayCalibrationResult, calibrate_array

logger = logging.getLogger(__name__)

_OUTLIER_THRESHOLD_DEG = 15.0


def run_calibration(
    survey: Annotated[
        Path,
        typer.Argument(
            metavar="SURVEY",
            help="A CSV of file,azimuth_deg[,elevation_deg] or file,x_m,y_m[,z_m], or the "
            "directory where `record` wrote it.",
        ),
    ],
    config_path: ConfigOption,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="NEW_CONFIG", help="The file to write.")
    ],
) -> None:
    """Fit channel order, polarity, sensor positions and delays to claps of known direction."""
    old_config = load_config(config_path)
    check_output_path(output, "configuration", [config_path, survey])
    with show_progress() as progress:
        result = calibrate_array(survey, old_config, progress)
    report = "\n".join([*_describe_changes(old_config, result.config), *_describe_errors(result)])
    save_config(
        result.config, output, f"{config_path.name}, calibrated with {survey.name}.\n{report}"
    )
    print(f"{report}\nWrote {output}")
    for measurement, error_deg in zip(result.recordings, result.errors_after[:, 0], strict=True):
        if error_deg > _OUTLIER_THRESHOLD_DEG:
            problem = (
                f"is {error_deg:.0f}° from its reference"
                if error_deg < math.inf
                else "has no bearing"
            )
            logger.warning(
                "%s", measurement.row.make_error(f"this recording {problem}; check or repeat it")
            )
    if old_config.locate.model:
        logger.warning("locate.model was removed: it was trained for the old positions; retrain it")


def _describe_changes(old_config: Config, new_config: Config) -> Iterator[str]:
    """Yield report lines on how the calibrated array differs from the configured one."""
    old_geometry, new_geometry = Geometry.from_config(old_config), Geometry.from_config(new_config)
    default_channels = tuple(range(1, old_geometry.sensor_count + 1))
    old_channels, new_channels = (
        list(old_config.input.channels or default_channels),
        list(new_config.input.channels or default_channels),
    )
    order_text = (
        "as configured" if new_channels == old_channels else f"{new_channels}, not {old_channels}"
    )
    yield f"Channel order: {order_text}"
    inverted_channels = sorted(
        new_channels[sensor_number - 1] for sensor_number in new_config.array.inverted
    )
    yield f"Inverted channels: {', '.join(map(str, inverted_channels)) or 'none'}"
    max_shift_m = max(
        map(math.dist, old_geometry.positions_m, new_geometry.positions_m, strict=True)
    )
    shift_text = f"moved by up to {1000 * max_shift_m:.1f} mm"
    yield f"Positions: {shift_text if max_shift_m > 1e-5 else 'as configured; no fit was better'}"
    delays_s = new_geometry.channel_delays_s
    yield f"Channel delays: within {1e6 * (delays_s.max() - delays_s.min()):.1f} µs of each other"


def _describe_errors(result: ArrayCalibrationResult) -> Iterator[str]:
    """Yield report lines with the leave-one-out median errors before and after calibration."""
    yield (
        f"Median error over {len(result.recordings)} recordings from "
        f"{result.location_count} directions, "
        "by leave-one-out cross-validation:"
    )
    has_position = [measurement.source.position_m is not None for measurement in result.recordings]
    for column, name, scale, unit in ((0, "bearing", 1, "°"), (1, "position", 100, " cm")):
        if column and not (result.config.locate.region_m and any(has_position)):
            continue
        rows = has_position if column else slice(None)
        median_errors = (
            scale * median(error_table[rows, column])
            for error_table in (result.errors_before, result.errors_after)
        )
        before, after = (
            f"{error:.1f}{unit}" if error < math.inf else "none found" for error in median_errors
        )
        yield f"  {name}: {before} before, {after} after"
