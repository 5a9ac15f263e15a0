import itertools

import numpy as np
import pytest
from scipy.signal import fftconvolve

from rtacoustic import Pipeline, load_config
from rtacoustic.errors import InputError
from rtacoustic.files.audio import write_audio
from rtacoustic.files.labels import Clip
from rtacoustic.recognize.classifier import Classifier, OpenSetScoreSmoother
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.sounds import synthesize_sound
from rtacoustic.training.classifier import train_on_clips
from rtacoustic.training.options import TrainOptions

RATE_HZ = 8000
SOUND_KINDS = ("claps", "drone", "speech")


def synthesize_clip(kind, duration_s=1.0, seed=100, rate_hz=RATE_HZ):
    samples = 0.01 * synthesize_sound(kind, duration_s, rate_hz, seed)
    return np.float32(samples + 1e-4 * np.random.default_rng(seed).standard_normal(len(samples)))


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory, clips = tmp_path_factory.mktemp("sounds"), []
    for kind in SOUND_KINDS:
        for seed in range(10):
            clips.append(Clip(directory / f"{kind}{seed}.wav", kind))
            write_audio(clips[-1].path, synthesize_clip(kind, 2.5, seed)[:, None], RATE_HZ)
    train_on_clips(clips, TrainOptions(augment=8)).classifier.save(directory / "sounds.safetensors")
    return directory / "sounds.safetensors"


@pytest.fixture(scope="module")
def classifier(model_path):
    return Classifier.load(model_path)


def run_class_stage(model_path, blocks, rate_hz=RATE_HZ, settings=""):
    config_path = model_path.with_name("lab.yaml")
    config_path.write_text(f"classify:\n  model: {model_path.name}\n  {settings}")
    pipeline = Pipeline(
        load_config(config_path), sample_rate=rate_hz, channels=blocks[0].shape[1], topics=["class"]
    )
    return [message for block in blocks for message in pipeline.process(block)] + pipeline.flush()


@pytest.mark.parametrize("kind", SOUND_KINDS)
def test_classify_labels_unseen_clip_at_any_gain(classifier, kind):
    predictions = [
        classifier.classify(synthesize_clip(kind) * gain) for gain in (1, 31.6, 1 / 31.6)
    ]
    assert [prediction.label for prediction in predictions] == [kind] * 3
    assert sum(predictions[0].scores.values()) == pytest.approx(1)
    assert 0.9 < predictions[0].confidence < 1
    assert np.ptp([prediction.confidence for prediction in predictions]) < 1e-4


def test_classify_is_robust_to_reverberation(classifier):
    reverb_tail = np.random.default_rng(0).standard_normal(3000) * np.geomspace(0.05, 1e-4, 3000)
    for kind in SOUND_KINDS:
        reverberant = fftconvolve(synthesize_clip(kind, 2), np.append(1, reverb_tail))[4000:12000]
        assert classifier.classify(reverberant).label == kind


def test_classify_is_robust_to_far_field_reverberation_and_noise(classifier):
    rng = np.random.default_rng(0)
    reverb_tail = rng.standard_normal(4800) * np.geomspace(
        0.13, 1e-4, 4800
    )  # 8 dB above the direct path
    for kind, seed in itertools.product(("drone", "speech"), range(100, 105)):
        reverberant = fftconvolve(synthesize_clip(kind, 2, seed), np.append(1, reverb_tail))[
            4000:12000
        ]
        assert classifier.classify(add_noise(reverberant, 12, rng)).label == kind


def test_mixture_scores_are_monotonic_in_relative_level(classifier):
    drone, speech = (
        synthesize_clip(kind) / synthesize_clip(kind).std() for kind in ("drone", "speech")
    )
    predictions = [classifier.classify(drone + gain * speech) for gain in (0.1, 0.5, 2, 10)]
    speech_scores = [prediction.scores["speech"] for prediction in predictions]
    assert speech_scores == sorted(speech_scores)
    assert speech_scores[0] < 0.1 < 0.9 < speech_scores[-1]
    assert max(prediction.scores["claps"] for prediction in predictions) < 0.1


def test_classify_rejects_silence_noise_and_untrained_sounds(classifier):
    white_noise = np.random.default_rng(0).standard_normal(RATE_HZ)
    non_class_signals = [
        0 * white_noise,
        0 * white_noise + 0.3,
        np.round(white_noise / 2) / 2**15,
        0.01 * white_noise,
        white_noise[:0],
    ]
    for samples in [*non_class_signals, synthesize_clip("tone"), synthesize_clip("siren")]:
        assert classifier.classify(samples)[:2] == ("unknown", 0)


