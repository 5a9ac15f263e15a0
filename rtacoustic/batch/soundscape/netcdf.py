"""Conversion of the jobs' minute records to one CF-1.11 NetCDF-4 file."""

import logging
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any
lazy from importlib import metadata

import numpy as np
lazy import netCDF4

from rtacoustic.batch.soundscape.task import SoundscapeTask
from rtacoustic.dsp.jit import Doubles
from rtacoustic.errors import InputError
from rtacoustic.levels.calibration import format_density_unit
from rtacoustic.levels.minute_meter import LAF_SAMPLE_COUNT, MinuteRecords, merge_record

_BLOCK_MINUTES = 60  # the unit of merging, and a chunk of the file
_MIN_GOOD_EFFORT_S = 30


class Quality(IntEnum):
    """The QARTOD flag values, of which NOAA's hybrid millidecade files use 1 to 4."""

    GOOD = 1
    COMPROMISED = 3
    UNUSABLE = 4
    MISSING = 9


def write_netcdf(task: SoundscapeTask, records_path: Path, output_path: Path) -> None:
    """Write every minute from the first recorded one to the last, in bounded memory."""
    first_minute, last_minute, effort_s, excluded_s = 1 << 62, 0, 0.0, 0.0
    for record in _read_records(task, records_path):
        minute = int(record["minute"])
        first_minute, last_minute = min(first_minute, minute), max(last_minute, minute)
        effort_s, excluded_s = effort_s + record["effort_s"], excluded_s + record["excluded_s"]
    if not effort_s:
        raise InputError("the recordings have no contiguous second of audio to measure")
    if excluded_s:
        logging.getLogger(__name__).info(
            "excluded %.0f s at the starts of files, for calibration tones", excluded_s
        )
    minutes = np.arange(first_minute, last_minute + 1)
    try:
        with netCDF4.Dataset(output_path, "w") as dataset:
            _write_coordinates(dataset, task, minutes)
            _define_variables(dataset, task)
            for start, records in _merge_blocks(task, records_path, first_minute):
                for name, values in _compute_variables(task, records[: len(minutes) - start]):
                    shape = (len(values), *dataset[name].shape[1:])
                    dataset[name][start : start + len(values)] = values.reshape(shape)
    except RuntimeError as error:  # how the library reports a full disk
        raise OSError(f"cannot write the NetCDF file: {error}; check the free space") from None


def _read_records(task: SoundscapeTask, path: Path) -> Iterator[np.void]:
    with path.open("rb") as file:
        while content := file.read(task.record_type.itemsize):
            yield np.frombuffer(content, task.record_type)[0]


def _merge_blocks(
    task: SoundscapeTask, path: Path, first_minute: int
) -> Iterator[tuple[int, MinuteRecords]]:
    """Yield (the index of a block's first minute, its records), for blocks that have audio."""
    blocks: dict[int, MinuteRecords] = {}
    for record in _read_records(task, path):
        block_index, row = divmod(int(record["minute"]) - first_minute, _BLOCK_MINUTES)
        if block_index not in blocks:
            # The previous block stays open, because consecutive files may overlap slightly.
            for index in [index for index in blocks if index < block_index - 1]:
                yield index * _BLOCK_MINUTES, blocks.pop(index)
            blocks[block_index] = np.zeros(_BLOCK_MINUTES, task.record_type)
        merge_record(blocks[block_index][row], record)
    for index, records in blocks.items():
        yield index * _BLOCK_MINUTES, records


def _compute_variables(task: SoundscapeTask, records: MinuteRecords) -> Iterator[tuple[str, Any]]:
    """Yield each variable's name and values, (minutes,) or (minutes, channels, ...)."""
    effort_s, has_signal = records["effort_s"][:, None], records["has_signal"]

    def convert_to_db(energies: Doubles, durations_s: Doubles | float = 1.0) -> Doubles:
        powers = np.atleast_3d(energies) / np.atleast_3d(np.maximum(durations_s, 1e-9))
        powers = np.where((powers > 0) & has_signal[:, :, None], powers, np.nan)
        return np.asarray(10 * np.log10(powers) + task.calibration.offsets_db[:, None])

    is_compromised = records["is_overloaded"] | records["has_dropout"]
    quality = np.select(
        [effort_s == 0, ~has_signal, is_compromised | (effort_s < _MIN_GOOD_EFFORT_S - 1e-6)],
        [Quality.MISSING, Quality.UNUSABLE, Quality.COMPROMISED],
        Quality.GOOD,
    )
    yield "psd", convert_to_db(records["energy_density"], effort_s)
    yield "effort", np.minimum(effort_s, 60)
    yield "excluded", records["excluded_s"]
    yield "quality_flag", quality
    yield "overload", records["is_overloaded"]
    if task.is_weighted:
        yield "laeq", convert_to_db(records["a_energy"], records["weighted_s"][:, None])
        yield "lafmax", convert_to_db(records["fast_maximum"])
        yield "laf", convert_to_db(records["fast_powers"])


