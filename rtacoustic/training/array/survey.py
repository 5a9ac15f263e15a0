"""Survey recordings from known directions or positions, as `record` and `simulate` list them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from rtacoustic.array.angles import compute_angles_deg
from rtacoustic.array.geometry import Geometry
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Floats, Ints
from rtacoustic.errors import InputError
from rtacoustic.files.audio import read_audio
from rtacoustic.files.tables import Row, read_table
from rtacoustic.pipeline.channels import select_channels
from rtacoustic.training.array.geometry_fit import SurveySource

_MARGIN_S = 0.3  # around a row's start_s and end_s, so that a clap fills a window
_MAX_DURATION_S = 30.0


class SurveyRecording(NamedTuple):
    """One survey row with its source location and audio."""

    row: Row
    source: SurveySource
    samples: Floats  # (samples, channels in use)
    channel_indices: Ints  # the file channel (0-based) of each column of `samples`


def find_survey_table(path: Path) -> Path:
    """Return the survey's CSV path, given that path or its directory."""
    if not path.is_dir():
        return path
    candidates = [path / "survey.csv", path / "labels.csv"]
    return next((candidate for candidate in candidates if candidate.exists()), candidates[0])


def read_survey(path: Path, config: Config) -> tuple[list[SurveyRecording], int]:
    """Return the survey's recordings, resampled to a common rate, and that rate in Hz."""
    path = find_survey_table(path)
    geometry, rate_hz, recordings = Geometry.from_config(config), config.input.sample_rate, []
    for row in read_table(path).rows:
        source = _parse_source(row, config, geometry)
        start_s = max((row.get_optional_number("start_s") or 0.0) - _MARGIN_S, 0.0)
        end_s = min(
            (row.get_optional_number("end_s") or np.inf) + _MARGIN_S, start_s + _MAX_DURATION_S
        )
        samples, rate_hz = read_audio(row.get_path(), rate_hz, start_s, end_s)
        try:
            channel_indices = select_channels(config, rate_hz, samples.shape[1])
        except InputError as error:
            raise row.make_error(str(error)) from None
        samples = np.nan_to_num(samples[:, channel_indices], posinf=0, neginf=0)
        for channel in channel_indices[~np.any(samples != samples[:1], axis=0)]:
            raise row.make_error(
                f"channel {channel + 1} is silent; check its wiring and input.channels"
            )
        recordings.append(SurveyRecording(row, source, samples, channel_indices))
    if rate_hz is None or not recordings:
        raise InputError(f"{path} lists no recordings; add some with `rtacoustic record --azimuth`")
    return recordings, rate_hz


def _parse_source(row: Row, config: Config, geometry: Geometry) -> SurveySource:
    if row.get_optional_text("x_m") or row.get_optional_text("y_m"):
        z_m, region = row.get_optional_number("z_m"), config.locate.region_m
        default_z_m = np.mean(region.bounds_m[2]) if region else geometry.centre_m[2]
        position_m = np.array(
            [row.get_number("x_m"), row.get_number("y_m"), default_z_m if z_m is None else z_m]
        )
        azimuth_deg, elevation_deg = compute_angles_deg(position_m - geometry.centre_m)
        return SurveySource(azimuth_deg, None if z_m is None else elevation_deg, position_m)
    if not row.get_optional_text("azimuth_deg"):
        raise row.make_error("give the source location in `azimuth_deg` or in `x_m` and `y_m`")
    return SurveySource(
        row.get_number("azimuth_deg") % 360, row.get_optional_number("elevation_deg")
    )
