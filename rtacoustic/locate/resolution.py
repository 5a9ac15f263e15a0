"""Text summary and plot of an array's expected DOA and position errors, from its geometry."""

from pathlib import Path

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import LogNorm
lazy from matplotlib.figure import Figure

from rtacoustic.array.angles import compute_angles_deg
from rtacoustic.array.geometry import Geometry, select_band_hz
from rtacoustic.array.region import Region, estimate_timing_error_s
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles
from rtacoustic.files.atomic import replace_atomically
from rtacoustic.locate.doa.wavefront import predict_doa_error_deg
from rtacoustic.locate.position.estimator import PositionEstimator

_AZIMUTHS_DEG = np.arange(1.0, 360, 2)
_MAP_GRID_SIZE = 160


class ResolutionReport:
    """Expected errors of an array, as 95% bounds for broadband sound in a typical room."""

    def __init__(self, config: Config, rate_hz: int) -> None:
        self._geometry = Geometry.from_config(config)
        self._band_hz = select_band_hz(config, rate_hz)
        self._timing_std_s = estimate_timing_error_s(self._band_hz)
        self._region: Region | None = None
        if config.locate.region_m or config.locate.model:
            self._region = PositionEstimator(config, self._geometry, self._timing_std_s).region
            self._geometry = self._region.geometry
        self._errors_deg = predict_doa_error_deg(self._geometry, _AZIMUTHS_DEG, self._timing_std_s)

    def build_summary(self) -> dict[str, str]:
        """Return one line of text each for the array, bearings, ambiguity, band and positions."""
        geometry, (low_hz, high_hz) = self._geometry, self._band_hz
        aliasing_note = (
            f"a pure tone above {geometry.spatial_aliasing_hz:.0f} Hz may fit several directions"
        )
        return {
            "array": f"{geometry.sensor_count} sensors, {geometry.shape}, "
            f"{geometry.aperture_m:.3g} m "
            f"across; sound travels at {geometry.speed_mps:.0f} m/s",
            "bearings": self._describe_bearings(),
            "ambiguity": self._describe_ambiguity(),
            "band": f"{low_hz:.0f} to {high_hz:.0f} Hz"
            + f"; {aliasing_note}" * (geometry.spatial_aliasing_hz < high_hz),
            "positions": self._describe_positions(self._region)
            if self._region
            else self._describe_missing_region(),
        }

    def _describe_bearings(self) -> str:
        geometry = self._geometry
        angle_name = "azimuth" if geometry.measures_azimuth else "elevation"
        min_error_deg, median_error_deg, max_error_deg = np.percentile(
            self._errors_deg, [0, 50, 100]
        )
        text = f"{angle_name} within {median_error_deg:.2g}°, 95% of the time"
        if max_error_deg > 1.5 * min_error_deg:
            azimuth_deg = _AZIMUTHS_DEG[self._errors_deg.argmax()]
            text += (
                f" ({min_error_deg:.2g}° at best, {max_error_deg:.3g}° toward {azimuth_deg:.0f}°)"
            )
        if geometry.shape == "line":
            return f"{text}; no {'elevation' if geometry.measures_azimuth else 'azimuth'}"
        return text + (
            "; elevation too"
            if geometry.source_side_normal is None
            else "; elevation, poorly near its plane"
        )

    def _describe_ambiguity(self) -> str:
        geometry = self._geometry
        if geometry.source_side_normal is None:
            return "none"
        if not geometry.measures_azimuth:
            return "a vertical line has the same delays for all azimuths"
        azimuth_deg, elevation_deg = compute_angles_deg(geometry.source_side_normal)
        side_text = f"toward azimuth {round(azimuth_deg) % 360}°"
        if abs(elevation_deg) > 45:
            side_text = "above it" if elevation_deg > 0 else "below it"
        level_text = "level and " * (geometry.shape == "line")
        return f"mirror image; sources are taken to be {level_text}{side_text} (see array.facing)"

    def _describe_missing_region(self) -> str:
        return (
            f"none without locate.region_m; range is observable only within about "
            f"{5 * self._geometry.aperture_m:.2g} m, or on a known plane off the array"
        )

    def _describe_positions(self, region: Region) -> str:
        low_m, high_m = region.bounds_m.T
        positions_m = np.random.default_rng(0).uniform(low_m, high_m, (4000, 3))
        errors_m = self._compute_errors_m(region, positions_m)
        is_resolved = np.isfinite(errors_m)
        if not is_resolved.any():
            return "only very close to the array; elsewhere, bearings only"
        median_error_m, p90_error_m = np.percentile(errors_m[is_resolved], [50, 90])
        return (
            f"in {is_resolved.mean():.0%} of the region: within {median_error_m:.2g} m in half of "
            f"that, and {p90_error_m:.2g} m in nine tenths"
        )

    def _compute_errors_m(self, region: Region, positions_m: Doubles) -> Doubles:
        """Return the expected position errors (n,), with NaN where no fix would be reported."""
        errors_m = region.compute_expected_error_m(positions_m, self._timing_std_s)
        is_behind = region.is_behind(positions_m) & (region.geometry.facing is not None)
        return np.where(region.is_resolved(positions_m, errors_m) & ~is_behind, errors_m, np.nan)

    def save_plot(self, path: Path) -> None:
        """Plot the DOA error by azimuth and, with a region, a position error map, to `path`."""
        panel_count = 2 if self._region else 1
        figure = Figure(figsize=(5.5 * panel_count, 5), layout="constrained")
        axes = figure.add_subplot(1, panel_count, 1, projection="polar")
        closed_loop_indices = np.arange(-1, len(_AZIMUTHS_DEG))
        axes.plot(
            np.radians(_AZIMUTHS_DEG[closed_loop_indices]), self._errors_deg[closed_loop_indices]
        )
        axes.set_ylim(0, min(1.2 * self._errors_deg.max(), 5 * np.median(self._errors_deg)))
        axes.set_title("Expected error of a bearing (degrees, 95%)")
        if self._region:
            self._draw_error_map(figure.add_subplot(1, panel_count, 2), self._region)
        with replace_atomically(path) as temporary_path:
            figure.savefig(temporary_path, dpi=120)

    def _draw_error_map(self, axes: Axes, region: Region) -> None:
        """Draw the position error on the region's central slice along its two longest sides."""
        slice_axis = 2 - int(np.diff(region.bounds_m)[::-1].argmin())
        horizontal_axis, vertical_axis = (axis for axis in range(3) if axis != slice_axis)
        positions_m = np.tile(region.bounds_m.mean(axis=1), (_MAP_GRID_SIZE, _MAP_GRID_SIZE, 1))
        grid_m = np.linspace(region.bounds_m[:, 0], region.bounds_m[:, 1], _MAP_GRID_SIZE)
        positions_m[..., horizontal_axis], positions_m[..., vertical_axis] = (
            grid_m[:, horizontal_axis],
            grid_m[:, vertical_axis, None],
        )
        errors_m = self._compute_errors_m(region, positions_m.reshape(-1, 3)).reshape(
            _MAP_GRID_SIZE, _MAP_GRID_SIZE
        )
        if np.isfinite(errors_m).any():
            mesh = axes.pcolormesh(
                positions_m[..., horizontal_axis],
                positions_m[..., vertical_axis],
                errors_m,
                norm=LogNorm(),
                rasterized=True,
            )
            axes.figure.colorbar(mesh, ax=axes, label="metres; blank: no fix")
        axes.plot(
            *region.geometry.positions_m[:, [horizontal_axis, vertical_axis]].T, "r^", clip_on=False
        )
        axes.set(
            xlabel=f"{'xyz'[horizontal_axis]} (m)",
            ylabel=f"{'xyz'[vertical_axis]} (m)",
            aspect="equal",
        )
        axes.set_title(
            f"Expected error of a fix (95%) at {'xyz'[slice_axis]} = "
            f"{positions_m[0, 0, slice_axis]:g} m"
        )
