"""The daemon stays with the microphone that it started on, whose calibration it has."""

import subprocess

import numpy as np
import pytest

from rtacoustic.capture.portaudio import DeviceSelector, DeviceUnavailableError, InputDevice


def make_devices(*names):
    """Return devices of which the first is the default."""
    return [InputDevice(n, name, "ALSA", 2, 48000, n == 0) for n, name in enumerate(names)]


@pytest.mark.parametrize("name", [None, "USB", "hw:1"])
def test_selector_follows_renumbered_card_and_rejects_other(name):
    selector = DeviceSelector(name)
    selector.select_device(make_devices("Broken: USB Audio (hw:1,0)"))  # never opened
    devices = make_devices("UMIK-1: USB Audio (hw:1,0)")
    selector.pin_device(selector.select_device(devices), devices)
    with pytest.raises(DeviceUnavailableError, match="UMIK-1"):
        selector.select_device(make_devices("Webcam: USB Audio (hw:1,0)"))
    devices = make_devices("Webcam: USB Audio (hw:1,0)", "UMIK-1: USB Audio (hw:2,0)")
    assert selector.select_device(devices) == devices[1]


def test_selector_rejects_identical_card_that_was_already_present():
    selector, devices = DeviceSelector(None), make_devices("UMIK (hw:1,0)", "UMIK (hw:2,0)")
    selector.pin_device(devices[0], devices)
    with pytest.raises(DeviceUnavailableError):
        selector.select_device(devices[1:])
    assert selector.select_device(devices[::-1]) == devices[0]


def assert_capture_stays_on_silent_device(pulse_server, daemon_process, unplug, plug_in):
    """The default device, whose name contains `first`, is silent; the source `mic` is loud."""
    noise = np.random.default_rng(0).normal(0, 0.1, (60 * 16000, 6))
    pulse_server.play_samples(noise)
    daemon_process.write_config(array={}, input={"sample_rate": 16000})
    daemon_process.start_daemon("run", topics=("status", "level"), env=pulse_server.env)
    assert daemon_process.wait_for_message("level")["peak_db"] == [None]
    unplug()
    pulse_server.play_samples(noise)
    daemon_process.wait_for_message("status", lambda s: "capture started" in (s["problem"] or ""))
    daemon_process.messages.clear()
    for _ in range(3):  # longer than the retry interval
        assert "first" in daemon_process.wait_for_message("status", state="waiting")["problem"]
    assert daemon_process.get_messages("level") == []
    plug_in()
    daemon_process.wait_for_message("status", state="running")
    assert daemon_process.wait_for_message("level")["peak_db"] == [None]
    daemon_process.stop_daemon()


def test_daemon_ignores_new_default_of_portaudio(pulse_server, daemon_process):
    def write_devices(*lines):
        # Without a usable `default`, PortAudio's default is the first device.
        lines = ["pcm.default { type plug; slave.pcm absent }", *lines]
        lines.append('pcm.other { type pulse; device "mic.monitor" }')
        (pulse_server.directory / "asound.conf").write_text("\n".join(lines))

    def start_server():
        pulse_server.start_server()
        run_pactl(pulse_server, "load-module", "module-null-sink", "sink_name=a", "norewinds=1")

    def unplug():
        write_devices()
        pulse_server.stop_server()
        start_server()

    def plug_in():
        write_devices('pcm.first { type pulse; device "a.monitor" }')

    start_server()
    plug_in()
    assert_capture_stays_on_silent_device(pulse_server, daemon_process, unplug, plug_in)


def test_daemon_ignores_fallback_source_of_sound_server(pulse_server, daemon_process):
    modules = []

    def plug_in():
        arguments = ("load-module", "module-null-sink", "sink_name=first", "norewinds=1")
        modules.append(run_pactl(pulse_server, *arguments))

    def unplug():
        run_pactl(pulse_server, "unload-module", modules.pop())
        run_pactl(pulse_server, "set-default-source", "mic.monitor")

    (pulse_server.directory / "asound.conf").write_text("pcm.default { type pulse }")
    pulse_server.start_server()
    plug_in()
    run_pactl(pulse_server, "set-default-source", "first.monitor")
    assert_capture_stays_on_silent_device(pulse_server, daemon_process, unplug, plug_in)


def run_pactl(pulse_server, *arguments):
    return subprocess.check_output(["pactl", *arguments], env=pulse_server.env, text=True).strip()
