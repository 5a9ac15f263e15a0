"""Evaluation of a locator on recordings from known source positions."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles
from rtacoustic.errors import InputError
from rtacoustic.files.audio import Recording
from rtacoustic.files.tables import Row, read_table
from rtacoustic.messages.where import Fix
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.progress import ProgressCallback, ignore_progress
from rtacoustic.training.array.survey import find_survey_table


class RecordingFixErrors(NamedTuple):
    """Position errors of one recording's fixes."""

    name: str
    errors_m: Doubles
    error_bounds_m: Doubles  # the `error_m` that each fix reported


def evaluate_locator(
    model_path: Path,
    survey_path: Path,
    config: Config,
    progress: ProgressCallback = ignore_progress,
) -> list[RecordingFixErrors]:
    """Run the pipeline with `model_path` on each recording of a CSV of `file,x_m,y_m[,z_m]`."""
    config = replace(config, locate=replace(config.locate, model=model_path, method="network"))
    rows, scores = read_table(find_survey_table(survey_path), ("file", "x_m", "y_m")).rows, []
    if not rows:
        raise InputError(
            f"{survey_path} lists no recordings; add some with `rtacoustic record --at`"
        )
    for index, row in enumerate(rows):
        progress("Locating", index, len(rows))
        scores.append(_evaluate_recording(row, config))
    return scores


def format_fix_summary(scores: list[RecordingFixErrors]) -> str:
    """Return the metrics as text; the last line has the position error."""
    errors_m = np.concatenate([score.errors_m for score in scores])
    error_bounds_m = np.concatenate([score.error_bounds_m for score in scores])
    detection_line = (
        f"{sum(len(score.errors_m) > 0 for score in scores)} of {len(scores)} recordings gave fixes"
    )
    if not len(errors_m):
        return detection_line
    median_m, p90_m = np.quantile(errors_m, (0.5, 0.9))
    return (
        f"{detection_line}\n"
        f"error_m covered the true position in {np.mean(errors_m <= error_bounds_m):.1%} of them\n"
        f"Error: median {median_m:.3f} m, 90th percentile {p90_m:.3f} m, of {len(errors_m)} fixes"
    )


def _evaluate_recording(row: Row, config: Config) -> RecordingFixErrors:
    x_m, y_m, z_m = row.get_number("x_m"), row.get_number("y_m"), row.get_optional_number("z_m")
    recording = Recording(row.get_path())
    pipeline = Pipeline(
        config, sample_rate=recording.rate_hz, channels=recording.channel_count, topics=["fix"]
    )
    messages = [
        message
        for block in recording.iter_indexed_blocks(1 << 16)
        for message in pipeline.process(block.samples, block.first_frame)
    ]
    fixes = [m for m in (*messages, *pipeline.flush()) if isinstance(m, Fix) and m.rank == 0]
    offsets_m = [
        (fix.x_m - x_m, fix.y_m - y_m, 0 if z_m is None or fix.z_m is None else fix.z_m - z_m)
        for fix in fixes
    ]
    errors_m = np.linalg.norm(np.reshape(offsets_m, (-1, 3)), axis=1)
    return RecordingFixErrors(
        row.get_text("file"), errors_m, np.array([fix.error_m for fix in fixes])
    )
