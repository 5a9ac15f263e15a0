"""Audio file reading, writing, resampling and discovery."""

from rtacoustic.files.audio.blocks import resample_blocks
from rtacoustic.files.audio.discovery import AUDIO_SUFFIXES, find_audio_files, format_path
from rtacoustic.files.audio.recording import Recording, read_audio
from rtacoustic.files.audio.sndfile import write_audio

__all__ = [
    "AUDIO_SUFFIXES",
    "Recording",
    "find_audio_files",
    "format_path",
    "read_audio",
    "resample_blocks",
    "write_audio",
]
