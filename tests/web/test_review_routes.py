"""The store routes over HTTP, and what reviews do to the quota and to training."""

import base64
import csv
import io
import json
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest
import soundfile

from rtacoustic.config import Config
from rtacoustic.config.station import Input, Store
from rtacoustic.files.audio import write_audio
from rtacoustic.files.labels import read_merged_clips
from rtacoustic.messages.scene import Event
from rtacoustic.messages.status import StoreStatus
from rtacoustic.store.event_store import EventStore
from rtacoustic.store.event_table import EventFilter, EventTable
from rtacoustic.store.reviews import Review

START_TIME = datetime(2026, 5, 31, 12, tzinfo=UTC)
NOISE = np.random.default_rng(0).normal(0, 0.01, (40_000, 1)).astype(np.float32)
JSON_TYPE = {"Content-Type": "application/json"}
SPECIAL_LABEL = "=1+1'; DROP TABLE events; <b>ø"


def send_request(url, path, body=None, headers=JSON_TYPE):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=120)
    connection.request(
        "GET" if body is None else "POST",
        f"/api/stores/0/{path}",
        body if body is None or isinstance(body, bytes) else json.dumps(body),
        {"Connection": "close"} | headers,
    )
    return connection.getresponse()


def fetch_json(url, path, body=None, **query):
    response = send_request(url, f"{path}?{urlencode(query)}", body)
    assert response.status == 200, response.read()
    return json.load(response)


def fetch_numbers(url, **query):
    return [event["number"] for event in fetch_json(url, "events", **query)["events"]]


def read_rows(directory):
    with closing(EventTable(directory)) as table:
        return table.select_events(EventFilter())


def save_reviews(directory, *reviews):
    with closing(EventTable(directory)) as table:
        table.save_reviews(reviews)


@pytest.fixture
def store(create_store):
    return create_store(
        NOISE,
        4000,
        {"azimuth_deg": 350.0, "confidence": 0.7},
        {"azimuth_deg": 5.0, "label": "Dog", "time": START_TIME + timedelta(hours=2)},
        {"azimuth_deg": 90.0, "node": "shed", "time": START_TIME + timedelta(minutes=40)},
        {"label": None, "confidence": None, "time": None},
    )


def test_filters_pages_and_counts(start_server, store):
    url, start_s = start_server(store_directory=store), START_TIME.timestamp()
    for query, expected_numbers in [
        ({}, [2, 3, 1, 4]),
        ({"limit": 2, "before": 2}, [3, 1]),
        ({"label": "dog"}, [2]),
        ({"label": SPECIAL_LABEL}, []),
        ({"node": "shed"}, [3]),
        ({"since_s": start_s + 2400}, [2, 3]),
        ({"until_s": start_s + 2400}, [1]),
        ({"min_confidence": 0.7, "max_confidence": 0.8}, [1]),
        ({"from_deg": 340, "to_deg": 10}, [2, 1]),
        ({"from_deg": 5, "to_deg": 90}, [2]),
        ({"review": "confirmed"}, []),
    ]:
        assert fetch_numbers(url, **query) == expected_numbers, query
    summary = fetch_json(url, "summary", utc_offset_s=19800)  # India: hours start at :30 UTC
    assert summary["hour_starts_s"] == [start_s - 1800, start_s + 1800, start_s + 5400]
    assert np.flatnonzero(summary["sector_counts"]).tolist() == [0, 6, 23]
    assert (summary["labels"], summary["nodes"]) == (["Dog", "horn"], ["lab", "shed"])


def test_reviews_keep_model_label_and_can_be_undone(start_server, store):
    url = start_server(store_directory=store)
    assert fetch_numbers(url, review="unreviewed", label="horn") == [3, 1]
    reviews = [{"number": 1, "review": "relabelled", "label": SPECIAL_LABEL}]
    reviews += [{"number": 2, "review": "confirmed"}, {"number": 3, "review": "rejected"}]
    previous_reviews = fetch_json(url, "reviews", reviews)["previous"]
    assert [(row["label"], row["review_label"]) for row in read_rows(store)[:3]] == [
        *(("horn", SPECIAL_LABEL), ("Dog", "Dog"), ("horn", None))
    ]
    assert fetch_numbers(url, label=SPECIAL_LABEL) == [1]
    (row,) = csv.DictReader(io.TextIOWrapper(send_request(url, "events.csv?review=relabelled")))
    assert row["review_label"] == f"'{SPECIAL_LABEL}" and row["clip"].startswith("clips/")
    fetch_json(url, "reviews", previous_reviews)
    assert fetch_numbers(url, review="unreviewed") == [2, 3, 1, 4]


