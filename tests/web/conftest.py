import re
import threading
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from rtacoustic.config import Config
from rtacoustic.config.station import Publish, Store
from rtacoustic.messages.scene import Event
from rtacoustic.messages.status import Status
from rtacoustic.store.clip_layout import ClipLayout
from rtacoustic.store.event_store import EventStore
from rtacoustic.transport.publisher import Publisher
from rtacoustic.web.server import serve_live_view

expect.set_options(timeout=120_000)  # only bounds a failing test


@pytest.fixture(scope="module")
def browser(require_program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"))


@pytest.fixture
def page(browser):
    """A page that fails its test on a console error or an external request."""
    page, errors = browser.new_page(viewport={"width": 1280, "height": 760}), []
    page.set_default_timeout(120_000)
    page.on("console", lambda entry: entry.type == "error" and errors.append(entry.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on(
        "request",
        lambda request: (
            urlsplit(request.url.removeprefix("blob:")).hostname == "127.0.0.1"
            or errors.append(request.url)
        ),
    )
    yield page
    page.close()
    # Network errors are expected once the server has stopped, and status 400 for invalid input.
    assert [error for error in errors if not re.search("net::ERR_|status of 400", error)] == []


class FakeDaemon:
    """A real publisher that sends the messages a test specifies, and a status every 0.1 s."""

    def __init__(self, wait_until, name, endpoint="tcp://127.0.0.1:*", **status):
        self._wait_until = wait_until
        self.name, self.stream = name, str(time.monotonic())
        self.status = {"state": "running", "load": 0.02, "lost_s": 0.0, "channels": ["ok"]}
        self.status |= {"clock_synced": True, "sample_rate": 16000} | status
        self._publisher = Publisher(Publish(endpoint=endpoint))
        self.endpoint = self._publisher.endpoint
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._send_heartbeats)
        self._thread.start()

    def get_requested_topics(self):
        with self._lock:
            return self._publisher.get_requested_topics()

    def send_message(self, message_type, **fields):
        message = message_type(**{"start_s": 0.0, "end_s": 1.0} | fields)
        message.node, message.stream = self.name, self.stream
        message.time = message.time or datetime.now(UTC)
        self._wait_until(
            lambda: message.topic in self.get_requested_topics() or self._closed.is_set()
        )
        with self._lock:
            self._publisher.send_message(message)

    def close(self):
        self._closed.set()
        self._thread.join()
        self._publisher.close()

    def _send_heartbeats(self):
        while not self._closed.wait(0.1):
            self.send_message(Status, **self.status)


@pytest.fixture
def start_node(request, wait_until):
    def start_daemon(*arguments, **status):
        daemon = FakeDaemon(wait_until, *arguments, **status)
        request.addfinalizer(daemon.close)
        return daemon

    return start_daemon


@pytest.fixture
def start_server():
    """start_server(*endpoints) returns the URL of a server that runs until the test ends."""
    with ExitStack() as stack:
        yield lambda *endpoints, **options: stack.enter_context(
            serve_live_view(endpoints, **options)
        )


@pytest.fixture
def create_store(tmp_path):
    """create_store(samples, rate_hz, *fields) stores one 1 s event for each dict of `fields`."""

    def store_events(samples, rate_hz, *event_fields, config=None):
        with closing(EventStore(Store(tmp_path / "store"))) as store:
            store.layout = ClipLayout.from_config(config or Config())
            store.append_audio(np.float32(samples), 0, rate_hz)
            for event_id, fields in enumerate(event_fields, 1):
                defaults = {"id": event_id, "start_s": 1.0, "end_s": 2.0, "peak_db": -20.0}
                defaults |= {"label": "horn", "confidence": 0.9, "node": "lab", "stream": "s"}
                defaults |= {"time": datetime(2026, 5, 31, 12, tzinfo=UTC)}
                for phase in ("start", "end"):
                    store.send_message(Event(**defaults | fields, phase=phase))
        return tmp_path / "store"

    return store_events
