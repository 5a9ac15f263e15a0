"""The steps of `train detector`: scales, spectrogram storage, training rows and thresholds."""
