"""Sample-exact behaviour of a stream, against servers whose timing the test controls."""

import http.server
import socket
import ssl
import struct
import subprocess
import threading
import time
from contextlib import closing, suppress

import numpy as np
import pytest

from rtacoustic.capture.inputs import capture_audio
from rtacoustic.capture.reader import CaptureReader
from rtacoustic.capture.stream.source import StreamSource
from rtacoustic.capture.wakeup_pipe import WakeupPipe
from rtacoustic.config import Config
from rtacoustic.config.station import Input
from rtacoustic.errors import InputError

RATE_HZ = 8000
WAV_HEADER = struct.pack(
    "<4sI8sIHHIIHH4sI",
    *(b"RIFF", 2**32 - 1, b"WAVEfmt ", 16, 3, 1, RATE_HZ, 4 * RATE_HZ, 4, 32, b"data", 2**32 - 1),
)


@pytest.fixture
def serve_http():
    """A function that serves `handle_request(handler)` and returns the port."""
    servers = []

    def start_server(handle_request, tls_context=None):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                with suppress(OSError):
                    handle_request(self)

            def log_message(self, *_):
                pass

        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server.server_port

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


def make_ramp_handler(burst_s, pause_at_s=None, close_at_s=None):
    """Return a handler of a live stream in which each sample's value is its index / 2**20."""
    origin_s = time.monotonic() - burst_s

    def send_ramp(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + WAV_HEADER)
        start = round((time.monotonic() - origin_s - burst_s) * RATE_HZ)
        connected_s, has_paused = time.monotonic(), False
        while time.monotonic() - connected_s < (close_at_s or 60):
            end = round((time.monotonic() - origin_s) * RATE_HZ)
            handler.wfile.write((np.arange(start, end) / 2**20).astype("<f4").tobytes())
            start = end
            if pause_at_s and not has_paused and time.monotonic() - connected_s > pause_at_s:
                has_paused = True
                time.sleep(1.5)
            time.sleep(0.02)

    return send_ramp


def read_chunks(settings, is_done):
    """Read as the daemon does, until `is_done(reader)`."""
    chunks, reader, deadline_s = [], None, time.monotonic() + 60
    with closing(StreamSource()) as source:
        source.open(Config(input=settings), WakeupPipe())
        while not (reader and is_done(reader)):
            assert time.monotonic() < deadline_s, source.problem
            source.wait_for_audio(0.1)
            while reader and (chunk := reader.read()):
                chunks.append(chunk)
            if source.ring and not (reader and reader.ring is source.ring):
                reader = reader or CaptureReader(source.ring)
                reader.switch_ring(source.ring)
                source.start_capture()
    return chunks, reader


def get_ramp_indices(chunks):
    return np.concatenate([chunk.samples[:, 0] for chunk in chunks]) * 2**20


def test_long_initial_burst_and_delay_lose_nothing(serve_http):
    start_s = time.time()
    port = serve_http(make_ramp_handler(burst_s=20, pause_at_s=1.5))
    settings = Input(url=f"http://127.0.0.1:{port}/")
    chunks, reader = read_chunks(settings, lambda reader: reader.position > 23.5 * RATE_HZ)
    assert reader.lost_count == 0
    indices = get_ramp_indices(chunks)
    np.testing.assert_array_equal(np.diff(indices), 1)
    assert chunks[0].time_s == pytest.approx(start_s - 20 + indices[0] / RATE_HZ, abs=0.2)


def test_audio_sent_again_after_reconnection_is_not_repeated(serve_http):
    port = serve_http(make_ramp_handler(burst_s=10, close_at_s=2))
    settings = Input(url=f"http://127.0.0.1:{port}/")
    chunks, reader = read_chunks(settings, lambda reader: reader.position > 13.5 * RATE_HZ)
    assert reader.lost_count < 0.2 * RATE_HZ  # the second burst covers the 1 s outage
    assert np.abs(np.diff(get_ramp_indices(chunks))).max() < 0.2 * RATE_HZ


def test_recording_excludes_initial_burst(serve_http):
    port = serve_http(make_ramp_handler(burst_s=10))
    capture = capture_audio(Config(input=Input(url=f"http://127.0.0.1:{port}/")), 0.5)
    assert capture.samples[0, 0] * 2**20 / RATE_HZ == pytest.approx(10, abs=0.5)


def test_lost_rtp_packets_are_counted_exactly():
    with socket.socket(type=socket.SOCK_DGRAM) as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        address = probe_socket.getsockname()
    is_finished = threading.Event()

    def send_packets():
        """Send 20 ms of L16 mono (payload type 11) with its index as the value, minus 1 in 25."""
        start_s, index = time.monotonic(), 0
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            while not is_finished.wait(start_s + index / 50 - time.monotonic()):
                index += 1
                header = struct.pack(">BBHII", 0x80, 11, index, index * 882, 1)
                if index % 25:
                    sender.sendto(header + struct.pack(">h", index) * 882, address)

    threading.Thread(target=send_packets).start()
    try:
        settings = Input(url=f"rtp://127.0.0.1:{address[1]}")
        chunks, reader = read_chunks(settings, lambda reader: reader.position > 2 * 44100)
    finally:
        is_finished.set()
    packet_indices = [round(chunk.samples[0, 0] * 32768) for chunk in chunks]
    expected = [(index - packet_indices[0]) * 882 for index in packet_indices]
    assert [chunk.first_sample for chunk in chunks] == expected
    assert reader.lost_count >= 3 * 882


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (b"404 Not Found\r\n\r\n", "404 Not Found"),
        (b"200 OK\r\nContent-Length: 16\r\n\r\n<html>\n</html>\n\n", "no audio in a known format"),
        (b"200 OK\r\nContent-Length: 32044\r\n\r\n" + WAV_HEADER + bytes(32000), "if it is a file"),
        (b"302 Found\r\nLocation: file:{path}\r\n\r\n", "no audio from"),
    ],
    ids=["missing", "page", "file", "redirect to a local file"],
)
def test_error_names_cause_but_no_secret(serve_http, tmp_path, capfd, response, expected):
    (tmp_path / "local.wav").write_bytes(WAV_HEADER + bytes(32000))
    response = b"HTTP/1.0 " + response.replace(b"{path}", bytes(tmp_path / "local.wav"))
    port = serve_http(lambda handler: handler.wfile.write(response))
    with pytest.raises(InputError, match=expected) as error:
        capture_audio(Config(input=Input(url=f"http://u:secret@127.0.0.1:{port}/secret?t=secret")))
    assert "secret" not in str(error.value) + "".join(capfd.readouterr())
    assert ("it ended at once" in str(error.value)) == (expected == "if it is a file")


def test_certificate_is_verified_after_redirect(serve_http, tmp_path, require_program):
    command = [require_program("openssl"), "req", "-x509", "-nodes", "-subj", "/CN=camera"]
    command += ["-newkey", "ed25519", "-keyout", "key.pem", "-out", "certificate.pem"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate.pem", tmp_path / "key.pem")
    tls_url = f"https://127.0.0.1:{serve_http(make_ramp_handler(1), context)}/"
    redirect = f"HTTP/1.0 302 Found\r\nLocation: {tls_url}\r\n\r\n".encode()
    url = f"http://127.0.0.1:{serve_http(lambda handler: handler.wfile.write(redirect))}/"
    for untrusted_url in (url, tls_url):
        with pytest.raises(InputError, match="no audio from"):
            capture_audio(Config(input=Input(url=untrusted_url)))
    settings = Input(url=url, ca_file=tmp_path / "certificate.pem")
    assert len(capture_audio(Config(input=settings), 0.1).samples) == 800
