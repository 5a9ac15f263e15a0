"""Synthetic training rows for range estimation: range-shifted copies and no-range negatives."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.features.base import WindowFeatures
from rtacoustic.features.fringes import FringeFeatures
from rtacoustic.progress import ignore_progress
from rtacoustic.training.augmentation.outliers import OUTLIER_FAMILIES, compute_outlier_features

_OUTLIER_COUNT_RANGE, _OUTLIER_SAMPLE_BUDGET = (60, 1500), 12_000_000  # fewer for long windows
_NEGATIVE_FRACTION = 0.2  # relative to the rows with a range, for each of three negative types
_SHIFT_LIMIT_RANGE = (0.02, 0.12)  # bounds on a copy's maximum shift in log range
_OUT_OF_RANGE_OFFSETS = (0.15, 1.0)  # log-range distance outside the trained interval
_MASK_PROBABILITY, _MASK_KNOT_COUNT = 0.5, 6
_MAX_TONAL_FRACTION, _TONAL_POWER = 0.03, 5.0  # of grid points; relative to the background
_BLOCK_ROW_COUNT = 1024
_MAX_WARP, _WARP_KNOT_COUNT = 0.15, 8


class RangeRows(NamedTuple):
    features: Floats  # (rows, features)
    parent_rows: Ints  # the recorded row whose fold each row joins
    log_ranges: Doubles  # natural log of the range in metres; NaN for a negative


def synthesize_range_rows(
    features: WindowFeatures, rows: Floats, log_ranges: Doubles, copy_count: int, seed: int
) -> list[RangeRows]:
    """Return augmented and negative rows for the recorded feature `rows` at `log_ranges`."""
    rng = np.random.default_rng([seed, len(rows)])
    outliers = compute_negative_features(features, seed)
    negative_count = max(round(_NEGATIVE_FRACTION * len(rows) * (1 + copy_count)), 1)
    parent_rows, no_ranges = (
        rng.integers(len(rows), size=negative_count),
        np.full(negative_count, np.nan),
    )
    outliers = outliers[np.arange(negative_count) % len(outliers)]
    if not (isinstance(features, FringeFeatures) and copy_count):
        return [RangeRows(outliers, parent_rows, no_ranges)]
    shift_range = _RangeShifter(features, rng)
    source_rows = np.tile(np.arange(len(rows)), copy_count)
    shifts = rng.uniform(-1, 1, len(source_rows)) * _compute_shift_limits(log_ranges)[source_rows]
    # Without these negatives, a source just outside the trained interval maps to its boundary.
    low, high, offsets = (
        log_ranges.min(),
        log_ranges.max(),
        rng.uniform(*_OUT_OF_RANGE_OFFSETS, negative_count),
    )
    is_near = log_ranges[parent_rows] < (low + high) / 2
    out_of_range_shifts = np.where(is_near, low - offsets, high + offsets) - log_ranges[parent_rows]
    # A frequency warp makes the sub-bands imply inconsistent ranges, so it is also a negative.
    warps = rng.uniform(-_MAX_WARP, _MAX_WARP, (negative_count, _WARP_KNOT_COUNT))
    return [
        RangeRows(
            shift_range(rows, source_rows, shifts), source_rows, log_ranges[source_rows] + shifts
        ),
        RangeRows(shift_range(rows, parent_rows, out_of_range_shifts), parent_rows, no_ranges),
        RangeRows(shift_range(rows, parent_rows, warps), parent_rows, no_ranges),
        RangeRows(
            shift_range(outliers, np.arange(negative_count), rng.normal(0, 0.1, negative_count)),
            parent_rows,
            no_ranges,
        ),
    ]


def _compute_shift_limits(log_ranges: Doubles) -> Doubles:
    """Return each row's maximum log-range shift, sized to fill gaps between recorded ranges."""
    distinct, inverse = np.unique(log_ranges, return_inverse=True)
    gaps = np.pad(np.diff(distinct), 1)
    shift_limits: Doubles = np.clip(0.7 * np.maximum(gaps[:-1], gaps[1:]), *_SHIFT_LIMIT_RANGE)[
        inverse
    ]
    return shift_limits


