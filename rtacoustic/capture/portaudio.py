"""Listing and opening PortAudio inputs. Every call blocks while a sound server is hung."""

import atexit
import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rtacoustic.capture.diagnosis import BUSY_HINT, PERMISSION_HINT, diagnose_unlisted_card
from rtacoustic.capture.ring import RingBuffer, compile_portaudio_callback
from rtacoustic.capture.source import get_required_channel_count
from rtacoustic.capture.wakeup_pipe import WakeupPipe
from rtacoustic.config import Config
from rtacoustic.errors import InputError

_COMMON_RATES_HZ = (8000, 16000, 22050, 32000, 44100, 48000, 96000, 192000, 250000, 384000)
_MIN_PLUGIN_CHANNEL_COUNT = 32  # ALSA plug-ins report at least this, whatever the hardware
# A sound server downmixes unrequested channels into the others, so request a full 7.1 layout.
_SURROUND_CHANNEL_COUNT = 8


class DeviceUnavailableError(InputError):
    """The device is absent, busy or inaccessible; a retry may succeed without reconfiguration."""


class InputDevice(NamedTuple):
    device_index: int  # changes when devices are added or removed
    name: str
    host_api: str
    channel_count: int | None  # None for a sound server or plug-in, which accepts any count
    rate_hz: int  # the default sample rate
    is_default: bool


@contextmanager
def open_portaudio() -> Iterator[Any]:
    """Yield `sounddevice`, reinitialised: PortAudio enumerates devices only at start-up."""
    try:
        import sounddevice  # noqa: PLC0415 (the import itself can fail, and is retried)
    except OSError:
        raise InputError(
            "a real device needs PortAudio; install it, as with: sudo apt install libportaudio2"
        ) from None
    except Exception as error:  # the import starts PortAudio; its error class is not importable
        raise DeviceUnavailableError(f"cannot list input devices: {error}") from None
    atexit.unregister(sounddevice._exit_handler)  # it would block on a hung sound server
    try:
        if not sounddevice._initialized:
            sounddevice._initialize()
        try:
            yield sounddevice
        finally:
            sounddevice._terminate()
    except sounddevice.PortAudioError as error:
        raise DeviceUnavailableError(f"the input device failed: {error}") from None


def list_input_devices(library: Any) -> list[InputDevice]:
    """Return every device that has input channels. `library` is the `sounddevice` module."""
    devices = []
    for info in library.query_devices():
        if channel_count := info["max_input_channels"]:
            host_api = library.query_hostapis(info["hostapi"])["name"]
            is_plugin = (
                host_api == "ALSA"
                and "(hw:" not in info["name"]
                and channel_count >= _MIN_PLUGIN_CHANNEL_COUNT
            )
            devices.append(
                InputDevice(
                    device_index=info["index"],
                    name=info["name"],
                    host_api=host_api,
                    channel_count=None if is_plugin else channel_count,
                    rate_hz=round(info["default_samplerate"]),
                    is_default=info["index"] == library.default.device[0],
                )
            )
    return devices


def query_supported_rates_hz(library: Any, device: InputDevice) -> list[int]:
    """Return the common sample rates that `device` supports."""
    supported_rates_hz = []
    for rate_hz in sorted({*_COMMON_RATES_HZ, device.rate_hz}):
        try:
            with _suppress_stderr():
                library.check_input_settings(
                    device.device_index, device.channel_count or 1, samplerate=rate_hz
                )
        except library.PortAudioError:
            continue
        supported_rates_hz.append(rate_hz)
    return supported_rates_hz


def select_device(devices: list[InputDevice], name: str | None) -> InputDevice:
    """Return the unique exact, or else substring, match of `name`; the default for None."""
    if name is None:
        matches = [device for device in devices if device.is_default]
    else:
        matches = [device for device in devices if name.casefold() in device.name.casefold()]
        matches = [device for device in matches if len(device.name) == len(name)] or matches
    if len(matches) > 1:
        raise InputError(
            f"input.device '{name}' matches {_format_device_names(matches)}; "
            "use a more specific name"
        )
    if not matches:
        reason = f"no input device matches '{name}'" if name else "there is no default input"
        remedy = f"set input.device to one of {_format_device_names(devices)}" if devices else ""
        raise DeviceUnavailableError(
            diagnose_unlisted_card(name) or f"{reason}; plug it in{remedy and ', or '}{remedy}"
        )
    return matches[0]


class DeviceSelector:
    """Selects by `name` until a device is pinned, then only that: calibration fits no other."""

    def __init__(self, name: str | None) -> None:
        self._name = name
        self._pinned_name: str | None = None
        self._has_twin = False  # an identical card was present, so only the card index differs

    def pin_device(self, device: InputDevice, devices: list[InputDevice]) -> None:
        """Record that `device`, one of `devices`, has been opened."""
        self._pinned_name = device.name
        self._has_twin = len(_find_same_model(devices, device.name)) > 1

    def select_device(self, devices: list[InputDevice]) -> InputDevice:
        if self._pinned_name is None:
            return select_device(devices, self._name)
        matches = _find_same_model(devices, self._pinned_name)
        if self._has_twin or len(matches) > 1:
            matches = [device for device in matches if device.name == self._pinned_name]
        if not matches:
            raise DeviceUnavailableError(
                diagnose_unlisted_card(_remove_card_index(self._pinned_name))
                or f"'{self._pinned_name}', on which capture started, is absent; "
                "plug it in, or restart to use another device"
            )
        return matches[0]


