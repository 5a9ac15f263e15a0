"""Write a classifier with an event head, a clip, and the model's event label for that clip.

Run it from this directory. Never regenerate the files with later code.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from rtacoustic.files.audio import read_audio, write_audio
from rtacoustic.files.labels import Clip
from rtacoustic.simulate.sounds import synthesize_sound
from rtacoustic.training.classifier import train_on_clips
from rtacoustic.training.options import TrainOptions

RATE_HZ = 4000


def write_sound(path, kind, duration_s, seed):
    write_audio(path, 0.02 * synthesize_sound(kind, duration_s, RATE_HZ, seed)[:, None], RATE_HZ)
    return Clip(path, kind)


with tempfile.TemporaryDirectory() as directory:
    clips = [
        write_sound(Path(directory, f"{kind}{seed}.wav"), kind, 2, seed)
        for kind in ("horn", "speech")
        for seed in range(6)
    ]
    options = TrainOptions(features="mfcc", hidden=(24,), augment=20, evaluate=False)
    classifier = train_on_clips(clips, options).classifier
classifier.save(Path("classifier.safetensors"))
samples = read_audio(write_sound(Path("horn.wav"), "horn", 1, 100).path)[0][:, 0]
scorer = classifier.event_scorer
label, confidence = scorer.score_event(classifier.classify_with_evidence(np.array(samples))[1])
result = {"label": label, "confidence": confidence, "threshold": scorer.get_min_confidence(label)}
Path("expected.json").write_text(json.dumps(result) + "\n")
