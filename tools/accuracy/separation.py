"""Measure source separation through `rtacoustic separate`, with no direction given.

SDR allows the dry source a 64 ms filter and leaves out the first 2 s. A talker is scored on the sum
of the tracks within 20° of it; a talker without a track gains 0 dB.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from joblib import Memory
from pystoi import stoi
from scipy.linalg import solve_toeplitz
from scipy.signal import correlate

from rtacoustic.array.angles import spherical_to_cartesian, wrap_angle_deg
from rtacoustic.cli.separate import separate_recordings
from rtacoustic.config import Config
from rtacoustic.config.geometry import Array, Locate
from rtacoustic.files.audio import read_audio, write_audio
from rtacoustic.files.tables import read_table
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.simulate.noise import add_noise, generate_diffuse_noise
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.room import convolve_responses
from tools.accuracy import tracks
from tools.accuracy.tracks import COMPACT_ARRAY_M, COMPACT_ARRAY_ROOM, RATE_HZ, scale_to_rms

FILTER_LENGTH, SKIPPED_LENGTH, MAX_LAG = 1024, 2 * RATE_HZ, 4000
AZIMUTH_PAIRS_DEG = ((20, 110), (245, 155), (310, 40), (180, 270))
SENTENCES = {  # the prompts of the CMU ARCTIC recordings
    "aew": "Author of the danger trail, Philip Steels, etc. Not at this particular case, Tom, "
    "apologized Whittemore. For the twentieth time that evening the two men shook hands.",
    "axb": "Lord, but I'm glad to see you again, Phil. Will we ever forget it. God bless 'em, I "
    "hope I'll go on seeing them forever.",
}


def compute_sdr_db(estimate, dry):
    """Return the BSS Eval SDR: the part of `estimate` that is a filtered `dry`, over the rest."""
    length = min(len(estimate), len(dry))
    estimate, dry = (np.asarray(x[SKIPPED_LENGTH:length], float) for x in (estimate, dry))
    zero_lag = len(dry) - 1
    autocorrelation = correlate(dry, dry)[zero_lag:][:FILTER_LENGTH]
    autocorrelation[0] *= 1 + 1e-9
    correlation = correlate(estimate, dry)[zero_lag - MAX_LAG :]
    direct_lag = np.abs(correlation[: 2 * MAX_LAG]).argmax()
    correlation = correlation[max(direct_lag - 64, 0) :][:FILTER_LENGTH]
    target_energy = solve_toeplitz(autocorrelation, correlation) @ correlation
    return 10 * np.log10(target_energy / (estimate @ estimate - target_energy))


def run_separate(samples, settings):
    """Return (azimuth, signal on the input's time axis) for each track."""
    with tempfile.TemporaryDirectory() as name:
        recording, config, output = (Path(name, n) for n in ("mix.wav", "array.yaml", "out"))
        write_audio(recording, samples, RATE_HZ)
        config.write_text(json.dumps(settings))
        separate_recordings([recording], config, output)
        if len((output / "tracks.csv").read_text().splitlines()) == 1:
            return []
        results = []
        for row in read_table(output / "tracks.csv").rows:
            signal, start = read_audio(row.get_path())[0][:, 0], row.get_number("start_s") * RATE_HZ
            signal = np.pad(signal, (round(start), len(samples) - round(start) - len(signal)))
            results.append((float(row.get_text("azimuth_deg") or "nan"), signal))
        return results


def separate_talkers(samples, sensors_m, azimuths_deg):
    """Return each talker's signal, or the first microphone's if it has no track."""
    results = run_separate(samples, {"array": {"positions_m": sensors_m}})
    matches = (
        [signal for found_deg, signal in results if abs(wrap_angle_deg(found_deg - true_deg)) < 20]
        for true_deg in azimuths_deg
    )
    return [sum(signals) if signals else samples[:, 0] for signals in matches]


def compute_gains_db(estimates, microphone, dry_signals):
    return [
        compute_sdr_db(estimate, dry) - compute_sdr_db(microphone, dry)
        for estimate, dry in zip(estimates, dry_signals, strict=True)
    ]


def read_voices(data_directory, duration_s=None):
    """Return each talker's three sentences, repeated to `duration_s` or padded to equal length."""
    voices = [
        np.concatenate(
            [
                read_audio(p, RATE_HZ)[0][:, 0]
                for p in sorted(data_directory.glob(f"dry/*_{name}_*"))
            ]
        )
        for name in SENTENCES
    ]
    if duration_s:
        return [np.resize(voice, duration_s * RATE_HZ) for voice in voices]
    return [np.pad(voice, (0, max(map(len, voices)) - len(voice))) for voice in voices]


def render_talkers(voices, azimuths_deg, rt60_s):
    """Return the mixture of equally loud talkers 1.5 m from the 64 mm array, without noise."""
    responses = (
        tracks.compute_impulse_responses(
            COMPACT_ARRAY_ROOM, rt60_s, spherical_to_cartesian(azimuth_deg, 1.5), COMPACT_ARRAY_M
        )
        for azimuth_deg in azimuths_deg
    )
    return sum(
        scale_to_rms(convolve_responses(voice, response)[: len(voice)])
        for voice, response in zip(voices, responses, strict=True)
    )


def measure_aira(args):
    """SDR gain on real recordings of loudspeakers around three microphones."""
    directory, scene_gains_db = args.data / "aira", []
    for name, truth in json.loads((directory / "truth.json").read_text()).items():
        samples = read_audio(directory / name)[0]
        dry = [read_audio(p)[0][:, 0] for p in sorted(directory.glob(f"{Path(name).stem}.dry*"))]
        estimates = separate_talkers(samples, truth["mics_m"], truth["azimuths_deg"])
        gains_db = compute_gains_db(estimates, samples[:, 0], dry)
        print(f"{name}: {np.mean(gains_db):.1f} dB {np.round(gains_db, 1)}")
        scene_gains_db += [np.mean(gains_db)] * (len(dry) > 1)
    print(f"mean of the scenes with two or more talkers: {np.mean(scene_gains_db):.1f} dB")


def measure_rooms(args):
    """SDR gain for two talkers 90° apart in a simulated room, at 30 dB SNR."""
    voices = read_voices(args.data, 12)
    for rt60_s in (0.3, 0.6):
        gains_db = []
        for azimuths_deg in AZIMUTH_PAIRS_DEG:
            samples = add_noise(render_talkers(voices, azimuths_deg, rt60_s), 30)
            estimates = separate_talkers(samples, COMPACT_ARRAY_M, azimuths_deg)
            gains_db += compute_gains_db(estimates, samples[:, 0], voices)
        print(f"RT60 {rt60_s} s: {np.mean(gains_db):.1f} dB {np.round(gains_db, 1)}")


def measure_single(args):
    """STOI of one talker: in quiet (40 dB SNR), and in diffuse noise (5 dB)."""
    for rt60_s, snr_db in ((0.15, 40), (0.3, 40), (0.6, 40), (0.3, 5)):
        scores = []
        for voice, azimuth_deg in zip(read_voices(args.data, 12), (20, 155), strict=True):
            samples = render_talkers([voice], [azimuth_deg], rt60_s)
            noise = generate_diffuse_noise(len(samples), RATE_HZ, COMPACT_ARRAY_M)
            samples = add_noise(samples + noise * samples.std() * 10 ** (-snr_db / 20), 50)
            (estimate,) = separate_talkers(samples, COMPACT_ARRAY_M, [azimuth_deg])
            lag = np.abs(correlate(samples[:, 0], voice)[len(voice) - 1 :][:MAX_LAG]).argmax()
            dry = np.roll(voice, lag)
            scores.append([stoi(dry, signal, RATE_HZ) for signal in (samples[:, 0], estimate)])
        before, after = np.mean(scores, axis=0)
        print(f"RT60 {rt60_s} s, {snr_db} dB SNR: {before:.3f} on one microphone, {after:.3f}")


def measure_moving(args):
    """SDR gain for two talkers 120° apart that circle the 64 mm array in free field."""
    voices = read_voices(args.data, 12)
    for speed_deg_per_s in (0, 5, 20):
        arcs_deg = np.linspace(0, 12 * speed_deg_per_s, 49) + np.array([[20], [140]])
        paths_m = [[spherical_to_cartesian(a, 1.5) for a in arc] for arc in arcs_deg]
        images = [
            scale_to_rms(FreeField().propagate_sound(v, RATE_HZ, p, COMPACT_ARRAY_M)[: len(v)])
            for v, p in zip(voices, paths_m, strict=True)
        ]
        samples = add_noise(sum(images), 30)
        gains_db = _score_best_tracks(
            samples, {"array": {"positions_m": COMPACT_ARRAY_M}}, [i[:, 0] for i in images]
        )
        print(f"{speed_deg_per_s}°/s: {np.mean(gains_db):.1f} dB")


def measure_wide(args):
    """SDR gain over each talker's best microphone, inside a 5 m square at RT60 0.3 s."""
    voices, sensors_m = read_voices(args.data, 12), tracks.SQUARE_ARRAY_M
    settings = {
        "array": {"positions_m": sensors_m},
        "locate": {"region_m": {"x": [0, 5], "y": [0, 5]}, "method": "geometry"},
    }
    for positions_m in (((1.2, 1.5, 0), (3.6, 3.1, 0)), ((2.4, 0.9, 0), (2.2, 3.3, 0))):
        responses = (
            tracks.compute_impulse_responses(tracks.SQUARE_ARRAY_ROOM, 0.3, p, sensors_m)
            for p in positions_m
        )
        images = (
            convolve_responses(v, r)[: len(v)] for v, r in zip(voices, responses, strict=True)
        )
        samples = add_noise(sum(map(scale_to_rms, images)), 30)
        gains_db = _score_best_tracks(samples, settings, voices, range(4))
        print(f"{positions_m}: {np.round(gains_db, 1)} dB")


def _score_best_tracks(samples, settings, dry_signals, channels=(0,)):
    """Return each talker's gain: its best single track over the best of `channels`."""
    signals = [signal for _, signal in run_separate(samples, settings)]
    return [
        max(compute_sdr_db(signal, dry) for signal in signals)
        - max(compute_sdr_db(samples[:, channel], dry) for channel in channels)
        for dry in dry_signals
    ]


def measure_words(args):
    """Word error rate of openai/whisper-base on the talkers of `rooms`, each sentence once."""
    voices, cases = read_voices(args.data), {}
    for rt60_s in (0.3, 0.6):
        for azimuths_deg in AZIMUTH_PAIRS_DEG[:2]:
            samples = add_noise(render_talkers(voices, azimuths_deg, rt60_s), 30)
            estimates = separate_talkers(samples, COMPACT_ARRAY_M, azimuths_deg)
            for text, estimate in zip(SENTENCES.values(), estimates, strict=True):
                cases.setdefault(f"RT60 {rt60_s} s, one microphone", []).append(
                    (text, samples[:, 0])
                )
                cases.setdefault(f"RT60 {rt60_s} s, separated", []).append((text, estimate))
    cases["dry"] = list(zip(SENTENCES.values(), voices, strict=True))
    with tempfile.TemporaryDirectory() as directory:
        manifest = {}
        for case_index, (name, recordings) in enumerate(cases.items()):
            for index, (text, signal) in enumerate(recordings):
                path = Path(directory, f"{case_index}_{index}.wav")
                write_audio(path, signal, RATE_HZ)
                manifest.setdefault(name, {})[str(path)] = text
        script = Path(__file__).with_name("word_error_rate.py")
        subprocess.run(
            [args.asr_python, "-P", script], input=json.dumps(manifest), text=True, check=True
        )


def measure_cost(args):
    """CPU-s for each second of four talkers at the 64 mm array, 4 × 16 kHz."""
    first, second = read_voices(args.data, 60)
    voices = [first, second, np.roll(first[::-1], 40000), np.roll(second[::-1], 20000)]
    samples = add_noise(render_talkers(voices, (20, 110, 180, 270), 0.3), 30)
    config = Config(array=Array(COMPACT_ARRAY_M), locate=Locate(max_sources=4))
    cases = {
        "tracking": (["track"], ["track"]),
        "tracking, with audio unrequested": (["track", "audio"], ["track"]),
        "tracking and separating": (["track", "audio"], ["track", "audio"]),
    }
    for name, (topics, requested_topics) in cases.items():
        pipeline, times_s = Pipeline(config, RATE_HZ, 4, topics=topics), []
        pipeline.requested_topics = requested_topics
        for _ in range(5):
            pipeline.restart()
            start_s = time.process_time()
            messages = pipeline.process(samples)
            times_s.append(time.process_time() - start_s)
        print(f"{name}: {min(times_s) / 60:.4f}")
    audio_s = sum(m.end_s - m.start_s for m in messages if m.topic == "audio")
    print(f"{audio_s / 60:.1f} tracks at once on average")


PARTS = {
    "aira": measure_aira,
    "rooms": measure_rooms,
    "single": measure_single,
    "moving": measure_moving,
    "wide": measure_wide,
    "cost": measure_cost,
    "words": measure_words,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--data", type=Path, required=True, help="the public recordings")
    parser.add_argument("--cache", type=Path, help="directory for cached impulse responses")
    parser.add_argument(
        "--asr-python", default=sys.executable, help="for words: a Python with the recogniser"
    )
    args = parser.parse_args()
    memory = Memory(args.cache, verbose=0)
    tracks.compute_impulse_responses = memory.cache(tracks.compute_impulse_responses)
    for name in args.parts or PARTS:
        print(f"\n{name}: {PARTS[name].__doc__}", flush=True)
        PARTS[name](args)


if __name__ == "__main__":
    main()
