import csv
import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import tracemalloc

import numpy as np
import pytest
import soundfile
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from rtacoustic.batch.workers import open_cluster_pool, open_local_pool
from rtacoustic.files.labels import read_labelled_clips
from rtacoustic.simulate.propagation import FreeField, spherical_to_cartesian
from rtacoustic.simulate.sounds import synthesize_sound

RATE_HZ = 16000
CROSS_ARRAY_M = [[-0.032, 0, 0], [0, -0.032, 0], [0.032, 0, 0], [0, 0.032, 0]]


def simulate_horn(azimuth_deg, duration_s=5):
    """Return (samples, 4) of noise, with a horn at `azimuth_deg` from 1 s to 3 s."""
    horn = 0.1 * synthesize_sound("horn", 2, RATE_HZ, 60)
    received = FreeField(343).propagate_sound(
        horn, RATE_HZ, spherical_to_cartesian(azimuth_deg), np.array(CROSS_ARRAY_M)
    )
    samples = 1e-3 * np.random.default_rng(azimuth_deg).standard_normal((duration_s * RATE_HZ, 4))
    samples[RATE_HZ : RATE_HZ + len(received)] += received
    return samples


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def config_path(tmp_path, small_classifier):
    path = tmp_path / "lab.yaml"
    path.write_text(
        f"array: {{positions_m: {CROSS_ARRAY_M}}}\nclassify: {{model: {small_classifier}}}"
    )
    return path


@pytest.fixture
def audio_directory(tmp_path):
    (tmp_path / "audio" / "deeper").mkdir(parents=True)
    for name, azimuth_deg in (("a2.wav", 40), ("a10.flac", 130), ("deeper/=b.WAV", 250)):
        soundfile.write(tmp_path / "audio" / name, simulate_horn(azimuth_deg), RATE_HZ)
    return tmp_path / "audio"


def test_files_are_separate_streams_in_natural_order(run_cli, audio_directory, config_path):
    result = run_cli("analyze", audio_directory, "-c", config_path)
    messages = parse_json_lines(result.out)
    assert result.code == 0
    assert {"bearing", "class", "event", "level", "track"} == {
        record["topic"] for record in messages
    }
    bearings = [record for record in messages if record["topic"] == "bearing"]
    first_bearings = [record for record in bearings if record["seq"] == 0]
    assert [record["file"].rsplit("/")[-1] for record in first_bearings] == [
        "a2.wav",
        "a10.flac",
        "=b.WAV",
    ]
    assert len({record["stream"] for record in first_bearings}) == 3
    assert [record["azimuth_deg"] for record in first_bearings] == pytest.approx(
        [40, 130, 250], abs=3
    )
    assert first_bearings[0]["time"] is None


def test_invalid_files_are_reported_and_others_are_processed(run_cli, audio_directory, config_path):
    expected = run_cli("analyze", audio_directory, "-c", config_path).out
    (audio_directory / "a3.wav").write_text("not audio")
    soundfile.write(audio_directory / "a4.wav", np.zeros(RATE_HZ), RATE_HZ)
    result = run_cli("analyze", audio_directory, "-c", config_path)
    assert (result.code, result.out) == (2, expected)
    assert "a3.wav as audio" in result.err
    assert "a4.wav: the input has 1 channel" in result.err


def test_results_before_corruption_are_kept(run_cli, tmp_path):
    path = tmp_path / "cut.flac"
    soundfile.write(path, simulate_horn(10, duration_s=20), RATE_HZ)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = run_cli("analyze", path, "--topics", "level")
    assert result.code == 2
    assert "cut.flac is damaged after" in result.err
    assert 7 <= parse_json_lines(result.out)[-1]["end_s"] <= 11


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--topics", "fix"], "locate.region_m"),
        (["--topics", "status"], "only from the daemon"),
        (["--format", "csv"], "one topic"),
        (["--format", "audacity"], "one recording"),
        (["--model", "absent.safetensors"], "absent.safetensors"),
        (["--timezone", "Nowhere"], "Nowhere"),
        (["absent.wav"], "absent.wav"),
    ],
)
def test_invalid_option_gives_single_error_line(
    run_cli, audio_directory, config_path, options, expected_message
):
    code, out, err = run_cli("analyze", audio_directory, "-c", config_path, *options)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert expected_message in err


def test_output_never_overwrites_input(run_cli, audio_directory, config_path, tmp_path):
    (tmp_path / "link").symlink_to(audio_directory / "a2.wav")
    for target in (
        audio_directory / "a2.wav",
        config_path,
        tmp_path / "link",
        audio_directory / "a10.flac",
    ):
        original_bytes = target.read_bytes()
        assert (
            run_cli("analyze", audio_directory / "a2.wav", "-c", config_path, "-o", target).code
            == 2
        )
        assert target.read_bytes() == original_bytes