def _find_same_model(devices: list[InputDevice], name: str) -> list[InputDevice]:
    return [d for d in devices if _remove_card_index(d.name) == _remove_card_index(name)]


def _remove_card_index(name: str) -> str:
    """Remove the part of an ALSA name, `CARD: DEVICE (hw:1,0)`, that changes at a replug."""
    return re.sub(r"\(hw:\d+,", "(hw:,", name)


@contextmanager
def open_input_stream(
    config: Config, selector: DeviceSelector, wakeup_pipe: WakeupPipe
) -> Iterator[tuple[InputDevice, RingBuffer, Any]]:
    """Yield the selected device, its ring buffer and its stream, not yet started."""
    with open_portaudio() as library:
        device = selector.select_device(devices := list_input_devices(library))
        stored_count, requested_count = choose_channel_counts(device, config)
        rate_hz = config.input.sample_rate or device.rate_hz
        ring = RingBuffer(
            rate_hz, stored_count, wakeup_pipe, requested_count, config.input.buffer_s
        )
        try:
            with _suppress_stderr():
                stream = library._StreamBase(
                    "input",
                    device=device.device_index,
                    samplerate=ring.rate_hz,
                    channels=requested_count,
                    dtype="float32",
                    latency=config.input.buffer_s,
                    callback=library._ffi.cast("void *", compile_portaudio_callback().address),
                    userdata=library._ffi.cast("void *", ring.address),
                )
        except library.PortAudioError as error:
            raise _translate_open_error(
                library, device, ring.rate_hz, requested_count, error
            ) from None
        try:
            if abs(stream.samplerate / ring.rate_hz - 1) > 1e-3:  # PortAudio may use a nearby rate
                raise _make_rate_error(library, device, ring.rate_hz)
            selector.pin_device(device, devices)
            yield device, ring, stream
        finally:
            stream.close()


def choose_channel_counts(device: InputDevice, config: Config) -> tuple[int, int]:
    """Return the channel counts to store and to request; some cards open only all channels."""
    required_count, configured_count = (
        get_required_channel_count(config),
        config.input.device_channels,
    )
    if device.channel_count is None:
        return configured_count or required_count, configured_count or max(
            required_count, _SURROUND_CHANNEL_COUNT
        )
    if device.channel_count < max(required_count, configured_count or 0):
        firmware_hint = "; a ReSpeaker needs its 6-channel firmware" * (
            "respeaker" in device.name.lower()
        )
        raise InputError(
            f"'{device.name}' has {device.channel_count} input channel(s) "
            f"but the configuration needs {max(required_count, configured_count or 0)}; "
            f"check input.channels and array.positions_m{firmware_hint}"
        )
    return configured_count or device.channel_count, device.channel_count


def _translate_open_error(
    library: Any, device: InputDevice, rate_hz: int, channel_count: int, error: Any
) -> InputError:
    """Convert a PortAudioError from opening `device` to an InputError with a remedy."""
    code = error.args[1] if len(error.args) > 1 else None
    host_code = abs(error.args[2][1]) if len(error.args) > 2 else None
    if code == library._lib.paInvalidSampleRate:
        return _make_rate_error(library, device, rate_hz)
    if code == library._lib.paInvalidChannelCount:
        return InputError(
            f"'{device.name}' does not support {channel_count} channels; "
            "set input.device_channels to its channel count"
        )
    if host_code in (errno.EACCES, errno.EPERM):
        return DeviceUnavailableError(f"no permission to open '{device.name}'; {PERMISSION_HINT}")
    if code == library._lib.paDeviceUnavailable or host_code == errno.EBUSY:
        return DeviceUnavailableError(
            diagnose_unlisted_card(device.name)
            or f"'{device.name}' is busy: another program has it open; {BUSY_HINT}"
        )
    return DeviceUnavailableError(f"cannot open '{device.name}': {error}")


def _make_rate_error(library: Any, device: InputDevice, rate_hz: int) -> InputError:
    supported_rates = ", ".join(
        map(str, query_supported_rates_hz(library, device) or [device.rate_hz])
    )
    return InputError(
        f"'{device.name}' does not capture at {rate_hz} Hz; "
        f"set input.sample_rate to {supported_rates}"
    )


def _format_device_names(devices: list[InputDevice]) -> str:
    return ", ".join(f"'{device.name}'" for device in devices)


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discard file descriptor 2, where PortAudio prints each failed ALSA call it also reports."""
    saved_fd = os.dup(2)
    try:
        with open(os.devnull, "wb") as null_file:  # noqa: PTH123
            os.dup2(null_file.fileno(), 2)
        yield
    finally:
        os.dup2(saved_fd, 2)
        os.close(saved_fd)
