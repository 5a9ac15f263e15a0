"""The choice of the channel that a single-channel model hears."""

from collections.abc import Callable

import numpy as np
from scipy import fft

from rtacoustic.dsp.jit import Floats
from rtacoustic.features.model_input import compute_level_db

_AUDIBLE_RANGE_DB = 30.0  # a channel further below the loudest is dead or unconnected
_STATIONARY_RANGE_DB = 10.0  # the same among channels that all hold only stationary noise
_MIN_SAMPLE_COUNT, _MIN_FRAME_COUNT = 512, 8
_MAX_FRAME_LENGTH = 1024  # resolves the harmonics of a machine
_BAND_BIN_COUNT, _MAX_NYQUIST_FRACTION = 12, 0.93
_CLEAR_SALIENCE = 0.3  # nats; about twice that of one tonal, such as mains hum
_SALIENCE_TOLERANCE = 8.0  # over sqrt(n): several standard deviations of the estimate for noise

ChannelSelector = Callable[[Floats], int]  # from samples (channels, n) to a row index


def select_first_audible_channel(samples: Floats) -> int:
    """Return the index of the first row of `samples` (channels, n) that is not nearly silent."""
    levels_db = np.array([compute_level_db(channel) for channel in samples])
    return int(np.argmax(levels_db > levels_db.max() - _AUDIBLE_RANGE_DB))


def select_salient_channel(samples: Floats) -> int:
    """Return the index of the first row of `samples` (channels, n) that holds the sound.

    That is the first whose salience is clear or about half the greatest, whatever its level, so
    all the channels of a compact array qualify. Among stationary noises, the level decides.
    """
    if len(samples) == 1:
        return 0
    levels_db = np.array([compute_level_db(channel) for channel in samples])
    indices = np.flatnonzero(levels_db >= levels_db.max() - _AUDIBLE_RANGE_DB)
    if len(indices) == 1 or samples.shape[1] < _MIN_SAMPLE_COUNT:
        return int(indices[0])
    tolerance = _SALIENCE_TOLERANCE / samples.shape[1] ** 0.5
    first_salience = _compute_salience(samples[indices[:1]])
    if first_salience[0] > max(_CLEAR_SALIENCE, tolerance):
        return int(indices[0])
    saliences = np.append(first_salience, _compute_salience(samples[indices[1:]]))
    if saliences.max() > tolerance:
        is_candidate = saliences >= min((saliences.max() - tolerance) / 2, _CLEAR_SALIENCE)
        is_candidate &= saliences > min(tolerance, saliences.max() - tolerance)
    else:
        is_candidate = levels_db[indices] >= levels_db.max() - _STATIONARY_RANGE_DB
    return int(indices[is_candidate.argmax()])


def _compute_salience(samples: Floats) -> Floats:
    """Return each row's mean negative log spectral flatness, less that of Gaussian noise.

    Flatness is taken over all time-frequency bins of a narrow band, so stationary noise of any
    level and colour gives about 0, and both tones and transients give more.
    """
    frame_length = min(
        fft.prev_fast_len(samples.shape[1] // _MIN_FRAME_COUNT, real=True), _MAX_FRAME_LENGTH
    )
    frames = samples[:, : samples.shape[1] // frame_length * frame_length].reshape(
        len(samples), -1, frame_length
    )
    band_count = int(_MAX_NYQUIST_FRACTION * frame_length / 2 - 2) // _BAND_BIN_COUNT
    spectra = fft.rfft(frames * np.hanning(frame_length).astype(np.float32))
    powers = np.square(np.abs(spectra[..., 2 : 2 + band_count * _BAND_BIN_COUNT]))  # without DC
    powers += np.float32(1e-30)
    band_powers = powers.mean(axis=1).reshape(len(samples), -1, _BAND_BIN_COUNT).mean(axis=2)
    salience: Floats = np.log(band_powers).mean(axis=1) - np.log(powers).mean(axis=(1, 2))
    return salience - np.float32(np.euler_gamma)