def test_output_to_open_descriptor_is_appended(run_cli, audio_directory, tmp_path):
    expected, log = run_cli("analyze", audio_directory).out, tmp_path / "log"
    assert '"topic":"level"' in expected
    log.write_text("earlier\n")
    with log.open("a") as file:
        assert run_cli("analyze", audio_directory, "-o", f"/dev/fd/{file.fileno()}").code == 0
    assert log.read_text() == "earlier\n" + expected


def test_as_channels_matches_multichannel_file(run_cli, audio_directory, config_path, tmp_path):
    (tmp_path / "take").mkdir()
    for index, channel in enumerate(soundfile.read(audio_directory / "a2.wav")[0].T, start=8):
        soundfile.write(tmp_path / "take" / f"Tr{index}.wav", channel, RATE_HZ)
    options = ("-c", config_path, "--topics", "bearing")
    joined = parse_json_lines(run_cli("analyze", tmp_path / "take", "--as-channels", *options).out)
    expected = parse_json_lines(run_cli("analyze", audio_directory / "a2.wav", *options).out)
    assert [r["azimuth_deg"] for r in joined] == [r["azimuth_deg"] for r in expected] != []


def test_continuous_joins_contiguous_files_of_same_recorder(run_cli, config_path, tmp_path):
    samples, site_directory = simulate_horn(70, duration_s=6), tmp_path / "site"
    site_directory.mkdir()
    soundfile.write(tmp_path / "whole.wav", samples, RATE_HZ)
    soundfile.write(site_directory / "A_20270103_235958.wav", samples[: 2 * RATE_HZ], RATE_HZ)
    soundfile.write(site_directory / "A_20270104_000000.wav", samples[2 * RATE_HZ :], RATE_HZ)
    soundfile.write(site_directory / "A_20270104_001000.wav", samples, RATE_HZ)
    soundfile.write(site_directory / "B_20270104_000004.wav", samples, RATE_HZ)
    options = ("-c", config_path, "--topics", "bearing")
    result = run_cli("analyze", site_directory, "--continuous", *options)
    messages, expected = (
        parse_json_lines(result.out),
        parse_json_lines(run_cli("analyze", tmp_path / "whole.wav", *options).out),
    )
    first_stream = [record for record in messages if record["stream"] == messages[0]["stream"]]
    assert len({record["stream"] for record in messages}) == 3
    assert [(r["start_s"], r["azimuth_deg"]) for r in first_stream] == [
        (r["start_s"], r["azimuth_deg"]) for r in expected
    ]
    assert first_stream[-1]["file"].endswith("A_20270104_000000.wav")
    assert first_stream[-1]["time"].startswith("2027-01-04T00:00:00.")
    assert not first_stream[-1]["time"].endswith("Z")
    zoned_result = run_cli("analyze", site_directory, "--timezone", "Europe/Oslo", *options)
    assert parse_json_lines(zoned_result.out)[0]["time"].startswith("2027-01-03T22:59:58.")
    assert zoned_result.err == ""


@pytest.mark.parametrize(
    "topic", ["bearing", "class", "delays", "event", "features", "level", "spectrum", "track"]
)
def test_csv_is_rectangular_and_escapes_formulas(
    run_cli, audio_directory, config_path, topic, monkeypatch
):
    monkeypatch.chdir(audio_directory / "deeper")
    options = ("=b.WAV", "-c", config_path, "--topics", topic)
    rows = list(csv.DictReader(io.StringIO(run_cli("analyze", *options, "--format", "csv").out)))
    first = parse_json_lines(run_cli("analyze", *options).out)[0]
    assert all(None not in row and None not in row.values() for row in rows)
    assert rows[0]["file"] == "'=b.WAV"
    assert float(rows[0]["start_s"]) == pytest.approx(first["start_s"])
    for name in rows[0].keys() & {"azimuth_deg", "confidence"}:
        assert rows[0][name] == ("" if first[name] is None else str(first[name]))


