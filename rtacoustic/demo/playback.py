"""Replay of a demo scenario through the daemon, with an ordinary subscriber."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from rtacoustic.capture.replay import ReplaySource
from rtacoustic.config import Config
from rtacoustic.config.station import Publish
from rtacoustic.daemon.loop import Daemon
from rtacoustic.daemon.pipeline_builder import build_pipeline
from rtacoustic.files.audio import Recording
from rtacoustic.messages.base import Message
from rtacoustic.messages.status import Status
from rtacoustic.transport.subscriber import subscribe

logger = logging.getLogger(__name__)

_EPHEMERAL_ENDPOINT = "tcp://127.0.0.1:*"


class DemoScorer(Protocol):
    """Compares received messages with the ground truth."""

    topics: tuple[str, ...]
    header: str  # the scene description, then the column names

    def score_message(self, message: Message) -> str | None:
        """Score `message`; return its table row, or None if it has no row."""

    def format_summary(self) -> str:
        """Return a summary of the scores so far."""


class DemoScenario(NamedTuple):
    """A demo's configuration, recording and scorer."""

    config: Config
    recording_path: Path
    scorer: DemoScorer


@contextmanager
def play_scenario(
    scenario: DemoScenario, speed: float = 1.0, loop: bool = False
) -> Iterator[tuple[str, Iterator[Message]]]:
    """Run the daemon on an ephemeral port; yield its endpoint and an iterator of messages."""
    config = replace(scenario.config, publish=Publish(endpoint=_EPHEMERAL_ENDPOINT))
    logger.info("Starting the daemon")
    # JIT-compile here: Ctrl-C during compilation in the daemon thread would not exit cleanly.
    recording = Recording(scenario.recording_path)
    build_pipeline(config, recording.rate_hz, recording.channel_count, defer_background_tasks=True)
    with (
        Daemon(
            config, ReplaySource([scenario.recording_path], speed, loop), wait_for_subscriber=True
        ) as daemon,
        subscribe(daemon.endpoint, [*scenario.scorer.topics, "status"]) as subscription,
        ThreadPoolExecutor(1) as pool,
    ):
        daemon_future = pool.submit(daemon.run)

        def receive_messages() -> Iterator[Message]:
            while (message := subscription.poll(0.5)) or not daemon_future.done():
                if isinstance(message, Status):
                    if message.state == "stopping":
                        break
                elif message:
                    yield message
            daemon_future.result()

        try:
            yield daemon.endpoint, receive_messages()
        finally:
            daemon.stop()
