"""The HTML report of a soundscape file, and its tables as CSV."""

import logging
import math
from collections.abc import Iterable, Iterator
from datetime import UTC, tzinfo
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
lazy import xarray

from rtacoustic.batch.soundscape import plots
from rtacoustic.batch.soundscape.netcdf import Quality
from rtacoustic.batch.soundscape.statistics import PERCENTILES, ChannelStatistics, average_levels
from rtacoustic.errors import InputError
from rtacoustic.files.atomic import replace_atomically
from rtacoustic.files.output_names import OverwriteGuard, check_output_path
from rtacoustic.files.tables import TableWriter
from rtacoustic.levels.bands import get_nominal_hz
from rtacoustic.levels.calibration import format_density_unit
from rtacoustic.levels.weighting import MIN_WEIGHTING_RATE_HZ
from rtacoustic.training.reports.html import render_plot, render_section, render_table, write_page

_Row = dict[str, Any]
_PLOT_SIZE_IN = (9.6, 4.0)
_DAILY_HEADINGS = (
    *("Date", "Seconds", "LAeq", "L10", "L50", "L90", "LAFmax"),
    *("Lday", "Levening", "Lnight", "Lden", "Clipped"),
)

logger = logging.getLogger(__name__)


class SoundscapeReport:
    """Checks its output paths on construction, so that a long run does not end in a refusal."""

    def __init__(
        self, path: Path, zone: tzinfo | None, overwrite: bool, input_paths: list[Path | None]
    ) -> None:
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--report is {path}; end its name in .html")
        check_output_path(path, "report", input_paths)
        self._path, self._zone, self._is_zone_given = path, zone or UTC, zone is not None
        self._guards = {
            name: OverwriteGuard(path.with_name(f"{path.stem}-{name}.csv"), "soundscape", overwrite)
            for name in ("percentiles", "decidecades", "daily")
        }
        for guard in self._guards.values():
            check_output_path(guard.path, "table", input_paths)
            guard.check_replaceable()

    def write_files(self, netcdf_path: Path) -> None:
        with _open_soundscape(netcdf_path) as dataset:
            if "laeq" in dataset and not self._is_zone_given:
                logger.warning("the report's days and Lden use UTC; give --report-timezone")
            reference = dataset.attrs["level_reference"]
            channels = {
                channel: ChannelStatistics(subset, self._zone)
                for channel, subset in _split_channels(dataset)
                if (subset["quality_flag"] <= Quality.COMPROMISED).any()
            }
            if not channels:
                raise InputError(f"{netcdf_path} has only digital silence, so there is no report")
            daily_rows = {
                channel: list(statistics.compute_daily_levels())
                for channel, statistics in channels.items()
            }
            for name, tables in (
                ("percentiles", {c: _generate_percentile_rows(s) for c, s in channels.items()}),
                ("decidecades", {c: _generate_decidecade_rows(s) for c, s in channels.items()}),
                ("daily", daily_rows),
            ):
                self._write_table(name, tables, reference)
            sections = [
                render_section(
                    f"Channel {channel}: {heading}" if "channel" in dataset.dims else heading, *rest
                )
                for channel, statistics in channels.items()
                for heading, *rest in self._render_channel(
                    statistics, daily_rows[channel], reference
                )
            ]
            title = f"Soundscape: {netcdf_path.stem}"
            write_page(self._path, title, _summarize_dataset(dataset), sections)

    def _write_table(self, name: str, tables: dict[int, Any], reference: str) -> None:
        unit = format_density_unit(reference) if name == "percentiles" else reference
        rows = (
            {"channel": channel} | {key: _round_cell(row[key], 2) for key in row} | {"unit": unit}
            for channel, table in tables.items()
            for row in table
        )
        if (first_row := next(rows, None)) is None:
            return
        guard = self._guards[name]
        with (
            replace_atomically(guard.path, guard.guard_replacement) as temporary_path,
            temporary_path.open("w", encoding="utf-8", newline="") as stream,
        ):
            writer = TableWriter(stream, list(first_row))
            for row in chain([first_row], rows):
                writer.write_row(row)

    def _render_channel(
        self, statistics: ChannelStatistics, daily_rows: list[_Row], reference: str
    ) -> Iterator[tuple[str, str, str]]:
        """Yield each section's heading, note and body."""
        zone, density_unit = self._zone, format_density_unit(reference)
        render = partial(render_plot, size_in=_PLOT_SIZE_IN)
        time_label, averaging = f"Time ({zone})", f"over {statistics.column_minutes} min"
        draw = partial(plots.draw_spectrogram, statistics, zone, density_unit)
        yield (
            "Long-term spectrogram",
            f"Mean spectral density {averaging}. Grey has no data.",
            render(draw, time_label, "Frequency (Hz)"),
        )
        draw = partial(plots.draw_probability_density, statistics)
        yield (
            "Spectral probability density",
            "The distribution of the one-minute spectra. A percentile is the level that so many "
            "minutes do not exceed; the mean is of power.",
            render(draw, "Frequency (Hz)", density_unit),
        )
        draw = partial(plots.draw_decidecade_series, statistics, zone)
        yield "Decidecade bands", f"Band levels {averaging}.", render(draw, time_label, reference)
        low_hz, high_hz = statistics.decidecade_edges_hz[[0, -1]]
        quantity = "LAeq" if daily_rows else f"level from {low_hz:.0f} to {high_hz:.0f} Hz"
        draw = partial(plots.draw_day_by_hour, statistics, reference)
        yield "Day by hour", f"Hourly {quantity}.", render(draw, "Day", f"Hour ({zone})")
        if daily_rows:
            yield (
                "Daily levels",
                f"A-weighted, in {reference}, for each calendar day in {zone}. L10, L50 and L90 "
                "are the F-weighted levels exceeded 10%, 50% and 90% of the time. Day is 07 to 19, "
                "evening 19 to 23 (+5 dB in Lden) and night the rest (+10 dB). Each covers only "
                "the seconds recorded. Clipped counts minutes.",
                _render_rows(_DAILY_HEADINGS, (row.values() for row in daily_rows)),
            )
        yield (
            "Decidecade statistics",
            f"Of the one-minute band levels, in {reference}.",
            _render_band_statistics(statistics),
        )


