"""Write a scene's recordings and their ground truth to a directory."""

import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from rtacoustic.errors import InputError
from rtacoustic.files.audio import write_audio
from rtacoustic.files.config_file import save_config
from rtacoustic.files.labels import LABEL_TABLE_NAME
from rtacoustic.files.tables import write_table
from rtacoustic.progress import ProgressCallback, ignore_progress
from rtacoustic.simulate.render import RenderedSource, SceneRenderer

_TRUTH_STEP_S = 0.1
_POSITION_COLUMNS = ("azimuth_deg", "elevation_deg", "range_m", "x_m", "y_m", "z_m")

Row = dict[str, object]


def write_dataset(
    renderer: SceneRenderer, output_directory: Path, progress: ProgressCallback = ignore_progress
) -> list[Path]:
    """Write recordings, ground truth and a configuration to a new or empty `output_directory`.

    Returns the recordings' paths. On failure or interruption, the files written so far are removed.
    """
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise InputError(f"{output_directory} is not an empty directory; name a new or empty one")
    paths: list[Path] = []
    label_rows: list[Row] = []
    truth_rows: list[Row] = []
    digit_count = max(3, len(str(len(renderer))))
    with ExitStack() as rollback:

        def register_output_path(file_name: str) -> Path:
            output_directory.mkdir(parents=True, exist_ok=True)
            rollback.callback((output_directory / file_name).unlink, missing_ok=True)
            return output_directory / file_name

        for recording in renderer:
            stem = re.sub(r"\W+", "_", recording.name).strip("_")[:40] or "sound"
            file_name = f"{stem}-{len(paths) + 1:0{digit_count}}.wav"
            paths.append(register_output_path(file_name))
            write_audio(paths[-1], recording.samples, renderer.rate_hz)
            for source_number, rendered_source in enumerate(recording.rendered_sources, 1):
                label_rows.append(
                    _build_label_row(file_name, rendered_source, renderer.scene.seconds)
                )
                truth_rows += _build_truth_rows(file_name, source_number, rendered_source)
            progress("Simulating", len(paths), len(renderer))
        if label_rows:
            write_table(register_output_path(LABEL_TABLE_NAME), label_rows)
            write_table(register_output_path("truth.csv"), truth_rows)
        save_config(renderer.config, register_output_path("config.yaml"))
        rollback.pop_all()
    return paths


def _build_position_columns(rendered_source: RenderedSource, time_s: float) -> Row:
    values = (
        *rendered_source.get_spherical_coordinates(time_s),
        *rendered_source.get_position_m(time_s).tolist(),
    )
    return {
        key: round(value, 6) + 0.0 for key, value in zip(_POSITION_COLUMNS, values, strict=True)
    }


def _build_label_row(file_name: str, rendered_source: RenderedSource, duration_s: float) -> Row:
    """Return a label table row; the position columns are empty for a moving source."""
    source, is_stationary = rendered_source.source, len(rendered_source.path_m) == 1
    return {
        "file": file_name,
        "label": source.name,
        # Recordings of the same source file must stay on one side of a train/test split.
        "group": f"{source.file.parent.name}/{source.file.name}" if source.file else file_name,
        "start_s": round(rendered_source.start_s, 6),
        "end_s": round(min(rendered_source.end_s, duration_s), 6),
        **(
            _build_position_columns(rendered_source, rendered_source.start_s)
            if is_stationary
            else dict.fromkeys(_POSITION_COLUMNS, "")
        ),
    }


def _build_truth_rows(
    file_name: str, source_number: int, rendered_source: RenderedSource
) -> list[Row]:
    is_moving = len(rendered_source.path_m) > 1
    step_s = _TRUTH_STEP_S if is_moving else rendered_source.end_s - rendered_source.start_s
    times_s = [
        *np.arange(rendered_source.start_s, rendered_source.end_s - 1e-6, step_s).tolist(),
        rendered_source.end_s,
    ]
    source_columns = {
        "file": file_name,
        "source": source_number,
        "label": rendered_source.source.name,
    }
    return [
        {
            **source_columns,
            "time_s": round(time_s, 6),
            **_build_position_columns(rendered_source, time_s),
        }
        for time_s in times_s
    ]
