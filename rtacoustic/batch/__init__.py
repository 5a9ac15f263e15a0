"""Offline batch processing of audio files, for the `analyze` command."""
