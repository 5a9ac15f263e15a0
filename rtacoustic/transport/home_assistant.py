"""Home Assistant's MQTT discovery: one device for each node.

Node names and labels are only ever JSON values. Ids are hashes, and templates are constants.
"""

import math
from hashlib import sha256
from statistics import fmean, median
from typing import Any

import msgspec

from rtacoustic.messages.base import Message
from rtacoustic.messages.scene import Event
from rtacoustic.messages.sound import Level
from rtacoustic.transport.mqtt_broker import BrokerConnection

SOURCE_TOPICS = ("event", "level")

# The label is an attribute, not the event type: Home Assistant discards an event whose type it has
# not been told of, and a reload of the daemon can bring new labels at any time.
_EVENT_TYPES = {"start": "sound_started", "end": "sound_ended"}
_DEFAULT_LABEL = "sound"  # without a model
_MAX_STATE_LENGTH = 255  # Home Assistant's limit
_LEVEL_INTERVAL_S = 10.0  # every state is a row in Home Assistant's database


def build_discovery_payload(node: str, base_topic: str) -> dict[str, Any]:
    """Return the device discovery payload of the node that publishes under `base_topic`."""
    state_topic, device_id = f"{base_topic}/home_assistant", _derive_device_id(base_topic)

    def describe_sensor(name: str, subtopic: str, key: str, **options: object) -> dict[str, object]:
        return {
            "platform": "sensor",
            "name": name,
            "state_topic": f"{state_topic}/{subtopic}",
            "value_template": "{{ value_json." + key + " }}",
            **options,
        }

    components: dict[str, dict[str, object]] = {
        "sound": {
            "platform": "event",
            "name": "Sound",
            "state_topic": f"{state_topic}/sound",
            "event_types": list(_EVENT_TYPES.values()),
        },
        "last_label": describe_sensor("Last label", "last_sound", "label", icon="mdi:ear-hearing"),
        "direction": describe_sensor(
            "Direction",
            "last_sound",
            "azimuth_deg",
            unit_of_measurement="°",
            suggested_display_precision=0,
            icon="mdi:compass-outline",
        ),
        "level": describe_sensor(
            "Level",
            "level",
            "level_db",
            unit_of_measurement="dB",
            state_class="measurement",
            json_attributes_topic=f"{state_topic}/level",
            icon="mdi:volume-high",
        ),
    }
    return {
        "device": {"identifiers": [device_id], "name": node or "rtacoustic", "model": "rtacoustic"},
        "origin": {"name": "rtacoustic"},
        "availability_topic": f"{base_topic}/availability",
        "components": {
            key: component | {"unique_id": f"{device_id}_{key}"}
            for key, component in components.items()
        },
    }


class HomeAssistantDevice:
    """Announces one node, and publishes its entities' states under BASE_TOPIC/home_assistant."""

    def __init__(
        self, connection: BrokerConnection, discovery_prefix: str, node: str, base_topic: str
    ) -> None:
        self._connection, self._state_topic = connection, f"{base_topic}/home_assistant"
        config_topic = f"{discovery_prefix}/device/{_derive_device_id(base_topic)}/config"
        self._retained_payloads = {
            config_topic: msgspec.json.encode(build_discovery_payload(node, base_topic))
        }
        self._status_payloads = connection.subscribe_topic(f"{discovery_prefix}/status")
        self._announced_session_count = 0
        self._level_powers: list[float] = []
        self._level_end_s = -math.inf  # of the last published level

    def update_announcement(self) -> None:
        """Announce the device after a reconnection, or after Home Assistant's birth message."""
        session_count = self._connection.session_count
        is_due = session_count != self._announced_session_count
        while self._status_payloads:
            is_due |= self._status_payloads.popleft() == b"online"
        if is_due:
            self._announced_session_count = session_count
            for topic, payload in self._retained_payloads.items():
                self._connection.publish_at_most_once(topic, payload, retain=True)

    def update_entities(self, message: Message) -> None:
        if isinstance(message, Event):
            self._publish_event(message)
        elif isinstance(message, Level):
            self._publish_level(message)

    def _publish_event(self, event: Event) -> None:
        attributes = {name: getattr(event, name) for name in event.get_payload_fields()} | {
            "label": (event.label or _DEFAULT_LABEL)[:_MAX_STATE_LENGTH],
            "time": event.time,
            "duration_s": event.end_s - event.start_s,
        }
        self._publish_state("last_sound", attributes)
        if event_type := _EVENT_TYPES.get(event.phase):
            # Not queued during an outage: a late event would trigger an automation for nothing.
            self._connection.publish_at_most_once(
                f"{self._state_topic}/sound",
                msgspec.json.encode(attributes | {"event_type": event_type}),
            )

    def _publish_level(self, level: Level) -> None:
        """Publish the Leq of the median channel, once in each `_LEVEL_INTERVAL_S`."""
        levels_db = [level_db for level_db in level.rms_db if level_db is not None]
        self._level_powers.append(10 ** (median(levels_db) / 10) if levels_db else 0.0)
        if 0 <= level.end_s - self._level_end_s < _LEVEL_INTERVAL_S:  # negative in a new stream
            return
        power, self._level_powers, self._level_end_s = fmean(self._level_powers), [], level.end_s
        level_db = round(10 * math.log10(power), 1) if power else None
        self._publish_state("level", {"level_db": level_db, "reference": level.reference})

    def _publish_state(self, subtopic: str, state: dict[str, Any]) -> None:
        topic = f"{self._state_topic}/{subtopic}"
        self._retained_payloads[topic] = payload = msgspec.json.encode(state)
        self._connection.publish_at_most_once(topic, payload, retain=True)


def _derive_device_id(base_topic: str) -> str:
    """Return an id within the characters that discovery allows. Distinct topics stay distinct."""
    return f"rtacoustic_{sha256(base_topic.encode()).hexdigest()[:16]}"
