"""Options and arguments shared by several commands."""

from pathlib import Path
from typing import Annotated

import typer

_CONFIG_OPTION = typer.Option("-c", "--config", metavar="CONFIG", help="Configuration file (YAML).")
ConfigOption = Annotated[Path, _CONFIG_OPTION]
OptionalConfigOption = Annotated[Path | None, _CONFIG_OPTION]
TopicsOption = Annotated[
    str | None,
    typer.Option(
        metavar="A,B", help="Topics to show. Default: all but features, spectrum, delays, audio."
    ),
]
SeedOption = Annotated[
    int, typer.Option(metavar="N", min=0, help="Random seed, for reproducible results.")
]
EndpointArgument = Annotated[str, typer.Argument(metavar="ENDPOINT", help="The daemon's endpoint.")]
ServerKeyOption = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="NAME.key",
        help="Public key of a daemon that uses CURVE encryption. Repeat it for each endpoint.",
    ),
]
ClientKeyOption = Annotated[
    Path | None,
    typer.Option(metavar="NAME.key_secret", help="This subscriber's secret key, from keygen."),
]
OutputOption = Annotated[
    Path | None,
    typer.Option(
        "-o",
        "--output",
        metavar="FILE",
        help="Output file. Default: stdout.",
        callback=lambda path: None if str(path) == "-" else path,
    ),
]
OverwriteOption = Annotated[
    bool,
    typer.Option(
        "--overwrite", help="Replace the output even if it is not this command's unedited output."
    ),
]
AsChannelsOption = Annotated[
    bool, typer.Option("--as-channels", help="The files of each take are its channels.")
]
TimezoneOption = Annotated[
    str | None,
    typer.Option(
        metavar="ZONE", help="For timestamps without a zone, such as Europe/Oslo or +02:00."
    ),
]
TimeFormatOption = Annotated[
    str | None,
    typer.Option(metavar="PATTERN", help="The time in file names, for strptime: %d-%m-%Y_%H%M%S."),
]
JobsOption = Annotated[int, typer.Option(min=1, max=512, metavar="N", help="Worker processes.")]
ClusterOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]


def infer_format_name(output_path: Path | None) -> str:
    """Return the output format that the suffix of `output_path` implies."""
    suffix = output_path.suffix.lower() if output_path else ""
    return {".csv": "csv", ".geojson": "geojson"}.get(suffix, "jsonl")
