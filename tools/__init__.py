"""Benchmarks, accuracy measurements and paper reproductions. Run each with `python -m`."""
