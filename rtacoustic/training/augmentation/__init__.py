"""Data augmentation and synthetic outliers."""
