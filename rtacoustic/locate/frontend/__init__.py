"""The localisation front end: STFT, onset weights, whitening and hum detection."""
