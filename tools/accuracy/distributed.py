"""Accuracy and speed of onset multilateration, on live-fire recordings and simulated scenes.

python -m tools.accuracy.distributed gunshots --data DIRECTORY
python -m tools.accuracy.distributed unrelated --data DIRECTORY
python -m tools.accuracy.distributed simulated
"""

import argparse
import json
import math
import os
import time
from pathlib import Path

import numpy as np
import soundfile

from rtacoustic import Config, Pipeline
from rtacoustic.config.acoustics import Medium
from rtacoustic.config.geometry import Array, Locate, Region
from tools.accuracy.distributed_scenes import SCENES

TUNING_SITES = ("FP1", "FP5", "FP7")


def analyze_audio(config, samples, rate_hz, topics=("fix", "event")):
    """Return the messages, and the CPU time without that of building the pipeline."""
    pipeline = Pipeline(config, rate_hz, samples.shape[1], topics=topics)
    start_s = time.process_time()
    messages = pipeline.process(samples) + pipeline.flush()
    return messages, time.process_time() - start_s


def measure_gunshots(directory, sites=None):
    """Yield a row for each test. Every site has the same region: a square kilometre at z = 0."""
    for name, truth in json.loads((directory / "truth.json").read_text()).items():
        if sites and truth["site"] not in sites:
            continue
        config = Config(
            array=Array(positions_m=tuple(map(tuple, truth["mics_m"]))),
            medium=Medium(temperature_c=truth["temperature_c"]),
            locate=Locate(region_m=Region(x=(-500, 500), y=(-500, 500))),
        )
        samples, rate_hz = soundfile.read(directory / name, dtype="float32")
        messages, cpu_s = analyze_audio(config, samples, rate_hz)
        fixes = [message for message in messages if message.topic == "fix"]
        yield {
            "name": name,
            "site": truth["site"],
            "sensor_count": samples.shape[1],
            "round_count": truth["rounds"],
            "event_count": sum(m.topic == "event" and m.phase == "end" for m in messages),
            "errors_m": [math.dist((f.x_m, f.y_m), truth["source_m"][:2]) for f in fixes],
            "bounds_m": [fix.error_m for fix in fixes],
            "speed": len(samples) / rate_hz / cpu_s,
        }


def print_gunshots(rows):
    errors_m, bounds_m = (
        np.concatenate([r[key] for r in rows]) for key in ("errors_m", "bounds_m")
    )
    hit_count = sum(bool(row["errors_m"]) and np.median(row["errors_m"]) <= 15 for row in rows)
    speeds = [row["speed"] for row in rows if row["sensor_count"] == 6] or [np.nan]
    print(
        f"tests within 15 m {hit_count}/{len(rows)}; fixes {len(errors_m)} for "
        f"{sum(row['round_count'] for row in rows)} rounds, {(errors_m <= 15).sum()} within 15 m; "
        f"median {np.median(errors_m):.1f} m; bounds hold {np.mean(errors_m <= bounds_m):.0%}, "
        f"median {np.median(bounds_m):.1f} m; one event a round in "
        f"{sum(row['event_count'] == row['round_count'] for row in rows)} tests; "
        f"six sensors {min(speeds):.0f} to {max(speeds):.0f} times real time"
    )


def match_fixes(scene, fixes):
    """Return (error_m, bound_m) of each sound that has a fix, and the number of other fixes."""
    remaining, matches = list(fixes), []
    for emission_s, point_m in scene.sounds:
        candidates = [
            (math.dist((fix.x_m, fix.y_m), point_m[:2]), index)
            for index, fix in enumerate(remaining)
            if -0.06 < (fix.start_s - emission_s) / scene.time_scale < 0.06
        ]
        if candidates and min(candidates)[0] < 0.1 * scene.size_m:
            error_m, index = min(candidates)
            matches.append((error_m, remaining.pop(index).error_m))
    return matches, len(remaining)


def print_simulated(names, seeds):
    for name in names:
        matches, sound_count, false_count, event_count, duration_s, total_cpu_s = [], 0, 0, 0, 0, 0
        for seed in seeds:
            scene = SCENES[name](np.random.default_rng(seed))
            messages, cpu_s = analyze_audio(scene.config, scene.samples, scene.rate_hz)
            found, extra_count = match_fixes(scene, [m for m in messages if m.topic == "fix"])
            matches += found
            sound_count, false_count = sound_count + len(scene.sounds), false_count + extra_count
            event_count += sum(m.topic == "event" and m.phase == "end" for m in messages)
            duration_s += len(scene.samples) / scene.rate_hz
            total_cpu_s += cpu_s
        errors_m, bounds_m = np.array(matches or [(np.nan, np.nan)]).T
        print(
            f"{name:18} found {len(matches)}/{sound_count}, false {false_count}, events "
            f"{event_count}; median {np.median(errors_m):.2f} m; bounds hold "
            f"{np.mean(errors_m <= bounds_m):.0%}, median {np.median(bounds_m):.1f} m; "
            f"{duration_s / total_cpu_s:.0f} times real time",
            flush=True,
        )


def print_unrelated(directory, minute_count=4):
    """Play other clips to each of six sensors, so that every fix is false."""
    rng, paths = np.random.default_rng(100), sorted(directory.rglob("*.flac"))
    config, fix_count, total_cpu_s = SCENES["echoes"](rng).config, 0, 0.0
    for _ in range(minute_count):
        samples = rng.normal(0, 1e-3, (60 * 16_000, 6))
        for channel in samples.T:
            clips = np.concatenate([soundfile.read(path)[0] for path in rng.choice(paths, 14)])
            channel += 0.1 * np.resize(np.roll(clips, rng.integers(len(clips))), len(channel))
        fixes, cpu_s = analyze_audio(config, samples, 16_000, ["fix"])
        fix_count, total_cpu_s = fix_count + len(fixes), total_cpu_s + cpu_s
    speed = 60 * minute_count / total_cpu_s
    print(f"{fix_count} false fixes in {minute_count} minutes; {speed:.0f} times real time")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=("gunshots", "unrelated", "simulated"))
    parser.add_argument("--data", type=Path, default=os.environ.get("RTACOUSTIC_DATA"))
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--seeds", nargs=2, type=int, default=(100, 110), metavar=("FIRST", "STOP"))
    arguments = parser.parse_args()
    scene = SCENES["echoes"](np.random.default_rng(0))
    analyze_audio(scene.config, scene.samples, scene.rate_hz)  # loads the kernels before any timing
    if arguments.benchmark == "simulated":
        print_simulated(arguments.scenes, range(*arguments.seeds))
        return
    if arguments.benchmark == "unrelated":
        print_unrelated(arguments.data / "esc50_part")
        return
    rows = list(measure_gunshots(arguments.data / "gunshots"))
    for title, is_tuning in (("tuning sites", True), ("other sites", False)):
        print(title, end=": ")
        print_gunshots([row for row in rows if (row["site"] in TUNING_SITES) == is_tuning])
    print("all", end=": ")
    print_gunshots(rows)


if __name__ == "__main__":
    main()
