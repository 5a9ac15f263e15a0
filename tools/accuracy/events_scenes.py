"""The yard benchmark's scenes and training sets: real sounds and weather at a simulated array."""

import csv
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.signal import oaconvolve

from rtacoustic.files.audio import read_audio
lazy from rtacoustic.simulate.propagation import FreeField
lazy from rtacoustic.simulate.room import Room

RATE_HZ = 16000
TARGET_COUNT, UNHEARD_COUNT = 45, 72
SOUND_INTERVAL_S, LEAD_IN_S, DURATION_S = 9, 20, 18 * 60
SNR_RANGE_DB = (5, 20)
WEATHER_RMS, SENSOR_NOISE_RMS, WEATHER_SIDE_COUNT = 0.003, 0.0001, 8
WEATHER_LABELS = ("chirping_birds", "crickets", "rain", "sea_waves", "wind")
FRAME_LENGTH, CROSSFADE_LENGTH = RATE_HZ // 50, RATE_HZ // 2
ACTIVE_RANGE_DB = 20  # frames this close to the loudest define a sound's level, onset and end


class Split(NamedTuple):
    """The `fold` of the target and weather clips is heard in scenes; the other folds train."""

    fold: str
    seed: int
    target_labels: tuple[str, ...]
    unheard_labels: tuple[str, ...]


SPLITS = {
    "tuning": Split(
        "1",
        0,
        ("baby_cry", "chainsaw", "clock_tick", "dog_bark", "rooster"),
        (
            *("breathing", "can_opening", "clapping", "door_wood_creaks", "footsteps", "hen"),
            *("pig", "pouring_water", "washing_machine"),
        ),
    ),
    "test": Split(
        "4",
        1000,
        ("chainsaw", "dog_bark", "fire_crackling", "helicopter", "person_sneeze"),
        (
            *("brushing_teeth", "clock_alarm", "drinking_sipping", "insects", "keyboard_typing"),
            *("mouse_click", "sheep", "snoring", "toilet_flush", "water_drops"),
        ),
    ),
}

_SQUARE_M = ((-2.5, -2.5, 0), (2.5, -2.5, 0), (2.5, 2.5, 0), (-2.5, 2.5, 0))
ARRAYS_M = {
    "mono": ((0, 0, 0),),
    "64mm": ((-0.032, 0, 0), (0, -0.032, 0), (0.032, 0, 0), (0, 0.032, 0)),
    "line": ((-0.09, 0, 0), (-0.03, 0, 0), (0.03, 0, 0), (0.09, 0, 0)),
    "tetrahedron": (
        *((0.05, 0.05, 0.05), (0.05, -0.05, -0.05)),
        *((-0.05, 0.05, -0.05), (-0.05, -0.05, 0.05)),
    ),
    "square": _SQUARE_M,
    "square-inside": _SQUARE_M,  # the sounds are between the sensors, and get positions
}
ROOM_SIZE_M, ROOM_CORNER_M = (14.0, 13.0, 4.0), (-6.8, -6.3, -1.4)


class Sound(NamedTuple):
    """The ground truth of one sound. Times are those at the array's centre."""

    label: str
    is_target: bool
    start_s: float
    end_s: float
    snr_db: float
    azimuth_deg: float
    x_m: float
    y_m: float


def read_clip_table(data_directory: Path) -> list[dict]:
    """Return the rows of both label tables, with an absolute `file`."""
    return [
        row | {"file": (data_directory / name / row["file"]).resolve()}
        for name in ("esc10", "esc50_part")
        for row in csv.DictReader((data_directory / name / "labels.csv").read_text().splitlines())
    ]


def split_clips(data_directory: Path, split: Split) -> tuple[list[dict], list[dict]]:
    """Return the scene's clips and the training clips, which share no original recording."""
    clips = read_clip_table(data_directory)
    scene_clips = [
        clip
        for clip in clips
        if clip["label"] in split.unheard_labels
        or (clip["fold"] == split.fold and clip["label"] in split.target_labels + WEATHER_LABELS)
    ]
    scene_groups = {clip["group"] for clip in scene_clips}
    return scene_clips, [clip for clip in clips if clip["group"] not in scene_groups]


def write_training_table(
    path: Path, data_directory: Path, split: Split, include_other_sounds: bool
) -> None:
    """Write the training CSV. The other sounds are the classes that the other split leaves out."""
    background_labels = set(WEATHER_LABELS)
    if include_other_sounds:
        background_labels.update(*(other.unheard_labels for other in SPLITS.values()))
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("file", "label", "group"))
        for clip in split_clips(data_directory, split)[1]:
            if clip["label"] in split.target_labels:
                writer.writerow((clip["file"], clip["label"], clip["group"]))
            elif clip["label"] in background_labels:
                writer.writerow((clip["file"], "background", clip["group"]))


