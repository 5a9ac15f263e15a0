"""Capture from a network stream: RTSP, HTTP or RTP."""