def test_index_follows_writer_and_replaced_store(start_server, store):
    url = start_server(store_directory=store)
    assert fetch_numbers(url, label="cat") == []
    fetch_json(url, "reviews", [{"number": 3, "review": "confirmed"}])
    fields = {"start_s": 1, "end_s": 2, "phase": "end", "confidence": 1, "peak_db": 0}
    events = [Event(**fields, id=event_id, label="cat", stream="s") for event_id in (1, 3, 9)]
    with closing(EventTable(store, create=True)) as table:
        table.save_events(events)
    assert fetch_numbers(url, label="cat") == [5, 1]  # event 3 keeps the confirmed label
    (store / "events.db").unlink()
    with closing(EventTable(store, create=True)) as table:
        table.save_events(events[:1])
    assert fetch_numbers(url) == [1]


def test_invalid_requests_change_nothing(start_server, store):
    url, valid = start_server(store_directory=store), {"number": 1, "review": "rejected"}
    for path, body, expected_status in [
        *((f"events?{query}", None, 400) for query in ("limit=0", "since_s=nan", "lable=x")),
        *((f"events/{name}/audio", None, 404) for name in (99, 10**30, "..%2Fevents.db")),
        ("events/1/audio?speed=0", None, 400),
        ("events/1/audio?source=separated", None, 404),
        ("reviews", [valid, {"number": 99, "review": "rejected"}], 400),
        *(
            ("reviews", [valid, {"number": 2, "review": "relabelled", "label": label}], 400)
            for label in (None, " ", "x" * 201, "a\0b", "Annotated", "\ud800")
        ),
        ("reviews", b"\xff{", 400),
        ("reviews", [valid] * 1001, 400),
    ]:
        assert send_request(url, path, body).status == expected_status, (path, body)
    assert not any(row["review"] for row in read_rows(store))


def test_guards_cover_store_routes(start_server, store):
    url, token = start_server(store_directory=store), "0123456789abcdef"
    token_url = start_server(store_directory=store, token=token)
    body = [{"number": 1, "review": "rejected"}]
    paths = (
        "events",
        "events.csv",
        "summary",
        "events/1",
        "events/1/audio",
        "events/1/spectrogram",
    )
    for path, content in [*((path, None) for path in paths), ("reviews", body)]:
        assert send_request(url, path, content, JSON_TYPE | {"Host": "site.invalid"}).status == 400
        assert send_request(token_url, path, content).status == 401
    for headers in (
        *({"Origin": origin} for origin in ("http://site.invalid", "http://127.0.0.1:9", "null")),
        *({"Sec-Fetch-Site": site} for site in ("cross-site", "same-site")),
    ):
        assert send_request(url, "reviews", body, JSON_TYPE | headers).status == 403
    assert send_request(url, "reviews", body, {"Content-Type": "text/plain"}).status == 415
    assert not any(row["review"] for row in read_rows(store))
    headers = JSON_TYPE | {"Origin": token_url.rstrip("/"), "Authorization": f"Bearer {token}"}
    assert send_request(token_url, "reviews", body, headers).status == 200


@pytest.mark.parametrize(
    ("rate_hz", "tone_hz", "has_band", "expected_hz"),
    [
        (16000, 1000, True, 1000),
        (192000, 64000, True, 4000),
        (192000, 64000, False, 4000),
        (1000, 20, True, 320),
    ],
)
def test_quiet_multichannel_clip_is_audible_and_drawn(
    start_server, create_store, rate_hz, tone_hz, has_band, expected_hz
):
    times_s = np.arange(3 * rate_hz) / rate_hz
    samples = np.zeros((len(times_s), 6))
    samples[:, 4] = 1e-5 * np.sin(2 * np.pi * tone_hz * times_s) * (abs(times_s - 1.5) < 0.5)
    band = {"low_hz": 0.9 * tone_hz, "high_hz": 1.1 * tone_hz} if has_band else {}
    config = Config(input=Input(channels=(3, 5)))
    url = start_server(
        store_directory=create_store(samples, rate_hz, band | {"channel": 2}, config=config)
    )
    audio, playback_hz = soundfile.read(io.BytesIO(send_request(url, "events/1/audio").read()))
    assert (audio.ndim, playback_hz) == (1, 48000) and 0.6 < audio.max() < 0.8
    peak_hz = np.abs(np.fft.rfft(audio)).argmax() * playback_hz / len(audio)
    assert peak_hz == pytest.approx(expected_hz, rel=0.01)
    image = fetch_json(url, "events/1/spectrogram")
    codes = np.frombuffer(base64.b64decode(image["codes"]), np.uint8).reshape(image["shape"])
    row_hz = (1 - codes[:, 400].argmax() / (len(codes) - 1)) * image["top_hz"]
    assert row_hz == pytest.approx(tone_hz, rel=0.05) and codes[:, 100].max() < 20


