"""Measure events and tracks in simulated rooms, with synthetic and with real sounds."""

import argparse
import itertools
import math
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from joblib import Memory

from rtacoustic.array.angles import compute_angles_deg, spherical_to_cartesian, wrap_angle_deg
from rtacoustic.config import Config
from rtacoustic.config.geometry import Array, Locate, Region
from rtacoustic.config.models import ModelUse
from rtacoustic.files.audio import read_audio, write_audio
from rtacoustic.files.labels import Clip
from rtacoustic.files.tables import append_row, read_table
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.simulate.dataset import write_dataset
from rtacoustic.simulate.noise import add_noise, generate_diffuse_noise
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.render import SceneRenderer
from rtacoustic.simulate.room import Room, convolve_responses
from rtacoustic.simulate.scene_file import Scene, Source
from rtacoustic.simulate.shaping import compute_rms
from rtacoustic.simulate.sounds import synthesize_sound
from rtacoustic.training.array.calibration import calibrate_array
from rtacoustic.training.classifier import train_classifier, train_on_clips
from rtacoustic.training.options import TrainOptions
from tools.accuracy.localization import read_aira_scenes, read_sensor_positions

RATE_HZ = 16000
COMPACT_ARRAY_M = ((-0.032, 0, 0), (0, -0.032, 0), (0.032, 0, 0), (0, 0.032, 0))
SQUARE_ARRAY_M = ((0, 0, 0), (5, 0, 0), (5, 5, 0), (0, 5, 0))
COMPACT_ARRAY_ROOM = ((7.0, 6.0, 3.0), (-3.2, -2.7, -1.2))  # size and corner, in m
SQUARE_ARRAY_ROOM = ((8.0, 7.0, 3.0), (-1.3, -0.9, -1.2))
SOUND_KINDS = ("speech", "drone", "horn", "siren", "noise")
SUSTAINED_LABELS = ("chainsaw", "fire_crackling", "baby_cry", "helicopter", "rain", "sea_waves")
PAIR_DURATION_S, TOPICS = 5, ("bearing", "track")
# For `pairs`: room, first azimuth (deg), distance (m), elevation (deg), seed.
LAYOUTS = {
    "level": (COMPACT_ARRAY_ROOM, 12.0, 2.0, 0.0, 0),
    "raised": (((5.5, 8.0, 2.7), (-2.9, -3.4, -0.8)), 31.0, 1.8, 18.0, 1),
}


def compute_impulse_responses(room, rt60_s, source_m, sensors_m):
    return Room(room[0], rt60_s, room[1]).compute_impulse_responses(RATE_HZ, source_m, sensors_m)


def run_pipeline(config, samples, topics):
    pipeline = Pipeline(config, RATE_HZ, samples.shape[1], topics=topics)
    return pipeline.process(samples) + pipeline.flush()


def scale_to_rms(samples, target_rms=0.02):
    return (samples * (target_rms / compute_rms(samples))).astype(np.float32)


