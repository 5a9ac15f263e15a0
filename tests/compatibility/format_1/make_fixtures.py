"""Write the format 1 fixtures and the released code's results for them.

Run it from this directory, with PYTHONPATH set to a checkout of commit 24ab9f5. Never regenerate
the files with later code: a later format version adds its own directory.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import soundfile

import rtacoustic
from rtacoustic.simulate.sounds import synthesize

RATE_HZ = 2000
SOURCE_M = (6, 13, -10)


def run_release(*arguments):
    command = [sys.executable, "-m", "rtacoustic", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def simulate_multipath(range_m, rng):
    """Return 2 s of noise through the image sources of a waveguide that is 100 m deep."""
    frequencies_hz = np.fft.rfftfreq(2 * RATE_HZ, 1 / RATE_HZ)
    orders, signs = np.repeat(np.arange(-5, 6), 2), np.tile([1, -1], 11)
    paths_m = np.hypot(range_m, 200 * orders + 20 * signs - 60)
    gains = signs * (-0.8) ** np.abs(orders) / paths_m
    response = np.exp(-2j * np.pi * np.outer(frequencies_hz, paths_m) / 1500) @ gains
    samples = np.fft.irfft(np.fft.rfft(rng.normal(size=2 * RATE_HZ)) * response)
    return samples / samples.std() + 0.1 * rng.normal(size=len(samples))


def train_models(directory, rng):
    for label in ("horn", "drone"):
        (directory / "sounds" / label).mkdir(parents=True)
        for seed in range(20):
            samples = synthesize(label, 2, RATE_HZ, seed) + 0.03 * rng.normal(size=2 * RATE_HZ)
            soundfile.write(directory / "sounds" / label / f"{seed}.wav", 0.05 * samples, RATE_HZ)
    rows = ["file,range_m"]
    for index, range_m in enumerate(np.linspace(1000, 2000, 400)):
        samples = 0.05 * simulate_multipath(range_m, rng)
        soundfile.write(directory / f"{index}.wav", samples, RATE_HZ)
        rows.append(f"{index}.wav,{range_m}")
    (directory / "ranges.csv").write_text("\n".join(rows))
    for kind, data in (("classifier", "sounds"), ("ranger", "ranges.csv")):
        options = ("--hidden", 8, "--augment", 1, "--epochs", 120)
        print(run_release("train", kind, directory / data, "-o", f"{kind}.safetensors", *options))
    print(run_release("train", "locator", "-c", "config.yaml", "-o", "locator.safetensors"))


def write_recording(config, rng):
    """Write a horn, a drone and a source at a range of 1400 m, all with the TDOAs of SOURCE_M."""
    silence = np.zeros(RATE_HZ)
    horn, drone = (synthesize(label, 2, RATE_HZ, 100) for label in ("horn", "drone"))
    source = np.r_[silence, horn, silence, drone, silence, simulate_multipath(1400, rng)]
    delays_s = np.linalg.norm(np.subtract(config.array.positions_m, SOURCE_M), axis=1) / 1500
    delays_s += config.array.channel_delays_s
    phases = np.outer(np.fft.rfftfreq(len(source), 1 / RATE_HZ), delays_s)
    samples = np.fft.irfft(np.fft.rfft(source)[:, None] * np.exp(-2j * np.pi * phases), axis=0)
    samples = samples * [1, 1, -1, 1] + 0.03 * rng.normal(size=samples.shape)
    soundfile.write("recording.flac", 0.003 * samples, RATE_HZ)


def write_results(config):
    pipeline = rtacoustic.Pipeline(config, RATE_HZ, 4, topics=["class", "range", "fix", "level"])
    messages = pipeline.process(soundfile.read("recording.flac")[0]) + pipeline.flush()
    Path("messages.jsonl").write_bytes(msgspec.json.Encoder(enc_hook=float).encode_lines(messages))
    shutil.rmtree("store", ignore_errors=True)
    run_release("replay", "recording.flac", "-c", "config.yaml", "--speed", 4)
    listing = run_release("events", "store")
    Path("events.jsonl").write_text(listing.replace(f"{Path.cwd()}/", ""))
    Path("store/.lock").unlink()
    digests = {
        str(path): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(Path("store/clips").rglob("*.*"))
    }
    Path("clip_digests.json").write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        train_models(Path(temporary_directory), generator)
    write_recording(rtacoustic.load_config("config.yaml"), generator)
    write_results(rtacoustic.load_config("config.yaml"))
