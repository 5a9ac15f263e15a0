"""Reproductions of four published methods."""
