"""Labelled recordings as windows, feature rows and folds."""
