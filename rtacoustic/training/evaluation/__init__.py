"""Scoring of trained models on held-out recordings."""
