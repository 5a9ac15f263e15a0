"""`rtacoustic listen`."""

import math
import sys
from typing import Annotated

import typer

from rtacoustic.cli._options import ClientKeyOption, EndpointArgument, ServerKeyOption
from rtacoustic.cli._stopping import suppress_stop_signals
from rtacoustic.config.station import DEFAULT_ENDPOINT
from rtacoustic.errors import InputError
from rtacoustic.messages.status import Status
lazy from rtacoustic.transport.audio_stream import SourceFilter, WavStreamEncoder
lazy from rtacoustic.transport.subscriber import subscribe


def stream_source_audio(
    endpoint: EndpointArgument = DEFAULT_ENDPOINT,
    track: Annotated[
        int | None, typer.Option(min=1, metavar="ID", help="This track, until it ends.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="NAME", help="The strongest track with this label.")
    ] = None,
    azimuth: Annotated[
        float | None,
        typer.Option(metavar="DEG", help="The strongest track within 30° of this azimuth."),
    ] = None,
    server_key: ServerKeyOption = None,
    client_key: ClientKeyOption = None,
) -> None:
    """Write one source's live audio to stdout as a WAV stream; by default the strongest track."""
    if sum(value is not None for value in (track, label, azimuth)) > 1:
        raise InputError("give only one of --track, --label and --azimuth")
    if azimuth is not None and not math.isfinite(azimuth):
        raise InputError(f"--azimuth is {azimuth}; give an angle in degrees")
    if sys.stdout.isatty():
        raise InputError(
            "stdout is a terminal; pipe the audio, as in `rtacoustic listen | ffplay -`"
        )
    encoder = WavStreamEncoder(SourceFilter(track, label, azimuth))
    topics = ("audio", "track", "status")
    with (
        suppress_stop_signals(),
        subscribe(endpoint, topics, server_key=server_key, client_key=client_key) as subscription,
    ):
        for message in subscription:
            if isinstance(message, Status):
                _check_audio_available(message, endpoint)
            sys.stdout.buffer.write(encoder.encode_message(message))
            sys.stdout.buffer.flush()
            has_replay_ended = (
                isinstance(message, Status) and message.replay and message.state == "stopping"
            )
            if encoder.has_ended or has_replay_ended:
                return


def _check_audio_available(status: Status, endpoint: str) -> None:
    if len(status.positions_m or ()) < 2:
        raise InputError(f"{endpoint} has no array: its configuration needs array.positions_m")
    if not status.audio:
        raise InputError(f"{endpoint} sends no audio: its configuration needs publish.audio: true")
