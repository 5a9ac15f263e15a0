"""Accuracy measurements on simulated and public recordings."""
