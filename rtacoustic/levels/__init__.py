"""Sound levels: calibration, weightings, bands and long-term spectra."""
