"""The soundscape report's plots. Each function draws on matplotlib axes."""

from datetime import tzinfo
from typing import Any

import numpy as np
from matplotlib import dates, ticker

from rtacoustic.batch.soundscape.statistics import (
    HISTOGRAM_STEP_DB,
    PERCENTILES,
    ChannelStatistics,
    average_levels,
)
from rtacoustic.levels.bands import get_nominal_hz

_GAP_COLOUR = "#e4e6ea"
_SERIES_HZ = (63, 125, 500, 2000, 8000)  # the first two are the EU's indicators of shipping noise
_PERCENTILE_STYLES = {50: "-", 25: "--", 75: "--", 5: "-.", 95: "-.", 1: ":", 99: ":"}


def _set_time_axis(axes: Any, statistics: ChannelStatistics, zone: tzinfo) -> None:
    locator = dates.AutoDateLocator(tz=zone)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, tz=zone))  # type: ignore[no-untyped-call]
    axes.set_xlim(statistics.column_edges[[0, -1]])


def _draw_legend(axes: Any) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False)


def _get_visible_bands(statistics: ChannelStatistics) -> slice:
    return slice(np.searchsorted(statistics.centres_hz, statistics.decidecade_edges_hz[0]), None)


def _draw_mesh(axes: Any, edges: tuple[Any, Any], levels_db: Any, unit: str) -> None:
    low_db, high_db = np.nanpercentile(levels_db, (0.5, 99.9))
    mesh = axes.pcolormesh(*edges, levels_db, cmap="viridis", vmin=low_db, vmax=high_db)
    axes.set_facecolor(_GAP_COLOUR)
    axes.figure.colorbar(mesh, ax=axes, label=unit, pad=0.01)


def draw_spectrogram(statistics: ChannelStatistics, zone: tzinfo, unit: str, axes: Any) -> None:
    bands = _get_visible_bands(statistics)
    edges = (statistics.column_edges, statistics.edges_hz[bands])
    _draw_mesh(axes, edges, statistics.spectrogram_db[:, bands].T, unit)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(ticker.EngFormatter())
    _set_time_axis(axes, statistics, zone)


def draw_probability_density(statistics: ChannelStatistics, axes: Any) -> None:
    """Draw the spectral probability density (Merchant et al. 2013) in 1 dB bins."""
    bands = _get_visible_bands(statistics)
    histogram, centres_hz = statistics.histogram[bands], statistics.centres_hz[bands]
    counts = histogram.reshape(len(histogram), -1, round(1 / HISTOGRAM_STEP_DB)).sum(axis=2)
    density = np.where(counts > 0, counts / len(statistics.minutes), np.nan)
    level_edges_db = statistics.min_db + np.arange(counts.shape[1] + 1)
    mesh = axes.pcolormesh(
        statistics.edges_hz[bands],
        level_edges_db,
        density.T,
        cmap="YlGnBu",
        vmin=0,
        vmax=1.3 * np.nanpercentile(density, 99),
    )
    axes.figure.colorbar(mesh, ax=axes, label="Probability density (1/dB)", pad=0.01)
    percentiles_db = statistics.compute_percentiles_db()[:, bands]
    for percentile, levels_db in zip(PERCENTILES, percentiles_db, strict=True):
        label = {50: "median"}.get(percentile, f"{percentile}%, {100 - percentile}%")
        axes.plot(
            centres_hz,
            levels_db,
            _PERCENTILE_STYLES[percentile],
            color="black",
            linewidth=1.1 if percentile == 50 else 0.6,
            label=label if percentile <= 50 else None,
        )
    axes.plot(centres_hz, statistics.mean_db[bands], color="#d6277a", linewidth=1, label="mean")
    top_db = max(percentiles_db.max(), statistics.mean_db[bands].max())
    axes.set(xscale="log", ylim=(percentiles_db.min() - 5, top_db + 5))
    axes.xaxis.set_major_formatter(ticker.EngFormatter())
    _draw_legend(axes)


def draw_decidecade_series(statistics: ChannelStatistics, zone: tzinfo, axes: Any) -> None:
    edges, column_count = statistics.column_edges, len(statistics.column_edges) - 1
    centres = edges[:-1] + np.diff(edges).astype("timedelta64[s]") / 2
    for centre_hz, levels_db in zip(
        statistics.decidecades_hz, statistics.decidecades_db.T, strict=True
    ):
        if (nominal_hz := get_nominal_hz(centre_hz)) in _SERIES_HZ:
            means_db = average_levels(
                levels_db.astype(np.float64), statistics.effort_s, statistics.columns, column_count
            )
            axes.plot(centres, means_db, ".-", lw=0.7, ms=2, label=f"{nominal_hz:g} Hz")
    axes.grid(alpha=0.3)
    _draw_legend(axes)
    _set_time_axis(axes, statistics, zone)


def draw_day_by_hour(statistics: ChannelStatistics, unit: str, axes: Any) -> None:
    """Draw the hourly LAeq, or the broadband level if there is none."""
    levels_db = statistics.broadband_db if statistics.laeq_db is None else statistics.laeq_db
    days = statistics.local_hours // 24
    day_edges = np.arange(days.min(), days.max() + 2)
    hours = statistics.local_hours - 24 * days.min()
    hourly_db = average_levels(levels_db, statistics.effort_s, hours, 24 * (len(day_edges) - 1))
    edges = (day_edges.astype("datetime64[D]"), np.arange(25))
    _draw_mesh(axes, edges, hourly_db.reshape(-1, 24).T, unit)
    tick_days = edges[0][: -1 : max(1, (len(day_edges) + 6) // 8)]
    axes.set_xticks(tick_days + np.timedelta64(12, "h"), tick_days.astype(str))
    axes.set_yticks(range(0, 25, 3))
