import json
from datetime import UTC, datetime

import numpy as np
import pytest

from rtacoustic import InputError
from rtacoustic.messages.codec import (
    TOPICS,
    decode_multipart,
    encode_json_lines,
    encode_multipart,
    parse_topics,
)
from rtacoustic.messages.sound import Features
from rtacoustic.messages.stream import Stream
from rtacoustic.messages.what import Range

VALUES = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
FEATURES = Features(
    start_s=0, end_s=1, names=("a", "b", "c"), hop_s=1, shape=(1, 2, 3), values=VALUES
)


def test_stamped_message_encodes_as_standard_json():
    stream = Stream("lab", "abc")
    stream.set_time(10, datetime(2027, 1, 3, 12, tzinfo=UTC))
    message = Range(start_s=10.5, end_s=11.0, range_m=np.float32(2), low_m=np.nan, high_m=np.inf)
    topic, body = encode_multipart(stream.stamp_message(stream.stamp_message(message)))
    assert topic == b"range"
    assert json.loads(body) == {
        **{"topic": "range", "v": 1, "node": "lab", "stream": "abc", "seq": 1},
        **{"start_s": 10.5, "end_s": 11.0, "time": "2027-01-03T12:00:00.500000Z"},
        **{"range_m": 2.0, "low_m": None, "high_m": None},
    }


def test_array_encodes_as_bytes_in_multipart_and_lists_in_json_lines():
    parts = encode_multipart(FEATURES)
    assert "values" not in json.loads(parts[1])
    assert parts[2] == VALUES.astype("<f4").tobytes()
    np.testing.assert_array_equal(decode_multipart(parts).values, VALUES)
    assert json.loads(encode_json_lines([FEATURES]))["values"] == VALUES.tolist()


@pytest.mark.parametrize(
    ("parts", "expected_message"),
    [
        ([b"new", b"{}"], "not an rtacoustic message: b'new'"),
        ([b"fix"], "not an rtacoustic message: b'fix'"),
        ([b"fix", b"{"], "damaged 'fix' message"),
        ([b"fix", b"{}"], "missing required field"),
        ([b"\xff", b""], "can't decode byte 0xff"),
    ],
)
def test_malformed_multipart_raises_value_error(parts, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        decode_multipart(parts)


def test_topics_are_prefix_free_and_parsed_with_suggestions():
    assert not [(a, b) for a in TOPICS for b in TOPICS if a != b and a.startswith(b)]
    assert parse_topics("Fix, class,fix") == ("fix", "class")
    with pytest.raises(InputError, match="did you mean 'bearing'"):
        parse_topics("bearings")
