"""Synthetic sounds, their propagation to an array, and scenes with ground truth."""
