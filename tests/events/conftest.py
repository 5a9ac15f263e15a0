import numpy as np
import pytest

from rtacoustic import Config, Pipeline


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def find_events():
    """A function that returns the `end` messages of 16 kHz samples, by onset."""

    def run_pipeline(samples, config=None):
        samples = samples.reshape(len(samples), -1)
        pipeline = Pipeline(config or Config(), 16000, samples.shape[1], topics=["event"])
        events = pipeline.process(samples) + pipeline.flush()
        return sorted((e for e in events if e.phase == "end"), key=lambda event: event.start_s)

    return run_pipeline
