import numpy as np
import pytest

from rtacoustic.config import load_config
from rtacoustic.errors import InputError
from rtacoustic.files.audio import write_audio
from rtacoustic.files.labels import Clip
from rtacoustic.training.augmentation.augmenter import Augmenter
from rtacoustic.training.datasets.examples import (
    extract_examples,
    get_input_channels,
    get_min_rate_hz,
    open_recordings,
)

RATE_HZ = 2000


class LengthAndPitchFeatures:
    """Stub feature set that returns the window's sample count and peak frequency."""

    rate_hz, length, names = RATE_HZ, RATE_HZ, ("samples", "pitch_hz")

    def __call__(self, samples):
        return np.float32([len(samples), np.abs(np.fft.rfft(samples, RATE_HZ)).argmax()])


def generate_tone(pitch_hz, duration_s, rate_hz=RATE_HZ):
    return 0.1 * np.sin(2 * np.pi * pitch_hz * np.arange(round(duration_s * rate_hz)) / rate_hz)


def write_recording(path, *channels, rate_hz=RATE_HZ):
    write_audio(path, np.column_stack(channels), rate_hz)
    return path


def extract_stub_examples(clips, **options):
    return extract_examples(clips, open_recordings(clips), LengthAndPitchFeatures(), **options)


def test_chunked_reading_matches_streaming_windows(tmp_path):
    examples = extract_stub_examples(
        [Clip(write_recording(tmp_path / "a.wav", generate_tone(100, 40.2)))]
    )
    np.testing.assert_allclose(examples.start_s, np.arange(79) / 2)
    assert (examples.features == [RATE_HZ, 100]).all()


class TonePowerFeatures(LengthAndPitchFeatures):
    """Stub feature set that returns the power fractions at 300 Hz and 400 Hz."""

    def __call__(self, samples):
        powers = np.abs(np.fft.rfft(samples)) ** 2
        return np.float32([powers[300], powers[400]]) / powers.sum()


def extract_mixed_examples(tmp_path, labels):
    clips = [
        Clip(write_recording(tmp_path / f"{pitch_hz}.wav", generate_tone(pitch_hz, 3)), label)
        for pitch_hz, label in zip((300, 400), labels, strict=True)
    ]
    augmenter = Augmenter(RATE_HZ, RATE_HZ, 0, alter_spectrum=False)
    return extract_examples(
        clips, open_recordings(clips), TonePowerFeatures(), augmenter=augmenter, mix=True
    )


def test_mixed_row_records_interferer_and_energy_fraction(tmp_path):
    examples = extract_mixed_examples(tmp_path, ("low", "high"))
    rows = np.arange(len(examples.clip_indices))
    interferer_power = examples.features[rows, 1 - examples.clip_indices]
    np.testing.assert_allclose(examples.interferer_fractions, interferer_power, atol=0.15)
    assert examples.interferer_fractions.max() > 0.4
    assert interferer_power[examples.filter_unmixed(rows)].max() < 0.01
    assert (
        interferer_power[examples.filter_self_contained(rows[examples.clip_indices == 0])].max()
        < 0.01
    )


def test_background_interferer_has_zero_target_fraction(tmp_path):
    examples = extract_mixed_examples(tmp_path, ("beep", "background"))
    assert examples.features[examples.clip_indices == 0, 1].max() > 0.3
    assert examples.features[examples.clip_indices == 1, 0].max() < 0.01
    assert not examples.interferer_fractions.any()


def test_max_window_count_subsamples_longest_clips(tmp_path):
    clips = [Clip(write_recording(tmp_path / f"{s}.wav", generate_tone(100, s))) for s in (3, 200)]
    examples = extract_stub_examples(clips, max_window_count=100)
    assert np.count_nonzero(examples.clip_indices == 0) == 5
    assert len(examples.clip_indices) <= 110
    assert examples.start_s.max() == 199


def test_extraction_accepts_mixed_rates_formats_and_lengths(tmp_path):
    clips = [
        Clip(write_recording(tmp_path / "a.flac", generate_tone(300, 1, 44100), rate_hz=44100)),
        Clip(write_recording(tmp_path / "b.wav", np.zeros(500), generate_tone(200, 0.25))),
    ]
    assert get_min_rate_hz(open_recordings(clips)) == RATE_HZ
    assert extract_stub_examples(clips).features.tolist() == [[RATE_HZ, 300], [500, 200]]