def test_classifier_discriminates_tones_one_semitone_apart(tmp_path):
    rng, times_s = np.random.default_rng(0), np.arange(4000) / 4000

    def synthesize_beep(pitch_hz):
        phases = 2 * np.pi * pitch_hz * rng.normal(1, 0.003) * times_s
        return 0.1 * np.sin(phases) + 0.01 * rng.standard_normal(4000)

    clips = [
        Clip(tmp_path / f"{hz}-{repetition}.wav", str(hz))
        for hz in (880, 932)
        for repetition in range(4)
    ]
    for clip in clips:
        write_audio(clip.path, synthesize_beep(int(clip.label))[:, None], 4000)
    classifier = train_on_clips(clips, TrainOptions(augment=50, evaluate=False)).classifier
    for pitch_hz in (880, 932) * 10:
        prediction = classifier.classify(synthesize_beep(pitch_hz))
        assert prediction.label == str(pitch_hz)
        assert prediction.scores[str(pitch_hz)] > 0.7


def test_score_smoother_averages_and_resets_on_feature_or_level_change():
    smoother, (features_a, features_b) = OpenSetScoreSmoother(), np.eye(2)
    assert smoother.update_score(features_a, -20, 1.0) == 1
    assert 0.4 < smoother.update_score(features_a, -21, 0.0) < 0.5
    assert smoother.update_score(features_b, -21, 3.0) == pytest.approx(3)
    assert smoother.update_score(features_b, -5, -3.0) == pytest.approx(-3)


def test_stage_resamples_and_is_independent_of_block_size(model_path):
    stream = np.concatenate(
        [synthesize_clip(kind, 2, rate_hz=48000) for kind in ("drone", "speech")]
    )[:, None]
    single_block = run_class_stage(model_path, [stream], 48000)
    assert [(m.start_s, m.end_s) for m in single_block] == [(k / 2, k / 2 + 1) for k in range(7)]
    assert [m.label for m in single_block[:3] + single_block[4:]] == ["drone"] * 3 + ["speech"] * 3
    split_blocks = run_class_stage(model_path, np.array_split(stream, 37), 48000)
    assert [(m.label, m.scores) for m in split_blocks] == [
        (m.label, m.scores) for m in single_block
    ]


def test_stage_emits_one_message_for_stream_shorter_than_window(model_path):
    (message,) = run_class_stage(model_path, [synthesize_clip("drone", 0.4)[:, None]])
    assert (message.label, message.start_s, message.end_s) == ("drone", 0, 0.4)


def test_stage_uses_configured_or_first_healthy_channel(model_path):
    block = np.column_stack(
        [np.zeros(RATE_HZ, np.float32), synthesize_clip("drone"), synthesize_clip("speech")]
    )
    assert run_class_stage(model_path, [block])[0].label == "drone"
    assert run_class_stage(model_path, [block], settings="channel: 3")[0].label == "speech"
    with pytest.raises(InputError, match=r"classify\.channel is 4"):
        run_class_stage(model_path, [block], settings="channel: 4")


def test_classify_rejects_input_longer_than_window(classifier):
    with pytest.raises(InputError, match="at most 8000"):
        classifier.classify(np.zeros(8001, np.float32))


def label_event(classifier, samples):
    evidence = [
        classifier.classify_with_evidence(samples[start : start + classifier.length])[1]
        for start in range(0, len(samples) - classifier.length + 1, classifier.hop)
    ]
    label, confidence = classifier.event_scorer.score_event(np.mean(evidence, axis=0))
    return label if confidence >= classifier.event_scorer.get_min_confidence(label) else "unknown"


@pytest.mark.parametrize("kind", [*SOUND_KINDS, "tone", "siren", "noise"])
def test_event_in_noise_is_labelled_only_if_its_class_was_trained(classifier, kind):
    samples = add_noise(synthesize_clip(kind, 3), 10, np.random.default_rng(0))
    assert label_event(classifier, samples) == (kind if kind in SOUND_KINDS else "unknown")


def test_training_and_stage_hear_the_right_channel_and_skip_unknown_clips(tmp_path, caplog):
    def synthesize_stereo(kind, seed):
        noise = 0.03 * np.random.default_rng(seed).standard_normal(2 * RATE_HZ, np.float32)
        return np.column_stack([noise, synthesize_clip(kind, 2, seed)])

    clips = []
    for kind, seed in itertools.product(SOUND_KINDS, range(4)):
        clips.append(Clip(tmp_path / f"{kind}{seed}.wav", "unknown" if kind == "claps" else kind))
        write_audio(clips[-1].path, synthesize_stereo(kind, seed), RATE_HZ)
    classifier = train_on_clips(clips, TrainOptions(augment=8, evaluate=False)).classifier
    assert classifier.labels == ("drone", "speech")
    assert "skipped 4 clip(s) labelled 'unknown'" in caplog.text
    classifier.save(tmp_path / "stereo.safetensors")
    for kind in classifier.labels:
        messages = run_class_stage(tmp_path / "stereo.safetensors", [synthesize_stereo(kind, 100)])
        assert [message.label for message in messages] == [kind] * 3