@pytest.mark.parametrize("topic", ["event", "class"])
def test_raven_and_audacity_labels_round_trip(run_cli, audio_directory, config_path, topic):
    table, labels = audio_directory / "all.selections.txt", audio_directory / "a2.txt"
    options = ("-c", config_path, "--topics", topic, "-o")
    assert run_cli("analyze", audio_directory, "--format", "raven", *options, table).code == 0
    assert (
        run_cli(
            "analyze", audio_directory / "a2.wav", "--format", "audacity", *options, labels
        ).code
        == 0
    )
    for path, names in ((table, ["a2.wav", "a10.flac", "=b.WAV"]), (labels, ["a2.wav"])):
        horns = [clip for clip in read_labelled_clips(path) if clip.label == "horn"]
        assert [clip.path.name for clip in horns] == names
        assert [(c.start_s, c.end_s) for c in horns] == [pytest.approx((1, 3), abs=0.6)] * len(
            names
        )
    selection_numbers = [line.split("\t")[0] for line in table.read_text().splitlines()[1:]]
    assert selection_numbers == [str(index + 1) for index in range(len(selection_numbers))]


def test_plot_has_one_panel_per_topic(run_cli, audio_directory, config_path, tmp_path):
    assert run_cli("analyze", audio_directory / "a2.wav", "--plot", tmp_path / "bare.png").code == 0
    assert (
        run_cli(
            "analyze", audio_directory / "a2.wav", "-c", config_path, "--plot", tmp_path / "all.png"
        ).code
        == 0
    )
    default_image, full_image = imread(tmp_path / "bare.png"), imread(tmp_path / "all.png")
    assert full_image.shape[0] == 2 * default_image.shape[0]
    assert default_image[..., :3].std() > 0.2
    # The last panel is not empty: its bearing markers have the first series colour.
    is_marker = np.abs(full_image[..., :3] - to_rgb("C0")).max(axis=2) < 0.01
    assert is_marker[-len(full_image) // 4 :].sum() > 100


def test_plot_does_not_change_results_of_corrupt_file(
    run_cli, audio_directory, config_path, tmp_path
):
    path = audio_directory / "a10.flac"
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    options = (path, "-c", config_path, "--topics", "level,event")
    without_plot, with_plot = (
        run_cli("analyze", *options),
        run_cli("analyze", *options, "--plot", tmp_path / "a.png"),
    )
    assert with_plot == without_plot
    colours = imread(tmp_path / "a.png")[..., :3]
    is_blue = np.abs(colours - to_rgb("C0")).max(axis=2) < 0.01
    assert is_blue[-len(colours) // 4 :].sum() > 100  # the bearing panel, although not in --topics


def test_output_name_selects_csv_or_stdout(run_cli, audio_directory, tmp_path):
    options = (audio_directory, "--topics", "event")
    run_cli("analyze", *options, "-o", tmp_path / "a.CSV")
    assert (tmp_path / "a.CSV").read_text() == run_cli("analyze", *options, "--format", "csv").out
    assert run_cli("analyze", *options, "-o", "-").out == run_cli("analyze", *options).out != ""


def test_parallel_jobs_spool_pending_results_to_disk(run_cli, tmp_path, monkeypatch):
    spool_directory, output = tmp_path / "spool", tmp_path / "out.jsonl"
    spool_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spool_directory))
    for name in "ab":
        soundfile.write(tmp_path / f"{name}.wav", simulate_horn(10, duration_s=100), RATE_HZ)
    options = (tmp_path / "a.wav", tmp_path / "b.wav", "--topics", "features")
    expected = run_cli("analyze", *options).out
    tracemalloc.start()
    run_cli("analyze", *options, "--jobs", 2, "-o", output)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert output.read_text() == expected
    assert peak_bytes < len(expected) / 4
    assert not list(spool_directory.iterdir())


def test_peak_memory_is_independent_of_file_duration(run_cli, config_path, tmp_path):
    peaks_bytes = []
    for repeat_count in (1, 4, 60):
        soundfile.write(tmp_path / "a.wav", np.tile(simulate_horn(10), (repeat_count, 1)), RATE_HZ)
        tracemalloc.start()
        result = run_cli(
            "analyze", tmp_path / "a.wav", "-c", config_path, "-o", tmp_path / "a.jsonl"
        )
        peaks_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert result.code == 0
        rows = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
        duration_s = soundfile.info(tmp_path / "a.wav").duration
        assert max(row["end_s"] for row in rows) == pytest.approx(duration_s)
    assert peaks_bytes[2] < peaks_bytes[1] + 2e6


def start_module(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, process_group=0
    )


@pytest.fixture
def large_audio_directory(tmp_path, audio_directory):
    for index in range(60):
        shutil.copy(audio_directory / "a2.wav", audio_directory / f"c{index}.wav")
    return audio_directory