def _open_soundscape(path: Path) -> Any:
    try:
        dataset = xarray.open_dataset(path, engine="netcdf4", cache=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as NetCDF: {error}") from None
    if "level_reference" not in dataset.attrs or "psd" not in dataset:
        dataset.close()
        raise InputError(f"{path} is not an output of `soundscape`; give the recordings instead")
    return dataset


def _split_channels(dataset: Any) -> list[tuple[int, Any]]:
    if "channel" not in dataset.dims:
        return [(1, dataset)]
    return [(int(channel), dataset.sel(channel=channel)) for channel in dataset["channel"].values]


def _summarize_dataset(dataset: Any) -> str:
    start, end = np.datetime_as_string(dataset["time_bounds"].values[[0, -1], [0, 1]], "m")
    effort_s, flags = dataset["effort"].values, dataset["quality_flag"].values
    attributes = dataset.attrs
    lines = [
        f"{start} to {end} UTC".replace("T", " ", 2)
        + f", in {attributes['medium']}, sampled at {attributes['sample_rate_hz']} Hz",
        f"{effort_s.sum(dtype=float) / 3600:.2f} hours measured, {effort_s.mean() / 60:.1%} of "
        f"that period; {dataset['excluded'].values.sum():.0f} s excluded at the starts of files",
        f"Minutes on all channels: {np.sum(flags == Quality.GOOD)} good, "
        f"{np.sum(flags == Quality.COMPROMISED)} compromised (under 30 s, with a dropout, or "
        f"clipped), {np.sum(flags == Quality.UNUSABLE)} digitally silent",
        f"Compromised minutes are included; {dataset['overload'].values.sum(dtype=int)} of them "
        "are clipped, and read low",
    ]
    if attributes["medium"] == "air" and "laeq" not in dataset:
        lines.append(f"No A-weighted levels: they need a sample rate of {MIN_WEIGHTING_RATE_HZ} Hz")
    is_calibrated = "Pa" in attributes["level_reference"]
    prefix = "Levels are" if is_calibrated else "Not calibrated: levels are"
    return "\n".join([*lines, f"{prefix} in {attributes['level_reference']}"])


def _round_cell(value: object, decimal_count: int) -> object:
    if isinstance(value, float | np.floating):
        return round(float(value), decimal_count) if math.isfinite(value) else None
    return value


def _render_rows(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    cells = [[_round_cell(value, 1) for value in row] for row in rows]
    return render_table(list(headings), [["–" if c is None else c for c in row] for row in cells])


def _render_band_statistics(statistics: ChannelStatistics) -> str:
    groups = np.zeros_like(statistics.minutes)
    rows = (
        (
            f"{get_nominal_hz(centre_hz):g}",
            average_levels(levels_db.astype(np.float64), statistics.effort_s, groups, 1)[0],
            *np.percentile(levels_db, PERCENTILES),
        )
        for centre_hz, levels_db in zip(
            statistics.decidecades_hz, statistics.decidecades_db.T, strict=True
        )
    )
    return _render_rows(["Band (Hz)", "Mean", *(f"{p}%" for p in PERCENTILES)], rows)


def _generate_percentile_rows(statistics: ChannelStatistics) -> Iterator[_Row]:
    columns = ["frequency_hz", "mean_db", *(f"p{percentile}_db" for percentile in PERCENTILES)]
    table = (statistics.centres_hz, statistics.mean_db, *statistics.compute_percentiles_db())
    for values in np.column_stack(table).tolist():
        yield dict(zip(columns, values, strict=True))


def _generate_decidecade_rows(statistics: ChannelStatistics) -> Iterator[_Row]:
    columns = [
        f"band_{get_nominal_hz(centre_hz):g}_hz_db" for centre_hz in statistics.decidecades_hz
    ]
    for index, minute in enumerate(statistics.minutes.astype("datetime64[m]")):
        yield {
            "time": f"{minute}:00Z",
            "effort_s": statistics.effort_s[index],
            "overload": bool(statistics.overload[index]),
            "broadband_db": statistics.broadband_db[index],
            **dict(zip(columns, statistics.decidecades_db[index].tolist(), strict=True)),
        }
