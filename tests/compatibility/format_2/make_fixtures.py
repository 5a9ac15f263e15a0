"""Write a format 2 store, and the events that were put into it.

Run it from this directory. Never regenerate the files with code that writes a later format.
"""

from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from rtacoustic.messages.scene import Event
from rtacoustic.store.event_table import EventTable
from rtacoustic.store.reviews import Review

FIELDS = {"node": "pier", "stream": "5f3a9c01d2e4", "start_s": 1.25, "end_s": 3.5, "peak_db": 113.5}
EVENTS = [
    Event(
        **FIELDS,
        **{"id": 1, "phase": "end", "label": "horn", "confidence": 0.9, "azimuth_deg": 110.0},
        **{"elevation_deg": 5.0, "error_deg": 2.0, "compass_deg": 280.0, "x_m": 6.0, "y_m": 13.0},
        **{"z_m": -10.0, "error_m": 0.5, "ambiguity": "mirror", "alternate_azimuth_deg": 250.0},
        **{"track": 7, "channel": 3, "low_hz": 310.0, "high_hz": 940.0, "snr_db": 21.5},
        **{"sel_db": 104.25, "latitude_deg": 40.4401, "longitude_deg": -79.9902},
        time=datetime(2027, 1, 8, 15, tzinfo=UTC),
    ),
    Event(**FIELDS, id=2, phase="start", label=None, confidence=None),
]

if __name__ == "__main__":
    Path("store").mkdir()
    with closing(EventTable(Path("store"), create=True)) as table:
        table.save_events(EVENTS)
        table.save_reviews([Review(1, "relabelled", "siren")])
    Path("messages.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(EVENTS))
