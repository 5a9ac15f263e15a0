"""Newton refinement of arrival times by maximising the steered coherence of the STFT bins.

With x a time-frequency bin's snapshot, B the spatial coherence matrix of reverberation and noise,
and a the steering vector, the bin's coherence is |aᴴB⁻¹x|² / (aᴴB⁻¹a · xᴴB⁻¹x). This is the
normalised MVDR output power, or adaptive coherence estimator (ACE): 1 for direct sound, and 1 /
sensors on average for noise.

Shapes in the kernels:
    coefficients, whitened: (blocks, frames, sensors, LANES).
    noise_inverse: (blocks, sensors, sensors, LANES).
    steering_vectors, mvdr_filters: (blocks, sensors, LANES).
    beam_outputs, coherences, weights: (blocks, frames, LANES).
    frequencies_hz, mvdr_norms, diffuseness, reliability: (blocks, LANES).
"""

import numpy as np

from rtacoustic.array.geometry import Geometry
from rtacoustic.dsp.jit import Complexes, Doubles, Floats, kernel
from rtacoustic.dsp.lanes import LANES, log, splat, sqrt
from rtacoustic.dsp.linalg import invert_in_place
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
    unit_phasor,
)
from rtacoustic.locate.doa.detection import DetectionStatistics, compute_detection_statistics
from rtacoustic.locate.frontend.stft import EPSILON, OnsetWeightedStft, StftFraming, to_lane_blocks
from rtacoustic.locate.parameters import REFINEMENT


