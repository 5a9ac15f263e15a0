"""Single-sensor passive sonar: spectrogram, LOFAR, DEMON and range estimation."""
