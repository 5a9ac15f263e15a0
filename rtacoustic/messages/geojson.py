"""GeoJSON (RFC 7946) encoding of located records: a FeatureCollection with one feature a line."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

HEADER = b'{"type":"FeatureCollection","features":[\n'
FOOTER = b"]}\n"


def encode_features(records: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    """Yield a line with a Point feature for each record that has a latitude and longitude."""
    for record in records:
        if record["latitude_deg"] is not None:
            coordinates = [record["longitude_deg"], record["latitude_deg"]]
            geometry = {"type": "Point", "coordinates": coordinates}
            feature = {"type": "Feature", "geometry": geometry, "properties": record}
            yield msgspec.json.encode(feature) + b"\n"


def separate_features(lines: Iterable[bytes], previous_count: int = 0) -> Iterator[bytes]:
    """Prefix a comma to every line but the collection's first."""
    return (b"," + line if index else line for index, line in enumerate(lines, previous_count))
