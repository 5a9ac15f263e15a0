"""Statistics of one channel of a soundscape file, which is read a day at a time."""

from collections.abc import Iterator
from datetime import datetime, tzinfo
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtacoustic.batch.soundscape.netcdf import Quality
from rtacoustic.dsp.jit import Doubles, Ints
from rtacoustic.levels.bands import MIN_BAND_HZ, compute_decidecade_centres_hz, compute_edges_hz
from rtacoustic.levels.millidecades import BandIntegrator

PERCENTILES = (1, 5, 25, 50, 75, 95, 99)
HISTOGRAM_STEP_DB = 0.1
_MAX_HISTOGRAM_RANGE_DB = 200
_DAY_MINUTES = 1440
_COLUMN_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440, 10080)
_MAX_COLUMN_COUNT, _MIN_CYCLE_COUNT = 1100, 24
# Directive 2002/49/EC: each period's local hours and penalty in dB.
_LDEN_PERIODS = {
    "lday_db": ([*range(7, 19)], 0),
    "levening_db": ([*range(19, 23)], 5),
    "lnight_db": ([*range(7), 23], 10),
}


def convert_to_db(powers: Any) -> Any:
    """Return `powers` in dB, with NaN where there is none."""
    return 10 * np.log10(np.where(powers > 0, powers, np.nan))


def average_levels(levels_db: Any, effort_s: Doubles, groups: Ints, group_count: int) -> Doubles:
    """Return each group's level of the effort-weighted mean power; NaN for an empty group."""
    energies = np.bincount(groups, effort_s * np.nan_to_num(10 ** (levels_db / 10)), group_count)
    return np.asarray(
        convert_to_db(energies / np.maximum(np.bincount(groups, effort_s, group_count), 1e-9))
    )