@pytest.mark.parametrize(
    ("config_text", "pitch_hz"),
    [
        ("{}", 100),
        ("input: {channels: [2, 3]}", 200),
        ("classify: {channel: 3}", 300),
        ("{input: {channels: [3, 2]}, classify: {channel: 2}}", 200),
    ],
)
def test_configuration_selects_input_channel(tmp_path, config_text, pitch_hz):
    (tmp_path / "lab.yaml").write_text(config_text)
    path = write_recording(
        tmp_path / "a.wav", generate_tone(100, 1), generate_tone(200, 1), generate_tone(300, 1)
    )
    channels = get_input_channels(load_config(tmp_path / "lab.yaml"), "classify")
    assert extract_stub_examples([Clip(path)], channels=channels).features[0, 1] == pitch_hz


def test_label_channel_overrides_configuration_and_must_exist(tmp_path):
    path = write_recording(tmp_path / "a.wav", generate_tone(100, 1), generate_tone(200, 1))
    assert extract_stub_examples([Clip(path, channels=(2,))], channels=(1,)).features[0, 1] == 200
    with pytest.raises(InputError, match=r"labels\.csv, line 2: the label is on channel 3"):
        extract_stub_examples([Clip(path, channels=(3,), location="labels.csv, line 2")])


def test_pauses_are_dropped_except_in_background_clips(tmp_path):
    path = write_recording(
        tmp_path / "a.wav", np.append(generate_tone(100, 1), generate_tone(200, 8) / 100)
    )
    assert extract_stub_examples([Clip(path, "horn")]).start_s.tolist() == [0, 0.5]
    assert len(extract_stub_examples([Clip(path, "background")]).clip_indices) == 17


def test_noise_floor_is_dropped_between_impulses_but_kept_after_single_impulse(tmp_path):
    noise = 1e-3 * np.random.default_rng(0).standard_normal(30 * RATE_HZ)
    is_impulse = (np.arange(len(noise)) - RATE_HZ // 4) % (5 * RATE_HZ) < 100
    claps_path = write_recording(tmp_path / "claps.wav", noise * np.where(is_impulse, 30, 1))
    assert set(extract_stub_examples([Clip(claps_path)]).start_s % 5) == {0, 4.5}
    noise[RATE_HZ : RATE_HZ + 100] *= 500
    assert (
        len(
            extract_stub_examples([Clip(write_recording(tmp_path / "fan.wav", noise))]).clip_indices
        )
        == 59
    )


def test_short_label_is_padded_without_overlapping_adjacent_label(tmp_path):
    path = write_recording(tmp_path / "a.wav", generate_tone(100, 10))
    intervals_s = [(3.0, 3.0), (6.0, 6.2), (6.3, 8.0), (9.9, 10.5)]
    examples = extract_stub_examples(
        [Clip(path, start_s=start, end_s=end) for start, end in intervals_s]
    )
    np.testing.assert_allclose(examples.start_s, [2.5, 5.3, 6.3, 6.8, 9.0])


def test_silent_clips_are_logged_and_skipped(tmp_path, caplog):
    silent_clip = Clip(write_recording(tmp_path / "flat.wav", np.full(3000, 0.1)))
    examples = extract_stub_examples(
        [silent_clip, Clip(write_recording(tmp_path / "a.wav", generate_tone(100, 1)))]
    )
    assert examples.clip_indices.tolist() == [1]
    assert "flat.wav" in caplog.text


def test_open_recordings_lists_all_invalid_files_in_one_error(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("not audio")
    out_of_range_clip = Clip(
        write_recording(tmp_path / "short.wav", generate_tone(100, 1)), start_s=5
    )
    with pytest.raises(InputError, match=r"(?s)empty\.wav.*text\.wav.*short\.wav lasts 1\.00 s"):
        open_recordings(
            [Clip(tmp_path / "empty.wav"), Clip(tmp_path / "text.wav"), out_of_range_clip]
        )