def claps(args):
    """50 claps of varied level from ten positions, at RT60 0.6 s and 20 dB SNR."""
    rng = np.random.default_rng(0)
    region = Region(x=(0, 5), y=(0, 5))
    circle_positions_m = [spherical_to_cartesian(azimuth, 2) for azimuth in rng.uniform(0, 360, 10)]
    interior_positions_m = [np.append(rng.uniform(0.5, 4.5, 2), 0) for _ in range(10)]
    cases = (
        ("64 mm", Config(array=Array(COMPACT_ARRAY_M)), COMPACT_ARRAY_ROOM, circle_positions_m),
        (
            "5 m square",
            Config(array=Array(SQUARE_ARRAY_M), locate=Locate(region_m=region)),
            SQUARE_ARRAY_ROOM,
            interior_positions_m,
        ),
    )
    for (name, config, room, source_positions_m), gap_s in itertools.product(cases, (1.5, 0.5)):
        impulse_responses = [
            compute_impulse_responses(room, 0.6, position_m, config.array.positions_m)
            for position_m in source_positions_m
        ]
        onsets_s = 1 + np.cumsum(gap_s * rng.uniform(0.85, 1.15, 50))
        mix = np.zeros((round((onsets_s[-1] + 4) * RATE_HZ), 4))
        for index, onset_s in enumerate(onsets_s):
            received = convolve_responses(
                synthesize_sound("clap", 0.05, RATE_HZ, rng), impulse_responses[index % 10]
            )
            start = round(onset_s * RATE_HZ)
            mix[start : start + len(received)] += received * 10 ** (rng.uniform(-3, 3) / 20)
        events = run_pipeline(config, add_noise(scale_to_rms(mix, 0.005), 20), ["event"])
        starts = [event for event in events if event.phase == "start"]
        errors = {}
        for event in starts:
            index = int(np.abs(onsets_s - event.start_s).argmin())
            if abs(onsets_s[index] - event.start_s) < 0.05:
                errors[index] = compute_clap_error(event, source_positions_m[index % 10], config)
        median, p90 = np.percentile(list(errors.values()), [50, 90], method="nearest")
        unit = " cm" if config.locate.region_m else "°"
        print(
            f"{name}, {gap_s} s apart: {len(errors)} of 50 found, {len(starts) - len(errors)} "
            f"other events; median error {median:.1f}{unit}, 90th percentile {p90:.1f}{unit}"
        )


def compute_clap_error(event, position_m, config):
    if config.locate.region_m:
        return (
            math.inf
            if event.x_m is None
            else 100 * math.dist((event.x_m, event.y_m), position_m[:2])
        )
    azimuth_deg = compute_angles_deg(position_m)[0]
    return (
        math.inf
        if event.azimuth_deg is None
        else abs(wrap_angle_deg(event.azimuth_deg - azimuth_deg))
    )


def train_synthetic_model(cache_directory):
    path = cache_directory / "synthetic.safetensors"
    if not path.exists():
        sources = tuple(Source(sound=kind) for kind in SOUND_KINDS)
        scene = Scene(sources=sources, seconds=2, snr_db=(15, 40), takes=20, separate=True, seed=1)
        with tempfile.TemporaryDirectory() as directory:
            write_dataset(SceneRenderer(scene), Path(directory))
            train_classifier(Path(directory), TrainOptions(evaluate=False)).classifier.save(path)
    return path


def prepare_real_sounds(data_directory, cache_directory):
    """Return a model trained on esc10 folds 1-4 and four sentences, and the held-out sounds."""
    training_clips, held_out = [], defaultdict(list)
    for row in read_table(data_directory / "esc10/labels.csv").rows:
        if row.get_text("fold") != "5":
            training_clips.append(
                Clip(row.get_path(), row.get_text("label"), group=row.get_text("group"))
            )
        elif row.get_text("label") in SUSTAINED_LABELS:
            held_out[row.get_text("label")].append(read_audio(row.get_path(), RATE_HZ)[0][:, 0])
    sentences = sorted(data_directory.glob("dry/cmu_arctic*"))
    held_out_sentences = sentences[2::3]  # one per speaker
    training_clips += [Clip(path, "speech") for path in sentences if path not in held_out_sentences]
    voice = np.concatenate([read_audio(path, RATE_HZ)[0][:, 0] for path in held_out_sentences])
    held_out["speech"] = [np.roll(voice, -RATE_HZ * shift) for shift in range(8)]
    path = cache_directory / "real.safetensors"
    if not path.exists():
        train_on_clips(training_clips, TrainOptions(evaluate=False)).classifier.save(path)
    return path, held_out


