"""Input features of the multi-source network: per-band SRP and Capon spectra over azimuth.

The SRP is computed for several weightings of the time-frequency bins. Bands are defined by the
aperture in wavelengths, and scores are normalised by their standard deviation for noise, so that
the features are comparable across compact arrays and media.
"""

from itertools import pairwise

import numpy as np

from rtacoustic.array.angles import spherical_to_cartesian
from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.jit import Complexes, Doubles, Floats, kernel
from rtacoustic.dsp.lanes import LANES, log, splat, sqrt
from rtacoustic.dsp.phasors import (
    abs_squared,
    conj,
    get,
    get_phasors,
    imag,
    make_phasors,
    put,
    real,
    reduce_sum,
    scale_by,
)
from rtacoustic.locate.frontend.stft import EPSILON, OnsetWeightedStft, StftFraming, to_lane_blocks

AZIMUTH_COUNT = 36
# Aperture in wavelengths. Above the last edge, the main lobe is narrower than the azimuth grid.
_BAND_UPPER_EDGES = np.array([0.09, 0.17, 0.28, 0.45, 0.7, 1.05, 1.6, 2.5, 4.0])
_LOW_ELEVATION_DEG, _HIGH_ELEVATION_DEG = 8.0, 45.0  # steered to at each azimuth
_DIFFUSE_FRACTION = 0.95  # of the background noise; the rest is spatially white
_DIAGONAL_LOADING = 0.02  # added to a spatial covariance before inversion
_FRAMES_PER_STEP = 8
# Bin weightings: onsets, sharp onsets, spectral peaks, spectral valleys and stationary lines.
_WEIGHTING_COUNT = 5
_SURPRISAL_THRESHOLD = 2.5  # exceeded by one noise bin in twelve
# The number of features per azimuth, and of features common to all azimuths.
AZIMUTH_FEATURE_COUNT, GLOBAL_FEATURE_COUNT = (
    2 * (_WEIGHTING_COUNT + 3) * len(_BAND_UPPER_EDGES),
    2 * _WEIGHTING_COUNT * len(_BAND_UPPER_EDGES) + 3,
)


def covers_frequency(frequency_hz: float, geometry: Geometry) -> bool:
    """Return True if `frequency_hz` is below the upper edge of the highest feature band."""
    return bool(frequency_hz * geometry.max_delay_s < _BAND_UPPER_EDGES[-1])


def is_horizontal(geometry: Geometry) -> bool:
    """Return True if the sensors lie in the plane of the azimuth grid."""
    height_m = np.ptp(geometry.positions_m[:, 2]) * geometry.measures_azimuth
    return bool(height_m < 0.02 * geometry.aperture_m)


def compute_grid_direction(
    geometry: Geometry, azimuth_index: float, elevation_deg: float
) -> Doubles:
    """Return the unit vector at a fractional index of the azimuth grid and an elevation.

    For a vertical linear array, the grid lies in a vertical plane.
    """
    unit_vector = spherical_to_cartesian(azimuth_index * 360 / AZIMUTH_COUNT, 1, elevation_deg)
    return unit_vector if geometry.measures_azimuth else unit_vector @ geometry.axes


