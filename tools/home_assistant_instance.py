"""Run Home Assistant's core with MQTT and automations, and print its changes as JSON Lines.

`tests/transport/test_home_assistant.py` runs this with Home Assistant's own interpreter:
python home_assistant_instance.py CONFIG_DIRECTORY BROKER_PORT
"""

import asyncio
import json
import logging
import sys
from pathlib import Path

from homeassistant import bootstrap, config_entries, core, loader
from homeassistant.setup import async_setup_component
from homeassistant.util.yaml import load_yaml


def print_record(**record):
    print(json.dumps(record, default=str), flush=True)


@core.callback
def print_state(event):
    if state := event.data["new_state"]:
        print_record(entity=state.entity_id, state=state.state, attributes=dict(state.attributes))


async def run_instance(directory, broker_port):
    hass = core.HomeAssistant(directory)
    hass.config.skip_pip = True
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    await bootstrap.async_load_base_functionality(hass)
    for domain in ("http", "file_upload", "websocket_api"):  # so that no web server starts
        hass.config.components.add(domain)
    hass.bus.async_listen("state_changed", print_state)
    hass.services.async_register(
        "persistent_notification", "create", lambda call: print_record(notification=dict(call.data))
    )
    automations = load_yaml(Path(directory) / "automations.yaml")
    assert await async_setup_component(hass, "automation", {"automation": automations})
    await hass.config_entries.async_add(
        config_entries.ConfigEntry(
            domain="mqtt",
            title="broker",
            data={"broker": "127.0.0.1", "port": broker_port, "protocol": "5"},
            options={},
            source="user",
            version=2,
            minor_version=1,
            unique_id=None,
            discovery_keys={},
            subentries_data=None,
        )
    )
    await hass.async_start()
    print_record(started=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    asyncio.run(run_instance(sys.argv[1], int(sys.argv[2])))
