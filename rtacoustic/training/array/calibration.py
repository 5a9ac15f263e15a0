"""Array calibration: fits a configuration to a survey and cross-validates its error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import structs

from rtacoustic.array.angles import compute_angles_deg, spherical_to_cartesian, wrap_angle_deg
from rtacoustic.array.geometry import Geometry, select_band_hz
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Doubles, Floats, Ints
from rtacoustic.errors import InputError
from rtacoustic.messages.where import Bearing, Fix
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.progress import ProgressCallback, ignore_progress
from rtacoustic.training.array import wiring
from rtacoustic.training.array.arrivals import measure_arrivals
from rtacoustic.training.array.geometry_fit import SurveySource, fit_array, rotate_positions_m
from rtacoustic.training.array.survey import SurveyRecording, read_survey

_MIN_LOCATION_COUNT = 3
_MAX_FOLD_COUNT = 8
_MAX_ERROR_DEG = 15.0


@dataclass(frozen=True)
class ArrayCalibrationResult:
    """The calibrated configuration, with localisation errors before and after calibration."""

    config: Config
    recordings: list[SurveyRecording]
    location_count: int  # distinct source directions or positions
    # Shape (recordings, 2): DOA error in degrees and position error in metres; inf if no estimate.
    errors_before: Doubles
    errors_after: Doubles  # each from a fit that excluded the recording's location


@dataclass(frozen=True)
class _ArrayFit:
    channel_order: Ints  # the channel, among those in use, at each sensor position
    geometry: Geometry


def calibrate_array(
    survey_path: Path, config: Config, progress: ProgressCallback = ignore_progress
) -> ArrayCalibrationResult:
    """Fit channel order and polarity to a survey, and geometry if that lowers held-out error."""
    recordings, rate_hz = read_survey(survey_path, config)
    location_indices = np.unique(
        [_get_location_key(recording.source) for recording in recordings],
        axis=0,
        return_inverse=True,
    )[1]
    if (location_count := int(location_indices.max()) + 1) < _MIN_LOCATION_COUNT:
        raise InputError(
            f"{survey_path} has sounds from {location_count} "
            f"direction{'s' * (location_count > 1)}; record at least {_MIN_LOCATION_COUNT}, "
            "preferably 6 to 8, all around the array"
        )
    # A locator model trained for the old sensor positions would be rejected with the new ones.
    config = structs.replace(config, locate=structs.replace(config.locate, model=None))
    fitter = _ArrayFitter(config, recordings, location_indices, rate_hz, progress)
    identity_order = np.arange(len(recordings[0].channel_indices))
    errors_before = _measure_errors(config, rate_hz, recordings, identity_order)
    wiring_errors, geometry_errors = fitter.cross_validate(progress)
    # Reflections bias each DOA differently, and fitting the geometry to them increases the error.
    fit_geometry = _compute_clipped_loss(geometry_errors) < _compute_clipped_loss(wiring_errors)
    errors_after = geometry_errors if fit_geometry else wiring_errors
    if (error_deg := np.median(errors_after[:, 0])) > _MAX_ERROR_DEG:
        error_text = f"are {error_deg:.0f}° off" if error_deg < math.inf else "get no bearing"
        raise InputError(
            f"no arrangement of this array fits {survey_path}: the held-out directions "
            f"{error_text}. Check array.positions_m (metres) and the survey's directions, "
            "and record sharp, loud claps from more directions"
        )
    fit = fitter.fit(np.arange(location_count), fit_geometry)
    config = _apply_array_fit(config, fit)
    if not np.array_equal(fit.channel_order, identity_order):
        channels = tuple((recordings[0].channel_indices[fit.channel_order] + 1).tolist())
        config = structs.replace(
            config,
            input=structs.replace(config.input, channels=channels),
            calibration=config.calibration.reorder_channels(fit.channel_order.tolist()),
        )
    return ArrayCalibrationResult(config, recordings, location_count, errors_before, errors_after)


def _compute_clipped_loss(errors: Doubles) -> float:
    """Return the mean error, clipped above for outliers and below at the survey's precision."""
    errors_deg, errors_m = errors.T
    if np.isfinite(errors_m).any():
        return float(errors_m.clip(0.005, 1.0).mean())
    return float(errors_deg.clip(0.5, 2 * _MAX_ERROR_DEG).mean())