class SpatialFeatureExtractor:
    """Precomputes whitened steering vectors for one array and framing, and extracts features."""

    def __init__(self, framing: StftFraming, geometry: Geometry) -> None:
        band_indices = np.searchsorted(
            _BAND_UPPER_EDGES, framing.frequencies_hz.mean(1) * geometry.max_delay_s
        )
        band_indices = band_indices[band_indices < len(_BAND_UPPER_EDGES)]
        self._band_matrix = (band_indices == np.arange(len(_BAND_UPPER_EDGES))[:, None]).astype(
            np.float32
        )
        frequencies_hz, sensor_count = (
            framing.frequencies_hz[: len(band_indices)],
            geometry.sensor_count,
        )
        noise_coherence = _DIFFUSE_FRACTION * geometry.compute_diffuse_coherence(
            frequencies_hz.ravel()
        )
        eigenvalues, eigenvectors = np.linalg.eigh(
            noise_coherence + (1 - _DIFFUSE_FRACTION) * np.eye(sensor_count)
        )
        whitening = (eigenvectors / np.sqrt(eigenvalues)[:, None]).mT
        # A horizontal array cannot distinguish above from below; others use the maximum of both.
        horizontal = is_horizontal(geometry)
        elevations_deg = (
            (_LOW_ELEVATION_DEG, _HIGH_ELEVATION_DEG)
            if horizontal
            else (_LOW_ELEVATION_DEG, _HIGH_ELEVATION_DEG, -_HIGH_ELEVATION_DEG)
        )
        unit_vectors = np.array(
            [
                compute_grid_direction(geometry, azimuth_index, elevation_deg)
                for elevation_deg in elevations_deg
                for azimuth_index in range(AZIMUTH_COUNT)
            ]
        )
        arrivals_s = (
            geometry.compute_path_differences_m(geometry.centre_m + 1e3 * unit_vectors)
            / geometry.speed_mps
        )
        steering_vectors = whitening @ np.exp(
            -2j * np.pi * frequencies_hz.reshape(-1, 1, 1) * arrivals_s.T
        )
        steering_vectors /= np.linalg.norm(steering_vectors, axis=1, keepdims=True)
        self._whitening = to_lane_blocks(whitening)
        self._steering_vectors = to_lane_blocks(steering_vectors.real.mT) + 1j * to_lane_blocks(
            steering_vectors.imag.mT
        )
        self._centre_steering_vectors = steering_vectors[LANES // 2 :: LANES].astype(np.complex64)
        self._loading = np.eye(sensor_count, dtype=np.float32) * (_DIAGONAL_LOADING / sensor_count)
        self._covariances = np.zeros((len(band_indices), sensor_count, sensor_count), np.complex64)
        self._array_features = np.array(
            [np.log(sensor_count / 4), geometry.dimension_count - 2, not horizontal], "f4"
        )
        self._srp = np.zeros(
            (len(band_indices), _WEIGHTING_COUNT + 1, len(unit_vectors)), np.float32
        )
        self._weight_moments = np.zeros((len(band_indices), 2, _WEIGHTING_COUNT), np.float32)

    def extract_features(
        self, stft: OnsetWeightedStft, *, is_contiguous: bool
    ) -> list[tuple[Floats, Floats]]:
        """Return (azimuth features, global features) for each new time step of the window.

        Their shapes are (AZIMUTH_FEATURE_COUNT, AZIMUTH_COUNT) and (GLOBAL_FEATURE_COUNT,).
        """
        frame_count = stft.coefficients.shape[1]
        overlap_count = frame_count // 2 if is_contiguous else 0
        step_count = max(1, round((frame_count - overlap_count) / _FRAMES_PER_STEP))
        edges = [
            overlap_count + (frame_count - overlap_count) * step // step_count
            for step in range(step_count + 1)
        ]
        return [
            self._extract_step(stft, first_frame, end_frame)
            for first_frame, end_frame in pairwise(edges)
        ]

    def _extract_step(
        self, stft: OnsetWeightedStft, first_frame: int, end_frame: int
    ) -> tuple[Floats, Floats]:
        """Return the features of the STFT frames in [`first_frame`, `end_frame`)."""
        _compute_weighted_srp(
            stft.coefficients, stft.weights[0], stft.powers[0], stft.line_fractions,
            self._whitening, self._steering_vectors, first_frame, end_frame, self._srp,
            self._weight_moments, self._covariances,
        )  # fmt: skip
        # Shape (blocks, weightings, 2 elevations, azimuths), relative to the mean over the grid.
        srp = np.hstack([self._srp, self._compute_capon_spectrum()])
        srp = srp.reshape(*srp.shape[:2], -1, AZIMUTH_COUNT)
        srp = np.stack([srp[:, :, 0], srp[:, :, 1:].max(axis=2)], axis=2)
        mean_srp = srp.mean(axis=(2, 3), keepdims=True)
        srp -= mean_srp
        # An echo dominates single bins but rarely a whole block, whereas a source sometimes does.
        block_z_scores = srp[:, :1] / np.sqrt(self._weight_moments[:, 1, :1, None, None] + 0.01)
        block_softmax = np.exp(block_z_scores - block_z_scores.max(axis=(2, 3), keepdims=True))
        block_softmax = block_softmax / block_softmax.mean(axis=(2, 3), keepdims=True) - 1
        weight_sums, squared_sums = self._sum_by_band(self._weight_moments).swapaxes(0, 1)
        block_counts = self._band_matrix.sum(axis=1, keepdims=True)
        null_std = np.sqrt(
            np.hstack([squared_sums, squared_sums[:, :1] / 4, block_counts / 9, block_counts])
            + 0.05
        )[..., None, None]
        azimuth_features = np.arcsinh(
            self._sum_by_band(np.hstack([srp, block_softmax / 2])) / (2 * null_std)
        )
        mean_excess = (self._sum_by_band(mean_srp[:, :_WEIGHTING_COUNT, 0, 0]) - weight_sums) / (
            weight_sums + 0.5
        )
        global_features = (
            np.log1p(weight_sums).ravel() / 3,
            np.arcsinh(2 * mean_excess).ravel(),
            self._array_features,
        )
        return azimuth_features.reshape(AZIMUTH_FEATURE_COUNT, AZIMUTH_COUNT), np.concatenate(
            global_features
        )

    def _compute_capon_spectrum(self) -> Floats:
        """Return the log Capon (MVDR) spectrum, -log(aᴴR⁻¹a); shape (blocks, 1, directions).

        It nulls the other directions, so it resolves closely spaced stationary sources.
        """
        steering_vectors = self._centre_steering_vectors
        mvdr_filters = np.linalg.inv(self._covariances + self._loading) @ steering_vectors
        return np.asarray(
            -np.log((steering_vectors.conj() * mvdr_filters).real.sum(axis=1, keepdims=True))
        )

    def _sum_by_band(self, block_values: Floats) -> Floats:
        """Sum (blocks, ...) into (bands, ...)."""
        band_sums: Floats = self._band_matrix @ block_values.reshape(len(block_values), -1)
        return band_sums.reshape(-1, *block_values.shape[1:])


@kernel
def _compute_weighted_srp(
    coefficients: Complexes,
    onset_weights: Floats,
    powers: Floats,
    line_fractions: Floats,
    whitening: Floats,
    steering_vectors: Complexes,
    first_frame: int,
    end_frame: int,
    srp: Floats,
    weight_moments: Floats,
    covariances: Complexes,
) -> None:
    """Write the weighted sum of bin surprisals for each block, weighting and steering vector.

    With x a whitened snapshot and a a steering vector, both of unit norm, the surprisal is
    -(sensors - 1) log(1 - 0.97 |aᴴx|²). For noise its mean and standard deviation are about 1. The
    extra, last weighting sums only its excess over _SURPRISAL_THRESHOLD.

    Shapes:
        coefficients: (blocks, frames, sensors, LANES).
        whitening: (blocks, sensors, sensors, LANES).
        steering_vectors: (blocks, directions, sensors, LANES).
        srp: (blocks, weightings + 1, directions), output.
        weight_moments: (blocks, 2, weightings), output; sums of weights and of their squares.
        covariances: (blocks, sensors, sensors), output; onset-weighted spatial covariance of x.
    """
    block_count, direction_count, sensor_count, _ = steering_vectors.shape
    frame_count = end_frame - first_frame
    snapshots = np.empty((frame_count, sensor_count, LANES), np.complex64)
    weightings = np.empty((frame_count, _WEIGHTING_COUNT, LANES), np.float32)
    for b in range(block_count):
        is_line = splat(0) < get(line_fractions, b * LANES)
        for t in range(frame_count):
            squared_norm = splat(EPSILON)
            for m in range(sensor_count):
                whitened = make_phasors(0, 0)
                for n in range(sensor_count):
                    whitened += scale_by(
                        get_phasors(coefficients, b, first_frame + t, n), get(whitening, b, m, n)
                    )
                put(whitened, snapshots, t, m)
                squared_norm += abs_squared(whitened)
            for m in range(sensor_count):
                put(
                    scale_by(get_phasors(snapshots, t, m), 1.0 / sqrt(squared_norm)),
                    snapshots,
                    t,
                    m,
                )
            onset, bin_power = (
                get(onset_weights, b, first_frame + t),
                get(powers, b, first_frame + t),
            )
            in_band = splat(0) < onset
            power_fraction = bin_power / (reduce_sum(bin_power) + EPSILON)
            put(onset, weightings, t, 0)
            put(onset * onset, weightings, t, 1)
            put(max(2.0 * power_fraction - 0.4, 0.0) * in_band, weightings, t, 2)
            put(max(0.5 - 4.0 * power_fraction, 0.0) * in_band, weightings, t, 3)
            put(is_line * in_band, weightings, t, 4)
        for weighting in range(_WEIGHTING_COUNT):
            weight_sum = squared_sum = splat(0)
            for t in range(frame_count):
                weight = get(weightings, t, weighting)
                weight_sum, squared_sum = weight_sum + weight, squared_sum + weight * weight
            weight_moments[b, 0, weighting], weight_moments[b, 1, weighting] = (
                reduce_sum(weight_sum),
                reduce_sum(squared_sum),
            )
        for m in range(sensor_count):
            for n in range(sensor_count):
                covariance = make_phasors(0, 0)
                for t in range(frame_count):
                    product = get_phasors(snapshots, t, m) * conj(get_phasors(snapshots, t, n))
                    covariance += scale_by(
                        product, get(weightings, t, 0) / (weight_moments[b, 0, 0] + 0.01)
                    )
                covariances[b, m, n] = complex(
                    reduce_sum(real(covariance)), reduce_sum(imag(covariance))
                )
        for direction in range(direction_count):
            onset = sharp = peak = valley = tonal = thresholded = splat(0)
            for t in range(frame_count):
                beam_output = make_phasors(0, 0)
                for m in range(sensor_count):
                    beam_output += conj(
                        get_phasors(steering_vectors, b, direction, m)
                    ) * get_phasors(snapshots, t, m)
                surprisal = log(1.0 - 0.97 * abs_squared(beam_output)) * (1 - sensor_count)
                onset += surprisal * get(weightings, t, 0)
                sharp += surprisal * get(weightings, t, 1)
                peak += surprisal * get(weightings, t, 2)
                valley += surprisal * get(weightings, t, 3)
                tonal += surprisal * get(weightings, t, 4)
                thresholded += max(surprisal - _SURPRISAL_THRESHOLD, 0.0) * get(weightings, t, 0)
            for weighting, lane_sums in enumerate((onset, sharp, peak, valley, tonal, thresholded)):
                srp[b, weighting, direction] = reduce_sum(lane_sums)
