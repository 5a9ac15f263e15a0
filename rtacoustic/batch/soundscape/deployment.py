"""Validation that a set of recordings is one recorder's deployment on the UTC clock."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise

from rtacoustic.batch.jobs import Job, describe_jobs, require_time_zones
from rtacoustic.errors import InputError

# An overlap this short comes from timestamps of 1 s resolution and from the sample clock's drift.
_MAX_TIMESTAMP_ERROR_S, _MAX_DRIFT_RATIO, _MAX_OVERLAP_S = 2.0, 2e-4, 60.0
_MAX_GAP_DAYS = 366


def get_start_time(job: Job) -> datetime:
    start = job.parts[0].start
    assert start is not None
    return start


def order_deployment(jobs: Sequence[Job]) -> list[Job]:
    """Return `jobs`, of one recording each, in time order; raise InputError if they do not fit."""
    if untimed := [job for job in jobs if job.parts[0].start is None]:
        raise InputError(
            f"{describe_jobs(untimed)}: no start time in the name or metadata; describe the names "
            "with --time-format, or rename the files as in 20240501T063000Z.wav"
        )
    require_time_zones(jobs, "minutes are in UTC")
    ordered = sorted(jobs, key=get_start_time)
    for previous, job in pairwise(ordered):
        previous_name, name = previous.parts[0].name, job.parts[0].name
        if (previous.rate_hz, previous.channels) != (job.rate_hz, job.channels):
            raise InputError(
                f"{previous_name} has {previous.channels} channel(s) at a sample rate of "
                f"{previous.rate_hz} Hz, but {name} has {job.channels} at {job.rate_hz} Hz; "
                "give each format its own run"
            )
        interval_s = (get_start_time(job) - get_start_time(previous)).total_seconds()
        gap_s = interval_s - previous.duration_s
        tolerance_s = _MAX_TIMESTAMP_ERROR_S + _MAX_DRIFT_RATIO * previous.duration_s
        if not interval_s or -gap_s > min(tolerance_s, _MAX_OVERLAP_S):
            raise InputError(
                f"{previous_name} and {name} overlap by {min(-gap_s, job.duration_s):.0f} s; "
                "remove duplicates, give each recorder its own run, or use --as-channels"
            )
        if gap_s > _MAX_GAP_DAYS * 86400:
            raise InputError(
                f"{previous_name} and {name} are {gap_s / 86400:.0f} days apart, over the limit of "
                f"{_MAX_GAP_DAYS}; check for a reset clock, or give each deployment its own run"
            )
    return ordered
