"""Path differences measured from known source positions, for `train locator --survey`."""

from pathlib import Path

import numpy as np

from rtacoustic.array.region import Region
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles
from rtacoustic.locate.position.network import Locator
from rtacoustic.locate.position.network_training import Survey
from rtacoustic.progress import ProgressCallback
from rtacoustic.training.array.arrivals import measure_window_arrivals
from rtacoustic.training.array.survey import SurveyRecording, read_survey

_MAX_WINDOW_COUNT = 20  # per recording


def measure_survey(
    path: Path, config: Config, region: Region, progress: ProgressCallback
) -> Survey:
    """Measure each recording; raise InputError if its delays contradict its listed position."""
    recordings, rate_hz = read_survey(path, config)
    positions_m: list[Doubles] = []
    paths_m: list[Doubles] = []
    for index, recording in enumerate(recordings):
        progress("Measuring the survey", index, len(recordings))
        position_m = _get_source_position_m(recording, region)
        measured_m = (
            measure_window_arrivals(recording.samples, rate_hz, config) * region.geometry.speed_mps
        )
        if not len(measured_m):
            raise recording.row.make_error(
                "no source was detected; record it again, longer or louder"
            )
        # Windows far from the median delays are dominated by a reflection or another source.
        deviations_m = np.linalg.norm(measured_m - np.median(measured_m, axis=0), axis=1)
        measured_m = measured_m[
            np.argsort(deviations_m)[: min(_MAX_WINDOW_COUNT, (len(measured_m) + 1) // 2)]
        ]
        residual_m = np.abs(
            measured_m[0] - region.geometry.compute_path_differences_m(position_m)
        ).max()
        if residual_m > max(0.1 * region.geometry.aperture_m, 4 * region.geometry.position_error_m):
            raise recording.row.make_error(
                f"its delays are {residual_m:.2g} m of path from those of {position_m.tolist()}; "
                "check the position, and the order of the channels with `rtacoustic calibrate`"
            )
        paths_m.extend(measured_m)
        positions_m.extend([position_m] * len(measured_m))
    return Survey(np.array(positions_m), np.array(paths_m), len(recordings))


def compute_survey_error_m(locator: Locator, survey: Survey) -> float:
    """Return the median distance between the surveyed positions and the locator's estimates."""
    estimated_m = locator.predict_positions_m(survey.paths_m - locator.lags_m)
    return float(np.median(np.linalg.norm(estimated_m - survey.source_positions_m, axis=1)))


def _get_source_position_m(recording: SurveyRecording, region: Region) -> Doubles:
    position_m = recording.source.position_m
    if position_m is None:
        raise recording.row.make_error(
            "a locator needs positions, not directions; give `x_m` and `y_m`"
        )
    if region.free_axes[2] and not recording.row.get_optional_text("z_m"):
        raise recording.row.make_error(
            "locate.region_m gives z a range, so each position needs `z_m`"
        )
    if region.compute_distance_outside_m(position_m) > 0.05 * region.diagonal_m:
        raise recording.row.make_error(
            f"{position_m.tolist()} is outside locate.region_m; correct one of them"
        )
    return position_m