def _write_coordinates(dataset: Any, task: SoundscapeTask, minutes: Any) -> None:
    def add_coordinate(name: str, values: Any, edges: Any = None, **attributes: str) -> None:
        dataset.createDimension(name, len(values))
        variable = dataset.createVariable(name, values.dtype, (name,))
        variable[:] = values
        variable.setncatts(attributes)
        if edges is not None:
            variable.bounds = f"{name}_bounds"
            bounds = dataset.createVariable(variable.bounds, values.dtype, (name, "bound"))
            bounds[:] = np.column_stack((edges[:-1], edges[1:]))

    settings = task.config.calibration
    dataset.setncatts(
        {
            "Conventions": "CF-1.11",
            "title": "One-minute hybrid millidecade spectra",
            "source": f"rtacoustic {metadata.version('rtacoustic')}",
            "history": "rtacoustic soundscape",
            "references": "Martin et al. (2021), JASA Express Letters 1, 011203, and its erratum",
            "comment": "Welch's method: 1 s Hann frames, 50% overlap, each frame's mean removed",
            "medium": task.config.medium.kind,
            "sample_rate_hz": task.rate_hz,
            "level_reference": task.calibration.reference,
            "calibration_offset_db": task.calibration.offsets_db,
            "calibration_response": settings.response.name if settings.response else "none",
        }
    )
    dataset.createDimension("bound", 2)
    add_coordinate(
        "time",
        60 * minutes,
        60 * np.append(minutes, minutes[-1] + 1),
        standard_name="time",
        long_name="start of the minute",
        units="seconds since 1970-01-01 00:00:00",
        units_metadata="leap_seconds: none",
        calendar="standard",
        axis="T",
    )
    add_coordinate(
        "frequency",
        *task.bands,
        standard_name="sound_frequency",
        long_name="band centre frequency",
        units="Hz",
    )
    if task.channel_count > 1:
        channels = np.arange(1, task.channel_count + 1, dtype=np.int32)
        add_coordinate("channel", channels, long_name="channel, among those in use")
    if task.is_weighted:
        offsets_s = np.arange(1, LAF_SAMPLE_COUNT + 1) * (60 / LAF_SAMPLE_COUNT)
        add_coordinate("offset", offsets_s, long_name="time within the minute", units="s")


def _define_variables(dataset: Any, task: SoundscapeTask) -> None:
    channel = ("channel",) if task.channel_count > 1 else ()
    reference = task.calibration.reference

    def add_level(
        name: str, dimensions: tuple[str, ...], long_name: str, **attributes: str
    ) -> None:
        chunk_shape = [min(_BLOCK_MINUTES, len(dataset["time"]))]
        chunk_shape += [1] * len(channel) + [len(dataset[axis]) for axis in dimensions]
        variable = dataset.createVariable(
            name,
            "f4",
            ("time", *channel, *dimensions),
            compression="zlib",
            complevel=1,
            chunksizes=chunk_shape,
            fill_value=np.nan,
            chunk_cache=1 << 20,
        )
        variable.setncatts(
            {"long_name": long_name, "units": "dB", "ancillary_variables": "effort quality_flag"}
            | attributes
        )

    def add_status(
        name: str, dimensions: tuple[str, ...], default: np.generic, **attributes: object
    ) -> None:
        # Without a fill value, so that readers keep the type, and a gap has an ordinary value.
        variable = dataset.createVariable(name, default.dtype, ("time", *dimensions))
        variable[:] = default
        variable.setncatts(attributes)

    psd_name = f"power spectral density, {format_density_unit(reference)}"
    add_level("psd", ("frequency",), psd_name, cell_methods="time: mean frequency: mean")
    if task.is_weighted:
        add_level("laeq", (), f"A-weighted equivalent level, {reference}")
        add_level("lafmax", (), f"maximum A- and F-weighted level, {reference}")
        add_level("laf", ("offset",), f"A- and F-weighted level, {reference}")
    add_status("effort", (), np.float32(0), long_name="duration of the audio measured", units="s")
    add_status("excluded", (), np.float32(0), long_name="duration of the audio skipped", units="s")
    add_status(
        "quality_flag",
        channel,
        np.int8(Quality.MISSING),
        standard_name="quality_flag",
        long_name="data quality",
        flag_values=np.array(list(Quality), np.int8),
        flag_meanings=" ".join(quality.name.lower() for quality in Quality),
    )
    add_status(
        "overload",
        channel,
        np.int8(0),
        long_name="input clipping",
        flag_values=np.array([0, 1], np.int8),
        flag_meanings="not_clipped clipped",
    )
