"""Print the word error rate of openai/whisper-base for {set: {WAV path: text}} on stdin.

It needs torch, transformers, soundfile and jiwer, but not rtacoustic, so it can run in its own
virtual environment.
"""

import json
import sys
from functools import cache

import jiwer
import numpy as np
import soundfile
from transformers import WhisperForConditionalGeneration, WhisperProcessor

MODEL_NAME = "openai/whisper-base"


def main():
    processor = WhisperProcessor.from_pretrained(MODEL_NAME)
    model = WhisperForConditionalGeneration.from_pretrained(MODEL_NAME)
    normalize_text = processor.tokenizer.normalize

    @cache
    def transcribe_audio(audio_bytes):
        samples = np.frombuffer(audio_bytes, np.float32)
        features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
        tokens = model.generate(features, language="en", task="transcribe", max_new_tokens=64)
        return normalize_text(processor.decode(tokens[0], skip_special_tokens=True))

    for name, texts in json.load(sys.stdin).items():
        transcripts = [
            transcribe_audio(soundfile.read(path, dtype="float32")[0].tobytes()) for path in texts
        ]
        error_rate = jiwer.wer([normalize_text(text) for text in texts.values()], transcripts)
        print(f"{name}: {error_rate:.0%}", *transcripts, sep="\n    ", flush=True)


if __name__ == "__main__":
    main()