def _get_location_key(source: SurveySource) -> list[float]:
    position_m = np.zeros(3) if source.position_m is None else source.position_m
    return [round(source.azimuth_deg) % 360, round(source.elevation_deg or 0), *position_m.round(2)]


class _ArrayFitter:
    """Measures each recording once, and fits the array to any subset of the source locations."""

    def __init__(
        self,
        config: Config,
        recordings: list[SurveyRecording],
        location_indices: Ints,
        rate_hz: int,
        progress: ProgressCallback,
    ) -> None:
        self._config, self._recordings, self._location_indices, self._rate_hz = (
            config,
            recordings,
            location_indices,
            rate_hz,
        )
        self._nominal = nominal = Geometry.from_config(config)
        frequency_band_hz, correlations = select_band_hz(config, rate_hz), []
        for index, recording in enumerate(recordings):
            progress("Measuring the survey", index, 2 * len(recordings))
            correlation, lags_s = wiring.compute_onset_gcc_phat(
                recording.samples, rate_hz, nominal, frequency_band_hz
            )
            correlations.append(correlation)
        self._polarities = wiring.estimate_polarities(correlations, nominal)
        self._arrivals_s = np.array(
            [
                wiring.estimate_peak_arrivals_s(gcc, lags_s, self._polarities, nominal)
                for gcc in correlations
            ]
        )
        # The runtime estimator is more robust to reflections, but needs an approximate geometry.
        initial_fit = self.fit(np.unique(location_indices), fit_geometry=True)
        initial_config = _apply_array_fit(config, initial_fit)
        for index, recording in enumerate(recordings):
            progress("Measuring the survey", len(recordings) + index, 2 * len(recordings))
            arrivals_s = measure_arrivals(
                recording.samples[:, initial_fit.channel_order], rate_hz, initial_config
            )
            if arrivals_s is not None:
                self._arrivals_s[index, initial_fit.channel_order] = (
                    arrivals_s + initial_fit.geometry.channel_delays_s
                )

    def fit(self, location_indices: Ints, fit_geometry: bool) -> _ArrayFit:
        """Fit channel order and polarity; with `fit_geometry`, also positions and delays."""
        nominal, location_masks = (
            self._nominal,
            [self._location_indices == location for location in location_indices],
        )
        sources = [self._recordings[int(mask.argmax())].source for mask in location_masks]
        # Recordings from one location have the same reflections, so they form one observation.
        arrivals_s = np.array(
            [np.median(self._arrivals_s[mask], axis=0) for mask in location_masks]
        )
        paths_m = arrivals_s * nominal.speed_mps
        channel_order, rotation_deg = wiring.estimate_channel_order(paths_m, sources, nominal)
        rewired = replace(nominal, polarities=self._polarities[channel_order])
        if not fit_geometry:
            return _ArrayFit(
                channel_order,
                replace(rewired, channel_delays_s=nominal.channel_delays_s[channel_order]),
            )
        rotated = replace(rewired, positions_m=rotate_positions_m(nominal, rotation_deg))
        return _ArrayFit(channel_order, fit_array(paths_m[:, channel_order], sources, rotated))

    def cross_validate(self, progress: ProgressCallback) -> Doubles:
        """Return held-out errors (2, recordings, 2), without and with `fit_geometry`."""
        errors, location_indices = (
            np.empty((2, len(self._recordings), 2)),
            np.unique(self._location_indices),
        )
        fold_count = min(len(location_indices), _MAX_FOLD_COUNT)
        for fold in range(fold_count):
            progress("Cross-validating", fold, fold_count)
            held_out = np.flatnonzero(self._location_indices % fold_count == fold)
            test_recordings = [self._recordings[index] for index in held_out]
            for fit_geometry, variant_errors in zip((False, True), errors, strict=True):
                fit = self.fit(
                    location_indices[location_indices % fold_count != fold], fit_geometry
                )
                config = _apply_array_fit(self._config, fit)
                variant_errors[held_out] = _measure_errors(
                    config, self._rate_hz, test_recordings, fit.channel_order
                )
        return errors


