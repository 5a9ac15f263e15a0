"""Plot of one recording: its spectrogram, above panels for class, bearing and range."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rtacoustic.batch.jobs import Job
from rtacoustic.config import Config
from rtacoustic.dsp.features import FrameAnalyser
from rtacoustic.dsp.frames import deinterleave_block
from rtacoustic.dsp.jit import Doubles, Floats
from rtacoustic.errors import InputError
from rtacoustic.files.atomic import replace_atomically
from rtacoustic.levels.calibration import LevelCalibration, format_density_unit
from rtacoustic.messages.base import Message
from rtacoustic.messages.what import UNKNOWN, Classification, Range
from rtacoustic.messages.where import Bearing
from rtacoustic.pipeline.catalog import get_available_topics
from rtacoustic.pipeline.channels import select_channels
from rtacoustic.pipeline.features import get_default_n_fft
from rtacoustic.pipeline.sample_buffer import MAX_SAMPLE_MAGNITUDE

_MAX_COLUMNS = 1600
_MAX_MARKERS = 20_000  # per topic; beyond this, messages are decimated uniformly
_DYNAMIC_RANGE_DB = 80


def get_plot_topics(config: Config) -> list[str]:
    return [topic for topic in _PANEL_RENDERERS if topic in get_available_topics(config)]


class RecordingPlot:
    """A job observer that accumulates plot data in bounded memory."""

    def __init__(self, config: Config, job: Job) -> None:
        if not job.duration_s:
            raise InputError(f"{job.parts[0].name} contains no audio to plot")
        self._job = job
        self._spectrogram = _Spectrogram(config, job)
        self._messages: dict[str, list[Message]] = {topic: [] for topic in get_plot_topics(config)}
        self._strides = dict.fromkeys(self._messages, 1)

    def observe_job(self, job: Job) -> None:
        """Do nothing: a plot has only the job that it was created with."""

    def observe_audio(self, block: Floats, first_sample: int) -> None:
        self._spectrogram.add_block(block, first_sample)

    def observe_messages(self, messages: list[Message]) -> None:
        for message in messages:
            topic = message.topic
            if topic in self._messages and message.seq % self._strides[topic] == 0:
                self._messages[topic].append(message)
                if len(self._messages[topic]) > _MAX_MARKERS:
                    self._strides[topic] *= 2
                    del self._messages[topic][1::2]

    def save(self, path: Path) -> None:
        name, start = self._job.parts[0].name, self._job.parts[0].start
        figure = Figure(figsize=(12, 4 + 2 * len(self._messages)), layout="constrained")
        height_ratios = [2, *[1] * len(self._messages)]
        spectrogram_axes, *panel_axes = figure.subplots(
            len(height_ratios), sharex=True, squeeze=False, height_ratios=height_ratios
        ).flat
        _draw_spectrogram(spectrogram_axes, self._spectrogram, self._job.duration_s)
        for axes, (topic, messages) in zip(panel_axes, self._messages.items(), strict=True):
            _PANEL_RENDERERS[topic](axes, messages)
            axes.grid(alpha=0.3)
        spectrogram_axes.set_title(name, parse_math=False)
        spectrogram_axes.set_xlim(0, self._job.duration_s)
        figure.supxlabel(
            f"Seconds from {start:%Y-%m-%d %H:%M:%S %Z}".strip() if start else "Seconds"
        )
        with replace_atomically(path) as temporary_path, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # rendered as a placeholder box
            figure.savefig(temporary_path, dpi=130)


class _Spectrogram:
    """Power spectrogram of the first active channel, pooled to at most `_MAX_COLUMNS`."""

    def __init__(self, config: Config, job: Job) -> None:
        self.rate_hz = rate_hz = config.input.sample_rate or job.rate_hz
        n_fft, sample_count = get_default_n_fft(rate_hz), round(job.duration_s * rate_hz)
        self._hop = int(np.clip(sample_count // _MAX_COLUMNS, n_fft // 8, n_fft // 2))
        self._analyser = FrameAnalyser(rate_hz, n_fft, self._hop, 1, 1)
        frame_count = max(1, self._analyser.count_frames(sample_count))
        self._frames_per_column = math.ceil(frame_count / _MAX_COLUMNS)
        # One-sided density; the squares of a Hann window sum to 3/8 of its length.
        self._psd_scale = 2 / (self._frames_per_column * rate_hz * n_fft * 3 / 8)
        self._power = np.zeros(
            (frame_count // self._frames_per_column, len(self._analyser.bins_hz))
        )
        channel_indices = select_channels(config, rate_hz, job.channels)
        self._channel_indices = channel_indices[:1]
        calibration = LevelCalibration(config, len(channel_indices))
        self._gains_db = calibration.compute_gains_db(self._analyser.bins_hz.astype(np.float64))[0]
        self.unit_label = f"Spectral density ({format_density_unit(calibration.reference)})"
        self._remainder, self._next_sample = np.zeros((1, 0), np.float32), 0

    def add_block(self, block: Floats, first_sample: int) -> None:
        remainder_count = self._remainder.shape[1] if first_sample == self._next_sample else 0
        buffer = np.pad(self._remainder[:, :remainder_count], ((0, 0), (0, len(block))))
        deinterleave_block(
            block, self._channel_indices, MAX_SAMPLE_MAGNITUDE, buffer, remainder_count
        )
        frame_count = self._analyser.count_frames(buffer.shape[1])
        spectra = self._analyser.compute_features(buffer, 0, frame_count, power=True).power[:, 0]
        column_indices = (
            (first_sample - remainder_count) // self._hop + np.arange(frame_count)
        ) // self._frames_per_column
        in_bounds = column_indices < len(self._power)
        np.add.at(self._power, column_indices[in_bounds], spectra[in_bounds])
        self._remainder, self._next_sample = (
            buffer[:, frame_count * self._hop :],
            first_sample + len(block),
        )

    def compute_level_db(self) -> Doubles:
        """Return the calibrated power spectral density in dB; shape (bins, columns)."""
        level_db: Doubles = 10 * np.log10(self._power * self._psd_scale + 1e-25) + self._gains_db
        return level_db.T


def _draw_spectrogram(axes: Axes, spectrogram: _Spectrogram, duration_s: float) -> None:
    level_db = spectrogram.compute_level_db()
    peak_db = level_db[2:].max()  # skip the DC bins
    image = axes.imshow(
        level_db,
        origin="lower",
        aspect="auto",
        cmap="magma",
        extent=(0, duration_s, 0, spectrogram.rate_hz / 2000),
        vmin=max(peak_db - _DYNAMIC_RANGE_DB, np.percentile(level_db, 5)),
        vmax=peak_db,
    )
    axes.set_ylabel("Frequency (kHz)")
    axes.figure.colorbar(image, ax=axes, label=spectrogram.unit_label, pad=0.01)


def _get_midpoints_s(messages: Sequence[Message]) -> list[float]:
    return [(message.start_s + message.end_s) / 2 for message in messages]


def _draw_classes(axes: Axes, messages: Sequence[Message]) -> None:
    windows = [message for message in messages if isinstance(message, Classification)]
    labels = sorted({window.label for window in windows})
    for row, label in enumerate(labels):
        bars = [(w.start_s, w.end_s - w.start_s) for w in windows if w.label == label]
        axes.broken_barh(
            bars, (row - 0.35, 0.7), color="lightgray" if label == UNKNOWN else f"C{row % 10}"
        )
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.set_ylabel("Class")


def _draw_bearings(axes: Axes, messages: Sequence[Message]) -> None:
    bearings = [m for m in messages if isinstance(m, Bearing) and m.azimuth_deg is not None]
    azimuths_deg = [bearing.azimuth_deg or 0.0 for bearing in bearings]
    errors_deg = [bearing.error_deg or 0.0 for bearing in bearings]
    axes.errorbar(_get_midpoints_s(bearings), azimuths_deg, errors_deg, fmt=".", ecolor="lightgray")
    axes.set(ylabel="Azimuth (°)", ylim=(0, 360), yticks=range(0, 361, 90))


def _draw_ranges(axes: Axes, messages: Sequence[Message]) -> None:
    ranges = [message for message in messages if isinstance(message, Range)]
    times_s = _get_midpoints_s(ranges)
    axes.vlines(times_s, [r.low_m for r in ranges], [r.high_m for r in ranges], "lightgray")
    axes.plot(times_s, [r.range_m for r in ranges], ".")
    axes.set_ylabel("Range (m)")


_PANEL_RENDERERS = {"class": _draw_classes, "bearing": _draw_bearings, "range": _draw_ranges}
