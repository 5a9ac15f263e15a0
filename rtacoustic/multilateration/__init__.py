"""Onset multilateration: one position for each sound, on sensors too far apart to share frames."""
