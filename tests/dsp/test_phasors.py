import numba
import numpy as np

from rtacoustic.dsp.lanes import LANES
from rtacoustic.dsp.phasors import (
    abs_squared,
    conj,
    get,
    get_phasors,
    put,
    reduce_sum,
    scale_by,
    unit_phasor,
)


@numba.njit
def apply_phasor_operations(phase_cycles, values, results):
    a, b = get_phasors(values, 0), get_phasors(values, 1, 3)
    put(unit_phasor(get(phase_cycles)), results, 0)
    put(conj(a) * b - scale_by(a + b, get(phase_cycles)), results, 1)
    return reduce_sum(abs_squared(a))


def test_phasor_operations_match_numpy():
    rng = np.random.default_rng(0)
    phase_cycles = rng.uniform(-30, 30, LANES).astype(np.float32)
    values = rng.standard_normal((2, 4 * LANES), np.float32).view(np.complex64)
    results = np.zeros((2, LANES), np.complex64)
    energy = apply_phasor_operations(phase_cycles, values, results)
    a, b = values[0, :LANES], values[1, 3 : 3 + LANES]
    np.testing.assert_allclose(
        results[0], np.exp(2j * np.pi * phase_cycles.astype(float)), atol=2e-6
    )
    np.testing.assert_allclose(results[1], a.conj() * b - (a + b) * phase_cycles, rtol=1e-5)
    np.testing.assert_allclose(energy, np.sum(np.abs(a) ** 2), rtol=1e-6)
