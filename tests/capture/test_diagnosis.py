"""Device selection and diagnosis, with fake /proc and /dev files in place of sound cards."""

import os

import pytest

from rtacoustic.capture.diagnosis import diagnose_unlisted_card
from rtacoustic.capture.portaudio import (
    DeviceUnavailableError,
    InputDevice,
    choose_channel_counts,
    select_device,
)
from rtacoustic.config import Config
from rtacoustic.config.station import Input
from rtacoustic.errors import InputError

ASOUND_CARDS = """\
 0 [Headphones     ]: bcm2835_headpho - bcm2835 Headphones
                      bcm2835 Headphones
 1 [ArrayUAC10     ]: USB-Audio - ReSpeaker 4 Mic Array (UAC1.0)
                      SEEED ReSpeaker 4 Mic Array (UAC1.0) at usb-0000:01:00.0-1.3, full speed
"""


@pytest.fixture
def fake_root(tmp_path):
    for name, text in {
        "proc/asound/cards": ASOUND_CARDS,
        "proc/asound/card1/pcm0c/sub0/status": "closed\n",
        "proc/812/comm": "pipewire\n",
        "dev/snd/pcmC1D0c": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize("name", ["respeaker", "hw:1,0", None])
def test_busy_card_diagnosis_names_owner_process(fake_root, name):
    assert diagnose_unlisted_card(name, fake_root) is None
    (fake_root / "proc/asound/card1/pcm0c/sub0/status").write_text(
        "state: RUNNING\nowner_pid   : 812\n"
    )
    assert "busy: pipewire (process 812)" in diagnose_unlisted_card(name, fake_root)
    assert diagnose_unlisted_card("UMA-8", fake_root) is None


def test_inaccessible_card_diagnosis_names_audio_group(fake_root, monkeypatch):
    (fake_root / "dev/snd/pcmC1D0c").chmod(0)
    monkeypatch.chdir(fake_root)
    fake_root.chmod(0o755)
    user_id = os.getuid()
    if user_id == 0:  # root bypasses permission checks
        os.setresuid(65534, 0, 0)
    try:
        assert "'audio' group" in diagnose_unlisted_card(
            "ReSpeaker", fake_root.relative_to(fake_root)
        )
    finally:
        if user_id == 0:
            os.setresuid(0, 0, 0)


def make_device(name, channel_count=6):
    return InputDevice(0, name, "ALSA", channel_count, 16000, is_default=False)


def test_device_selection_prefers_exact_match_to_substring():
    devices = [make_device("Array 2"), make_device("array")]
    assert select_device(devices, "ARRAY").name == "array"
    with pytest.raises(InputError, match="matches 'Array 2', 'array'"):
        select_device(devices, "rr")
    with pytest.raises(DeviceUnavailableError, match="one of 'Array 2', 'array'"):
        select_device(devices, "hydrophone")


def test_channel_counts_request_all_card_channels_and_reject_too_few():
    config = Config(input=Input(channels=(2, 3, 4, 5)))
    assert choose_channel_counts(make_device("ReSpeaker"), config) == (6, 6)
    assert choose_channel_counts(make_device("pulse", None), config) == (5, 8)
    with pytest.raises(InputError, match=r"has 1 input .* needs 5.*6-channel firmware"):
        choose_channel_counts(make_device("ReSpeaker", 1), config)
