"""The page in headless Chromium."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from urllib.parse import urlsplit

import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import expect

from rtacoustic.capture.replay import ReplaySource
from rtacoustic.config import Config
from rtacoustic.config.geometry import Array
from rtacoustic.config.models import ModelUse
from rtacoustic.config.station import Publish
from rtacoustic.daemon.loop import Daemon
from rtacoustic.files.audio import write_audio
from rtacoustic.messages.scene import Event, Track
from rtacoustic.messages.sound import Level, Sonar, Spectrum
from rtacoustic.messages.what import Classification, Range
from rtacoustic.messages.where import Bearing, Fix
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.propagation import FreeField, spherical_to_cartesian
from rtacoustic.simulate.sounds import synthesize_sound
from rtacoustic.web.server import serve_live_view

SQUARE_ARRAY_M = [(-0.032, 0, 0), (0, -0.032, 0), (0.032, 0, 0), (0, 0.032, 0)]
ANGLE_FIELDS = {
    "elevation_deg": None,
    "error_deg": 2,
    "elevation_error_deg": None,
    "compass_deg": None,
}
HORN_RGB = (242, 95, 173)


def get_visible_panels(page):
    return set(page.locator("section:visible").evaluate_all("all => all.map(each => each.id)"))


def find_colour_position(page, panel, colour):
    """Return the median (right, up) offset of `colour` from the canvas centre, as fractions."""
    pixels = 255 * imread(io.BytesIO(page.locator(f"#{panel} canvas").screenshot()))[..., :3]
    rows, columns = np.nonzero(np.abs(pixels - colour).max(axis=2) < 12)
    height, width, _ = pixels.shape
    return (np.median(columns) / width - 0.5, 0.5 - np.median(rows) / height) if len(rows) else None


def test_real_daemon_populates_panels(page, start_server, small_classifier, tmp_path):
    horn = FreeField().propagate_sound(
        0.1 * synthesize_sound("horn", 2, 16000, 99),
        16000,
        spherical_to_cartesian(60, 2),
        SQUARE_ARRAY_M,
    )
    write_audio(tmp_path / "a.wav", add_noise(np.pad(horn, ((16000, 0), (0, 0))), 25), 16000)
    config = Config(
        node="lab",
        array=Array(positions_m=SQUARE_ARRAY_M),
        classify=ModelUse(model=small_classifier),
        publish=Publish(endpoint="tcp://127.0.0.1:*"),
    )
    replay = ReplaySource([tmp_path / "a.wav"], loop=True)
    with Daemon(config, replay) as daemon, ThreadPoolExecutor(1) as pool:
        daemon_future = pool.submit(daemon.run)
        try:
            page.goto(start_server(daemon.endpoint))
            expect(page.locator("#classes .figure b")).to_have_text("horn")
            expect(page.locator("#events")).to_contain_text("60°")
            expect(page.locator("#levels li")).to_have_count(4)
            assert get_visible_panels(page) == {
                "spectrogram",
                "history",
                "dial",
                "classes",
                "levels",
                "events",
            }
            page.get_by_role("button", name="10 min").first.click()
            expect(page.get_by_role("button", name="10 min", pressed=True).first).to_be_visible()
            page.set_viewport_size({"width": 360, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") == 360
        finally:
            daemon.stop()
            daemon_future.result()
    expect(page.locator("#notices")).to_contain_text("lab is gone")


def test_hydrophone_messages_show_sonar_panels(page, start_server, start_node):
    pier = start_node("pier", channels=["clipped"])
    page.goto(start_server(pier.endpoint))
    expect(page.locator("#levels")).to_contain_text("clipped")
    assert get_visible_panels(page) == {"levels"}
    for kind in ("lofar", "demon"):
        line = np.zeros((1, 1600), np.float32)
        pier.send_message(
            Spectrum, kind=kind, first_hz=0, step_hz=0.125, shape=line.shape, values=line
        )
    pier.send_message(Sonar, tonals_hz=[50.0], tonals_db=[12.0], shaft_hz=2.5, blades=4)
    silent_levels = {"rms_db": [None], "peak_db": [None], "bands_hz": [10.0], "bands_db": [[None]]}
    pier.send_message(Level, **silent_levels, reference="dB re 1 µPa")
    pier.send_message(Range, range_m=2340, low_m=2200, high_m=2500)
    expect(page.locator("#range")).to_contain_text("2.34 km")
    expect(page.locator("#sonar")).to_contain_text("150 rpm4 blades")
    assert get_visible_panels(page) == {"levels", "lofar", "demon", "sonar", "range"}


@pytest.mark.parametrize(("heading_deg", "expected_deg"), [(None, 20), (0, 110), (150, -40)])
def test_dial_draws_track_at_expected_angle(
    page, start_server, start_node, wait_until, heading_deg, expected_deg
):
    """`expected_deg` is anticlockwise from the right; with a heading, north is up."""
    lab = start_node("lab", heading_deg=heading_deg)
    page.goto(start_server(lab.endpoint))
    lab.send_message(Track, id=1, azimuth_deg=20, label="horn", **ANGLE_FIELDS)
    right, up = wait_until(lambda: find_colour_position(page, "dial", HORN_RGB))
    box = page.locator("#dial canvas").bounding_box()
    angle_deg = np.degrees(np.arctan2(up * box["height"], right * box["width"]))
    assert angle_deg == pytest.approx(expected_deg, abs=4)


def test_map_shows_tracks_and_fixes_of_multiple_nodes(page, start_server, start_node, wait_until):
    # The first node faces north, so (8, -2) in its frame is 2 m east and 8 m north of it.
    first = start_node("first", origin_m=(0, 0, 0), heading_deg=0, positions_m=SQUARE_ARRAY_M)
    second = start_node("second", origin_m=(10, 10, 0), heading_deg=90, channels=["dead"])
    fusion = start_node("fusion", channels=[], sample_rate=None, problem="node 'x' has dropped out")
    page.goto(start_server(fusion.endpoint, first.endpoint, second.endpoint))
    first.send_message(
        Track, id=1, azimuth_deg=None, x_m=8, y_m=-2, error_m=0.2, label="horn", **ANGLE_FIELDS
    )
    right, up = wait_until(lambda: find_colour_position(page, "map", HORN_RGB))
    assert right < 0 < up
    second.send_message(
        Bearing, azimuth_deg=200, strength=1, rank=0, ambiguity="none", **ANGLE_FIELDS
    )

    def is_fix_displayed():
        fusion.send_message(
            Fix, x_m=7, y_m=1.5, z_m=None, error_m=0.25, method="fusion", frame="world"
        )
        return "x 7.00 · y 1.50 m ±25 cm" in page.locator("#map h2 small").inner_text()

    page.get_by_role("button", name="second").click()
    first.send_message(Track, id=1, azimuth_deg=None, ended=True, **ANGLE_FIELDS)
    wait_until(is_fix_displayed)
    expect(page.locator("#levels")).to_contain_text("dead")
    expect(page.locator("#notices")).to_have_text("fusion: node 'x' has dropped out")


def test_labels_and_names_are_not_parsed_as_html(page, start_server, start_node):
    text = "<b id=made>&amp;</b>"
    lab = start_node(text, device=text, problem=text)
    page.goto(start_server(lab.endpoint))
    lab.send_message(
        Classification, label=text, confidence=0.9, scores={text: 0.9, "__proto__": 0.1}
    )
    lab.send_message(Event, id=1, phase="end", label=text, confidence=0.9, peak_db=-3)
    for selector in ("#nodes", "#vitals", "#notices", "#classes .figure", "#classes ol", "#events"):
        expect(page.locator(selector)).to_contain_text(text)
    expect(page.locator("#classes")).to_contain_text("__proto__")
    assert page.locator("#made").count() == 0 and text in page.title()


def test_page_reports_disconnections_and_reconnects(page, start_node, endpoint):
    notices = page.locator("#notices")
    with serve_live_view([endpoint]) as url:
        page.goto(url)
        expect(notices).to_contain_text(f"No daemon answers at {endpoint}")
        lab = start_node("lab", endpoint)
        expect(notices).to_be_hidden()
        lab.close()
        expect(notices).to_contain_text("lab is gone")
        lab = start_node("lab", endpoint)
        lab.send_message(Classification, label="horn", confidence=0.9, scores={"horn": 0.9})
        expect(page.locator("#classes .figure")).to_contain_text("horn")
        expect(notices).to_be_hidden()
    expect(notices).to_contain_text("The web server is gone")
    with serve_live_view([endpoint], urlsplit(url).port):
        expect(notices).to_be_hidden()
        expect(page.locator("#vitals")).to_contain_text("running")


def test_token_persists_across_reload_and_is_removed_from_url(page, start_server, start_node):
    url = start_server(start_node("lab").endpoint, token="0123456789abcdef")
    page.goto(f"{url}?token=0123456789abcdef")
    page.reload()
    expect(page.locator("#nodes")).to_have_text("lab")
    assert page.url == url


def test_map_is_north_up_and_names_present_source(page, start_server, start_node, wait_until):
    region_m = {"x": (-5, 5), "y": (-5, 5), "z": (0, 0)}
    lab = start_node("lab", heading_deg=0, positions_m=SQUARE_ARRAY_M, region_m=region_m)
    page.goto(start_server(lab.endpoint))
    fields = {"azimuth_deg": 0, "error_m": 0.1, **ANGLE_FIELDS}
    lab.send_message(Track, id=1, x_m=-3, y_m=2, **fields)
    lab.send_message(Track, id=1, end_s=1.5, x_m=-3, y_m=2, heard=False, **fields)
    lab.send_message(Track, id=2, end_s=1.5, x_m=4, y_m=0, label="horn", **fields)
    expect(page.locator("#map h2")).to_contain_text("E 0.00 · N 4.00")
    for panel in ("map", "dial"):
        right, up = wait_until(lambda: find_colour_position(page, panel, HORN_RGB))  # noqa: B023
        assert up > 0.15 and abs(right) < 0.08


def test_event_list_survives_reload_and_marks_interruptions(page, start_server, start_node):
    lab = start_node("lab")
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(start_server(lab.endpoint))
    fields = {"label": "horn", "confidence": 1, "peak_db": -3}
    old_time = datetime(2026, 5, 31, 4, 5, 6).astimezone()
    for event_id in range(100):
        for phase in ("start", "end")[: 1 + (event_id < 99)]:
            time = None if event_id else old_time
            lab.send_message(Event, id=event_id, phase=phase, time=time, **fields)
    rows = page.locator("#events li")
    expect(rows).to_have_count(100)
    scores = dict.fromkeys("abcdef", 0.1)
    lab.send_message(Classification, label="a", confidence=0.9, scores=scores)
    lab.send_message(Range, range_m=2340, low_m=2200, high_m=2500)
    lab.send_message(Sonar, tonals_hz=[1, 2, 3, 4], tonals_db=[9] * 4, shaft_hz=2.5, blades=4)
    lab.status["channels"] = ["ok"] * 8
    page.reload()
    expect(rows).to_have_count(100)
    expect(page.locator("#levels li")).to_have_count(8)
    expect(rows.nth(2)).to_be_in_viewport(ratio=1)
    expect(rows.last).to_contain_text(re.compile(r"04:05:06\s+May 31"))
    expect(rows.first).not_to_contain_text("interrupted")
    lab.stream = "restarted with another configuration"
    expect(rows.first).to_contain_text("interrupted")
    assert get_visible_panels(page) == {"levels", "events"}
    page.set_viewport_size({"width": 360, "height": 400})
    page.evaluate("scrollTo(0, 1e4)")
    lab.status["state"] = "stopping"
    expect(page.locator("#notices p")).to_be_in_viewport(ratio=1)


def test_sonar_panels_follow_span_and_hold_shaft_rate(page, start_server, start_node, wait_until):
    # Records the text that each panel's canvas last drew.
    page.add_init_script("""
        const prototype = CanvasRenderingContext2D.prototype, {reset} = prototype;
        prototype.reset = function () { this.canvas.texts = []; reset.call(this); };
        prototype.fillText = function (text) { this.canvas.texts.push(text); };
    """)

    def get_canvas_texts(panel):
        return page.locator(f"#{panel} canvas").evaluate("canvas => canvas.texts ?? []")

    pier = start_node("pier")
    page.goto(start_server(pier.endpoint))
    line = np.zeros((1, 1600), np.float32)
    for kind in ("spectrogram", "lofar", "demon"):
        pier.send_message(Spectrum, kind=kind, first_hz=0, step_hz=1, shape=line.shape, values=line)
    pier.send_message(Range, range_m=2340, low_m=2200, high_m=2500)
    fields = {"tonals_hz": [50.0, 55.0, 60.0], "tonals_db": [8.0, 20.0, 9.0], "modulation_hz": 10.0}
    pier.send_message(Sonar, **fields, shaft_hz=2.5, blades=4)
    pier.send_message(Sonar, **fields | {"tonals_db": [8.0, 21.0, 9.0]}, shaft_hz=None, blades=None)
    expect(page.locator("#sonar")).to_contain_text("+21 dB")
    expect(page.locator("#sonar")).to_contain_text("150 rpm")
    assert {"50.0", "55.0", "60.0"} & {*get_canvas_texts("lofar")} == {"55.0", "60.0"}
    page.get_by_role("button", name="10 min").first.click()
    wait_until(lambda: all("−10 min" in get_canvas_texts(p) for p in ("lofar", "demon", "range")))
    pier.send_message(Sonar, **fields, end_s=20, shaft_hz=None, blades=None)
    expect(page.locator("#sonar")).to_contain_text("none")


def test_label_colour_does_not_depend_on_earlier_labels(page, start_server, start_node):
    lab = start_node("lab")
    page.goto(start_server(lab.endpoint))
    for event_id, label in enumerate(("dog", "cat", "horn")):
        lab.send_message(Event, id=event_id, phase="end", label=label, confidence=1, peak_db=0)
        expect(page.locator("#events")).to_contain_text(label)
    expect(page.locator("#events b").first).to_have_css("color", f"rgb{HORN_RGB}")