class SteeredBeamformer:
    """An MVDR beamformer for a diffuse noise field, applied to one window's STFT."""

    def __init__(self, framing: StftFraming, geometry: Geometry) -> None:
        self._frequencies_hz = framing.frequencies_hz
        self._rolloff_shape = np.minimum((framing.frequencies_hz / framing.knee_hz) ** 8, 50)
        block_count, frame_count, sensor_count = (
            len(framing.band_mask),
            framing.frame_count,
            geometry.sensor_count,
        )
        eigenvalues, eigenvectors = np.linalg.eigh(
            geometry.compute_diffuse_coherence(framing.frequencies_hz.ravel())
        )
        self._eigenvalues, self._eigenvectors = (
            to_lane_blocks(eigenvalues),
            to_lane_blocks(eigenvectors),
        )
        self._noise_inverse = np.zeros_like(self._eigenvectors)  # B⁻¹
        self._whitened = np.zeros((block_count, frame_count, sensor_count, LANES), np.complex64)
        self._steering_vectors = np.zeros((block_count, sensor_count, LANES), np.complex64)  # a
        self._mvdr_filters = np.zeros_like(self._steering_vectors)  # B⁻¹a
        self._mvdr_norms = np.zeros((block_count, LANES), np.float32)  # 1 / aᴴB⁻¹a
        # aᴴB⁻¹x / √(xᴴB⁻¹x), and the coherence with the opposite direction, conj(a).
        self._beam_outputs = np.zeros((block_count, frame_count, LANES), np.complex64)
        self._opposite_coherences = np.zeros((block_count, frame_count, LANES), np.float32)
        self._diffuseness = np.zeros((block_count, LANES), np.float32)
        self._diffuse_coherences = np.zeros((block_count, LANES), np.float32)
        self._reliability = np.zeros((block_count, LANES), np.float32)
        self.coherences = np.zeros((block_count, frame_count, LANES), np.float32)
        # Set by `refine_arrivals`: the change in arrival time per standard deviation of frequency.
        self.trend_s = np.zeros(sensor_count)

    def whiten_stft(self, stft: OnsetWeightedStft, diffuseness: Floats) -> None:
        """Whiten a new STFT, given each bin's `diffuseness`."""
        self._diffuseness = diffuseness
        _invert_noise_coherence(
            self._eigenvectors, self._eigenvalues, diffuseness, self._noise_inverse
        )
        _whiten_snapshots(stft.coefficients, self._noise_inverse, self._whitened)

    def steer_to(self, arrivals_s: Doubles) -> None:
        """Steer to `arrivals_s` (sensors,) and update `coherences`."""
        _compute_steered_coherence(
            self._whitened, self._noise_inverse, self._frequencies_hz, arrivals_s,
            self._steering_vectors, self._mvdr_filters, self._mvdr_norms, self._beam_outputs,
            self.coherences, self._opposite_coherences,
        )  # fmt: skip

    def compute_statistics(
        self,
        weights: Floats,
        competing_coherences: Floats,
        line_fractions: Floats,
        stationarity: float,
        rolloff: float,
    ) -> DetectionStatistics:
        """Return the current steering's statistics in the bins above `competing_coherences`.

        Also sets each bin's reliability for `refine_arrivals`: only the spectral lines count for a
        purely tonal, stationary sound, and bins above the knee count less as `rolloff` grows.
        """
        _compute_diffuse_coherence(
            self._noise_inverse,
            self._mvdr_filters,
            self._mvdr_norms,
            self._diffuseness,
            self._diffuse_coherences,
        )
        sensor_count = self._steering_vectors.shape[1]
        return DetectionStatistics(
            *compute_detection_statistics(
                self.coherences, self._opposite_coherences, self._diffuse_coherences,
                competing_coherences, weights, line_fractions, stationarity, sensor_count, rolloff,
                self._rolloff_shape, self._reliability,
            )
        )  # fmt: skip

    def compute_line_surprisal(self, stft: OnsetWeightedStft) -> tuple[float, float]:
        """Return the number of spectral lines and their mean surprisal at the current steering.

        Frames are averaged coherently first, which removes noise. The surprisal is 1 by chance.
        """
        return _compute_line_surprisal(
            stft.coefficients,
            stft.line_fractions,
            self._noise_inverse,
            self._mvdr_filters,
            self._mvdr_norms,
            self._beam_outputs,
        )

    def refine_arrivals(
        self, weights: Floats, arrivals_s: Doubles, covariance_s2: Doubles
    ) -> tuple[float, float, float]:
        """Take one Newton step from the current steering, updating both arrays in place.

        Return the step's effective frequency in Hz (0 if there is no maximum here), its length in
        standard deviations, and the dispersion: the variance between bands over that expected from
        noise.
        """
        return _take_newton_step(
            self._whitened, self._noise_inverse, self._frequencies_hz, self._steering_vectors,
            self._mvdr_filters, self._mvdr_norms, self._beam_outputs, self.coherences, weights,
            self._reliability, arrivals_s, covariance_s2, self.trend_s,
        )  # fmt: skip


@kernel
def _invert_noise_coherence(
    eigenvectors: Floats,
    eigenvalues: Floats,
    diffuseness: Floats,
    noise_inverse: Floats,
) -> None:
    """Write B⁻¹ for B = d Γ + (1 - d) I: a diffuse field plus spatially white sensor noise.

    d is `diffuseness`, capped. The diffuse-field coherence Γ is given by its
    `eigenvectors` (blocks, sensors, sensors, LANES) and `eigenvalues` (blocks, sensors, LANES).
    """
    block_count, sensor_count, _ = eigenvalues.shape
    inverse_eigenvalues = np.empty((sensor_count, LANES), np.float32)
    for b in range(block_count):
        white_fraction = max(1.0 - get(diffuseness, b), 1 - REFINEMENT.max_diffuseness)
        for k in range(sensor_count):
            put(
                1.0 / ((1.0 - white_fraction) * get(eigenvalues, b, k) + white_fraction),
                inverse_eigenvalues,
                k,
            )
        for m in range(sensor_count):
            for n in range(m + 1):
                entry = splat(0)
                for k in range(sensor_count):
                    entry += (
                        get(eigenvectors, b, m, k)
                        * get(eigenvectors, b, n, k)
                        * get(inverse_eigenvalues, k)
                    )
                put(entry, noise_inverse, b, m, n)
                put(entry, noise_inverse, b, n, m)


