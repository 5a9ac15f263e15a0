"""The HTTP interface to the event stores. Clips are addressed by event number, never by path."""

import io
import threading
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from rtacoustic.errors import InputError
from rtacoustic.store.event_index import EventQuery
from rtacoustic.store.event_table import StoredEvent
from rtacoustic.store.reviews import EventNumber, Review
from rtacoustic.web.review.stores import StoreCatalog
lazy from rtacoustic.files.audio import read_audio
lazy from rtacoustic.store.export import write_events
lazy from rtacoustic.web.review import rendering
lazy from rtacoustic.web.review.separation import separate_event

_MAX_BATCH_SIZE = 1000  # events in one page, one review request or one chunk of a CSV
_MAX_BODY_BYTES = 2**20


class _PageQuery(EventQuery, frozen=True):
    before: EventNumber | None = None  # the last event of the previous page
    limit: Annotated[int, Meta(ge=1, le=_MAX_BATCH_SIZE)] = 50


class _SummaryQuery(EventQuery, frozen=True):
    utc_offset_s: Annotated[int, Meta(ge=-86400, le=86400)] = 0  # aligns the hours


class _ClipQuery(Struct, forbid_unknown_fields=True):
    source: Literal["mixture", "separated"] = "mixture"
    speed: Annotated[float, Meta(ge=1 / 64, le=64)] | None = None  # default: audible


