"""`rtacoustic mqtt`."""

from pathlib import Path
from typing import Annotated

import typer

from rtacoustic.cli._options import ClientKeyOption, EndpointArgument, ServerKeyOption
from rtacoustic.cli._stopping import suppress_stop_signals
from rtacoustic.config.station import DEFAULT_ENDPOINT
from rtacoustic.errors import InputError
lazy from rtacoustic.messages.codec import parse_topics
lazy from rtacoustic.transport.home_assistant import SOURCE_TOPICS
lazy from rtacoustic.transport.mqtt_bridge import MqttBridge
lazy from rtacoustic.transport.mqtt_broker import BrokerSettings, TlsFiles
lazy from rtacoustic.transport.subscriber import subscribe


def run_mqtt_bridge(
    endpoint: EndpointArgument = DEFAULT_ENDPOINT,
    broker: Annotated[
        str,
        typer.Option(
            metavar="URL",
            envvar="RTACOUSTIC_MQTT_BROKER",
            help="mqtt://HOST[:PORT], or mqtts://HOST[:PORT] for TLS.",
        ),
    ] = "mqtt://127.0.0.1",
    prefix: Annotated[
        str, typer.Option(metavar="TEXT", help="Messages go to PREFIX/NODE/TOPIC.")
    ] = "rtacoustic",
    topics: Annotated[str, typer.Option(metavar="A,B", help="Topics to forward.")] = "event,status",
    home_assistant: Annotated[
        bool, typer.Option("--home-assistant", help="Also publish Home Assistant discovery.")
    ] = False,
    discovery_prefix: Annotated[
        str, typer.Option(metavar="TEXT", help="Home Assistant's discovery prefix.")
    ] = "homeassistant",
    ca_file: Annotated[
        Path | None,
        typer.Option(metavar="PEM", help="CA certificate of the broker. Default: system CAs."),
    ] = None,
    cert_file: Annotated[
        Path | None, typer.Option(metavar="PEM", help="Client certificate, if required.")
    ] = None,
    key_file: Annotated[
        Path | None, typer.Option(metavar="PEM", help="Client key, if not in --cert-file.")
    ] = None,
    plain_password: Annotated[
        bool,
        typer.Option("--plain-password", help="Allow sending the password without TLS."),
    ] = False,
    allow_audio: Annotated[
        bool,
        typer.Option("--allow-audio", help="Allow `audio` in --topics: it may contain speech."),
    ] = False,
    server_key: ServerKeyOption = None,
    client_key: ClientKeyOption = None,
) -> None:
    """Forward a daemon's events and status to an MQTT broker.

    Credentials are read from RTACOUSTIC_MQTT_USERNAME and RTACOUSTIC_MQTT_PASSWORD.
    """
    topic_names = parse_topics(topics)
    if "audio" in topic_names and not allow_audio:
        raise InputError(
            "--topics names audio, which every client of the broker could then hear; remove it, "
            "or add --allow-audio"
        )
    broker_settings = BrokerSettings.from_url(
        broker, TlsFiles(ca_file, cert_file, key_file), plain_password
    )
    with (
        suppress_stop_signals(),
        MqttBridge(
            broker_settings, prefix, topic_names, discovery_prefix if home_assistant else None
        ) as bridge,
        subscribe(
            endpoint,
            [*topic_names, "status", *(SOURCE_TOPICS if home_assistant else ())],
            server_key=server_key,
            client_key=client_key,
        ) as subscription,
    ):
        while True:
            if message := subscription.poll(0.25):
                bridge.forward_message(message)
            bridge.update_availability()
