"""The demo's event store, which starts with one earlier pass of the scene."""

import time
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from rtacoustic.config.station import Store
from rtacoustic.demo.playback import DemoScenario
from rtacoustic.files.audio import read_audio
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.store.clip_layout import ClipLayout
from rtacoustic.store.event_store import EventStore

_MAX_GB = 0.2  # the temporary directory may be in memory


def add_event_store(scenario: DemoScenario, directory: Path) -> DemoScenario:
    """Store the scene's events as if it had just played, and return `scenario` with that store."""
    settings = Store(directory, max_gb=_MAX_GB)
    config = replace(scenario.config, store=settings)
    samples, rate_hz = read_audio(scenario.recording_path)
    pipeline = Pipeline(config, rate_hz, samples.shape[1], topics=["event"])
    with closing(EventStore(settings)) as store:
        store.layout = ClipLayout.from_config(config)
        store.append_audio(samples, 0, rate_hz)
        messages = pipeline.process(samples, 0, time.time() - len(samples) / rate_hz)
        for message in messages + pipeline.flush():
            store.send_message(message)
    return scenario._replace(config=config)