def test_format_1_store_is_read_unchanged_and_migrated_by_review(start_server, tmp_path):
    fixture = Path(__file__).parents[1] / "compatibility/format_1/store"
    directory = shutil.copytree(fixture, tmp_path / "store")
    url, rows = start_server(store_directory=directory), read_rows(directory)
    assert fetch_numbers(url, label="drone", review="unreviewed") == [2]
    assert send_request(url, "events/2/audio").read().startswith(b"RIFF")
    assert (directory / "events.db").read_bytes() == (fixture / "events.db").read_bytes()
    fetch_json(url, "reviews", [{"number": 2, "review": "rejected"}])
    assert fetch_numbers(url, review="rejected") == [2]
    assert read_rows(directory) == [rows[0], rows[1] | {"review": "rejected"}, rows[2]]
    with closing(sqlite3.connect(directory / "events.db")) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (2,)


def test_store_of_local_daemon_is_found(start_server, start_node, store, wait_until):
    url = start_server(start_node("lab", store=StoreStatus(directory=str(store))).endpoint)
    wait_until(lambda: send_request(url, "events").status == 200)
    assert fetch_numbers(url) == [2, 3, 1, 4]


def test_quota_evicts_reviewed_clips_last(store):
    save_reviews(store, Review(1, "rejected"), Review(3, "confirmed"))
    database_bytes = (store / "events.db").stat().st_size
    for event_id, clip_count, expected_clips in [
        (5, 3.5, [True, False, True, False, True]),
        (6, 2.5, [False, False, True, False, False, True]),
    ]:
        max_gb = (database_bytes + clip_count * 48_000) / 1e9
        with closing(EventStore(Store(store, max_gb=max_gb))) as event_store:
            event_store.append_audio(NOISE, 0, 4000)
            fields = {"start_s": 1, "end_s": 2, "label": None, "confidence": None, "peak_db": 0}
            for phase in ("start", "end"):
                event_store.send_message(Event(**fields, id=event_id, phase=phase))
        assert [bool(row["clip"]) for row in read_rows(store)] == expected_clips


def test_training_export_uses_reviews_and_merges_with_original_data(
    run_cli, create_store, tmp_path
):
    starts_s = (1, 3, 5, 7, 1.5)
    store = create_store(NOISE, 4000, *({"start_s": s, "end_s": s + 1} for s in starts_s))
    reviews = Review(1, "confirmed"), Review(2, "relabelled", "dog"), Review(3, "rejected")
    save_reviews(store, *reviews, Review(5, "rejected"))  # event 5 overlaps a confirmed one
    assert run_cli("events", store, "--training", tmp_path / "heard").code == 0
    for name in ("a", "b"):
        (tmp_path / "original/Dog").mkdir(parents=True, exist_ok=True)
        write_audio(tmp_path / f"original/Dog/{name}.wav", NOISE, 4000)
    clips = read_merged_clips([tmp_path / "original", tmp_path / "heard", tmp_path / "heard"])
    assert [clip.label for clip in clips] == ["Dog", "Dog", "horn", "Dog", "background"]
    listing = run_cli("events", store, "--review", "relabelled", "--label", "DOG").out
    assert json.loads(listing)["number"] == 2


def test_analyze_stores_events_once_and_keeps_reviews(run_cli, tmp_path):
    samples = np.random.default_rng(0).normal(0, 1e-3, 8 * 16000)
    for start_s, end_s in ((3, 4), (7, 8)):
        samples[start_s * 16000 : end_s * 16000] += 0.1 * np.sin(0.4 * np.arange(16000))
    for name in ("20260531T120000Z.wav", "untimed.wav"):
        write_audio(tmp_path / name, np.float32(samples), 16000)
    store = tmp_path / "store"
    command = ("analyze", *sorted(tmp_path.glob("*.wav")), "--topics", "level", "--store", store)
    assert run_cli(*command).code == 0
    save_reviews(store, Review(1, "rejected"))
    rows = read_rows(store)
    assert [(round(row["start_s"]), row["interrupted"]) for row in rows] == [(3, 0), (7, 1)] * 2
    assert rows[0]["time"].startswith("2026-05-31T12:00:0") and rows[2]["time"] is None
    assert rows[2]["file"].endswith("untimed.wav") and all(row["clip"] for row in rows)
    assert (run_cli(*command).code, read_rows(store)) == (0, rows)
    assert len(list(store.rglob("*.wav"))) == 4
    assert run_cli(*command, "--jobs", 2).code == 2