def make_line_count_condition(path, min_line_count, process):
    def has_enough_lines():
        assert process.poll() is None, process.stderr.read()
        return path.exists() and path.read_bytes().count(b"\n") >= min_line_count

    return has_enough_lines


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_parallel_jobs_resume_after_signal(
    run_cli, large_audio_directory, config_path, tmp_path, wait_until, stop_signal, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    options, output = (
        (large_audio_directory, "-c", config_path, "--format", "raven"),
        tmp_path / "out.txt",
    )
    expected = run_cli("analyze", *options).out
    analyze_process = start_module("rtacoustic", "analyze", *options, "--jobs", 2, "-o", output)
    wait_until(make_line_count_condition(tmp_path / "out.txt.partial.journal", 3, analyze_process))
    (os.kill if stop_signal == signal.SIGKILL else os.killpg)(analyze_process.pid, stop_signal)
    # communicate() returns only after the workers have exited too.
    assert "Traceback" not in analyze_process.communicate(timeout=60)[1]
    assert not output.exists()
    assert not list(tmp_path.glob("rtacoustic-*"))
    with (tmp_path / "out.txt.partial").open("a") as partial:
        partial.write("half a li")
    result = run_cli("analyze", *options, "-o", output)
    assert "resuming after" in result.err
    assert output.read_text() == expected
    assert not list(tmp_path.glob("*.partial*"))


def test_cluster_output_is_unchanged_by_worker_loss(
    wait_until, run_cli, large_audio_directory, config_path, tmp_path, endpoint
):
    expected, output = (
        run_cli("analyze", large_audio_directory, "-c", config_path).out,
        tmp_path / "out.jsonl",
    )
    dask_options = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    processes = [
        start_module("dask", "scheduler", *dask_options, "--port", endpoint.rsplit(":")[-1])
    ]
    try:
        for _ in range(2):
            processes.append(
                start_module(
                    "dask", "worker", endpoint, *dask_options, "--no-nanny", "--nthreads", 1
                )
            )
            assert any("Registered to" in line for line in processes[-1].stderr)
        analyze_process = start_module(
            "rtacoustic",
            "analyze",
            large_audio_directory,
            "-c",
            config_path,
            "--cluster",
            endpoint,
            "-o",
            output,
        )
        processes.append(analyze_process)
        wait_until(
            make_line_count_condition(tmp_path / "out.jsonl.partial.journal", 4, analyze_process)
        )
        processes[1].kill()
        assert analyze_process.wait(timeout=120) == 0
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert output.read_text() == expected


def test_real_recorder_files_are_analyzed_with_timestamps(run_cli, data_directory):
    result = run_cli("analyze", data_directory / "recorders", "--topics", "level")
    times = {
        record["file"].rsplit("/")[-1]: record["time"]
        for record in parse_json_lines(result.out)[::-1]
    }
    assert result.code == 0
    assert len(times) == 8
    assert times["metadata.wav"] == "2020-04-04T10:25:00Z"


def test_truncated_file_warning_is_logged_once(run_cli, audio_directory):
    (audio_directory / "a2.wav").write_bytes((audio_directory / "a2.wav").read_bytes()[:100_000])
    result = run_cli("analyze", audio_directory / "a2.wav")
    assert (result.code, result.err.count("shorter than its header")) == (0, 1)


@pytest.mark.filterwarnings("error:Glyph")
def test_unicode_file_names_are_preserved(run_cli, audio_directory):
    path = (audio_directory / "a2.wav").rename(audio_directory / "录音\u3000１.wav")
    result = run_cli("analyze", path, "--format", "raven", "--plot", audio_directory / "a.png")
    assert f"\t{path}\t" in result.out


def test_plot_and_output_cannot_use_same_path(run_cli, audio_directory):
    result = run_cli(
        "analyze",
        audio_directory / "a2.wav",
        "-o",
        audio_directory / "a.png",
        "--plot",
        audio_directory / "a.png",
    )
    assert (result.code, "both name" in result.err) == (2, True)


def test_killed_worker_raises_os_error():
    with pytest.raises(OSError, match="worker was killed"), open_local_pool(2) as pool:
        list(pool.map_ordered(signal.raise_signal, [signal.SIGKILL]))


def test_full_disk_is_reported_and_existing_output_is_preserved(run_cli, audio_directory, tmp_path):
    output = tmp_path / "out.jsonl"
    output.write_text("old")
    run_cli("analyze", audio_directory)  # populate the JIT cache before the file size limit applies
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, original_limits[1]))
    try:
        result = run_cli("analyze", audio_directory, "-o", output, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert (result.code, f"cannot write {output}" in result.err) == (1, True)
    assert output.read_text() == "old"


def test_lost_scheduler_raises_os_error():
    from distributed import LocalCluster

    options = {"processes": False, "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", **options) as cluster,
        pytest.raises(OSError, match="lost the Dask scheduler"),
        open_cluster_pool(cluster.scheduler_address) as pool,
    ):
        future = pool.executor.submit(int)
        cluster.close()
        future.result(120)
