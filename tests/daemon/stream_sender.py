"""Sends a 440 Hz tone in real time: URL FORMAT CODEC RATE_HZ LAYOUT [video]."""

import itertools
import sys
import time

import av
import numpy as np


def send_tone(url, format_name, codec, rate_hz, layout, has_video=False):
    rate_hz = int(rate_hz)
    options = {"flush_packets": "1"} | {
        "rtsp": {"rtsp_transport": "tcp"},
        "rtp": {"localaddr": "127.0.0.1"},
        "mp3": {"content_type": "audio/mpeg"},
        "ogg": {"content_type": "application/ogg", "page_duration": "200000"},
    }[format_name]
    with av.open(url, "w", format=format_name, container_options=options) as container:
        video = has_video and container.add_stream("mpeg4", 50, width=32, height=32)
        audio = container.add_stream(codec, rate_hz, layout=layout)
        frame_length, start_s = rate_hz // 50, time.monotonic()
        for index in itertools.count():
            times_s = (index * frame_length + np.arange(frame_length)) / rate_hz
            tone = np.repeat(
                0.25 * np.sin(2 * np.pi * 440 * times_s), av.AudioLayout(layout).nb_channels
            )
            frame = av.AudioFrame.from_ndarray(tone[None].astype(np.float32), "flt", layout)
            frame.sample_rate, frame.pts = rate_hz, index * frame_length
            time.sleep(max(start_s + times_s[-1] - time.monotonic(), 0))
            container.mux(audio.encode(frame))
            if video:
                container.mux(video.encode(av.VideoFrame(32, 32, "yuv420p")))


if __name__ == "__main__":
    send_tone(*sys.argv[1:])
