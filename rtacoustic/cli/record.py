"""`rtacoustic record`."""

import logging
import math
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._options import ConfigOption
from rtacoustic.cli._progress import show_progress
from rtacoustic.cli._stopping import defer_stop_signals
from rtacoustic.errors import InputError
lazy from rtacoustic.capture.inputs import CapturedAudio, capture_audio
lazy from rtacoustic.config import Config, load_config
lazy from rtacoustic.files.audio import write_audio
lazy from rtacoustic.files.names import make_recording_name
lazy from rtacoustic.files.tables import append_row
lazy from rtacoustic.pipeline.channels import select_channels

logger = logging.getLogger(__name__)

_CLIPPING_THRESHOLD = 0.999


def record_audio(
    config_path: ConfigOption,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="Directory for the audio and CSV.")
    ],
    label: Annotated[
        str | None, typer.Option(metavar="NAME", help="Class label; for labels.csv.")
    ] = None,
    azimuth: Annotated[
        float | None, typer.Option(metavar="DEG", help="Source azimuth; for survey.csv.")
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(metavar="X,Y[,Z]", help="Source position in metres; for survey.csv."),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0.01, max=3600, metavar="N", help="Duration. Ctrl-C stops early.")
    ] = 5.0,
) -> None:
    """Record from the input, and add a row to the CSV that `train` or `calibrate` reads."""
    table_name, ground_truth = _parse_ground_truth(label, azimuth, at)
    if math.isnan(seconds):
        raise InputError("--seconds is not a number; give one such as 5")
    config = load_config(config_path)
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create directory {output}: {error.strerror}") from None
    capture = _capture_audio(config, seconds)
    path = output / make_recording_name(
        datetime.fromtimestamp(capture.time_s, UTC), label or "survey"
    )
    write_audio(path, capture.samples, capture.rate_hz)
    print(path)
    append_row(output / table_name, {"file": path.name, **ground_truth})
    logger.info("Added it to %s.", output / table_name)


def _parse_ground_truth(
    label: str | None, azimuth_deg: float | None, position_text: str | None
) -> tuple[str, dict[str, object]]:
    """Return the name of the CSV for this kind of ground truth, and the row's values."""
    if [label, azimuth_deg, position_text].count(None) != 2:
        raise InputError("give the ground truth with exactly one of --label, --azimuth and --at")
    if label is not None:
        if not label.strip():
            raise InputError("--label is empty; give a class name")
        return "labels.csv", {"label": label.strip()}
    if azimuth_deg is not None:
        if not math.isfinite(azimuth_deg):
            raise InputError(f"--azimuth {azimuth_deg} is not finite; give degrees, such as 90")
        return "survey.csv", {"azimuth_deg": azimuth_deg % 360}
    try:
        position_m = [float(part) for part in str(position_text).split(",")]
    except ValueError:
        position_m = []
    if len(position_m) not in (2, 3) or not all(map(math.isfinite, position_m)):
        raise InputError(
            f"--at {position_text} is invalid; give metres as X,Y or X,Y,Z, such as 1.5,2"
        )
    return "survey.csv", dict(zip(("x_m", "y_m", "z_m"), position_m, strict=False))


def _capture_audio(config: Config, duration_s: float) -> CapturedAudio:
    """Capture until `duration_s` or a stop signal; warn of dropouts, clipping and silence."""
    with defer_stop_signals() as interrupted, show_progress() as progress:

        def report_progress(captured_s: float) -> bool:
            """Update the progress bar; return False to stop the capture."""
            progress("Recording", captured_s, duration_s)
            return not interrupted.is_set()

        capture = capture_audio(config, duration_s, report_progress)
    recorded_s = len(capture.samples) / capture.rate_hz
    if recorded_s < duration_s - 0.001 and not interrupted.is_set():
        logger.warning("the input lost audio after %.2f s, so the recording ends there", recorded_s)
    for channel_index in select_channels(config, capture.rate_hz, capture.samples.shape[1]):
        peak = abs(capture.samples[:, channel_index]).max()
        if peak == 0 or peak >= _CLIPPING_THRESHOLD:
            fault = "clips; lower the gain" if peak else "is silent; is it muted?"
            logger.warning("channel %d %s", channel_index + 1, fault)
    return capture
