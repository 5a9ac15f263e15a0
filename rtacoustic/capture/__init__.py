"""Timestamped audio capture from a real or simulated device, through a ring buffer."""