class ReviewApi:
    """Starlette runs the synchronous handlers on worker threads."""

    def __init__(self, catalog: StoreCatalog) -> None:
        self._catalog = catalog
        self._render_lock = threading.Lock()  # one clip, of up to 128 MiB, is in memory at a time

    def get_routes(self) -> list[Route]:
        prefix = "/api/stores/{store_id:int}"
        return [
            Route("/api/stores", self._list_stores),
            Route(f"{prefix}/events", self._list_events),
            Route(f"{prefix}/events.csv", self._export_events),
            Route(f"{prefix}/summary", self._summarize_events),
            Route(f"{prefix}/reviews", self._save_reviews, methods=["POST"]),
            Route(f"{prefix}/events/{{number:int}}", self._get_event),
            Route(f"{prefix}/events/{{number:int}}/spectrogram", self._get_spectrogram),
            Route(f"{prefix}/events/{{number:int}}/audio", self._get_audio),
        ]

    def _list_stores(self, _: Request) -> Response:
        directories, links = self._catalog.get_directories(), self._catalog.links
        statuses = {index: link.status for index, link in enumerate(links)}
        stores = [
            {"id": store_id, "name": status.node if (status := statuses.get(store_id)) else ""}
            for store_id in directories
        ]
        return _make_json_response({"stores": stores, "has_live_view": bool(links)})

    def _list_events(self, request: Request) -> Response:
        query = _parse_query(request, _PageQuery)
        with self._catalog.open_store(request.path_params["store_id"]) as (table, index):
            index.refresh_columns()
            matches = index.find_matches(query)
            earlier = index.select_earlier(matches, query.before) if query.before else matches
            numbers = index.get_numbers(earlier[: -query.limit - 1 : -1]).tolist()
            events = list(map(_hide_clip_path, table.select_by_number(numbers)))
        offset = len(matches) - len(earlier)
        return _make_json_response({"count": len(matches), "offset": offset, "events": events})

    def _summarize_events(self, request: Request) -> Response:
        query = _parse_query(request, _SummaryQuery)
        with self._catalog.open_store(request.path_params["store_id"]) as (_, index):
            index.refresh_columns()
            summary = index.summarize_matches(index.find_matches(query), query.utc_offset_s)
            summary |= {"labels": index.list_texts("label"), "nodes": index.list_texts("node")}
        return _make_json_response(summary)

    def _export_events(self, request: Request) -> Response:
        query, store_id = _parse_query(request, EventQuery), request.path_params["store_id"]
        with self._catalog.open_store(store_id) as (_, index):
            index.refresh_columns()
            numbers = index.get_numbers(index.find_matches(query))

        def encode_rows(events: list[StoredEvent]) -> str:
            write_events(events, "csv", stream := io.StringIO())
            return stream.getvalue()

        def iter_chunks() -> Iterator[str]:
            yield (header := encode_rows([]))
            for batch in batched(map(int, numbers), _MAX_BATCH_SIZE, strict=False):
                with self._catalog.open_store(store_id) as (table, _):
                    events = table.select_by_number(batch)
                yield encode_rows(list(map(_hide_clip_path, events))).removeprefix(header)

        headers = {"content-disposition": 'attachment; filename="events.csv"'}
        return StreamingResponse(iter_chunks(), media_type="text/csv", headers=headers)

    async def _save_reviews(self, request: Request) -> Response:
        # A form on another site cannot send this type without a CORS preflight, which fails.
        if request.headers.get("content-type", "").partition(";")[0] != "application/json":
            raise HTTPException(415, "the Content-Type must be application/json")
        body = bytearray()
        async for chunk in request.stream():
            if len(body := body + chunk) > _MAX_BODY_BYTES:
                raise HTTPException(413, f"the body exceeds {_MAX_BODY_BYTES} bytes")
        reviews = msgspec.json.decode(
            body, type=Annotated[list[Review], Meta(max_length=_MAX_BATCH_SIZE)]
        )

        def write_reviews() -> Response:
            with self._catalog.open_store(request.path_params["store_id"]) as (table, _):
                previous_reviews = table.save_reviews(reviews)
                events = table.select_by_number([review.number for review in reviews])
            return _make_json_response(
                {"previous": previous_reviews, "events": list(map(_hide_clip_path, events))}
            )

        return await run_in_threadpool(write_reviews)

    def _get_event(self, request: Request) -> Response:
        return _make_json_response(_hide_clip_path(self._read_event(request)))

    def _get_spectrogram(self, request: Request) -> Response:
        with self._render_lock:
            signal = self._read_signal(request, _parse_query(request, _ClipQuery))
            spectrogram = rendering.compute_spectrogram(signal)
            return _make_json_response(
                spectrogram
                | {
                    "speed": rendering.choose_playback_speed(signal),
                    "sources": self._list_sources(request, signal.event),
                }
            )

    def _get_audio(self, request: Request) -> Response:
        query = _parse_query(request, _ClipQuery)
        with self._render_lock:
            signal = self._read_signal(request, query)
            speed = query.speed or rendering.choose_playback_speed(signal)
            return Response(rendering.encode_playback(signal, speed), media_type="audio/wav")

    def _read_event(self, request: Request) -> StoredEvent:
        number = request.path_params["number"]
        with self._catalog.open_store(request.path_params["store_id"]) as (table, _):
            if number >= 2**63 or not (events := table.select_by_number([number])):
                raise HTTPException(404, f"there is no event {number}")
        return events[0]

    def _list_sources(self, request: Request, event: StoredEvent) -> list[str]:
        with self._catalog.open_store(request.path_params["store_id"]) as (table, _):
            has_array = table.read_clip_layout(event["number"]).positions_m is not None
        is_separable = has_array and event["azimuth_deg"] is not None
        return ["mixture", "separated"] if is_separable else ["mixture"]

    def _read_signal(self, request: Request, query: _ClipQuery) -> rendering.ClipSignal:
        event = self._read_event(request)
        if not event["clip"]:
            raise HTTPException(404, f"event {event['number']} has no clip")
        if query.source not in self._list_sources(request, event):
            raise HTTPException(404, f"event {event['number']} has no direction or no geometry")
        samples, rate_hz = read_audio(event["clip"])
        samples = np.nan_to_num(samples, copy=False, posinf=0, neginf=0)
        if query.source == "separated":
            with self._catalog.open_store(request.path_params["store_id"]) as (table, _):
                layout = table.read_clip_layout(event["number"])
                concurrent_events = table.select_concurrent(event)
            signal = separate_event(samples, rate_hz, layout, event, concurrent_events)
        else:
            # Format 1 has no channel, and the first may be dead.
            channel = event["clip_channel"] or 1 + int(samples.std(axis=0).argmax())
            signal = samples[:, min(channel, samples.shape[1]) - 1]
        return rendering.ClipSignal(signal - signal.mean(), rate_hz, event)


async def handle_error(_: Request, error: Exception) -> Response:
    """Answer one of `HANDLED_ERRORS` with its message as plain text."""
    return PlainTextResponse(str(error), 503 if isinstance(error, OSError) else 400)


HANDLED_ERRORS = (InputError, OSError, UnicodeDecodeError, msgspec.DecodeError)


def _parse_query[T](request: Request, query_type: type[T]) -> T:
    values = {name: text for name, text in request.query_params.items() if name != "token"}
    return msgspec.convert(values, query_type, strict=False)


def _hide_clip_path(event: StoredEvent) -> StoredEvent:
    """Return `event` with its clip's path relative to the store."""
    return event | {"clip": event["clip"] and "/".join(Path(event["clip"]).parts[-3:])}


def _make_json_response(value: Any) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