class ChannelStatistics:
    """`dataset` is one channel's xarray Dataset. Per-minute arrays omit minutes without data."""

    def __init__(self, dataset: Any, zone: tzinfo) -> None:
        self._dataset = dataset
        self.centres_hz: Doubles = dataset["frequency"].values
        bounds_hz = dataset["frequency_bounds"].values
        self.edges_hz: Doubles = np.append(bounds_hz[:, 0], bounds_hz[-1, 1])
        centres_hz = compute_decidecade_centres_hz(
            MIN_BAND_HZ[dataset.attrs["medium"]], 2 * self.edges_hz[-1]
        )
        self.decidecades_hz, self.decidecade_edges_hz = centres_hz, compute_edges_hz(centres_hz)

        all_minutes = dataset["time"].values.astype("datetime64[m]").astype(np.int64)
        self._indices = np.flatnonzero(dataset["quality_flag"].values <= Quality.COMPROMISED)
        self.minutes: Ints = all_minutes[self._indices]  # since 1970, in UTC
        self.effort_s: Doubles = dataset["effort"].values[self._indices].astype(np.float64)
        self.overload: NDArray[np.bool_] = dataset["overload"].values[self._indices] > 0
        local_times = [
            datetime.fromtimestamp(60 * minute, zone).replace(tzinfo=None)
            for minute in self.minutes.tolist()
        ]
        self.local_hours: Ints = np.array(local_times, "datetime64[h]").astype(np.int64)
        self.laeq_db = dataset["laeq"].values[self._indices] if "laeq" in dataset else None

        self.column_minutes = _select_column_minutes(self.minutes)
        first_column = self.minutes[0] // self.column_minutes
        self.columns: Ints = self.minutes // self.column_minutes - first_column
        edge_columns = first_column + np.arange(self.columns[-1] + 2)
        self.column_edges = (edge_columns * self.column_minutes).astype("datetime64[m]")
        self._accumulate_spectra()

    def _read_spectra(self) -> Iterator[tuple[slice, Any]]:
        """Yield slices of the per-minute arrays, with their `psd` in dB, (minutes, bands)."""
        days = self._indices // _DAY_MINUTES
        for rows in _find_runs(days):
            yield rows, self._read_rows("psd", rows)

    def _read_rows(self, name: str, rows: slice) -> Any:
        indices = self._indices[rows]
        return self._dataset[name][indices[0] : indices[-1] + 1].values[indices - indices[0]]

    def _accumulate_spectra(self) -> None:
        ranges_db = [(np.nanmin(psd_db), np.nanmax(psd_db)) for _, psd_db in self._read_spectra()]
        max_db = float(np.max(ranges_db))
        self.min_db = float(np.floor(max(np.min(ranges_db), max_db - _MAX_HISTOGRAM_RANGE_DB)))
        band_count = len(self.centres_hz)
        bin_count = 10 * (int(max_db - self.min_db) + 1)  # whole decibels
        # The number of minutes in each band and level bin, from `min_db`.
        self.histogram: Ints = np.zeros((band_count, bin_count), np.int64)
        self.decidecades_db = np.empty((len(self.minutes), len(self.decidecades_hz)), np.float32)
        self.broadband_db = np.empty(len(self.minutes))  # over the range of the decidecades
        integrator = BandIntegrator(self.edges_hz, self.decidecade_edges_hz)
        energies = np.zeros((self.columns[-1] + 1, band_count))
        for rows, psd_db in self._read_spectra():
            psd_db = np.fmax(psd_db.astype(np.float64), self.min_db)
            bins = np.minimum((psd_db - self.min_db) / HISTOGRAM_STEP_DB, bin_count - 1)
            flat_bins = bins.astype(np.int64) + bin_count * np.arange(band_count)
            np.add.at(self.histogram.reshape(-1), flat_bins.ravel(), 1)
            density = 10 ** (psd_db / 10)
            band_powers = integrator.integrate_density(density)
            self.decidecades_db[rows] = convert_to_db(band_powers)
            self.broadband_db[rows] = convert_to_db(band_powers.sum(axis=1))
            columns, starts = np.unique(self.columns[rows], return_index=True)
            energies[columns] += np.add.reduceat(density * self.effort_s[rows, None], starts)
        column_effort_s = np.maximum(np.bincount(self.columns, self.effort_s), 1e-9)
        self.spectrogram_db: Doubles = convert_to_db(energies / column_effort_s[:, None])
        self.mean_db: Doubles = convert_to_db(energies.sum(axis=0) / self.effort_s.sum())

    def compute_percentiles_db(self) -> Doubles:
        """Return the `PERCENTILES` of the one-minute spectra, (percentiles, bands)."""
        counts = self.histogram.cumsum(axis=1)
        bins = [(100 * counts >= p * len(self.minutes)).argmax(axis=1) for p in PERCENTILES]
        return self.min_db + (np.array(bins) + 0.5) * HISTOGRAM_STEP_DB

    def compute_daily_levels(self) -> Iterator[dict[str, Any]]:
        """Yield each local calendar day's A-weighted levels. Lden needs all three periods."""
        if self.laeq_db is None:
            return
        for rows in _find_runs(self.local_hours // 24):
            levels_db, effort_s = self.laeq_db[rows].astype(np.float64), self.effort_s[rows]
            day, hours = self.local_hours[rows.start] // 24, self.local_hours[rows] % 24
            periods_db, penalized_power = {}, 0.0
            for name, (period_hours, penalty_db) in _LDEN_PERIODS.items():
                is_inside = np.isin(hours, period_hours).astype(np.int64)
                periods_db[name] = average_levels(levels_db, effort_s, is_inside, 2)[1]
                power = 10 ** ((periods_db[name] + penalty_db) / 10)
                penalized_power += power * len(period_hours) / 24
            l10_db, l50_db, l90_db = np.nanpercentile(self._read_rows("laf", rows), (90, 50, 10))
            yield {
                "date": str(day.astype("datetime64[D]")),
                "effort_s": effort_s.sum(),
                "laeq_db": average_levels(levels_db, effort_s, np.zeros_like(hours), 1)[0],
                "l10_db": l10_db,
                "l50_db": l50_db,
                "l90_db": l90_db,
                "lafmax_db": np.nanmax(self._read_rows("lafmax", rows)),
                **periods_db,
                "lden_db": 10 * np.log10(penalized_power),
                "overload_minutes": int(self.overload[rows].sum()),
            }


def _select_column_minutes(minutes: Ints) -> int:
    """Return a plot column's duration, at least a duty cycle's period so that it has no stripes."""
    min_minutes = (minutes[-1] - minutes[0] + 1) / _MAX_COLUMN_COUNT
    restart_minutes = minutes[1:][np.diff(minutes) > 1]
    if len(restart_minutes) >= _MIN_CYCLE_COUNT:
        min_minutes = max(min_minutes, np.median(np.diff(restart_minutes)))
    return next((step for step in _COLUMN_MINUTES if step >= min_minutes), _COLUMN_MINUTES[-1])


def _find_runs(keys: Ints) -> list[slice]:
    """Return the slices in which consecutive `keys` are equal."""
    starts = [0, *(np.flatnonzero(np.diff(keys)) + 1).tolist()]
    return list(map(slice, starts, [*starts[1:], len(keys)], strict=True))