def clips(args):
    """Real 5 s clips on one channel, 4 s apart, 26 dB above real room noise."""
    if not args.data:
        return print("needs --data")
    model, sounds = prepare_real_sounds(args.data, args.cache)
    labelled_sounds = [
        (label, np.resize(sounds[label][k], 5 * RATE_HZ)) for k in range(8) for label in sounds
    ]
    stream = np.concatenate(
        [np.pad(scale_to_rms(sound), (4 * RATE_HZ, 0)) for _, sound in labelled_sounds]
    )
    noise = read_audio(args.data / "room_noise/indoor_noise.flac", RATE_HZ, start_s=0.5)[0][:, 0]
    stream += scale_to_rms(np.resize(np.append(noise, noise[::-1]), len(stream)), 0.001)
    for name, config in (("no model", Config()), ("model", Config(classify=ModelUse(model)))):
        events_by_clip = defaultdict(list)
        for event in run_pipeline(config, stream[:, None], ["event"]):
            if event.phase == "end":
                index, offset_s = divmod(event.start_s - 3.8, 9)
                events_by_clip[int(index) if offset_s < 5.3 else None].append(event)
        false_alarms, counts = (
            events_by_clip.pop(None, []),
            [len(events) for events in events_by_clip.values()],
        )
        longest = {
            n: max(events, key=lambda e: e.end_s - e.start_s)
            for n, events in events_by_clip.items()
        }
        correct_count = sum(
            event.label == labelled_sounds[index][0] for index, event in longest.items()
        )
        print(
            f"{name}: {len(events_by_clip)} of {len(labelled_sounds)} found, "
            f"{counts.count(1)} as one event, "
            f"{sum(counts)} events in all, {len(false_alarms)} in the noise"
            + f"; {correct_count} correctly labelled"
            * (name == "model")
        )


def generate_pair_scenes(sounds, rt60_s, scene_count, layout="level"):
    """Yield (labels, azimuths, source signals) for two equal-level sounds 90° apart."""
    room, first_deg, distance_m, elevation_deg, seed = LAYOUTS[layout]
    rng = np.random.default_rng(seed)
    azimuths_deg = np.arange(8) * 45 + first_deg
    impulse_responses = [
        compute_impulse_responses(
            room, rt60_s, spherical_to_cartesian(a, distance_m, elevation_deg), COMPACT_ARRAY_M
        )
        for a in azimuths_deg
    ]
    for index, labels in zip(
        range(scene_count), itertools.cycle(itertools.combinations(sounds, 2))
    ):
        azimuth_indices = [index % 8, (index + 2) % 8]
        received = [
            scale_to_rms(
                convolve_responses(
                    np.resize(sounds[label][rng.integers(8)], PAIR_DURATION_S * RATE_HZ),
                    impulse_responses[azimuth_index],
                )
            )
            for label, azimuth_index in zip(labels, azimuth_indices, strict=True)
        ]
        yield (
            labels,
            azimuths_deg[azimuth_indices],
            [source_signal[: PAIR_DURATION_S * RATE_HZ] for source_signal in received],
        )


def generate_pair_sets(args):
    synthetic_sounds = {
        kind: [synthesize_sound(kind, PAIR_DURATION_S, RATE_HZ, 1000 + seed) for seed in range(8)]
        for kind in SOUND_KINDS
    }
    yield "synthetic", train_synthetic_model(args.cache), synthetic_sounds, 20
    if args.data:
        yield "real", *prepare_real_sounds(args.data, args.cache), 42


def pairs(args):
    """Two simultaneous sources on the 64 mm array, at 20 dB SNR."""
    cases = itertools.product(generate_pair_sets(args), args.layout, args.rt60)
    for (name, model, sounds, scene_count), layout, rt60_s in cases:
        config = Config(
            array=Array(COMPACT_ARRAY_M), locate=Locate(max_sources=2), classify=ModelUse(model)
        )
        totals = Counter()
        for labels, azimuths_deg, source_signals in generate_pair_scenes(
            sounds, rt60_s, scene_count, layout
        ):
            messages = run_pipeline(config, add_noise(sum(source_signals), 20), TOPICS)
            totals += score_pair(messages, labels, azimuths_deg, source_signals)
            for label, source_signal in zip(labels, source_signals, strict=True):
                totals += score_single_source(
                    run_pipeline(config, add_noise(source_signal, 17), TOPICS), label
                )
        print(
            f"{name}, {layout}, RT60 {rt60_s} s, {scene_count} pairs: both within 10° in "
            f"{totals['track'] / totals['windows']:.0%} of windows by track and "
            f"{totals['bearing'] / totals['windows']:.0%} by bearing; correct label "
            f"{totals['correct_count'] / totals['labelled']:.0%}; "
            f"{totals['ids'] / scene_count:.1f} ids a pair. Each sound alone: correct label "
            f"{totals['single_correct_count'] / totals['single_labelled_count']:.0%}, "
            "a second bearing in "
            f"{totals['false_bearing_count'] / totals['single_bearing_count']:.1%} of windows, "
            "a second track in "
            f"{totals['false_track_count'] / (2 * scene_count):.0%} of scenes",
            flush=True,
        )