@kernel
def _whiten_snapshots(coefficients: Complexes, noise_inverse: Floats, whitened: Complexes) -> None:
    """Write B⁻¹x / √(xᴴB⁻¹x) of every time-frequency bin to `whitened`."""
    block_count, frame_count, sensor_count, _ = coefficients.shape
    for b in range(block_count):
        for t in range(frame_count):
            quadratic_form = splat(EPSILON)
            for m in range(sensor_count):
                product = make_phasors(0, 0)
                for n in range(sensor_count):
                    product += scale_by(
                        get_phasors(coefficients, b, t, n), get(noise_inverse, b, m, n)
                    )
                put(product, whitened, b, t, m)
                quadratic_form += real(conj(get_phasors(coefficients, b, t, m)) * product)
            scale = 1.0 / sqrt(quadratic_form)
            for m in range(sensor_count):
                put(scale_by(get_phasors(whitened, b, t, m), scale), whitened, b, t, m)


@kernel
def _compute_steered_coherence(
    whitened: Complexes,
    noise_inverse: Floats,
    frequencies_hz: Floats,
    arrivals_s: Doubles,
    steering_vectors: Complexes,
    mvdr_filters: Complexes,
    mvdr_norms: Floats,
    beam_outputs: Complexes,
    coherences: Floats,
    opposite_coherences: Floats,
) -> None:
    """Write the steering vectors and each bin's beam output and coherence for `arrivals_s`.

    The steering vector is a = exp(-2πi f τ) for arrival times τ. `mvdr_filters` is B⁻¹a,
    `mvdr_norms` is 1 / aᴴB⁻¹a, `beam_outputs` is aᴴB⁻¹x / √(xᴴB⁻¹x), and `opposite_coherences` is
    the coherence with conj(a).
    """
    block_count, frame_count, sensor_count, _ = whitened.shape
    for b in range(block_count):
        for m in range(sensor_count):
            put(unit_phasor(get(frequencies_hz, b) * -arrivals_s[m]), steering_vectors, b, m)
        quadratic_form = splat(0)
        for m in range(sensor_count):
            product = make_phasors(0, 0)
            for n in range(sensor_count):
                product += scale_by(
                    get_phasors(steering_vectors, b, n), get(noise_inverse, b, m, n)
                )
            put(product, mvdr_filters, b, m)
            quadratic_form += real(conj(get_phasors(steering_vectors, b, m)) * product)
        norm = 1.0 / quadratic_form
        put(norm, mvdr_norms, b)
        for t in range(frame_count):
            beam_output = opposite_output = make_phasors(0, 0)
            for m in range(sensor_count):
                steering, snapshot = (
                    get_phasors(steering_vectors, b, m),
                    get_phasors(whitened, b, t, m),
                )
                beam_output += conj(steering) * snapshot
                opposite_output += steering * snapshot
            put(abs_squared(opposite_output) * norm, opposite_coherences, b, t)
            put(beam_output, beam_outputs, b, t)
            put(abs_squared(beam_output) * norm, coherences, b, t)


@kernel
def _compute_diffuse_coherence(
    noise_inverse: Floats,
    mvdr_filters: Complexes,
    mvdr_norms: Floats,
    diffuseness: Floats,
    diffuse_coherences: Floats,
) -> None:
    """Write each frequency's expected coherence for background noise; shape (blocks, LANES).

    It exceeds 1 / sensors where the field is more diffuse than B models. The true coherence matrix
    is then B + r(B - I), with r the relative deficit of B's diffuseness.
    """
    block_count, sensor_count, _ = mvdr_filters.shape
    for b in range(block_count):
        deficit = max(get(diffuseness, b) / REFINEMENT.max_diffuseness - 1.0, 0.0)
        noise_gain = trace = splat(0)
        for m in range(sensor_count):
            noise_gain += abs_squared(get_phasors(mvdr_filters, b, m)) * get(mvdr_norms, b)
            trace += get(noise_inverse, b, m, m)
        put(
            (1.0 + deficit * (1.0 - noise_gain))
            / (sensor_count + deficit * (sensor_count - trace)),
            diffuse_coherences,
            b,
        )


