"""The measurement of one recording, in process or on a local or Dask worker."""

import hashlib
import math
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from rtacoustic.batch.job_runner import JobReader
from rtacoustic.batch.jobs import Job
from rtacoustic.batch.soundscape.deployment import get_start_time
from rtacoustic.config import Config
from rtacoustic.dsp.jit import Floats
from rtacoustic.files.audio.blocks import IndexedBlock
from rtacoustic.levels.calibration import LevelCalibration
from rtacoustic.levels.millidecades import compute_millidecade_bands
from rtacoustic.levels.minute_meter import MinuteMeter, make_record_type
from rtacoustic.levels.tones import ToneAnalyser
from rtacoustic.levels.weighting import supports_weighting
from rtacoustic.pipeline.channels import select_channels

# A SoundTrap's tones end within 5 s. The next second shows whether a tone is part of the scene.
_TONE_PERIOD_S, _PROBE_DURATION_S = 5, 6
_MIN_TONE_S, _MIN_TONE_DROP_DB = 0.2, 10.0


class SoundscapeTask:
    """The settings shared by all jobs. A job's output is its minute records, as bytes."""

    def __init__(self, config: Config, job: Job, skip_start_s: float | None) -> None:
        """`job` gives the audio format. If `skip_start_s` is None, calibration tones decide it."""
        self.config, self.rate_hz, self._skip_start_s = config, job.rate_hz, skip_start_s
        self._channel_indices = select_channels(config, job.rate_hz, job.channels)
        self.channel_count = len(self._channel_indices)
        self.calibration = LevelCalibration(config, self.channel_count)
        self.is_weighted = supports_weighting(config.medium, job.rate_hz)
        self.bands = compute_millidecade_bands(job.rate_hz)
        self.record_type = make_record_type(
            self.channel_count, len(self.bands.centres_hz), self.is_weighted
        )
        corrections_db = self.calibration.compute_corrections_db(self.bands.centres_hz)
        settings = (self.record_type.descr, config.input.channels, skip_start_s)
        self.cache_key = hashlib.sha256(
            repr(settings).encode() + corrections_db.tobytes()
        ).hexdigest()

    def warm_up(self, job: Job) -> None:
        meter = self._create_meter()
        list(meter.process_block(np.zeros((self.rate_hz, job.channels), np.float32), 0))
        list(meter.finish_minute())

    def stream_output(
        self, job: Job, on_error: Callable[[str], None]
    ) -> Iterator[tuple[bytes, float]]:
        """Yield (a minute's record, seconds of audio processed)."""
        meter, start = self._create_meter(), get_start_time(job)
        origin = int(start.replace(microsecond=0).timestamp()) * self.rate_hz
        origin += round(start.microsecond * self.rate_hz / 1e6)
        blocks = JobReader(job).iter_blocks(on_error)
        first_blocks: list[IndexedBlock] = []
        for block in blocks:
            first_blocks.append(block)
            if block.end_frame >= _PROBE_DURATION_S * self.rate_hz:
                break
        skipped_count = round(self._get_skip_start_s(first_blocks) * self.rate_hz)
        for first_frame, samples in chain(first_blocks, blocks):
            split = min(max(skipped_count - first_frame, 0), len(samples))
            position = origin + first_frame
            for record in chain(
                meter.process_block(samples[:split], position, is_excluded=split > 0),
                meter.process_block(samples[split:], position + split),
            ):
                yield record.tobytes(), first_frame / self.rate_hz
        for record in meter.finish_minute():
            yield record.tobytes(), job.duration_s

    def _create_meter(self) -> MinuteMeter:
        return MinuteMeter(self.rate_hz, self._channel_indices, self.calibration, self.is_weighted)

    def _get_skip_start_s(self, first_blocks: list[IndexedBlock]) -> float:
        if self._skip_start_s is not None:
            return self._skip_start_s
        sample_count = _PROBE_DURATION_S * self.rate_hz
        if not first_blocks:
            return 0
        columns = [block.samples[:sample_count, self._channel_indices[0]] for block in first_blocks]
        samples = np.concatenate(columns)[:sample_count]
        return _TONE_PERIOD_S if has_calibration_tones(samples, self.rate_hz) else 0


def has_calibration_tones(samples: Floats, rate_hz: int) -> bool:
    """Return True if mono `samples` have a steady tone that is gone after the tone period."""
    if len(samples) < _PROBE_DURATION_S * rate_hz or not math.isfinite(samples @ samples):
        return False
    analyser = ToneAnalyser(samples, rate_hz)
    return any(
        tone.level_db - analyser.measure_level_db(tone.frequency_hz, _TONE_PERIOD_S)
        > _MIN_TONE_DROP_DB
        for tone in analyser.find_tones(_MIN_TONE_S)
    )
