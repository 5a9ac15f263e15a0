"""Soak test of the live view: monitor its memory in headless Chromium, with three daemons and
`fuse`.

The daemons are killed and restarted half-way. Exits 1 on any console error.
"""

import argparse
import io
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

from rtacoustic.config import Config
from rtacoustic.config.geometry import Array
from rtacoustic.config.models import ModelUse
from rtacoustic.config.station import Publish
from rtacoustic.files.audio import write_audio
from rtacoustic.files.config_file import save_config
from rtacoustic.simulate.dataset import write_dataset
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.render import SceneRenderer
from rtacoustic.simulate.scene_file import Scene, Source
from rtacoustic.simulate.sounds import synthesize_sound
from rtacoustic.training.classifier import train_classifier
from rtacoustic.training.options import TrainOptions
from tools.accuracy.fusion import ORIGINS_M, POSITIONS_M, RATE_HZ, compute_world_positions
from tools.papers.common import print_table

HEADINGS_DEG = {"porch": 90.0, "shed": 0.0, "gate": 200.0}
LOOP_S = 34
# sound kind, start (s), duration (s), trajectory waypoints (m)
SOURCES = [
    ("horn", 1.5, 1.5, [(6.8, 4.6, 1.0)]),
    ("drone", 4.5, 8.0, [(1.2, 4.6, 2.0), (3.2, 4.4, 2.0), (5.4, 3.6, 2.0), (6.0, 2.6, 2.0)]),
    ("claps", 14.0, 2.0, [(4.0, 0.4, 1.2)]),
    ("siren", 17.5, 5.0, [(7.0, 3.0, 1.0), (6.2, 5.4, 1.0)]),
    ("speech", 24.0, 8.5, [(2.4, 3.6, 1.6), (3.1, 2.5, 1.6), (4.2, 2.2, 1.6), (4.8, 3.0, 1.6)]),
]
MEASUREMENT_COUNT = 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="default: 10")
    parser.add_argument("--screenshot", type=Path, help="write a screenshot to this PNG")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory, ExitStack() as stack:
        node_endpoints = prepare_nodes(Path(directory))
        daemons = [
            stack.enter_context(start_replay(Path(directory), name)) for name in node_endpoints
        ]
        fusion_endpoint = find_free_endpoint()
        web_process = stack.enter_context(
            start_command("web", *node_endpoints.values(), fusion_endpoint, "--port", 0)
        )
        stack.enter_context(
            start_command("fuse", *node_endpoints.values(), "--publish", fusion_endpoint)
        )
        page, errors = stack.enter_context(open_page(web_process.stdout.readline().strip()))

        def collect_measurements():
            start_s = time.monotonic()
            if arguments.screenshot:
                save_screenshot(page, arguments.screenshot)
            for measurement_number in range(1, MEASUREMENT_COUNT + 1):
                due_s = start_s + 60 * arguments.minutes * measurement_number / MEASUREMENT_COUNT
                page.wait_for_timeout(1000 * max(due_s - time.monotonic(), 0))
                minute = f"{(time.monotonic() - start_s) / 60:.1f}"
                yield [
                    minute,
                    *measure_page_memory(page),
                    f"{read_resident_mb(web_process.pid):.1f} MB",
                    len(errors),
                ]
                if measurement_number == MEASUREMENT_COUNT // 2:
                    for daemon in daemons:
                        daemon.kill()
                    page.get_by_text("porch is gone").wait_for()
                    for name in node_endpoints:
                        stack.enter_context(start_replay(Path(directory), name))
                    page.get_by_text("porch is gone").wait_for(state="hidden", timeout=120_000)

        headings = ["Minute", "JS heap", "Array buffers", "DOM nodes", "Server", "Console errors"]
        print_table(headings, collect_measurements())
    sys.exit("\n".join(errors) or None)


def prepare_nodes(directory):
    """Write a model, and each node's recording and configuration; return endpoints by node name."""
    training_sources = tuple(Source(sound=kind) for kind, *_ in SOURCES)
    training_scene = Scene(
        sources=training_sources, seconds=1.5, snr_db=(10.0, 35.0), takes=20, separate=True
    )
    write_dataset(SceneRenderer(training_scene), directory / "training", lambda *_: None)
    model = directory / "sounds.safetensors"
    options = TrainOptions(evaluate=False, augment=2)
    train_classifier(directory / "training", options).classifier.save(model)
    endpoints = {}
    for (name, heading_deg), origin_m in zip(HEADINGS_DEG.items(), ORIGINS_M, strict=True):
        write_audio(
            directory / f"{name}.wav",
            simulate_recording(compute_world_positions(origin_m, heading_deg)),
            RATE_HZ,
        )
        endpoints[name] = find_free_endpoint()
        array = Array(
            positions_m=POSITIONS_M.tolist(), origin_m=origin_m.tolist(), heading_deg=heading_deg
        )
        config = Config(
            node=name,
            array=array,
            classify=ModelUse(model=model),
            publish=Publish(endpoint=endpoints[name]),
        )
        save_config(config, directory / f"{name}.yaml")
    return endpoints


def simulate_recording(sensors_m):
    mix = np.zeros((LOOP_S * RATE_HZ, len(sensors_m)), np.float32)
    for seed, (kind, start_s, duration_s, path_m) in enumerate(SOURCES, 100):
        sound = 0.05 * synthesize_sound(kind, duration_s, RATE_HZ, seed)
        received = FreeField().propagate_sound(
            sound, RATE_HZ, np.array(path_m).squeeze(), sensors_m
        )
        mix[int(start_s * RATE_HZ) :][: len(received)] += received
    return add_noise(mix, 25, int(1000 * sensors_m.sum()))


def find_free_endpoint():
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        return f"tcp://127.0.0.1:{probe_socket.getsockname()[1]}"


def start_replay(directory, name):
    file_arguments = directory / f"{name}.wav", "-c", directory / f"{name}.yaml"
    return start_command("replay", *file_arguments, "--loop", "--wait-for-subscriber")


@contextmanager
def start_command(*arguments):
    command = [sys.executable, "-m", "rtacoustic", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def open_page(url):
    """Yield the page once the spectrogram appears, and a list that collects console errors."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors = browser.new_page(viewport={"width": 1440, "height": 800}), []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(url)
        page.locator("#spectrogram").wait_for(timeout=180_000)
        yield page, errors


def save_screenshot(page, path):
    """Save a screenshot late in the first loop, quantised to 256 colours to reduce its size."""
    page.get_by_role("button", name="gate").click()
    page.locator("#events").get_by_text("speech").first.wait_for(timeout=120_000)
    page.wait_for_timeout(5000)
    image = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(path, optimize=True)


def measure_page_memory(page):
    """Return the JS heap size, array buffer size and DOM node count after garbage collection."""
    session = page.context.new_cdp_session(page)
    session.send("HeapProfiler.collectGarbage")
    heap, dom = session.send("Runtime.getHeapUsage"), session.send("Memory.getDOMCounters")
    session.detach()
    sizes = (f"{heap[key] / 1e6:.1f} MB" for key in ("usedSize", "backingStorageSize"))
    return *sizes, dom["nodes"]


def read_resident_mb(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) * 1024 / 1e6


if __name__ == "__main__":
    main()