@kernel
def _compute_line_surprisal(
    coefficients: Complexes,
    line_fractions: Floats,
    noise_inverse: Floats,
    mvdr_filters: Complexes,
    mvdr_norms: Floats,
    beam_outputs: Complexes,
) -> tuple[float, float]:
    """Return the line count and mean surprisal, summing each line's frames in phase."""
    block_count, frame_count, sensor_count, _ = coefficients.shape
    snapshot = np.empty((sensor_count, LANES), np.complex64)
    line_count, surprisal = splat(EPSILON), splat(0)
    for b in range(block_count):
        line_fraction, beam_output, quadratic_form = (
            get(line_fractions, b * LANES),
            make_phasors(0, 0),
            splat(EPSILON),
        )
        if reduce_sum(line_fraction) == 0:
            continue
        for m in range(sensor_count):
            coherent_sum = make_phasors(0, 0)
            for t in range(frame_count):
                coherent_sum += conj(get_phasors(beam_outputs, b, t)) * get_phasors(
                    coefficients, b, t, m
                )
            put(coherent_sum, snapshot, m)
            beam_output += conj(get_phasors(mvdr_filters, b, m)) * coherent_sum
        for m in range(sensor_count):
            for n in range(sensor_count):
                product = conj(get_phasors(snapshot, m)) * get_phasors(snapshot, n)
                quadratic_form += real(product) * get(noise_inverse, b, m, n)
        incoherence = max(
            1.0 - abs_squared(beam_output) * get(mvdr_norms, b) / quadratic_form, 1e-3
        )
        line_count, surprisal = (
            line_count + line_fraction,
            surprisal - line_fraction * log(incoherence) * (sensor_count - 1),
        )
    return float(reduce_sum(line_count)), float(reduce_sum(surprisal) / reduce_sum(line_count))


