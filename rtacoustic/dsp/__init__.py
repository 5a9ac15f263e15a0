"""Signal-processing primitives: Numba kernels and their Python wrappers."""