def _apply_array_fit(config: Config, fit: _ArrayFit) -> Config:
    """Return `config` with the fitted array, for channels already in `fit.channel_order`."""
    geometry = fit.geometry
    delays_s = geometry.channel_delays_s.round(8) + 0.0
    frame = config.array.local_frame
    array = structs.replace(
        config.array,
        positions_wgs84=None,  # the fitted positions replace them, in the same frame
        origin_wgs84=frame.origin_wgs84 if frame else None,
        positions_m=tuple(map(tuple, (geometry.positions_m.round(5) + 0.0).tolist())),
        channel_delays_s=tuple(delays_s.tolist()) if delays_s.any() else None,
        inverted=tuple((np.flatnonzero(geometry.polarities < 0) + 1).tolist()),
    )
    return structs.replace(config, array=array)


def _measure_errors(
    config: Config, rate_hz: int, recordings: Sequence[SurveyRecording], channel_order: Ints
) -> Doubles:
    """Return the pipeline's DOA and position errors against the survey; shape (recordings, 2)."""
    has_positions = config.locate.region_m and any(
        recording.source.position_m is not None for recording in recordings
    )
    locate = structs.replace(config.locate, method="geometry", max_sources=1, ignore_deg=())
    config = structs.replace(
        config, locate=locate, input=structs.replace(config.input, channels=None)
    )
    geometry = Geometry.from_config(config)
    topics = ["bearing", "fix"] if has_positions else ["bearing"]
    pipeline = Pipeline(config, rate_hz, len(channel_order), topics=topics)
    return np.array(
        [
            _measure_recording_error(
                pipeline, recording.samples[:, channel_order], recording.source, geometry
            )
            for recording in recordings
        ]
    )


def _measure_recording_error(
    pipeline: Pipeline, samples: Floats, source: SurveySource, geometry: Geometry
) -> tuple[float, float]:
    """Return the median bearing and fix errors, each over the half with lower uncertainty."""
    pipeline.restart()
    bearings, fixes = [], []
    for message in pipeline.process(samples) + pipeline.flush():
        if isinstance(message, Bearing):
            bearings.append(
                (message.error_deg or 0.0, _compute_bearing_error_deg(message, source, geometry))
            )
        elif isinstance(message, Fix) and source.position_m is not None:
            fixes.append(
                (message.error_m, math.dist((message.x_m, message.y_m), source.position_m[:2]))
            )
    errors_deg, errors_m = (
        float(
            np.median(
                [error for _, error in sorted(measurements)[: (len(measurements) + 1) // 2]]
                or math.inf
            )
        )
        for measurements in (bearings, fixes)
    )
    return errors_deg, errors_m


def _compute_bearing_error_deg(bearing: Bearing, source: SurveySource, geometry: Geometry) -> float:
    """Return the angular error, mirroring a true source behind a linear or planar array."""
    true_direction = spherical_to_cartesian(source.azimuth_deg, 1.0, source.elevation_deg or 0.0)
    if source.position_m is not None:
        true_direction = source.position_m - geometry.centre_m
    if geometry.source_side_normal is not None:
        true_direction = (
            true_direction
            - 2
            * min(float(true_direction @ geometry.source_side_normal), 0.0)
            * geometry.source_side_normal
        )
    azimuth_deg, elevation_deg = compute_angles_deg(true_direction)
    if bearing.azimuth_deg is None:
        return abs((bearing.elevation_deg or 0.0) - elevation_deg)
    return abs(wrap_angle_deg(bearing.azimuth_deg - azimuth_deg))