def score_single_source(messages, label):
    ranks = [message.rank for message in messages if message.topic == "bearing"]
    tracks = [message for message in messages if message.topic == "track"]
    track_labels = [track.label for track in tracks if track.label]
    return Counter(
        single_bearing_count=ranks.count(0),
        false_bearing_count=ranks.count(1),
        false_track_count=int(len({track.id for track in tracks}) > 1),
        single_labelled_count=len(track_labels),
        single_correct_count=track_labels.count(label),
    )


def score_pair(messages, labels, azimuths_deg, source_signals):
    """Score the 256 ms windows in which both sources are within 10 dB of their peak power."""
    starts = range(0, PAIR_DURATION_S * RATE_HZ - 4095, 2048)
    powers = np.array(
        [
            [compute_rms(source_signal[start : start + 4096]) ** 2 for start in starts]
            for source_signal in source_signals
        ]
    )
    active_windows = np.flatnonzero(
        np.all(powers > powers.max(axis=1, keepdims=True) / 10, axis=0)
    ).tolist()
    totals, matched_labels = Counter(windows=len(active_windows)), defaultdict(set)
    totals["ids"] = len({message.id for message in messages if message.topic == "track"})
    for message in messages:
        window = round(message.start_s * RATE_HZ / 2048)
        for label, azimuth_deg in zip(labels, azimuths_deg, strict=True):
            if (
                window in active_windows
                and abs(wrap_angle_deg((message.azimuth_deg or 0) - azimuth_deg)) <= 10
            ):
                matched_labels[message.topic, window].add(label)
                if message.topic == "track" and message.label is not None:
                    totals.update(labelled=1, correct_count=int(message.label == label))
    totals.update(topic for (topic, _), matches in matched_labels.items() if len(matches) == 2)
    return totals


def load_real_arrays(data_directory):
    """Yield (name, array settings, single-source (azimuth, samples) pairs) per real array."""
    directory, clips_by_azimuth = data_directory / "ntnu_tri", defaultdict(list)
    for row in read_table(directory / "truth.csv").rows:
        samples = read_audio(row.get_path(), RATE_HZ)[0][800:-800]
        clips_by_azimuth[row.get_number("azimuth_deg")].append(samples - samples.mean(axis=0))
    recordings = [
        (azimuth_deg, np.concatenate(clips)) for azimuth_deg, clips in clips_by_azimuth.items()
    ]
    yield "ntnu_tri", Array(read_sensor_positions(directory).tolist()), recordings
    directory, central_channels, recordings = data_directory / "polimi_rir", slice(6, 10), []
    sensors_m = read_sensor_positions(directory)[central_channels]
    sounds = [read_audio(path, RATE_HZ)[0][:, 0] for path in sorted(data_directory.glob("dry/*"))]
    for row, sound in zip(read_table(directory / "truth.csv").rows, itertools.cycle(sounds)):
        position_m = np.array([row.get_number("x_refit"), row.get_number("y_refit"), 0])
        received = convolve_responses(
            np.resize(sound, PAIR_DURATION_S * RATE_HZ),
            read_audio(row.get_path(), RATE_HZ)[0][:, central_channels],
        )
        recordings.append(
            (compute_angles_deg(position_m - np.mean(sensors_m, axis=0))[0], received)
        )
    yield "polimi_rir 7-10", Array(sensors_m.tolist(), facing=(1, 0)), recordings


