"""One round of review and retraining on the yard benchmark, through the command line.

The first half of the first scene is reviewed from the truth. Both models are then scored on its
second half, and on the scenes of the other seeds, in which the reviewed recordings recur.
"""

import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

from rtacoustic.files.audio import write_audio
from rtacoustic.store.event_table import EventFilter, EventTable
from rtacoustic.store.reviews import Review
from tools.accuracy.events import (
    detect_events,
    format_scores,
    get_model_path,
    is_overlapping,
    load_scene,
    parse_arguments,
)
from tools.accuracy.events_scenes import DURATION_S, RATE_HZ, Sound

REVIEWED_S = DURATION_S // 2


def run_command(*arguments) -> None:
    command = [sys.executable, "-m", "rtacoustic", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def simulate_review(event: dict, sounds: list[Sound]) -> Review:
    """Give `event` the label of the target that it overlaps; reject it if there is none."""
    interval = SimpleNamespace(
        start_s=event["start_s"], end_s=event["start_s"] + event["duration_s"]
    )
    labels = [s.label for s in sounds if s.is_target and is_overlapping(interval, s)]
    if not labels:
        return Review(event["number"], "rejected")
    if event["label"] in labels:
        return Review(event["number"], "confirmed")
    return Review(event["number"], "relabelled", labels[0])


def retrain_model(model_path: Path, samples, sounds: list[Sound], directory: Path) -> Path:
    """Return the path of a model that is trained on the original data and the reviews."""
    recording, store, heard, output = (
        directory / name for name in ("site.wav", "store", "heard", "better.safetensors")
    )
    write_audio(recording, samples[: REVIEWED_S * RATE_HZ], RATE_HZ)
    run_command("analyze", recording, "--model", model_path, "--topics", "event", "--store", store)
    with closing(EventTable(store)) as table:
        table.save_reviews([simulate_review(e, sounds) for e in table.iter_events(EventFilter())])
    run_command("events", store, "--training", heard)
    run_command("train", "classifier", model_path.with_suffix(".csv"), heard, "-o", output)
    return output


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as directory:
        arguments.cache = arguments.cache or Path(directory)
        (samples, sounds), *later_scenes = (
            load_scene(arguments, "mono", seed) for seed in arguments.seeds
        )
        original_path = get_model_path(arguments, arguments.backgrounds[0])
        retrained_path = retrain_model(original_path, samples, sounds, Path(directory))
        for name, path in (("original", original_path), ("retrained", retrained_path)):
            second_half = [
                [item for item in items if item.start_s >= REVIEWED_S]
                for items in (detect_events(samples, "mono", path), sounds)
            ]
            later_runs = [(detect_events(x, "mono", path), truth) for x, truth in later_scenes]
            for title, runs in (("second half", [second_half]), ("other seeds", later_runs)):
                if runs:
                    found_line, false_line, *_ = format_scores(runs, "mono", has_model=True)
                    # The hourly rate assumes whole scenes, so only the count is printed.
                    false_count = false_line.rpartition("(")[2].rstrip(")")
                    print(f"{name}, {title}: {found_line}; false: {false_count}", flush=True)


if __name__ == "__main__":
    main()
