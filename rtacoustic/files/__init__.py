"""File I/O: audio, start times, label tables and atomic writes."""