def read_sound(path: Path) -> tuple[np.ndarray, int, int]:
    """Return samples whose active frames have unit RMS, and the active part's start and end."""
    samples = read_audio(path, RATE_HZ)[0][:, 0]
    samples = samples[: len(samples) // FRAME_LENGTH * FRAME_LENGTH] - samples.mean()
    powers = np.square(samples).reshape(-1, FRAME_LENGTH).mean(axis=1)
    active = np.flatnonzero(powers > powers.max() * 10 ** (-ACTIVE_RANGE_DB / 10))
    return (
        samples / np.sqrt(powers[active].mean()),
        int(active[0]) * FRAME_LENGTH,
        int(active[-1] + 1) * FRAME_LENGTH,
    )


def apply_fades(samples: np.ndarray, fade_length: int) -> np.ndarray:
    """Return `samples` with an equal-power fade at each end."""
    indices = np.arange(len(samples), dtype=np.float32)
    return samples * np.sqrt(np.minimum(np.minimum(indices, indices[::-1]) / fade_length, 1))


def propagate_sound(samples, source_m, sensors_m, rt60_s) -> np.ndarray:
    """Return (samples, sensors), with no delay at the origin and unit mean energy gain."""
    sensors_m = np.array(sensors_m, float)
    if rt60_s:
        room = Room(ROOM_SIZE_M, rt60_s, ROOM_CORNER_M)
        responses = room.compute_impulse_responses(RATE_HZ, source_m, sensors_m)
    else:
        responses = FreeField().propagate_sound(np.eye(1, 64)[0], RATE_HZ, source_m, sensors_m)
    responses = responses / np.sqrt(np.square(responses).sum(axis=0).mean())
    delay = round(np.linalg.norm(source_m) / FreeField().sound_speed_mps * RATE_HZ)
    return oaconvolve(samples[:, None], responses.astype(np.float32), axes=0)[delay:]


def compute_position_m(azimuth_deg: float, range_m: float) -> np.ndarray:
    return range_m * np.array([np.cos(np.radians(azimuth_deg)), np.sin(np.radians(azimuth_deg)), 0])


def add_at(scene: np.ndarray, start: int, samples: np.ndarray) -> None:
    scene[start : start + len(samples)] += samples[: len(scene) - start]


def render_weather(paths, sensors_m, rt60_s, rng) -> np.ndarray:
    """Return the sum of one crossfaded sequence of random weather clips from each side."""
    clips = [
        apply_fades(sound[start:end], CROSSFADE_LENGTH)
        for sound, start, end in map(read_sound, paths)
    ]
    clips = [clip for clip in clips if len(clip) > 3 * CROSSFADE_LENGTH]
    scene = np.zeros((DURATION_S * RATE_HZ, len(sensors_m)), np.float32)
    for side in range(WEATHER_SIDE_COUNT):
        source_m = compute_position_m(10 + 360 * side / WEATHER_SIDE_COUNT, 6 if rt60_s else 30)
        # One convolution serves all the clips of a side.
        gap = np.zeros(RATE_HZ, np.float32)
        joined = np.concatenate([part for clip in clips for part in (clip, gap)])
        received = np.split(
            propagate_sound(joined, source_m, sensors_m, rt60_s),
            np.cumsum([len(clip) + len(gap) for clip in clips]),
        )
        start = 0
        while start < len(scene):
            index = rng.integers(len(clips))
            skipped = 0 if start else rng.integers(len(clips[index]) - CROSSFADE_LENGTH)
            add_at(scene, start, received[index][skipped:])
            start += len(clips[index]) - skipped - CROSSFADE_LENGTH
    scene *= WEATHER_RMS / scene[::97].std()
    return scene


def render_scene(
    data_directory: Path, split: Split, array_name: str, rt60_s: float, seed: int
) -> tuple[np.ndarray, list[Sound]]:
    """Return the samples (samples, sensors) and the sounds. Every array hears the same sequence."""
    rng, sensors_m = np.random.default_rng(split.seed + seed), ARRAYS_M[array_name]
    clips = split_clips(data_directory, split)[0]
    weather_paths = [clip["file"] for clip in clips if clip["label"] in WEATHER_LABELS]
    scene = render_weather(weather_paths, sensors_m, rt60_s, rng)
    chosen_clips = []
    for labels, count in (
        (split.target_labels, TARGET_COUNT),
        (split.unheard_labels, UNHEARD_COUNT),
    ):
        candidates = rng.permutation([clip for clip in clips if clip["label"] in labels])
        chosen_clips += itertools.islice(itertools.cycle(candidates), count)
    range_limits_m = (
        (0.3, 2.2) if array_name == "square-inside" else (4, 5.5) if rt60_s else (10, 30)
    )
    if rt60_s and np.ptp(sensors_m) < 1:
        range_limits_m = (1.5, 3)
    sounds = []
    for index, clip in enumerate(rng.permutation(chosen_clips)):
        samples, onset, end = read_sound(clip["file"])
        start = round((LEAD_IN_S + SOUND_INTERVAL_S * index + rng.random()) * RATE_HZ)
        snr_db, azimuth_deg = rng.uniform(*SNR_RANGE_DB), rng.uniform(-180, 180)
        source_m = compute_position_m(azimuth_deg, rng.uniform(*range_limits_m))
        samples = apply_fades(samples, FRAME_LENGTH // 4) * (WEATHER_RMS * 10 ** (snr_db / 20))
        add_at(scene, start, propagate_sound(samples, source_m, sensors_m, rt60_s))
        sounds.append(
            Sound(
                clip["label"],
                clip["label"] in split.target_labels,
                *((start + onset) / RATE_HZ, (start + end) / RATE_HZ),
                *(snr_db, azimuth_deg, *source_m[:2].tolist()),
            )
        )
    scene += SENSOR_NOISE_RMS * rng.standard_normal(scene.shape, np.float32)
    return scene, sounds
