"""Small Hermitian matrices for LANES frequency bins at once.

An n × n matrix is n² rows of a (rows, LANES) array, from the row `start`. For i ≥ j, the real part
of element (i, j) is row i·n + j; for i > j, its imaginary part is row j·n + i. A complex vector is
2n rows: the real and imaginary part of each element.
"""

from rtacoustic.dsp.jit import Floats, kernel
from rtacoustic.dsp.lanes import Vector, load, splat, sqrt, store

MIN_POWER = 1e-24  # added to divisors, for digital silence
_MIN_PIVOT = 1e-7  # of a matrix with unit trace; only rounding error can reach it


@kernel
def store_outer_product(vector: Floats, start: int, size: int, matrix: Floats) -> Vector:
    """Set `matrix` to x xᴴ for the x at row `start` of `vector`, and return its trace."""
    trace = splat(0.0)
    for i in range(size):
        real, imag = load(vector, start + 2 * i), load(vector, start + 2 * i + 1)
        for j in range(i):
            other_real, other_imag = load(vector, start + 2 * j), load(vector, start + 2 * j + 1)
            store(matrix, i * size + j, real * other_real + imag * other_imag)
            store(matrix, j * size + i, imag * other_real - real * other_imag)
        store(matrix, i * size + i, real * real + imag * imag)
        trace += real * real + imag * imag
    return trace


@kernel
def compute_trace(matrix: Floats, size: int) -> Vector:
    trace = splat(0.0)
    for i in range(size):
        trace += load(matrix, i * size + i)
    return trace


@kernel
def factorize_cholesky(matrix: Floats, size: int) -> None:
    """Replace `matrix` by L, where L Lᴴ = `matrix`, with the reciprocals of L's diagonal."""
    for i in range(size):
        pivot = load(matrix, i * size + i)
        for j in range(i):
            real, imag = load(matrix, i * size + j), load(matrix, j * size + i)
            for k in range(j):
                i_real, i_imag = load(matrix, i * size + k), load(matrix, k * size + i)
                j_real, j_imag = load(matrix, j * size + k), load(matrix, k * size + j)
                real -= i_real * j_real + i_imag * j_imag
                imag -= i_imag * j_real - i_real * j_imag
            real *= load(matrix, j * size + j)
            imag *= load(matrix, j * size + j)
            store(matrix, i * size + j, real)
            store(matrix, j * size + i, imag)
            pivot -= real * real + imag * imag
        store(matrix, i * size + i, 1.0 / sqrt(max(pivot, _MIN_PIVOT)))


@kernel
def solve_lower(factor: Floats, size: int, vector: Floats, start: int, solution: Floats) -> Vector:
    """Set `solution` to L⁻¹ x for the x at row `start` of `vector`; return its squared norm."""
    squared_norm = splat(0.0)
    for i in range(size):
        real, imag = load(vector, start + 2 * i), load(vector, start + 2 * i + 1)
        for j in range(i):
            l_real = load(factor, i * size + j)
            l_imag = load(factor, j * size + i)
            real -= l_real * load(solution, 2 * j) - l_imag * load(solution, 2 * j + 1)
            imag -= l_real * load(solution, 2 * j + 1) + l_imag * load(solution, 2 * j)
        real *= load(factor, i * size + i)
        imag *= load(factor, i * size + i)
        store(solution, 2 * i, real)
        store(solution, 2 * i + 1, imag)
        squared_norm += real * real + imag * imag
    return squared_norm


@kernel
def solve_upper(factor: Floats, size: int, vector: Floats) -> None:
    """Replace `vector` x by L⁻ᴴ x."""
    for i in range(size - 1, -1, -1):
        real, imag = load(vector, 2 * i), load(vector, 2 * i + 1)
        for j in range(i + 1, size):
            l_real, l_imag = load(factor, j * size + i), load(factor, i * size + j)
            real -= l_real * load(vector, 2 * j) + l_imag * load(vector, 2 * j + 1)
            imag -= l_real * load(vector, 2 * j + 1) - l_imag * load(vector, 2 * j)
        store(vector, 2 * i, real * load(factor, i * size + i))
        store(vector, 2 * i + 1, imag * load(factor, i * size + i))


@kernel
def multiply_row(
    matrix: Floats, start: int, size: int, i: int, vector: Floats
) -> tuple[Vector, Vector]:
    """Return the real and imaginary part of element `i` of `matrix` times `vector`."""
    diagonal = load(matrix, start + i * size + i)
    real, imag = diagonal * load(vector, 2 * i), diagonal * load(vector, 2 * i + 1)
    for j in range(size):
        if j != i:
            m_real = load(matrix, start + max(i, j) * size + min(i, j))
            m_imag = load(matrix, start + min(i, j) * size + max(i, j)) * (1.0 if j < i else -1.0)
            real += m_real * load(vector, 2 * j) - m_imag * load(vector, 2 * j + 1)
            imag += m_real * load(vector, 2 * j + 1) + m_imag * load(vector, 2 * j)
    return real, imag


@kernel
def multiply_elementwise(matrix: Floats, start: int, size: int, factors: Floats) -> None:
    """Multiply the off-diagonal elements of `matrix` by those of the Hermitian `factors`."""
    for i in range(size):
        for j in range(i):
            real, imag = load(matrix, start + i * size + j), load(matrix, start + j * size + i)
            f_real, f_imag = load(factors, i * size + j), load(factors, j * size + i)
            store(matrix, start + i * size + j, real * f_real - imag * f_imag)
            store(matrix, start + j * size + i, real * f_imag + imag * f_real)


@kernel
def normalize_trace(matrix: Floats, size: int, diagonal_loading: float) -> Vector:
    """Scale `matrix` to unit trace, add `diagonal_loading`, and return the scale."""
    scale = 1.0 / (compute_trace(matrix, size) + MIN_POWER)
    for row in range(size * size):
        store(matrix, row, load(matrix, row) * scale)
    for i in range(size):
        store(matrix, i * size + i, load(matrix, i * size + i) + diagonal_loading)
    return scale
