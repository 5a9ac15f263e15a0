"""Level calibration from a recording of an acoustic calibrator or pistonphone."""

from pathlib import Path

import numpy as np

from rtacoustic.dsp.jit import Floats
from rtacoustic.errors import InputError
from rtacoustic.levels.input_faults import detect_input_faults
from rtacoustic.levels.tones import Tone, ToneAnalyser

_MIN_TONE_S = 2.0
_MAX_FREQUENCY_RATIO = 1.02  # between channels
_MAX_LEVEL_SPREAD_DB = 20.0  # between channels; a weaker tone is leakage from another sensor


def find_calibrator_tones(path: Path, samples: Floats, rate_hz: int) -> list[Tone]:
    """Return the loudest steady tone of each row of `samples`, which were read from `path`."""
    tones = []
    for channel, row in enumerate(samples, start=1):
        candidates = ToneAnalyser(np.nan_to_num(row), rate_hz).find_tones(_MIN_TONE_S)
        if not candidates:
            raise InputError(
                f"{path} has no steady tone of {_MIN_TONE_S:g} s on channel {channel}; record the "
                "calibrator on each sensor, or select channels with input.channels"
            )
        tone = max(candidates, key=lambda candidate: candidate.level_db)
        # The outer frames may hold the click of fitting the calibrator.
        start, stop = round((tone.start_s + 0.1) * rate_hz), round((tone.end_s - 0.1) * rate_hz)
        if detect_input_faults(row[None, start:stop]).is_overloaded[0]:
            raise InputError(
                f"the tone in {path} is clipped on channel {channel}; use the calibrator's lower "
                "level, or less gain both now and when measuring"
            )
        tones.append(tone)
    loudest = max(tones, key=lambda tone: tone.level_db)
    for channel, tone in enumerate(tones, start=1):
        ratio = tone.frequency_hz / loudest.frequency_hz
        if (
            max(ratio, 1 / ratio) > _MAX_FREQUENCY_RATIO
            or loudest.level_db - tone.level_db > _MAX_LEVEL_SPREAD_DB
        ):
            raise InputError(
                f"channel {channel} of {path} has {tone.frequency_hz:.0f} Hz at "
                f"{tone.level_db:.0f} dB re full scale, but another has "
                f"{loudest.frequency_hz:.0f} Hz at {loudest.level_db:.0f} dB; record the "
                "calibrator on each sensor, or select channels with input.channels"
            )
    return tones