@kernel
def _take_newton_step(
    whitened: Complexes,
    noise_inverse: Floats,
    frequencies_hz: Floats,
    steering_vectors: Complexes,
    mvdr_filters: Complexes,
    mvdr_norms: Floats,
    beam_outputs: Complexes,
    coherences: Floats,
    weights: Floats,
    reliability: Floats,
    arrivals_s: Doubles,
    covariance_s2: Doubles,
    trend_s: Doubles,
) -> tuple[float, float, float]:
    """Take one Newton step that maximises the weighted sum of squared coherences.

    Squaring limits the influence of incoherent bins. Updates `arrivals_s` (sensors,) by at most one
    radian at the RMS frequency, and writes `trend_s` (sensors,) and `covariance_s2` (sensors,
    sensors): the inverse Hessian scaled by the scatter of the blocks' gradients. Returns the values
    of `SteeredBeamformer.refine_arrivals`.
    """
    block_count, frame_count, sensor_count, _ = whitened.shape
    weighted_outputs = np.empty((frame_count, LANES), np.complex64)
    gradient, gradient_moment = np.zeros(sensor_count), np.zeros(sensor_count)
    mean_khz = mean_square_khz2 = 0.0
    hessian = np.zeros((sensor_count, sensor_count, LANES), np.float32)
    gradient_scatter, noise_moment, curvature_sum, curvature_moment = (
        0.0,
        splat(0),
        splat(EPSILON),
        splat(EPSILON),
    )
    for b in range(block_count):
        khz, norm = get(frequencies_hz, b) * 1e-3, get(mvdr_norms, b)
        coherence_sum, curvature, noise_variance = splat(0), splat(0), splat(0)
        for t in range(frame_count):
            coherence = get(coherences, b, t)
            weight = (
                get(weights, b, t)
                * get(reliability, b)
                * coherence
                * (reduce_sum(coherence) / LANES + 0.3)
            )
            put(scale_by(conj(get_phasors(beam_outputs, b, t)), weight), weighted_outputs, t)
            noise_power = (1.0 - coherence) / (sensor_count - 1)
            coherence_sum += weight * coherence
            curvature += weight * (coherence - noise_power * 2.0)
            noise_variance += weight * weight * coherence * noise_power
        curvature = max(curvature, 0.1 * coherence_sum)
        curvature_sum += curvature
        curvature_moment += curvature * khz * khz
        noise_moment += noise_variance * khz * khz
        block_khz, block_weight = reduce_sum(khz) / LANES, reduce_sum(curvature * khz * khz)
        mean_khz, mean_square_khz2 = (
            mean_khz + block_weight * block_khz,
            mean_square_khz2 + block_weight * block_khz**2,
        )
        for m in range(sensor_count):
            steering, mvdr_filter = (
                get_phasors(steering_vectors, b, m),
                get_phasors(mvdr_filters, b, m),
            )
            residual = scale_by(mvdr_filter, 0.0 - coherence_sum)
            for t in range(frame_count):
                residual += get_phasors(weighted_outputs, t) * get_phasors(whitened, b, t, m)
            block_gradient = -reduce_sum(imag(conj(steering) * residual) * norm * khz)
            gradient[m] += block_gradient
            gradient_moment[m] += block_gradient * block_khz
            gradient_scatter += block_gradient * block_gradient
            for n in range(m + 1):
                projection = scale_by(mvdr_filter * conj(get_phasors(mvdr_filters, b, n)), norm)
                pair_phasor = conj(steering) * get_phasors(steering_vectors, b, n)
                entry = real(
                    pair_phasor * (make_phasors(get(noise_inverse, b, m, n), 0) - projection)
                )
                put(get(hessian, m, n) + entry * norm * curvature * khz * khz, hessian, m, n)
    trace = 0.0
    for m in range(sensor_count):
        trace += reduce_sum(get(hessian, m, m))
    for m in range(sensor_count):
        for n in range(m + 1):
            # A common shift of all arrivals is the Hessian's null space; add it for full rank.
            covariance_s2[m, n] = covariance_s2[n, m] = (
                reduce_sum(get(hessian, m, n)) + trace / sensor_count
            )
    if not invert_in_place(covariance_s2):
        return 0.0, 0.0, 1.0
    rms_khz = (reduce_sum(curvature_moment) / reduce_sum(curvature_sum)) ** 0.5
    to_seconds = 1e-3 / (2 * np.pi)  # per radian at 1 kHz
    noise_floor = 0.5 * reduce_sum(noise_moment) / reduce_sum(curvature_moment) + 1e-30
    noise_level = max(gradient_scatter / trace, noise_floor)
    mean_khz /= reduce_sum(curvature_moment)
    std_khz = (
        max(mean_square_khz2 / reduce_sum(curvature_moment) - mean_khz**2, (0.2 * rms_khz) ** 2)
        ** 0.5
    )
    decrement = 0.0
    for m in range(sensor_count):
        step = trend_s[m] = 0.0
        for n in range(sensor_count):
            step += covariance_s2[m, n] * gradient[n]
            trend_gradient = (gradient_moment[n] - mean_khz * gradient[n]) / std_khz
            trend_s[m] += covariance_s2[m, n] * trend_gradient * to_seconds
            covariance_s2[m, n] *= noise_level * (REFINEMENT.std_inflation * to_seconds) ** 2
        decrement += step * gradient[m]
        arrivals_s[m] += max(-1 / rms_khz, min(1 / rms_khz, step)) * to_seconds
    return (
        1e3 * rms_khz,
        (abs(decrement) / noise_floor / (sensor_count - 1)) ** 0.5,
        noise_level / noise_floor,
    )
