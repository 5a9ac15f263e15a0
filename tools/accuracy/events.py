"""The yard benchmark: score finished events on long scenes of real sounds in real weather.

It uses only the public Python interface once the scenes are cached, so with
`PYTHONPATH=OTHER_VERSION:. python -P -m tools.accuracy.events` it scores another version.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import rtacoustic
from tools.accuracy.events_scenes import (
    ARRAYS_M,
    DURATION_S,
    RATE_HZ,
    SPLITS,
    Sound,
    render_scene,
    write_training_table,
)
lazy from rtacoustic.training.classifier import train_classifier

BACKGROUNDS = ("weather", "others", "none")
MATCH_TOLERANCE_S, AZIMUTH_TOLERANCE_DEG = 0.25, 10


def load_scene(arguments, array_name: str, seed: int) -> tuple[np.ndarray, list[Sound]]:
    """Return a scene from the cache, rendering it first if it is absent."""
    name = f"{arguments.split}-{array_name}-{round(1000 * arguments.rt60_s)}ms-{seed}"
    samples_path, truth_path = (arguments.cache / f"{name}.{suffix}" for suffix in ("npy", "json"))
    if not truth_path.exists():
        split = SPLITS[arguments.split]
        samples, sounds = render_scene(arguments.data, split, array_name, arguments.rt60_s, seed)
        np.save(samples_path, samples)
        truth_path.write_text(json.dumps(sounds))
    sounds = [Sound(*values) for values in json.loads(truth_path.read_text())]
    return np.load(samples_path, mmap_mode="r"), sounds


def get_model_path(arguments, background: str) -> Path | None:
    """Return the path of a cached model, training it first if it is absent."""
    if background == "none":
        return None
    path = arguments.cache / arguments.models / f"{arguments.split}-{background}.safetensors"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        table_path = path.with_suffix(".csv")
        split = SPLITS[arguments.split]
        write_training_table(table_path, arguments.data, split, background == "others")
        train_classifier(table_path).classifier.save(path)
    return path


def detect_events(samples: np.ndarray, array_name: str, model_path: Path | None) -> list:
    """Return the `end` messages that the pipeline gives with default settings."""
    settings = {"classify": {"model": str(model_path.resolve())}} if model_path else {}
    if array_name != "mono":
        settings["array"] = {"positions_m": ARRAYS_M[array_name]}
    if array_name == "square-inside":
        settings["locate"] = {"region_m": {"x": [-2.5, 2.5], "y": [-2.5, 2.5], "z": 0}}
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "yard.yaml")
        config_path.write_text(json.dumps(settings))
        config = rtacoustic.load_config(config_path)
    pipeline = rtacoustic.Pipeline(config, RATE_HZ, samples.shape[1], topics=["event"])
    events = []
    for start in range(0, len(samples), 10 * RATE_HZ):
        events += pipeline.process(np.array(samples[start : start + 10 * RATE_HZ]))
    return [event for event in events + pipeline.flush() if event.phase == "end"]


def is_overlapping(event, sound: Sound) -> bool:
    return (
        event.start_s < sound.end_s + MATCH_TOLERANCE_S
        and event.end_s > sound.start_s - MATCH_TOLERANCE_S
    )


def compute_azimuth_error_deg(event, sound: Sound, array_name: str) -> float:
    """Return the absolute error, or infinity if the event has no azimuth."""
    if event.azimuth_deg is None:
        return np.inf
    # A line along x cannot distinguish an azimuth from its negative.
    truths_deg = np.array([1, -1] if array_name == "line" else [1]) * sound.azimuth_deg
    return np.abs((event.azimuth_deg - truths_deg + 180) % 360 - 180).min()


def format_share(flags) -> str:
    return f"{np.mean(flags):.1%} ({sum(flags)}/{len(flags)})" if len(flags) else "none"


def format_location_scores(pairs, array_name: str) -> list[str]:
    """Score the direction or position of each (event, sound) pair. A missing one is a miss."""
    if array_name == "mono":
        return []
    if array_name == "square-inside":
        name, tolerance = "position within 0.5 m", 0.5
        bounds = [event.error_m for event, _ in pairs]
        errors = [
            np.inf if event.x_m is None else np.hypot(event.x_m - sound.x_m, event.y_m - sound.y_m)
            for event, sound in pairs
        ]
    else:
        name, tolerance = "azimuth within 10 degrees", AZIMUTH_TOLERANCE_DEG
        bounds = [event.error_deg for event, _ in pairs]
        errors = [compute_azimuth_error_deg(*pair, array_name) for pair in pairs]
    bounded = [
        (error, bound) for error, bound in zip(errors, bounds, strict=True) if bound is not None
    ]
    return [
        f"{name}: {format_share([error <= tolerance for error in errors])}",
        f"bounds hold: {format_share([error <= bound for error, bound in bounded])}"
        + (f", median bound {np.median([bound for _, bound in bounded]):.2f}" if bounded else ""),
    ]


def format_scores(runs, array_name: str, has_model: bool) -> list[str]:
    """Score the pooled (events, sounds) `runs`. Without a model, every sound is a target."""
    matches, false_count, unmatched_count, unheard_count = [], 0, 0, 0
    for events, sounds in runs:
        run_matches = [
            (
                sound,
                [e for e in events if is_overlapping(e, sound) and e.label in (None, sound.label)],
            )
            for sound in sounds
            if sound.is_target or not has_model
        ]
        matched_ids = {event.id for _, matched in run_matches for event in matched}
        false_count += sum(
            event.id not in matched_ids and event.label not in ("background", "unknown")
            for event in events
        )
        unmatched_count += sum(
            not any(is_overlapping(e, sound) for sound in sounds) for e in events
        )
        unheard_count += sum(not sound.is_target for sound in sounds)
        matches += run_matches
    duration_h = len(runs) * DURATION_S / 3600
    found = [(sound, matched) for sound, matched in matches if matched]
    lines = [f"found: {format_share([bool(matched) for _, matched in matches])}"]
    if has_model:
        lines.append(
            f"false events: {100 * false_count / unheard_count:.1f} for each 100 unheard sounds, "
            f"{false_count / duration_h:.0f} an hour ({false_count})"
        )
    lines.append(
        f"events of any label in weather alone: {unmatched_count / duration_h:.0f} an hour"
    )
    if not found:
        return lines
    onset_errors_s = [
        abs(min(e.start_s for e in matched) - sound.start_s) for sound, matched in found
    ]
    return [
        *lines,
        f"duplicates: {np.mean([len(matched) - 1 for _, matched in found]):.2f} a found sound",
        "onset error: median {:.3f} s, 90th percentile {:.3f} s".format(
            *np.quantile(onset_errors_s, (0.5, 0.9))
        ),
        *format_location_scores(
            [(event, sound) for sound, matched in found for event in matched], array_name
        ),
    ]


def print_timeline(events, sounds) -> None:
    for item in sorted([*events, *sounds], key=lambda item: item.start_s):
        prefix, detail = (
            ("target" if item.is_target else "unheard", f"SNR {item.snr_db:.0f} dB")
            if isinstance(item, Sound)
            else ("    event", f"confidence {item.confidence}, bound {item.error_deg}")
        )
        interval = f"{item.start_s:.2f}-{item.end_s:.2f} s"
        print(f"{prefix} {interval} {item.label}, azimuth {item.azimuth_deg}, {detail}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    data_directory = os.environ.get("RTACOUSTIC_DATA")
    add(
        "--data",
        type=Path,
        default=data_directory,
        required=not data_directory,
        help="the directory of public recordings",
    )
    add("--cache", type=Path, help="keeps scenes and models between runs")
    add("--models", default="models", help="the cache's subdirectory for this version's models")
    add("--split", choices=SPLITS, default="test")
    add("--arrays", nargs="+", choices=ARRAYS_M, default=["64mm"])
    add(
        "--backgrounds",
        nargs="+",
        choices=BACKGROUNDS,
        default=BACKGROUNDS[:2],
        help="what trains as `background`: weather, other sounds too, or `none` for no model",
    )
    add("--rt60-s", type=float, default=0, help="render in a room; default: free field")
    add("--seeds", nargs="+", type=int, default=[0], help="one scene for each, pooled")
    add("--timeline", action="store_true", help="print every sound and event")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments.cache = arguments.cache or Path(temporary_directory)
        arguments.cache.mkdir(parents=True, exist_ok=True)
        for array_name, background in itertools.product(arguments.arrays, arguments.backgrounds):
            model_path = get_model_path(arguments, background)
            scenes = [load_scene(arguments, array_name, seed) for seed in arguments.seeds]
            start_s = time.process_time()
            runs = [
                (detect_events(samples, array_name, model_path), sounds)
                for samples, sounds in scenes
            ]
            cpu_s = time.process_time() - start_s
            if arguments.timeline:
                for run in runs:
                    print_timeline(*run)
            print(
                f"{arguments.split}, {array_name}, background: {background} ({cpu_s:.0f} CPU-s)",
                *format_scores(runs, array_name, model_path is not None),
                sep="\n  ",
                flush=True,
            )


if __name__ == "__main__":
    main()
