"""Real-time sound classification and localisation for microphone arrays and hydrophones."""

# Lazy, so that a subscriber never waits for Numba to load.
lazy from rtacoustic.config import Config, load_config
lazy from rtacoustic.dsp.features import mfcc, spectral_features
lazy from rtacoustic.dsp.gcc import time_delays
lazy from rtacoustic.errors import InputError
lazy from rtacoustic.pipeline.core import Pipeline
lazy from rtacoustic.transport.subscriber import subscribe

__all__ = [
    "Config",
    "InputError",
    "Pipeline",
    "load_config",
    "mfcc",
    "spectral_features",
    "subscribe",
    "time_delays",
]
