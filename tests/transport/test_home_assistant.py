"""`mqtt --home-assistant` against a real mosquitto and, if it is installed, Home Assistant."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from rtacoustic.messages.scene import Event
from rtacoustic.messages.sound import Level
from rtacoustic.transport.home_assistant import build_discovery_payload
from tests.transport.test_mqtt import harness as harness

ROOT = Path(__file__).parents[2]
TEMPLATE_TEXT = "{{ 7 * 7 }} a/#+\"é'"


def get_announcements(harness, prefix="homeassistant"):
    return [m for m in harness.received if re.fullmatch(rf"{prefix}/device/\w+/config", m.topic)]


def send_sound(harness, label, phase="start", azimuth_deg=None):
    harness.send_message(
        Event, id=1, phase=phase, label=label, confidence=0.9, peak_db=-6, azimuth_deg=azimuth_deg
    )


def send_level(harness, rms_db, end_s=1):
    fields = {"peak_db": rms_db, "bands_hz": [], "bands_db": [], "reference": "dB re 20 µPa"}
    harness.publisher.send_message(
        Level(node=harness.node_name, start_s=end_s - 1, end_s=end_s, rms_db=rms_db, **fields)
    )


def test_device_is_announced_again_after_birth_message_and_broker_restart(harness):
    harness.start_broker()
    harness.start_bridge("--home-assistant", "--discovery-prefix", "ha")
    harness.wait_until(lambda: get_announcements(harness, "ha"))
    harness.observers[-1].publish("ha/status", "online")
    harness.wait_until(lambda: len(get_announcements(harness, "ha")) == 2)
    harness.broker.kill()
    harness.broker.wait()
    harness.start_broker()
    harness.wait_until(lambda: get_announcements(harness, "ha"))
    harness.start_observer()
    assert harness.wait_until(lambda: get_announcements(harness, "ha"))[0].retain
    harness.observers[-1].publish("ha/status", "online")
    harness.wait_until(lambda: len(get_announcements(harness, "ha")) == 2)


def test_announced_topics_carry_any_label_and_the_averaged_level(harness):
    harness.node_name = TEMPLATE_TEXT
    harness.start_broker()
    harness.start_bridge("--home-assistant", "--topics", "status")
    discovery = json.loads(harness.wait_until(lambda: get_announcements(harness))[0].payload)
    assert discovery["device"].pop("name") == TEMPLATE_TEXT
    assert "7 * 7" not in json.dumps(discovery)
    harness.wait_until(lambda: harness.get_messages(discovery["availability_topic"]))

    def get_states(key):
        topic = discovery["components"][key]["state_topic"]
        return [json.loads(message.payload) for message in harness.get_messages(topic)]

    for phase in ("start", "continue", "end"):
        send_sound(harness, TEMPLATE_TEXT, phase, 40.0)
    for end_s in range(1, 12):
        send_level(harness, [70.0 if end_s == 5 else 30.0, None], end_s)
    harness.wait_until(lambda: len(get_states("level")) == 2 and len(get_states("sound")) == 2)
    assert [state["level_db"] for state in get_states("level")] == [30.0, 60.0]
    event_types = discovery["components"]["sound"]["event_types"]
    assert [state["event_type"] for state in get_states("sound")] == event_types
    assert get_states("last_label")[-1]["label"] == TEMPLATE_TEXT
    assert get_states("direction")[-1]["azimuth_deg"] == 40


def test_nodes_that_slugify_alike_get_distinct_ids():
    payloads = [build_discovery_payload(node, f"x/{node}") for node in ("a-b", "a_b", "A_b")]
    assert len({c["unique_id"] for p in payloads for c in p["components"].values()}) == 12


def test_home_assistant_creates_the_entities_and_runs_the_documented_automation(harness):
    if not (python := os.environ.get("RTACOUSTIC_HOME_ASSISTANT_PYTHON")):
        pytest.skip("RTACOUSTIC_HOME_ASSISTANT_PYTHON is not set")
    directory, harness.node_name = harness.directory, "porch"
    automation = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/how-to/mqtt.md").read_text(), re.S)
    (directory / "automations.yaml").write_text(automation[1])
    (directory / "configuration.yaml").touch()
    harness.start_broker()
    harness.start_bridge("--home-assistant")
    command = [
        python,
        "-I",
        ROOT / "tools/home_assistant_instance.py",
        directory,
        str(harness.port),
    ]
    with (directory / "out").open("w") as stdout, (directory / "log").open("w") as stderr:
        harness.processes.append(process := subprocess.Popen(command, stdout=stdout, stderr=stderr))

    def get_records(key):
        assert process.poll() is None, (directory / "log").read_text()
        lines = (directory / "out").read_text().split("\n")[:-1]
        return [record for record in map(json.loads, lines) if key in record]

    def wait_for_state(entity, expected):
        harness.wait_until(
            lambda: {r["entity"]: r["state"] for r in get_records("entity")}.get(entity) == expected
        )

    wait_for_state("event.porch_sound", "unknown")
    # Home Assistant sends its birth message once it has subscribed to every entity's topics.
    harness.wait_until(lambda: len(get_announcements(harness)) >= 2)
    for label, azimuth_deg, expected in (
        (TEMPLATE_TEXT, 10.0, (TEMPLATE_TEXT, "10.0")),
        (None, None, ("sound", "unknown")),
        ("x" * 300, 20.0, ("x" * 255, "20.0")),
        ("dog", 40.0, ("dog", "40.0")),
    ):
        send_sound(harness, label, "start", azimuth_deg)
        wait_for_state("sensor.porch_last_label", expected[0])
        wait_for_state("sensor.porch_direction", expected[1])
    for state in ("stopping", "running"):  # becoming available again must not repeat the bark
        harness.state = state
        wait_for_state("sensor.porch_last_label", "dog" if state == "running" else "unavailable")
    send_sound(harness, "dog", "end", 40.0)
    send_level(harness, [52.34])
    wait_for_state("sensor.porch_level", "52.3")
    assert get_records("notification") == [{"notification": {"message": "A dog barked at 40.0°"}}]
    harness.node_name = TEMPLATE_TEXT
    harness.wait_until(
        lambda: any(
            record["attributes"].get("friendly_name") == f"{TEMPLATE_TEXT} Sound"
            for record in get_records("entity")
        )
    )
    assert "mqtt" not in (directory / "log").read_text()
