"""`rtacoustic devices`."""

import logging

lazy from rtacoustic.capture.diagnosis import diagnose_unlisted_card
lazy from rtacoustic.capture.portaudio import (
    list_input_devices,
    open_portaudio,
    query_supported_rates_hz,
)
lazy from rtacoustic.messages.terminal import format_columns

logger = logging.getLogger(__name__)


def list_devices() -> None:
    """List input devices with their channel counts and sample rates.

    input.device accepts any substring that matches exactly one name.
    """
    with open_portaudio() as library:
        rows = [
            (
                device.name + " (default)" * device.is_default,
                str(device.channel_count or "any"),
                str(device.rate_hz),
                " ".join(map(str, query_supported_rates_hz(library, device))),
                device.host_api,
            )
            for device in list_input_devices(library)
        ]
    if rows:
        print(format_columns([("name", "channels", "default Hz", "rates Hz", "host API"), *rows]))
    else:
        logger.warning("no input device was found; `rtacoustic replay` plays files instead")
    if diagnosis := diagnose_unlisted_card(None):
        logger.warning("%s", diagnosis)