def mixes(args):
    """Mixtures of two recordings from a real array, at equal levels and 40° to 110° apart."""
    if not args.data:
        return print("needs --data")
    for name, array, recordings in load_real_arrays(args.data):
        config, totals = Config(array=array, locate=Locate(max_sources=2)), Counter()
        recordings = [
            (a, scale_to_rms(np.resize(x, (PAIR_DURATION_S * RATE_HZ, x.shape[1]))))
            for a, x in recordings
        ]
        for pair in itertools.combinations(recordings, 2):
            azimuths_deg, source_signals = zip(*pair, strict=True)
            if 40 <= abs(wrap_angle_deg(azimuths_deg[0] - azimuths_deg[1])) <= 110:
                messages = run_pipeline(config, add_noise(sum(source_signals), 30), TOPICS)
                totals += score_pair(messages, "ab", azimuths_deg, source_signals) + Counter(
                    pairs=1
                )
        for _, source_signal in recordings:
            totals += score_single_source(
                run_pipeline(config, add_noise(source_signal, 30), TOPICS), None
            )
        print(
            f"{name}, {totals['pairs']} pairs: both within 10° in "
            f"{totals['track'] / totals['windows']:.0%} of windows by track and "
            f"{totals['bearing'] / totals['windows']:.0%} by bearing. Alone: a second bearing in "
            f"{totals['false_bearing_count'] / totals['single_bearing_count']:.1%} of windows, "
            "a second track in "
            f"{totals['false_track_count']} of {len(recordings)}"
        )


def generate_real_scenes(data_directory):
    """Yield (name, array settings, true azimuths, samples): AIRA, lone sources, and pairs."""
    for name, sensors_m, azimuths_deg, samples in read_aira_scenes(data_directory):
        yield name, Array(sensors_m.tolist()), azimuths_deg, samples
    for name, array, recordings in load_real_arrays(data_directory):
        recordings = [
            (a, scale_to_rms(np.resize(x, (2 * PAIR_DURATION_S * RATE_HZ, x.shape[1]))))
            for a, x in recordings
        ]
        pairs = [
            pair
            for pair in itertools.combinations(recordings, 2)
            if name != "ntnu_tri" and 40 <= abs(wrap_angle_deg(pair[0][0] - pair[1][0])) <= 110
        ]
        for sources in [[recording] for recording in recordings] + pairs:
            azimuths_deg, source_signals = zip(*sources, strict=True)
            scene_name = f"{name} at {', '.join(f'{a:.0f}°' for a in azimuths_deg)}"
            yield scene_name, array, azimuths_deg, add_noise(sum(source_signals), 30)


def score_real_scene(tracks, azimuths_deg, duration_s):
    """Count track messages over 20° from every source, and sources tracked within 15°.

    A source is counted in each window after the first second.
    """
    separations_deg = np.abs(
        wrap_angle_deg(np.subtract.outer([t.azimuth_deg or 0 for t in tracks], azimuths_deg))
    )
    found = {
        (tracks[row].start_s, column)
        for row, column in np.argwhere(separations_deg <= 15)
        if tracks[row].start_s >= 1
    }
    window_count = np.count_nonzero(np.arange(0, duration_s - 0.2559, 0.128) >= 1)
    return Counter(
        messages=len(tracks),
        false=np.count_nonzero(separations_deg.min(axis=1) > 20),
        found=len(found),
        expected=window_count * len(azimuths_deg),
    )


