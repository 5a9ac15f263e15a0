"""`rtacoustic calibrator`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._options import OptionalConfigOption
from rtacoustic.errors import InputError
lazy from rtacoustic.config import Config, load_config
lazy from rtacoustic.files.audio import Recording, read_audio
lazy from rtacoustic.levels.calibrator import find_calibrator_tones
lazy from rtacoustic.pipeline.channels import select_channels

_MAX_DURATION_S = 600


def derive_calibration(
    path: Annotated[Path, typer.Argument(metavar="RECORDING", help="The calibrator's tone.")],
    level_db: Annotated[
        float,
        typer.Option(
            metavar="DB", help="The calibrator's level: re 20 µPa in air, re 1 µPa in water."
        ),
    ],
    config_path: OptionalConfigOption = None,
) -> None:
    """Print the `calibration` section that a recording of a calibrator's tone implies."""
    if not 40 <= level_db <= 220:
        raise InputError(f"--level-db is {level_db:g}; give a level from 40 to 220, such as 94")
    config = load_config(config_path) if config_path else Config()
    if (duration_s := Recording(path, warn=False).duration_s) > _MAX_DURATION_S:
        raise InputError(
            f"{path} lasts {duration_s:.0f} s; cut it to at most {_MAX_DURATION_S} s with the tone"
        )
    samples, rate_hz = read_audio(path)
    channel_indices = select_channels(config, rate_hz, samples.shape[1])
    tones = find_calibrator_tones(path, samples.T[channel_indices], rate_hz)
    for channel, tone in enumerate(tones, start=1):
        logging.getLogger(__name__).info(
            "channel %d: %.0f Hz at %.2f dB re full scale, from %.1f to %.1f s",
            *(channel, tone.frequency_hz, tone.level_db, tone.start_s, tone.end_s),
        )
    full_scales_db = [round(level_db - tone.level_db, 2) for tone in tones]
    print("calibration:")
    print(f"  full_scale_db: {full_scales_db if len(tones) > 1 else full_scales_db[0]}")
    print(f"  reference_hz: {tones[0].frequency_hz:.0f}")
