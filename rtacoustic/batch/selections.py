"""Labelled time intervals of a recording, built from event or classification messages."""

from bisect import bisect_right
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from rtacoustic.batch.jobs import Job
from rtacoustic.config import Config
from rtacoustic.files.audio import Recording
from rtacoustic.messages.base import Message
from rtacoustic.messages.scene import Event
from rtacoustic.messages.what import UNKNOWN, Classification

_DEFAULT_LABEL = "sound"  # an event's label when there is no classifier


class Selection(NamedTuple):
    """One labelled interval: a row of a Raven table or an Audacity label track.

    Those programs show a file without its gaps, so the times here exclude them.
    """

    start_s: float  # relative to the start of the job
    end_s: float
    path: Path
    offset_s: float  # relative to the start of `path`
    label: str
    confidence: float | None
    channel: int  # of `path`, from 1
    event: Event | None  # None for a run of classification windows


class SelectionBuilder:
    """Builds selections incrementally from one job's messages."""

    def __init__(self, job: Job, config: Config) -> None:
        self._input_channels = config.input.channels or range(1, job.channels + 1)
        self._class_channel = config.classify.channel
        self._job, self._offsets_s = job, job.offsets_s
        self._stored_offsets_s = [0.0, *accumulate(part.stored_duration_s for part in job.parts)]
        self._open_recording = cache(lambda path: Recording(path, warn=False))
        self._current_run: Selection | None = None  # consecutive windows with the same label
        self._window_count = 0
        self._run_end_s = 0.0  # in stream time

    def add_messages(self, messages: list[Message] | None) -> list[Selection]:
        """Return the selections that `messages` complete. Pass None at the end of the job."""
        completed = []
        for message in messages or ():
            if isinstance(message, Classification):
                completed += self._extend_run(message)
            elif isinstance(message, Event) and message.phase == "end":
                completed.append(self._create_selection(message))
        return completed + self._close_run() if messages is None else completed

    def _create_selection(self, message: Event | Classification) -> Selection:
        event = message if isinstance(message, Event) else None
        used_channel = (event.channel if event else self._class_channel) or 1
        job_channel = self._input_channels[used_channel - 1]
        path, channel, offset_s, start_s = self._locate_time(message.start_s, job_channel)
        location = (start_s, self._locate_time(message.end_s, job_channel)[3], path, offset_s)
        label = message.label or _DEFAULT_LABEL
        return Selection(*location, label, message.confidence, channel, event)

    def _locate_time(self, time_s: float, channel: int) -> tuple[Path, int, float, float]:
        """Return the file and channel of a stream time, and its stored time in the file and job."""
        index = max(bisect_right(self._offsets_s, time_s) - 1, 0)
        part, offset_s = self._job.parts[index], time_s - self._offsets_s[index]
        path = part.paths[0]
        if part.has_gaps or len(part.paths) > 1:
            recordings = [self._open_recording(path) for path in part.paths]
            file_index = 0
            while channel > recordings[file_index].channel_count:
                channel, file_index = channel - recordings[file_index].channel_count, file_index + 1
            path, first_s = (
                part.paths[file_index],
                part.first_frames[file_index] / self._job.rate_hz,
            )
            offset_s = recordings[file_index].convert_to_stored_s(first_s + offset_s)
        return path, channel, offset_s, self._stored_offsets_s[index] + offset_s

    def _extend_run(self, window: Classification) -> list[Selection]:
        run, completed = self._current_run, []
        selection = self._create_selection(window)
        if run and run.label == window.label and window.start_s <= self._run_end_s:
            self._window_count += 1
            mean_confidence = run.confidence or 0.0
            mean_confidence += (window.confidence - mean_confidence) / self._window_count
            self._current_run = run._replace(end_s=selection.end_s, confidence=mean_confidence)
        else:
            completed = self._close_run()
            self._current_run, self._window_count = selection, 1
        self._run_end_s = window.end_s
        return completed

    def _close_run(self) -> list[Selection]:
        run, self._current_run = self._current_run, None
        return [run] if run and run.label != UNKNOWN else []
