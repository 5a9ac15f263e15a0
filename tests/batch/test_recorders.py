"""`analyze` on recorders' files: takes, tracks, gaps and times."""

import csv
import io
import json
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from rtacoustic import InputError, Pipeline
from rtacoustic.batch.jobs import plan_jobs
from rtacoustic.config import Config
from rtacoustic.files.audio import Recording, find_audio_files
from rtacoustic.files.audio.multi_file import iter_merged_blocks
from rtacoustic.files.audio.start_time import TimeOptions
from tests.recorder_files import (
    RATE_HZ,
    encode_pcm,
    make_audiomoth_chunk,
    make_audiomoth_marker,
    make_bext_chunk,
    make_noise,
    write_harp_file,
    write_wav,
)

QUIET = make_noise(4 * RATE_HZ, amplitude=0.002)
CLAP = QUIET.copy()  # at 2 s
CLAP[32000:33600] += make_noise(1600, amplitude=0.4) * np.exp(-np.arange(1600) / 300)[:, None]
TIMECODE = 23400 * RATE_HZ  # 06:30:00


def write_track(path, start_s=None, samples=QUIET, timecode=0):
    """Write a file that starts `start_s` after 06:30 by its BWF chunk, or has none."""
    time_text = f"2024-05-01 06:30:{start_s or 0:02}"
    chunks = [] if start_s is None else [make_bext_chunk(time_text, timecode)]
    return write_wav(path, encode_pcm(samples), chunks)


def plan(directory, *, as_channels=False, continuous=False, zone=None):
    """Return the jobs and the error messages."""
    errors = []
    jobs = plan_jobs(
        find_audio_files([directory]),
        Config(),
        as_channels=as_channels,
        continuous=continuous,
        time_options=TimeOptions(zone),
        on_error=errors.append,
    )
    return jobs, errors


def get_stems(jobs):
    return [[path.stem for part in job.parts for path in part.paths] for job in jobs]


def read_merged_samples(part):
    blocks = iter_merged_blocks(list(map(Recording, part.paths)), part.first_frames, 5000)
    return np.vstack([block.samples for block in blocks])


@pytest.mark.parametrize(
    "template", ["T{take:03}_Tr{track}", "ch{track}-{take}", "T{take:02}_{track}", "{track}_{take}"]
)
def test_continuous_keeps_tracks_apart(tmp_path, template):
    names = [[template.format(take=take, track=track) for take in (1, 2, 3)] for track in (1, 2, 3)]
    for track_names in names:
        for index, name in enumerate(track_names):
            write_track(tmp_path / f"{name}.wav", 4 * index)
    assert get_stems(plan(tmp_path, continuous=True)[0]) == names


@pytest.mark.parametrize("names", [("T1_Tr1", "T1_Tr2"), ("T1_Tr2", "T2_Tr1"), ("T1_1", "T2_2")])
def test_continuous_does_not_join_another_track(tmp_path, names):
    for name, start_s in zip(names, (0, 4), strict=True):
        write_track(tmp_path / f"{name}.wav", start_s)
    assert len(plan(tmp_path, continuous=True)[0]) == 2


@pytest.mark.parametrize("option", ["continuous", "as_channels"])
def test_comparing_zoned_and_naive_times_requires_a_zone(tmp_path, option):
    write_track(tmp_path / "20240501_063000Z.wav")
    write_track(tmp_path / f"20240501_06300{4 * (option == 'continuous')}.wav")
    with pytest.raises(InputError, match="give --timezone"):
        plan(tmp_path, **{option: True})
    assert len(plan(tmp_path, **{option: True}, zone=UTC)[0]) == 1


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize(
    "template", ["T{take}_Tr{track}", "mic{track}_{take}", "{take}_{track}", "take{take}/{track}"]
)
def test_as_channels_finds_each_take(tmp_path, template, is_timed):
    takes = [[template.format(take=take, track=track) for track in (1, 2, 3)] for take in (1, 2)]
    for index, names in enumerate(takes):
        for name in names:
            write_track(tmp_path / f"{name}.wav", 4 * index if is_timed else None)
    jobs, errors = plan(tmp_path, as_channels=True)
    expected = [tuple(tmp_path / f"{name}.wav" for name in names) for names in takes]
    assert ([job.parts[0].paths for job in jobs], errors) == (expected, [])
    assert len(plan(tmp_path, as_channels=True, continuous=True)[0]) == (1 if is_timed else 2)


