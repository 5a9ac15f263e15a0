"""The history and review page in headless Chromium."""

import csv
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect
from scipy.signal import correlate, resample_poly

from rtacoustic.capture.replay import ReplaySource
from rtacoustic.config import Config
from rtacoustic.config.geometry import Array
from rtacoustic.config.station import Input, Publish, Store
from rtacoustic.daemon.loop import Daemon
from rtacoustic.files.audio import write_audio
from rtacoustic.simulate.propagation import FreeField, spherical_to_cartesian
from rtacoustic.simulate.sounds import synthesize_sound
from rtacoustic.store.event_table import EventFilter, EventTable

NOISE = np.random.default_rng(0).normal(0, 0.01, (16000, 2))
START_TIME = datetime(2026, 5, 30, 12).astimezone(UTC)  # local noon


def read_reviews(directory):
    with closing(EventTable(directory)) as table:
        return [(row["review"], row["review_label"]) for row in table.iter_events(EventFilter())]


@contextmanager
def run_daemon(config, recording_path):
    source = ReplaySource([recording_path], 4, loop=True)
    with Daemon(config, source) as daemon, ThreadPoolExecutor(1) as pool:
        daemon_future = pool.submit(daemon.run)
        try:
            yield
        finally:
            daemon.stop()
            daemon_future.result()


def test_daemon_event_is_played_and_reviewed_and_survives_restarts(
    page, start_server, endpoint, tmp_path
):
    samples = np.random.default_rng(0).normal(0, 1e-3, 6 * 16000)
    samples[48000:64000] += 0.1 * np.sin(0.4 * np.arange(16000))
    write_audio(tmp_path / "a.wav", np.float32(samples), 16000)
    config = Config(node="lab", publish=Publish(endpoint=endpoint), store=Store(tmp_path / "store"))
    with run_daemon(config, tmp_path / "a.wav"):
        page.goto(start_server(endpoint))
        expect(page.locator("#events a[href]").nth(1)).to_be_visible()
        page.locator("#events a[href]").last.click()
        expect(page.locator("#detail dl")).to_contain_text("1.0")
        expect(page.locator("audio[src]")).to_be_visible()
        page.keyboard.press("Space")
        page.wait_for_function("() => document.querySelector('audio').currentTime > 0")
        page.keyboard.press("r")
        expect(page.locator("#outcome")).to_have_text("1 event rejected")
    reviews = read_reviews(tmp_path / "store")
    assert reviews[0] == ("rejected", None)
    write_audio(tmp_path / "b.wav", np.float32(samples[:16000]), 16000)
    with run_daemon(config, tmp_path / "b.wav"):
        page.goto(start_server(endpoint))  # a new server, too
        expect(page.locator("#events li")).to_have_count(len(reviews))
        expect(page.locator("#vitals")).to_contain_text(f"stored{len(reviews)}")
    tone = 0.1 * np.sin(0.4 * np.arange(300 * 16000))
    write_audio(tmp_path / "c.wav", np.float32(np.append(samples[:48000], tone)), 16000)
    link = page.locator(f"a[href$='event={len(reviews) + 1}']")
    with run_daemon(config, tmp_path / "c.wav"):
        expect(page.locator("#events .sounding", has=link)).to_be_visible()
    expect(page.locator("#events li", has=link)).to_contain_text("interrupted")
    link.click()
    expect(page.locator("#detail dl")).to_contain_text("interrupted")


def test_filter_is_in_url_and_applies_to_charts_and_csv(page, start_server, create_store):
    events = [
        {"time": START_TIME + timedelta(hours=hours), "label": label, "azimuth_deg": angle_deg}
        for hours, label, angle_deg in ((0, "dog", 10.0), (24, "dog", 100.0), (25, "<b>", 100.0))
    ]
    page.goto(start_server(store_directory=create_store(NOISE, 4000, *events)))
    labels = page.locator("#results li b")
    expect(labels).to_have_text(["<b>", "dog", "dog"])
    expect(page.locator("#hours button").nth(12)).to_have_attribute("title", "12:00: 2")
    page.get_by_title("2026-05-31: 2").click()
    expect(labels).to_have_text(["<b>", "dog"])
    page.locator("[name=label]").select_option("dog")
    expect(labels).to_have_text(["dog"])
    page.reload()
    expect(page.locator("[name=since]")).to_have_value("2026-05-31T00:00")
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    rows = csv.DictReader(download.value.path().read_text().splitlines())
    assert [row["number"] for row in rows] == ["2"]
    page.go_back()
    expect(labels).to_have_count(2)
    page.get_by_role("button", name="Clear").click()
    expect(labels).to_have_count(3)
    page.locator("#rose path").first.click()
    expect(page.locator("#results li small")).to_have_text(["90% · 1.0 s · 10°"])


