"""The conversion from dB re full scale to sound pressure levels, by channel and frequency."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles
from rtacoustic.errors import InputError
lazy from rtacoustic.files.tables import read_table

# The frequencies of sound calibrators and of hydrophone pistonphones.
_DEFAULT_REFERENCE_HZ = {"air": 1000.0, "water": 250.0}
# A curve above this at the reference frequency is relative, not a sensitivity.
_MAX_SENSITIVITY_DB = {"air": -3.0, "water": -60.0}
# Of real sensors. The two references differ by 120 dB, so the wrong medium is out of range.
_SENSITIVITY_RANGES_DB = {"air": (-110.0, 40.0), "water": (-300.0, -60.0)}
_MAX_RESPONSE_DB, _MAX_RESPONSE_RANGE_DB = 60.0, 100.0
_MIN_FREQUENCY_HZ = 1e-3  # replaces 0 Hz on the logarithmic axis


class ResponseCurve(NamedTuple):
    """A sensor's sensitivity at ascending frequencies."""

    frequencies_hz: Doubles
    sensitivities_db: Doubles

    def interpolate_db(self, frequencies_hz: ArrayLike) -> Doubles:
        """Interpolate linearly in dB over log frequency; hold the end values outside the curve."""
        targets, points = (
            np.log(np.maximum(values, _MIN_FREQUENCY_HZ))
            for values in (frequencies_hz, self.frequencies_hz)
        )
        return np.asarray(np.interp(targets, points, self.sensitivities_db))


class LevelCalibration:
    """The `calibration` section for the `channel_count` channels in use.

    A level is its value in dB re full scale, plus `offsets_db`, plus the correction for its
    frequency, which is 0 at the reference frequency.
    """

    def __init__(self, config: Config, channel_count: int) -> None:
        settings, kind = config.calibration, config.medium.kind
        self.reference = settings.get_reference_label(config.medium)
        self._reference_hz = settings.reference_hz or _DEFAULT_REFERENCE_HZ[kind]
        channels = config.input.channels or range(1, channel_count + 1)
        self._curves = read_response(settings.response, channels) if settings.response else []

        def expand_setting(key: str, default: float = 0.0) -> Doubles:
            value = getattr(settings, key)
            if isinstance(value, tuple) and len(value) != channel_count:
                raise InputError(
                    f"calibration.{key} has {len(value)} value(s), but {channel_count} channel(s) "
                    "are in use; give a single number, or a list with one for each channel"
                )
            return np.full(channel_count, default if value is None else value, np.float64)

        self.offsets_db = expand_setting("full_scale_db")
        if settings.sensitivity_db is not None:
            sensitivities_db = expand_setting("sensitivity_db")
        elif self._curves and settings.full_scale_db is None:
            sensitivities_db = np.array(
                [curve.interpolate_db(self._reference_hz) for curve in self._curves]
            )
            if sensitivities_db.max() > _MAX_SENSITIVITY_DB[kind]:
                raise InputError(
                    f"{settings.response} gives {sensitivities_db.max():g} dB at "
                    f"{self._reference_hz:g} Hz, too high for a sensitivity in {kind}; if the "
                    "curve is relative, add calibration.sensitivity_db or full_scale_db"
                )
        else:
            return
        _validate_sensitivities(sensitivities_db, kind)
        volts_db = 20 * np.log10(expand_setting("full_scale_v", 1.0)) - expand_setting("gain_db")
        pascal_db = -20 * np.log10(20e-6) if kind == "air" else 0.0
        self.offsets_db = volts_db - sensitivities_db + pascal_db

    @property
    def has_response(self) -> bool:
        return bool(self._curves)

    def compute_corrections_db(self, frequencies_hz: Doubles) -> Doubles:
        """Return the inverse of the relative frequency response, (channels, frequencies)."""
        corrections_db = np.zeros((len(self.offsets_db), len(frequencies_hz)))
        for row, curve in zip(corrections_db, self._curves, strict=False):
            row += curve.interpolate_db(self._reference_hz) - curve.interpolate_db(frequencies_hz)
        return corrections_db

    def compute_gains_db(self, frequencies_hz: Doubles) -> Doubles:
        """Return what to add to a spectrum in dB re full scale, (channels, frequencies)."""
        return self.offsets_db[:, None] + self.compute_corrections_db(frequencies_hz)


def format_density_unit(reference: str) -> str:
    """Return the unit of a spectral density for a level's `reference`, as in dB re 1 µPa²/Hz."""
    return reference.replace("20 µPa", "(20 µPa)") + "²/Hz"


def _validate_sensitivities(sensitivities_db: Doubles, kind: str) -> None:
    min_db, max_db = _SENSITIVITY_RANGES_DB[kind]
    for value_db in sensitivities_db:
        if not min_db <= value_db <= max_db:
            raise InputError(
                f"calibration: a sensitivity of {value_db:g} dB is outside {min_db:g} to "
                f"{max_db:g}, the range for medium.kind: {kind}. A hydrophone's (about -170 dB re "
                "1 V/µPa) needs medium.kind: water, and a microphone's (about -40 dB re 1 V/Pa) "
                "needs air; give an end-to-end figure such as 176 as full_scale_db"
            )


def read_response(path: Path, channels: Sequence[int]) -> list[ResponseCurve]:
    """Return the curve of each of `channels`, which are 1-based channels of the device or file."""
    points: dict[int | None, dict[float, float]] = {}
    for row in read_table(path, ("frequency_hz", "sensitivity_db")).rows:
        frequency_hz, value_db = row.get_number("frequency_hz"), row.get_number("sensitivity_db")
        if frequency_hz < 0:
            raise row.make_error(f"`frequency_hz` is {frequency_hz:g}. It cannot be negative.")
        if not -300 <= value_db <= _MAX_RESPONSE_DB:
            raise row.make_error(
                f"`sensitivity_db` is {value_db:g}, outside -300 to {_MAX_RESPONSE_DB:g}. "
                "Write a full-scale level such as 176 as the sensitivity -176."
            )
        curve = points.setdefault(row.get_optional_channel(), {})
        if curve.setdefault(frequency_hz, value_db) != value_db:
            raise row.make_error(
                f"{frequency_hz:g} Hz has two sensitivities. Keep one, or add a `channel` column."
            )
    curves = []
    for channel in channels:
        curve = points.get(channel) or points.get(None, {})
        if not curve:
            raise InputError(f"{path} has no rows for channel {channel}; add them")
        if max(curve.values()) - min(curve.values()) > _MAX_RESPONSE_RANGE_DB:
            raise InputError(
                f"{path}: `sensitivity_db` ranges from {min(curve.values()):g} to "
                f"{max(curve.values()):g}, over {_MAX_RESPONSE_RANGE_DB:g} dB; check the values"
            )
        curves.append(ResponseCurve(*np.array(sorted(curve.items())).T))
    return curves