@pytest.mark.parametrize(
    "names", [("left", "right"), ("a_1", "a_2", "ref"), ("x/001", "y/001"), ("ch1_a", "ch2_b")]
)
def test_as_channels_keeps_one_untimed_take_together(tmp_path, names):
    for name in names:
        write_track(tmp_path / f"{name}.wav")
    assert get_stems(plan(tmp_path, as_channels=True)[0]) == [[Path(name).name for name in names]]


def test_as_channels_takes_each_directory_as_a_take(tmp_path):
    for name in ("one/front", "one/rear", "two/front", "two/rear"):
        write_track(tmp_path / f"{name}.wav")
    assert get_stems(plan(tmp_path, as_channels=True)[0]) == [["front", "rear"]] * 2


@pytest.mark.parametrize("source", ["timecode", "free_running_timecode", "name"])
def test_as_channels_aligns_files_by_start_time(tmp_path, source):
    for track, first_frame in enumerate([0, 20_000, 4000]):
        samples = QUIET[first_frame : len(QUIET) - 100 * track]
        if source == "name":
            write_track(
                tmp_path / f"{track}_20240501_0630{first_frame / RATE_HZ:05.2f}.wav", None, samples
            )
        else:
            timecode = first_frame + (TIMECODE if source == "timecode" else 12345)
            write_track(tmp_path / f"{track}.wav", first_frame // RATE_HZ, samples, timecode)
    (job,), _ = plan(tmp_path, as_channels=True)
    assert job.parts[0].start == datetime(2024, 5, 1, 6, 30, 1, 250_000)
    np.testing.assert_array_equal(read_merged_samples(job.parts[0]), np.tile(QUIET[20_000:-200], 3))


def test_as_channels_does_not_shift_tracks_by_export_time(tmp_path):
    write_track(tmp_path / "a.wav", 0)
    write_track(tmp_path / "b.wav", 1)
    assert plan(tmp_path, as_channels=True)[0][0].parts[0].first_frames == (0, 0)


def test_as_channels_refuses_files_that_it_cannot_align(tmp_path):
    write_track(tmp_path / "untimed" / "a.wav")
    write_track(tmp_path / "untimed" / "b.wav", samples=QUIET[1:])
    jobs, (error,) = plan(tmp_path / "untimed", as_channels=True)
    assert not jobs
    assert "not channels of one recording" in error
    for name, start_s in ("a", 0), ("b", 0), ("c", 30):
        write_track(tmp_path / "timed" / f"{name}.wav", start_s)
    jobs, (error,) = plan(tmp_path / "timed", as_channels=True)
    assert get_stems(jobs) == [["a", "b"]]
    assert "c.wav: no other file" in error


def test_gap_in_one_channel_is_a_gap_in_all(tmp_path):
    paths = [
        write_harp_file(tmp_path / "a.x.wav", [(0, QUIET[:16000]), (3000, QUIET[48000:])]),
        write_track(tmp_path / "b.wav"),
    ]
    blocks = list(iter_merged_blocks(list(map(Recording, paths)), (0, 0), 7000))
    frames = np.concatenate([np.arange(block.first_frame, block.end_frame) for block in blocks])
    np.testing.assert_array_equal(frames, np.r_[:16000, 48000:64000])
    np.testing.assert_array_equal(np.vstack([b.samples for b in blocks]), np.tile(QUIET[frames], 2))


@pytest.mark.parametrize("settings", ["{}", "input: {sample_rate: 12000}"])
def test_times_after_a_gap_are_right_in_every_output(run_cli, tmp_path, settings):
    directory, config_path = tmp_path / "audio", tmp_path / "config.yaml"
    config_path.write_text(settings)
    pcm = encode_pcm(QUIET[:32012]) + make_audiomoth_marker(3750) + encode_pcm(CLAP)
    write_wav(directory / "20240501_063000T.WAV", pcm, [make_audiomoth_chunk()])
    write_harp_file(directory / "SITE.x.wav", [(0, QUIET), (600_000, CLAP)])
    command = ("analyze", directory, "-c", config_path, "--topics")
    events = map(json.loads, run_cli(*command, "event").out.splitlines())
    first_time = datetime(2024, 5, 1, 6, 30, tzinfo=UTC)
    times = [datetime.fromisoformat(event["time"]) for event in events if event["phase"] == "end"]
    times_s = [(time - first_time).total_seconds() for time in times]
    assert times_s == pytest.approx([64, 602], abs=0.1)
    levels = list(map(json.loads, run_cli(*command, "level").out.splitlines()))
    assert sum(level["end_s"] - level["start_s"] for level in levels) == pytest.approx(14, abs=0.1)
    # Raven shows the stored samples: 6.017 s of the first file, then the second.
    table = io.StringIO(run_cli(*command, "event", "--format", "raven").out)
    rows = list(csv.DictReader(table, delimiter="\t"))
    assert [float(row["File Offset (s)"]) for row in rows] == pytest.approx([4.017, 6], abs=0.1)
    assert [float(row["Begin Time (s)"]) for row in rows] == pytest.approx([4.017, 12.017], abs=0.1)


def test_triggered_file_without_audio_gives_no_output_and_no_error(run_cli, tmp_path):
    path = tmp_path / "20240501_063000T.WAV"
    write_wav(path, bytes(24) + make_audiomoth_marker(3750), [make_audiomoth_chunk()])
    result = run_cli("analyze", path)
    assert (result.code, result.out) == (0, "")
    assert "no audio to plot" in run_cli("analyze", path, "--plot", tmp_path / "a.png").err


@pytest.mark.parametrize(("options", "suffix"), [((), ""), (("--timezone", "UTC"), "Z")])
def test_time_has_a_zone_only_if_one_is_known(run_cli, tmp_path, options, suffix):
    path = write_track(tmp_path / "01-05-2024_0630.wav")
    command = ("analyze", path, "--topics", "level", "--time-format", "%d-%m-%Y_%H%M", *options)
    assert (
        json.loads(run_cli(*command).out.splitlines()[0])["time"] == f"2024-05-01T06:30:00{suffix}"
    )
    row = next(csv.DictReader(io.StringIO(run_cli(*command, "--format", "csv").out)))
    assert row["time"] == f"2024-05-01T06:30:00.000000{suffix}"


def test_pipeline_keeps_a_naive_time_naive():
    time = datetime(2024, 5, 1, 6, 30)
    assert (
        Pipeline(Config(), RATE_HZ, 1, topics=["level"]).process(QUIET, time=time)[0].time == time
    )


def test_notes_are_logged_once_for_a_deployment(run_cli, tmp_path):
    for minute in (35, 40, 45):
        write_track(tmp_path / f"20240501_06{minute}00.wav", 0, QUIET[:100])
    (line,) = run_cli("analyze", tmp_path).err.splitlines()
    assert all(text in line for text in ("06:35:00", "06:30:00", "2 more"))


def test_store_requires_a_time_zone(run_cli, tmp_path):
    path = write_wav(tmp_path / "20240501_063000.wav", bytes(32000))
    result = run_cli("analyze", path, "--store", tmp_path / "store")
    assert (result.code, "--timezone" in result.err) == (2, True)
    assert not (tmp_path / "store").exists()
