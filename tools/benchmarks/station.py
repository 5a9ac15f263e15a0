"""A simulated four-microphone station, shared by the daemon benchmarks."""

from pathlib import Path

import numpy as np
import yaml

from rtacoustic.files.audio import write_audio
from rtacoustic.simulate.propagation import FreeField, spherical_to_cartesian
from rtacoustic.simulate.sounds import synthesize_sound

RATE_HZ = 16000
SOUND_KINDS = ("speech", "horn", "drone")
POSITIONS_M = [[-0.032, 0, 0], [0, -0.032, 0], [0.032, 0, 0], [0, 0.032, 0]]


def write_config(directory: Path, **sections: object) -> Path:
    """Train a classifier in `directory`, and write a configuration that uses it."""
    # Deferred, so that a process that only runs the daemon does not load the training modules.
    from rtacoustic.training.classifier import train_classifier
    from rtacoustic.training.options import TrainOptions

    for kind in SOUND_KINDS:
        (directory / "sounds" / kind).mkdir(parents=True)
        for seed in range(12):
            sound = 0.1 * synthesize_sound(kind, 2, RATE_HZ, seed)
            write_audio(directory / "sounds" / kind / f"{seed}.wav", sound, RATE_HZ)
    training = train_classifier(directory / "sounds", TrainOptions(evaluate=False))
    training.classifier.save(directory / "sounds.safetensors")
    settings = {"array": {"positions_m": POSITIONS_M}, "classify": {"model": "sounds.safetensors"}}
    (directory / "station.yaml").write_text(yaml.safe_dump(settings | sections))
    return directory / "station.yaml"


def simulate_scene(sound_s: float, silence_s: float) -> np.ndarray:
    """Return each sound kind in sequence, at its own azimuth and after silence; shape (samples,
    4).
    """
    segments = []
    for index, kind in enumerate(SOUND_KINDS):
        sound = 0.1 * synthesize_sound(kind, sound_s, RATE_HZ, 100)
        sound = np.pad(sound, (round(silence_s * RATE_HZ), 0))
        segments.append(
            FreeField().propagate_sound(
                sound, RATE_HZ, spherical_to_cartesian(40 + 110 * index, 2), POSITIONS_M
            )
        )
    samples = np.concatenate(segments)
    return samples + np.random.default_rng(0).normal(0, 1e-3, samples.shape).astype(np.float32)


def read_memory_mb(pid: int | str, field: str = "VmRSS") -> float:
    """Return the current resident set size, or its peak if `field` is VmHWM."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6