def talkers(args):
    """Real scenes with `max_sources: 4`: sources found, and false track messages."""
    if not args.data:
        return print("needs --data")
    scores_by_set = defaultdict(dict)
    for name, array, azimuths_deg, samples in generate_real_scenes(args.data):
        config = Config(array=array, locate=Locate(max_sources=4))
        tracks = [track for track in run_pipeline(config, samples, ["track"]) if not track.ended]
        score = score_real_scene(tracks, azimuths_deg, len(samples) / RATE_HZ)
        scores_by_set[name.replace("/", " ").split()[0]][name] = score
    scores_by_set["all"] = {k: v for scores in scores_by_set.values() for k, v in scores.items()}
    for set_name, scores in scores_by_set.items():
        totals = sum(scores.values(), Counter())
        worst_fraction, worst_name = max(
            (score["false"] / max(score["messages"], 1), name) for name, score in scores.items()
        )
        print(
            f"{set_name}, {len(scores)} scenes: {totals['found'] / totals['expected']:.1%} found, "
            f"{totals['false'] / totals['messages']:.1%} false; "
            f"worst {worst_fraction:.0%} ({worst_name})"
        )


def crossings(args):
    """Two sources whose paths cross 2 m from the 64 mm array, in free field."""
    kinds = (("speech", "drone"), ("drone", "noise"), ("speech", "speech"))
    for duration_s in (15, 6, 3):
        preserved_counts = [
            sum(are_ids_preserved(pair, duration_s, seed) for seed in range(7)) for pair in kinds
        ]
        counts = ", ".join(
            f"{' and '.join(pair)} {n}" for pair, n in zip(kinds, preserved_counts, strict=True)
        )
        print(f"at {120 / duration_s:g}°/s each, both keep their ids, of 7 trials: {counts}")


def are_ids_preserved(kinds, duration_s, seed):
    """Return True if each source has its own track ID, the same before and after crossing."""
    arcs_deg = np.linspace(-60, 60, 25) * [[1], [-1]] + 50 * seed
    rng = np.random.default_rng(seed)
    source_signals = [
        FreeField().propagate_sound(
            synthesize_sound(kind, duration_s, RATE_HZ, rng),
            RATE_HZ,
            [spherical_to_cartesian(a, 2) for a in arc],
            COMPACT_ARRAY_M,
        )[: duration_s * RATE_HZ]
        for kind, arc in zip(kinds, arcs_deg, strict=True)
    ]
    mix = add_noise(scale_to_rms(sum(source_signals)), 20)
    tracks = run_pipeline(
        Config(array=Array(COMPACT_ARRAY_M), locate=Locate(max_sources=2)), mix, ["track"]
    )
    ids = [set(), set()]
    for track, (matched_ids, arc) in itertools.product(tracks, zip(ids, arcs_deg, strict=True)):
        time_fraction = (track.start_s + track.end_s) / 2 / duration_s
        truth_deg = np.interp(time_fraction, np.linspace(0, 1, 25), arc)
        if (
            abs(time_fraction - 0.5) > 1 / 6
            and abs(wrap_angle_deg(track.azimuth_deg - truth_deg)) < 10
        ):
            matched_ids.add(track.id)
    return len(ids[0]) == len(ids[1]) == 1 and ids[0] != ids[1]


def quiet(args):
    """False alarms: events detected in noise only."""
    white_noise = np.random.default_rng(0).standard_normal((600 * RATE_HZ, 4), np.float32)
    spectrum = np.fft.rfft(white_noise[:, :1], axis=0)
    brown_noise = np.fft.irfft(
        spectrum / (1 + np.arange(len(spectrum))[:, None] / 600 / 10), axis=0
    )
    cases = {
        "10 min of white noise": (Config(array=Array(COMPACT_ARRAY_M)), white_noise),
        "10 min of rumble, no array": (Config(), brown_noise),
        "2 min of diffuse noise": (
            Config(array=Array(COMPACT_ARRAY_M)),
            generate_diffuse_noise(120 * RATE_HZ, RATE_HZ, COMPACT_ARRAY_M),
        ),
    }
    for path in sorted(args.data.glob("room_noise/*.flac")) if args.data else ():
        samples = read_audio(path, RATE_HZ)[0]
        cases[f"{len(samples) / RATE_HZ:.0f} s of {path.stem} (real), no array"] = Config(), samples
    for name, (config, samples) in cases.items():
        events = run_pipeline(config, scale_to_rms(samples, 0.003), ["event"])
        print(f"{name}: {sum(event.phase == 'start' for event in events)} events")


