"""Segmentation by level: a threshold over the noise floor, with hysteresis."""