def test_keyboard_and_mouse_review_with_undo(page, start_server, create_store):
    store = create_store(NOISE[:, :1], 4000, *[{"low_hz": 250.0, "high_hz": 500.0}] * 53)
    page.goto(start_server(store_directory=store))
    expect(page.locator("#count")).to_have_text("1–50 of 53 · 53 unreviewed")
    page.keyboard.type("jcrlsea lion\n")  # without waiting for the server
    expect(page.locator("#count")).to_contain_text("50 unreviewed")
    expected_reviews = [("relabelled", "sea lion"), ("rejected", None), ("confirmed", "horn")]
    assert read_reviews(store)[-3:] == expected_reviews
    expect(page.locator("audio[src]")).to_be_visible()
    box, plot = (page.locator(name).bounding_box() for name in ("#box", "#clip .plot"))
    # The clip has 3 s and the axis ends at 1 kHz.
    assert (box["x"] - plot["x"]) / plot["width"] == pytest.approx(1 / 3, abs=0.01)
    assert (box["y"] - plot["y"]) / plot["height"] == pytest.approx(1 / 2, abs=0.01)
    assert box["height"] / plot["height"] == pytest.approx(1 / 4, abs=0.01)
    page.get_by_label("Select event 52").click()
    page.get_by_label("Select event 44").click(modifiers=["Shift"])
    page.get_by_role("button", name="Reject").click()
    expect(page.locator("#outcome")).to_have_text("9 events rejected")
    page.keyboard.press("z")
    expect(page.locator("#outcome")).to_have_text("9 events restored")
    assert read_reviews(store)[-4:] == [(None, None), *expected_reviews]
    page.locator("#results li a").last.click()
    page.keyboard.press("c")  # continues on the next page
    expect(page.locator("#count")).to_contain_text("51–53 of 53")
    expect(page.locator("#detail h2")).to_contain_text("#3")
    page.keyboard.type("l annotated\n")
    expect(page.locator("#notices")).to_contain_text("reserved")


def test_touch_review_on_phone_with_token(browser, start_server, create_store):
    store, token = create_store(NOISE, 4000, {}, {"label": "x" * 150}), "0123456789abcdef"
    with browser.new_page(viewport={"width": 360, "height": 700}, has_touch=True) as page:
        page.goto(f"{start_server(store_directory=store, token=token)}review.html?token={token}")
        page.locator("#results li a").first.tap()
        expect(page.locator("#clip canvas")).to_be_in_viewport(ratio=1)
        page.get_by_role("button", name="Confirm").tap()
        expect(page.locator("#detail h2")).to_contain_text("#1")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert token not in page.url
    assert read_reviews(store) == [(None, None), ("confirmed", "x" * 150)]


def test_separated_playback_suppresses_concurrent_event(page, start_server, create_store):
    positions_m = ((-0.032, 0, 0), (0, -0.032, 0), (0.032, 0, 0), (0, 0.032, 0))
    sounds = [0.05 * synthesize_sound("speech", 4, 16000, seed) for seed in (1, 2)]
    azimuths_deg = (30.0, 150.0)
    mixture = sum(
        FreeField().propagate_sound(sound, 16000, spherical_to_cartesian(angle, 3), positions_m)
        for sound, angle in zip(sounds, azimuths_deg, strict=True)
    )
    config = Config(input=Input(channels=(5, 4, 3, 2)), array=Array(positions_m=positions_m))
    events = [{"start_s": 0.0, "end_s": 4.0, "azimuth_deg": angle} for angle in azimuths_deg]
    samples = np.pad(mixture, ((0, 0), (0, 1)))[:, ::-1]
    url = start_server(store_directory=create_store(samples, 16000, *events, config=config))
    page.goto(f"{url}review.html?event=1")
    expect(page.locator("audio[src]")).to_be_visible()
    with page.expect_request("**/audio?source=separated*") as request:
        page.get_by_label("Source").select_option("separated")
    expect(page.locator("audio[src]")).to_be_visible()

    def measure_ratio_db(audio_url):
        """Return the first sound's gain relative to the second's, by matched filtering."""
        audio = resample_poly(
            soundfile.read(io.BytesIO(page.request.get(audio_url).body()))[0], 1, 3
        )
        gains = [np.abs(correlate(audio, sound)).max() / (sound @ sound) for sound in sounds]
        return 20 * np.log10(gains[0] / gains[1])

    assert abs(measure_ratio_db(f"{url}api/stores/0/events/1/audio")) < 3
    assert measure_ratio_db(request.value.url) > 10
    assert measure_ratio_db(request.value.url.replace("/events/1/", "/events/2/")) < -10
