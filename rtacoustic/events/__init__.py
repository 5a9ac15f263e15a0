"""Sound event detection: segmentation by level, then a direction, levels and a label for each."""
