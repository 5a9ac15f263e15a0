"""A SIMD real FFT of LANES frames at once, for power-of-two frame sizes.

A library FFT alone exceeds the time budget for a whole MFCC. With one frame per lane this is the
textbook Cooley-Tukey algorithm, with no shuffles and no processor-specific code: the n real samples
are packed as n / 2 complex values, transformed in place, and split into the spectra of the even and
odd samples, which are then combined.
"""

import numpy as np

from rtacoustic.dsp.jit import Floats, kernel
from rtacoustic.dsp.lanes import load, store
from rtacoustic.dsp.phasors import Phasors, conj, imag, make_phasors, real, scale_by

MAX_FFT_SIZE = 8192  # bounds the tables, which are compiled into each caller
_FFT_SIZES = [1 << exponent for exponent in range(MAX_FFT_SIZE.bit_length())]

# Entry n + k of each table is for size n: exp(-2πi k / n), and the bit reversal of k.
_TWIDDLES = np.array(
    [0, *(np.exp(-2j * np.pi * k / n) for n in _FFT_SIZES for k in range(n))], np.complex64
)
_BIT_REVERSED = np.zeros(MAX_FFT_SIZE, np.uint16)
for _n in _FFT_SIZES[:-2]:
    _BIT_REVERSED[2 * _n : 4 * _n] = np.add.outer((0, 1), 2 * _BIT_REVERSED[_n : 2 * _n]).ravel()


@kernel
def is_lane_fft_size(n: int) -> bool:
    """Return True if `rfft_lanes` supports frames of `n` samples."""
    return 8 <= n <= MAX_FFT_SIZE and n & (n - 1) == 0


@kernel
def _load_complex(values: Floats, k: int) -> Phasors:
    return make_phasors(load(values, 2 * k), load(values, 2 * k + 1))


@kernel
def _store_complex(values: Floats, k: int, z: Phasors) -> None:
    store(values, 2 * k, real(z))
    store(values, 2 * k + 1, imag(z))


@kernel
def _get_twiddle(n: int, k: int) -> Phasors:
    twiddle = _TWIDDLES[np.uint64(n + k)]
    return make_phasors(twiddle.real, twiddle.imag)


@kernel
def _multiply_by_minus_i(z: Phasors) -> Phasors:
    return conj(make_phasors(imag(z), real(z)))


@kernel
def rfft_lanes(signal: Floats, spectrum: Floats) -> None:
    """Transform `signal` (n, LANES), which is overwritten, into `spectrum` (n + 2, LANES).

    Row 2k gets the real part of bin k, and row 2k + 1 its imaginary part.
    """
    half = group_size = signal.shape[0] // 2
    while group_size >= 4:  # decimation in frequency, two radix-2 stages per pass
        quarter = group_size // 4
        for group in range(half // group_size):
            for k in range(quarter):
                index = group * group_size + k
                a, b = _load_complex(signal, index), _load_complex(signal, index + quarter)
                c, d = (
                    _load_complex(signal, index + 2 * quarter),
                    _load_complex(signal, index + 3 * quarter),
                )
                rotated = _multiply_by_minus_i(b - d)
                _store_complex(signal, index, (a + c) + (b + d))
                _store_complex(
                    signal, index + quarter, ((a + c) - (b + d)) * _get_twiddle(group_size, 2 * k)
                )
                _store_complex(
                    signal, index + 2 * quarter, ((a - c) + rotated) * _get_twiddle(group_size, k)
                )
                _store_complex(
                    signal,
                    index + 3 * quarter,
                    ((a - c) - rotated) * _get_twiddle(group_size, 3 * k),
                )
        group_size = quarter
    for pair in range(half // 2 if group_size == 2 else 0):
        a, b = _load_complex(signal, 2 * pair), _load_complex(signal, 2 * pair + 1)
        _store_complex(signal, 2 * pair, a + b)
        _store_complex(signal, 2 * pair + 1, a - b)
    for k in range(half // 2 + 1):
        a = _load_complex(signal, np.int64(_BIT_REVERSED[np.uint64(half + k)]).item())
        b = conj(
            _load_complex(
                signal, np.int64(_BIT_REVERSED[np.uint64(half + (-k & (half - 1)))]).item()
            )
        )
        even, odd = (
            scale_by(a + b, 0.5),
            scale_by(_multiply_by_minus_i(a - b), 0.5) * _get_twiddle(2 * half, k),
        )
        _store_complex(spectrum, k, even + odd)
        _store_complex(spectrum, half - k, conj(even - odd))
