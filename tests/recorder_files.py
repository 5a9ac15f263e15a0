"""Writers of the files that phones, encoders and field recorders make."""

import io
import struct

import av
import numpy as np

RATE_HZ = 16000


def encode_with_pyav(samples, container_name, codec, rate_hz=RATE_HZ, options=None, skip=range(0)):
    """Return the bytes of a file with (samples, channels), without the packets numbered `skip`."""
    layout = {1: "mono", 2: "stereo", 4: "quad", 6: "5.1"}[samples.shape[1]]
    buffer = io.BytesIO()
    with av.open(buffer, "w", container_name, container_options=options or {}) as container:
        stream = container.add_stream(codec, rate_hz, layout=layout)
        stream.codec_context.format = max(
            stream.codec_context.codec.audio_formats, key=lambda f: f.bits
        )
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate_hz, 0
        packets = [*stream.encode(frame), *stream.encode(None)]
        container.mux([packet for index, packet in enumerate(packets) if index not in skip])
    return buffer.getvalue()


def encode_pcm(samples):
    return np.round(np.asarray(samples) * 32768).astype("<i2").tobytes()


def write_wav(path, pcm, chunks=(), trailing_chunks=(), channel_count=1, rate_hz=RATE_HZ):
    """Write 16-bit WAV with (ID, payload) chunks before and after `data`."""
    frame_bytes = 2 * channel_count
    fmt = struct.pack("<HHIIHH", 1, channel_count, rate_hz, frame_bytes * rate_hz, frame_bytes, 16)
    body = b"WAVE" + b"".join(
        name + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)
        for name, data in [(b"fmt ", fmt), *chunks, (b"data", pcm), *trailing_chunks]
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    return path


def make_audiomoth_chunk(time_text="06:30:00 01/05/2024 (UTC)", settings="", size=424):
    """Return a LIST chunk; the default `size` gives an AudioMoth's 488-byte header."""
    comment = f"Recorded at {time_text} by AudioMoth 24526B065D325963 at medium gain. {settings}"
    return b"LIST", b"INFOICMT" + struct.pack("<I", size) + comment.encode().ljust(size, b"\0")


def make_audiomoth_marker(block_count):
    bits = (1 if block_count >> bit & 1 else -1 for bit in range(32))
    return struct.pack("<32h", *bits).ljust(512, b"\0")


def make_bext_chunk(time_text, timecode=0):
    """Return a BWF chunk for `time_text` such as '2024-05-01 06:30:00'; `timecode` is in frames."""
    fields = bytes(320) + time_text.replace(" ", "").encode() + struct.pack("<Q", timecode)
    return b"bext", fields.ljust(602, b"\0")


def make_harp_chunk(segments, version=1, channel_count=1, rate_hz=RATE_HZ):
    """Return the table for `segments` of (milliseconds after 2024-05-01 06:30, samples)."""
    extra = bytes(4 * channel_count * (version == 2))
    chunk = struct.pack("<B35xH10x", version, len(segments)) + extra + bytes(8)
    offset = 52 + len(chunk) + len(segments) * (32 + len(extra))
    for start_ms, samples in segments:
        time = (6, 30 + start_ms // 60000, start_ms // 1000 % 60, start_ms % 1000)
        size = 2 * samples.size
        chunk += struct.pack("<6BH4IB7x", 24, 5, 1, *time, offset, size, 0, rate_hz, 1) + extra
        offset += size
    return b"harp", chunk


def write_harp_file(path, segments, version=1, channel_count=1, header_rate_hz=RATE_HZ):
    pcm = b"".join(encode_pcm(samples) for _, samples in segments)
    chunk = make_harp_chunk(segments, version, channel_count)
    return write_wav(path, pcm, [chunk], (), channel_count, header_rate_hz)


def make_noise(frame_count, channel_count=1, seed=0, amplitude=0.1):
    """Return (frames, channels) of noise that 16-bit PCM stores exactly."""
    noise = np.random.default_rng(seed).uniform(-amplitude, amplitude, (frame_count, channel_count))
    return (np.round(noise * 32768) / 32768).astype(np.float32)
