"""`rtacoustic check`."""

import logging
import math
from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._options import ConfigOption
from rtacoustic.errors import InputError
from rtacoustic.files.output_names import check_output_path
lazy from rtacoustic.array.profile import ArrayProfile
lazy from rtacoustic.capture.inputs import CapturedAudio, capture_audio
lazy from rtacoustic.config import load_config
lazy from rtacoustic.daemon.pipeline_builder import build_pipeline, build_without_device
lazy from rtacoustic.features.model_input import compute_level_db
lazy from rtacoustic.locate.resolution import ResolutionReport
lazy from rtacoustic.messages.terminal import sanitize_text
lazy from rtacoustic.multilateration.site import describe_site
lazy from rtacoustic.neural.model_file import read_model_kind
lazy from rtacoustic.pipeline.channels import select_channels
lazy from rtacoustic.pipeline.core import Pipeline
lazy from rtacoustic.recognize.classifier import Classifier
lazy from rtacoustic.recognize.detector import Detector

logger = logging.getLogger(__name__)

_PROBE_DURATION_S = 2.0  # long enough to assess channel health


def check_config(
    config_path: ConfigOption,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Plot the expected error, as .png, .svg or .pdf."),
    ] = None,
    device: Annotated[
        bool, typer.Option(help="Capture from the device or stream. Disable it to plan an array.")
    ] = True,
) -> None:
    """Validate the configuration, models and device, and report the array's resolution."""
    config = load_config(config_path)
    is_array = len(config.array.positions_m or ()) > 1
    if plot:
        if not is_array:
            raise InputError("--plot needs array.positions_m, with two or more sensors")
        check_output_path(plot, "picture")
    capture = device_error = None
    try:
        capture = capture_audio(config, _PROBE_DURATION_S) if device else None
    except InputError as error:
        device_error = error  # raised after the checks that need no device
    if capture:
        pipeline = build_pipeline(
            config, capture.rate_hz, capture.samples.shape[1], defer_background_tasks=True
        )
    else:
        pipeline = build_without_device(config)

    _print_field("config", f"{config_path} is valid; topics: {', '.join(sorted(pipeline.topics))}")
    for model_path in config.model_paths:
        _print_field("model", _describe_model(model_path))
    _print_field("levels", f"in {config.calibration.get_reference_label(config.medium)}")
    if is_array:
        if ArrayProfile.is_sparse(config):
            summary = describe_site(config, pipeline.sample_rate)
        else:
            summary = ResolutionReport(config, pipeline.sample_rate).build_summary()
        for subject, description in summary.items():
            _print_field(subject, description)
        if plot:
            ResolutionReport(config, pipeline.sample_rate).save_plot(plot)
            _print_field("plot", f"wrote {plot}")
    if device_error:
        raise device_error
    if capture:
        _describe_device(capture, pipeline)


def _print_field(subject: str, description: str) -> None:
    print(f"{subject:<11}{sanitize_text(description)}", flush=True)


def _describe_model(path: Path) -> str:
    kind = read_model_kind(path)
    if kind not in ("classifier", "detector"):
        return f"{path.name} is a compatible {kind}"
    model = Classifier.load(path) if kind == "classifier" else Detector.load(path)
    return f"{path.name} has classes {', '.join(model.labels)}, at {model.rate_hz} Hz"


def _describe_device(capture: CapturedAudio, pipeline: Pipeline) -> None:
    channel_count = capture.samples.shape[1]
    _print_field(
        "device",
        f"{capture.device_name}: {channel_count} channel{'s' * (channel_count > 1)} "
        f"at {capture.rate_hz} Hz",
    )
    pipeline.process(capture.samples)
    channel_indices = select_channels(pipeline.config, capture.rate_hz, channel_count).tolist()
    for channel_index, health in zip(channel_indices, pipeline.health, strict=True):
        rms_db = compute_level_db(capture.samples[:, channel_index])
        level_text = f"{rms_db:.0f} dB re full scale" if math.isfinite(rms_db) else "silent"
        _print_field(f"channel {channel_index + 1}", f"{health}, {level_text}")
    if set(pipeline.health) != {"ok"}:
        logger.warning("not every channel is ok; check the wiring, the gain and input.channels")