class _RangeShifter:
    """Simulates a change of range by frequency scaling, and masks sub-bands with noise.

    In shallow water the interference pattern depends approximately on the ratio of range to
    frequency (the waveguide invariant is about 1), so stretching the spectrum simulates a longer
    range.
    """

    def __init__(self, features: FringeFeatures, rng: Generator) -> None:
        self._features, self._rng = features, rng
        self._noise_powers = np.exp(features.generate_noise_patterns(_OUTLIER_COUNT_RANGE[0]))

    def __call__(self, rows: Floats, row_indices: Ints, shifts: Doubles) -> Floats:
        """Shift `rows[row_indices]` in log range; `shifts` is (n,), or (n, knots) for a warp."""
        patterns, shifted = (
            self._features.get_patterns(rows),
            np.empty((len(row_indices), rows.shape[1]), "f4"),
        )
        for start in range(0, len(row_indices), _BLOCK_ROW_COUNT):
            block = slice(start, start + _BLOCK_ROW_COUNT)
            shifted[block] = self._features.compute_from_patterns(
                self._augment_patterns(patterns[row_indices[block]], shifts[block])
            )
        return shifted

    def _augment_patterns(self, patterns: Floats, shifts: Doubles) -> Floats:
        rng, grid_hz = self._rng, self._features.grid_hz
        row_count, point_count = patterns.shape
        source_grid_hz = grid_hz * np.exp(
            -(shifts[:, None] if shifts.ndim == 1 else _interpolate_knots(shifts, point_count))
        )
        stretched = _interpolate_rows(
            patterns, np.interp(source_grid_hz, grid_hz, np.arange(point_count))
        )
        knots = rng.uniform(-0.5, 1.3, (row_count, _MASK_KNOT_COUNT))
        knots *= rng.random((row_count, 1)) < _MASK_PROBABILITY
        noise_fractions = _interpolate_knots(knots, point_count).clip(0, 1)
        noise_fractions[(source_grid_hz < grid_hz[0]) | (source_grid_hz > grid_hz[-1])] = 1
        noise_powers = self._noise_powers[rng.integers(len(self._noise_powers), size=row_count)]
        powers = noise_fractions * noise_powers + (1 - noise_fractions) * np.exp(stretched)
        # Add random tonals: they depend on the source and carry no range information.
        is_tonal = (
            rng.random((row_count, point_count))
            < _MAX_TONAL_FRACTION * rng.random((row_count, 1)) ** 2
        )
        powers[is_tonal] += _TONAL_POWER
        powers[:, 1:][is_tonal[:, :-1]] += _TONAL_POWER
        return np.asarray(np.log(powers))


def _interpolate_knots(knots: Doubles, point_count: int) -> Floats:
    """Interpolate each row's uniformly spaced `knots` linearly; shape (rows, point_count)."""
    return _interpolate_rows(
        knots.astype(np.float32), np.linspace(0, knots.shape[1] - 1, point_count)[None]
    )


def _interpolate_rows(values: Floats, positions: Doubles) -> Floats:
    """Interpolate each row of `values` linearly at that row's fractional `positions`."""
    lower_indices = np.minimum(positions.astype(np.int64), values.shape[1] - 2)
    low, high = (np.take_along_axis(values, lower_indices + step, 1) for step in (0, 1))
    interpolated: Floats = low + (high - low) * (positions - lower_indices).astype(np.float32)
    return interpolated


def compute_negative_features(features: WindowFeatures, seed: int) -> Floats:
    """Return features of outliers without waveguide interference; half are stationary noise."""
    outlier_count = int(np.clip(_OUTLIER_SAMPLE_BUDGET // features.length, *_OUTLIER_COUNT_RANGE))
    family_indices = (
        np.arange(outlier_count) // 2 % len(OUTLIER_FAMILIES) * (np.arange(outlier_count) % 2)
    )
    return compute_outlier_features(features, family_indices, seed, ignore_progress)
