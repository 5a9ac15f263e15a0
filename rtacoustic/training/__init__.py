"""Data sets, splits, augmentation, selection, evaluation and reports."""