def calibration(args):
    """Six claps at RT60 0.4 s, with azimuths known within 2°, on randomly miswired 64 mm arrays."""
    correct_count, errors_deg = 0, []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        true_m = COMPACT_ARRAY_M + rng.normal(0, 0.002, (4, 3)) * [1, 1, 0]
        order, signs = rng.permutation(4), np.where(np.arange(4) == rng.integers(5), -1, 1)
        with tempfile.TemporaryDirectory() as directory:
            for azimuth_deg in range(0, 360, 60):
                position_m = spherical_to_cartesian(
                    azimuth_deg + rng.uniform(-2, 2), 1.5, rng.uniform(0, 20)
                )
                clap = np.pad(synthesize_sound("clap", 0.05, RATE_HZ, rng), 4000)
                received = (
                    convolve_responses(
                        clap, compute_impulse_responses(COMPACT_ARRAY_ROOM, 0.4, position_m, true_m)
                    )
                    * signs
                )
                path = Path(directory, f"{azimuth_deg}.wav")
                write_audio(path, add_noise(scale_to_rms(received[:, order], 0.005), 20), RATE_HZ)
                append_row(
                    Path(directory, "survey.csv"), {"file": path.name, "azimuth_deg": azimuth_deg}
                )
            result = calibrate_array(Path(directory), Config(array=Array(COMPACT_ARRAY_M)))
        channels, inverted = (
            result.config.input.channels or (1, 2, 3, 4),
            result.config.array.inverted,
        )
        correct_count += (channels, inverted) == (
            tuple(order.argsort() + 1),
            tuple(np.flatnonzero(signs < 0) + 1),
        )
        errors_deg.append([result.errors_before[:, 0], result.errors_after[:, 0]])
    before, after = np.median(errors_deg, axis=(0, 2))
    print(
        f"{correct_count} of 10 wired correctly; "
        f"median error {before:.1f}° before, {after:.1f}° after"
    )


def cost(args):
    """CPU time that each topic adds to bearings and classes, in ms per second of audio."""
    _, model, sounds, _ = next(generate_pair_sets(args))
    scenes = [source_signals for _, _, source_signals in generate_pair_scenes(sounds, 0.3, 10)]
    for source_count, topic in ((1, "track"), (1, "event"), (2, "track")):
        config = Config(
            array=Array(COMPACT_ARRAY_M),
            locate=Locate(max_sources=source_count),
            classify=ModelUse(model),
        )
        samples = add_noise(
            np.concatenate([sum(source_signals[:source_count]) for source_signals in scenes]), 20
        )
        baseline_s, total_s = (
            min(
                measure_cpu_time_s(config, samples, ["bearing", "class", *extra_topics])
                for _ in range(7)
            )
            for extra_topics in ([], [topic])
        )
        print(
            f"{topic}, {source_count} at once: "
            f"{1000 * (total_s - baseline_s) * RATE_HZ / len(samples):.2f}"
        )


def measure_cpu_time_s(config, samples, topics):
    pipeline = Pipeline(config, RATE_HZ, samples.shape[1], topics=topics)
    start_s = time.process_time()
    pipeline.process(samples)
    return time.process_time() - start_s


PARTS = {
    part.__name__: part
    for part in (claps, clips, pairs, mixes, talkers, crossings, quiet, calibration, cost)
}


def main():
    global compute_impulse_responses
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument(
        "--data", type=Path, help="the public recordings; without it, synthetic only"
    )
    parser.add_argument("--rt60", type=float, nargs="+", default=[0.3, 0.6], help="for pairs")
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="for pairs")
    parser.add_argument("--cache", type=Path, help="directory for cached responses and models")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        args.cache = args.cache or Path(temporary_directory)
        compute_impulse_responses = Memory(args.cache, verbose=0).cache(compute_impulse_responses)
        for name in args.parts or PARTS:
            print(f"\n{name}: {PARTS[name].__doc__}")
            PARTS[name](args)


if __name__ == "__main__":
    main()
