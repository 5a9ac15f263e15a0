"""The HTTP server for the page, its message stream and the metrics."""

import asyncio
import errno
import os
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from rtacoustic.errors import InputError
from rtacoustic.transport.access import assign_server_keys, check_endpoint
from rtacoustic.transport.subscriber import subscribe
from rtacoustic.web.feed import IDLE_TOPICS, MessageFeed
from rtacoustic.web.guard import AccessMiddleware, check_access
from rtacoustic.web.metrics import render_metrics
from rtacoustic.web.review.routes import HANDLED_ERRORS, ReviewApi, handle_error
from rtacoustic.web.review.stores import StoreCatalog

_BATCH_INTERVAL_S = 0.1
_HEARTBEAT_INTERVAL_S = 1.0
_MAX_CONNECTION_COUNT = 200


@contextmanager
def serve_live_view(
    endpoints: Sequence[str],
    port: int = 0,
    *,
    host: str = "127.0.0.1",
    token: str | None = None,
    server_keys: Sequence[Path] = (),
    client_key: Path | None = None,
    store_directory: Path | None = None,
) -> Iterator[str]:
    """Serve the live view of `endpoints` on background threads, and yield its URL.

    `port` 0 selects a free port. `server_keys` has one key for all daemons, or one per daemon.
    Without `store_directory`, the stores of the daemons on this machine are served.
    """
    check_access(host, token)
    keys = assign_server_keys(server_keys, endpoints)
    feed = MessageFeed([check_endpoint(endpoint) for endpoint in endpoints])
    with ExitStack() as stack:
        catalog = stack.enter_context(closing(StoreCatalog(feed.links, store_directory)))
        listener = stack.enter_context(_create_listener(host.strip("[]"), port))
        address, port = listener.getsockname()[:2]
        subscriptions = []
        for endpoint, key in zip(endpoints, keys, strict=True):
            subscription = subscribe(endpoint, IDLE_TOPICS, server_key=key, client_key=client_key)
            subscriptions.append(stack.enter_context(subscription))
        server = _create_server(AccessMiddleware(_create_app(feed, catalog), token, port))
        executor = stack.enter_context(ThreadPoolExecutor(len(endpoints) + 2, "web"))
        stopped = threading.Event()
        futures = [
            executor.submit(server.run, [listener]),
            executor.submit(catalog.preload_indexes, stopped),
        ]
        futures += [
            executor.submit(feed.receive_messages, *indexed_subscription)
            for indexed_subscription in enumerate(subscriptions)
        ]
        try:
            yield f"http://{_format_url_host(address)}:{port}/"
        finally:
            feed.is_closed = server.should_exit = True
            stopped.set()
        for future in futures:
            future.result()


def _create_app(feed: MessageFeed, catalog: StoreCatalog) -> Starlette:
    server_id = os.urandom(4).hex()  # invalidates cursors from an earlier server instance

    async def handle_stream(request: Request) -> Response:
        cursor_server_id, _, cursor = request.query_params.get("after", "").partition("-")
        is_valid_cursor = (
            cursor_server_id == server_id
            and cursor.isascii()
            and cursor.isdigit()
            and len(cursor) < 19
        )
        batches = _iter_batches(feed, server_id, int(cursor) if is_valid_cursor else None)
        headers = {"x-accel-buffering": "no"}  # disables buffering in an nginx proxy
        return StreamingResponse(batches, media_type="text/event-stream", headers=headers)

    async def handle_metrics(_: Request) -> Response:
        return Response(render_metrics(feed.links), media_type=CONTENT_TYPE_LATEST)

    static_files = StaticFiles(directory=Path(__file__).with_name("static"), html=True)
    return Starlette(
        routes=[
            Route("/stream", handle_stream),
            Route("/metrics", handle_metrics),
            *ReviewApi(catalog).get_routes(),
            # Without a daemon there is no live view.
            *([] if feed.links else [Route("/", lambda _: RedirectResponse("review.html"))]),
            Mount("", static_files),
        ],
        exception_handlers=dict.fromkeys(HANDLED_ERRORS, handle_error),
    )


async def _iter_batches(
    feed: MessageFeed, server_id: str, cursor: int | None
) -> AsyncIterator[bytes]:
    """Yield server-sent events, with backpressure: a batch is built once the last was consumed."""
    next_heartbeat_s = 0.0
    while not feed.is_closed:
        if feed.has_unread(cursor) or time.monotonic() >= next_heartbeat_s:
            cursor, batch = feed.read_batch(cursor)
            next_heartbeat_s = time.monotonic() + _HEARTBEAT_INTERVAL_S
            yield b"id: %s-%d\ndata: %s\n\n" % (server_id.encode(), cursor, batch)
        await asyncio.sleep(_BATCH_INTERVAL_S)


def _create_server(app: AccessMiddleware) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # a URL may contain the token
        server_header=False,
        limit_concurrency=_MAX_CONNECTION_COUNT,
        timeout_graceful_shutdown=1,
    )
    return uvicorn.Server(config)


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"port {port} is already in use; choose another with --port") from None
        raise InputError(
            f"cannot serve on {host}, port {port}: {error.strerror}; give an address of this "
            "machine and a port above 1023"
        ) from None


def _format_url_host(address: str) -> str:
    """Return the URL host for the bound `address`."""
    if address in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{address}]" if ":" in address else address
