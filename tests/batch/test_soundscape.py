"""`soundscape`: the NetCDF file and the report."""

import csv
import re

import numpy as np
import pytest
import soundfile
import xarray
from scipy import signal

from rtacoustic.batch.soundscape.task import SoundscapeTask
from rtacoustic.levels.millidecades import compute_millidecade_bands
from tests.levels.signals import make_sine
from tests.recorder_files import write_harp_file

RATE_HZ = 2000
WATER_YAML = "medium: {kind: water}\ncalibration: {full_scale_db: 170}"


def make_noise(duration_s, rms=0.01, rate_hz=RATE_HZ, seed=0):
    return rms * np.random.default_rng(seed).standard_normal(round(duration_s * rate_hz))


@pytest.fixture
def write_recording(tmp_path):
    def write(time_text, samples, rate_hz=RATE_HZ):
        (tmp_path / "audio").mkdir(exist_ok=True)
        soundfile.write(tmp_path / "audio" / f"{time_text}.wav", samples, rate_hz, "FLOAT")

    return write


@pytest.fixture
def run_soundscape(tmp_path, run_cli):
    def run(*options, config=WATER_YAML, path=tmp_path / "audio"):
        (config_path := tmp_path / "site.yaml").write_text(config)
        return run_cli("soundscape", path, "-c", config_path, "-o", tmp_path / "site.nc", *options)

    return run


@pytest.fixture
def load_soundscape(tmp_path, run_soundscape):
    def load(*options, **settings):
        result = run_soundscape(*options, **settings)
        assert result.code == 0, result.err
        return xarray.load_dataset(tmp_path / "site.nc")

    return load


def average_db(levels_db, axis=-1):
    return 10 * np.log10(np.mean(10 ** (np.asarray(levels_db, float) / 10), axis=axis))


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_bands_equal_published_table():
    """Rows of the table of Martin et al., as PyPAM's test data has it."""
    centres_hz, edges_hz = compute_millidecade_bands(512_000)
    for row in [
        (332.5, 333, 333.5),
        (433.5, 434, 434.5102242),
        (434.5102242, 435.0107606, 435.5118737),
        (454.9880602, 455.5121862, 456.036916),
        (1000, 1001.151956, 1002.305238),
        (255270.1303, 255564.1901, 255858.5887),
    ]:
        index = np.abs(centres_hz - row[1]).argmin()
        assert (edges_hz[index], centres_hz[index], edges_hz[index + 1]) == pytest.approx(row, 1e-9)
    assert index == len(centres_hz) - 1


def test_white_noise_is_calibrated_by_channel_and_frequency(
    tmp_path, write_recording, load_soundscape
):
    (tmp_path / "response.csv").write_text("frequency_hz,sensitivity_db\n250,0\n2500,-10")
    noise = make_noise(240, rate_hz=11025).reshape(-1, 2) + 0.2
    write_recording("20240501T120000Z", np.column_stack([noise, noise[:, 0] * 0]), 11025)
    dataset = load_soundscape(
        config="medium: {kind: water}\ninput: {channels: [2, 1]}\n"
        "calibration: {full_scale_db: [170, 160], response: response.csv}"
    )
    assert dataset.psd.dims == ("time", "channel", "frequency")
    assert "dB re 1 µPa²/Hz" in dataset.psd.long_name
    flat_db = dataset.psd - 10 * np.log10(dataset.frequency.clip(250, 2500) / 250)
    for band_hz in (slice(2, 434), slice(435, 2000), slice(2000, None)):
        errors_db = average_db(flat_db.sel(frequency=band_hz)) - 10 * np.log10(1e-4 / 5512.5)
        assert np.abs(errors_db - [170, 160]).max() < 0.1


def test_soundtrap_file_matches_welch(data_directory, load_soundscape):
    path = data_directory / "recorders" / "67416073.210610033655.flac"
    dataset = load_soundscape("--timezone", "UTC", path=path)
    samples, rate_hz = soundfile.read(path)
    assert dataset.time.values[0] == np.datetime64("2021-06-10T03:36")
    assert dataset.effort.values == pytest.approx([5, 60, 60, 60, 60, 55.017], abs=1e-3)
    for minute, part in enumerate(np.split(samples, np.arange(5, 300, 60) * rate_hz)):
        bins_hz, psd = signal.welch(part, rate_hz, nperseg=rate_hz)
        bounds_hz = dataset.frequency_bounds.values
        powers = np.diff(np.interp(bounds_hz, bins_hz + 0.5, np.cumsum(psd)))
        expected_db = 170 + 10 * np.log10(powers / np.diff(bounds_hz))[:, 0]
        assert np.abs(dataset.psd[minute].values - expected_db).max() < 0.01


def test_minutes_follow_utc_across_files_and_gaps(write_recording, load_soundscape):
    write_recording("20240501_015920", make_noise(55, 0.01))
    write_recording("20240501_020015", make_noise(65.5, 0.1))
    write_recording("20240501_050000", np.clip(make_noise(60, 0.5), -1, 1))
    write_recording("20240501_050100", np.zeros(60 * RATE_HZ))
    write_recording("20240501_050200", np.append(make_noise(59), [np.nan] * RATE_HZ))
    dataset = load_soundscape("--timezone", "+02:00")
    assert dataset.time.values[0] == np.datetime64("2024-04-30T23:59")
    assert (np.diff(dataset.time) == np.timedelta64(1, "m")).all()
    assert dataset.effort.values.tolist() == [40, 60, 20.5, *[0] * 178, 60, 60, 60]
    assert dataset.quality_flag.values.tolist() == [1, 1, 3, *[9] * 178, 3, 4, 3]
    assert np.flatnonzero(dataset.overload).tolist() == [181]
    assert np.flatnonzero(dataset.psd.notnull().any("frequency")).tolist() == [0, 1, 2, 181, 183]
    expected_db = 140 + 10 * np.log10([1e-4, (15 * 1e-4 + 45 * 1e-2) / 60, 1e-2])
    assert average_db(dataset.psd[:3]) == pytest.approx(expected_db, abs=0.1)


def test_rounded_timestamps_may_overlap_at_block_boundary(write_recording, load_soundscape):
    write_recording("20240501T000000Z", make_noise(2))
    write_recording("20240501T005850Z", make_noise(70.9))
    write_recording("20240501T005959Z", make_noise(61))
    assert load_soundscape().effort.values[58:].tolist() == [10, 60, 60]


@pytest.mark.parametrize(
    ("tone_s", "options", "effort_s"),
    [(3, (), 55), (0, (), 60), (60, (), 60), (3, ("--skip-start-s", 0), 60)],
)
def test_only_calibration_tones_are_excluded(
    write_recording, load_soundscape, tone_s, options, effort_s
):
    samples = make_noise(60, rate_hz=8000)
    tones = np.concatenate([make_sine(hz, 8000, tone_s / 3) for hz in (1000, 2000, 3000)])
    samples[: len(tones)] += tones
    write_recording("20240501T000000Z", samples, 8000)
    dataset = load_soundscape(*options)
    assert (dataset.effort.item(), dataset.excluded.item()) == (effort_s, 60 - effort_s)
    has_tone = dataset.psd.max() > dataset.psd.median() + 10
    assert has_tone == (tone_s > 0 and effort_s == 60)


@pytest.mark.parametrize(
    ("name", "rate_hz", "message"),
    [
        ("harbour", RATE_HZ, "no start time"),
        ("20240502_000000", RATE_HZ, "--timezone"),
        ("20240502T000000Z", 4000, "sample rate of 2000 Hz, but .* 4000 Hz"),
        ("20240501T000003Z", RATE_HZ, "overlap by 7 s"),
        ("20000101T000000Z", RATE_HZ, "reset clock"),
    ],
)
def test_inconsistent_deployment_is_refused(
    tmp_path, write_recording, run_soundscape, name, rate_hz, message
):
    write_recording("20240501T000000Z", make_noise(10))
    write_recording(name, make_noise(20), rate_hz)
    result = run_soundscape()
    assert result.code == 2
    assert re.search(message, result.err)
    assert not list(tmp_path.glob("site.nc*"))


def test_interrupted_run_resumes_on_workers(
    tmp_path, write_recording, run_soundscape, load_soundscape, monkeypatch
):
    for index in range(4):
        write_recording(f"20240501T00{index:02}30Z", make_noise(60, seed=index))
    expected, stream_output = load_soundscape(), SoundscapeTask.stream_output

    def interrupt_third_job(task, job, on_error):
        yield from stream_output(task, job, on_error)
        if "000230" in job.parts[0].name:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SoundscapeTask, "stream_output", interrupt_third_job)
        assert run_soundscape().code != 0
    assert "resuming after 2 of 4" in run_soundscape("--jobs", 2).err
    xarray.testing.assert_identical(xarray.load_dataset(tmp_path / "site.nc"), expected)
    assert not list(tmp_path.glob("*.partial*"))


def test_cluster_gives_identical_result(write_recording, load_soundscape):
    distributed = pytest.importorskip("distributed")
    for index in range(2):
        write_recording(f"20240501T00{index:02}30Z", make_noise(60, seed=index))
    with distributed.LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as cluster:
        dataset = load_soundscape("--cluster", cluster.scheduler_address)
    xarray.testing.assert_identical(dataset, load_soundscape())


def test_damaged_file_is_reported_and_the_rest_is_measured(
    tmp_path, write_recording, run_soundscape
):
    write_recording("20240501T000000Z", make_noise(10))
    (tmp_path / "audio" / "20240501T000100Z.wav").write_bytes(b"RIFF")
    result = run_soundscape("--report", tmp_path / "site.html")
    assert result.code == 2
    assert "20240501T000100Z.wav" in result.err
    assert xarray.load_dataset(tmp_path / "site.nc").effort.values.tolist() == [10]
    assert "Long-term spectrogram" in (tmp_path / "site.html").read_text()


def test_foreign_outputs_are_kept(tmp_path, write_recording, run_soundscape):
    write_recording("20240501T000000Z", make_noise(10))
    for name in ("site.nc", "report-daily.csv"):
        (tmp_path / name).write_text("corrected")
        assert "--overwrite" in run_soundscape("--report", tmp_path / "report.html").err
        assert (tmp_path / name).read_text() == "corrected"


def test_air_report_has_daily_levels_in_local_time(
    tmp_path, write_recording, load_soundscape, run_cli
):
    def make_tone(*levels_db):
        return np.concatenate([make_sine(1000, 16000, 10, 10 ** (db / 20 - 5)) for db in levels_db])

    # In Oslo these are 08:00, 19:30, 23:30 and, on the next day, 00:30.
    write_recording("20240501T060000Z", make_tone(70), 16000)
    write_recording("20240501T173000Z", make_tone(60, 60), 16000)
    write_recording("20240501T213000Z", make_tone(50), 16000)
    write_recording("20240501T223000Z", make_tone(40), 16000)
    dataset = load_soundscape(config="calibration: {full_scale_db: 100}")
    assert dataset.laeq.dropna("time").values == pytest.approx([70, 60, 50, 40], abs=0.02)
    options = ("--report", tmp_path / "<b>.html", "--report-timezone", "Europe/Oslo")
    assert run_cli("soundscape", tmp_path / "site.nc", *options).code == 0
    first_day, second_day = read_rows(tmp_path / "<b>-daily.csv")
    expected_db = {
        "laeq_db": 10 * np.log10((1e7 + 2e6 + 1e5) / 4),
        **{"l10_db": 70, "l50_db": 60, "l90_db": 50, "lafmax_db": 70},
        **{"lday_db": 70, "levening_db": 60, "lnight_db": 50},
        "lden_db": 10 * np.log10((12 * 1e7 + 4 * 10**6.5 + 8 * 1e6) / 24),
    }
    assert {key: float(first_day[key]) for key in expected_db} == pytest.approx(
        expected_db, abs=0.03
    )
    assert (second_day["date"], second_day["lden_db"]) == ("2024-05-02", "")
    page = (tmp_path / "<b>.html").read_text()
    assert page.count("data:image/png") == 4
    assert "<td>2024-05-01</td>" in page


def test_report_tables_match_netcdf(tmp_path, write_recording, load_soundscape):
    for minute in range(21):
        samples = make_noise(5, 0.001 * 1.2**minute, seed=minute) + make_sine(63, RATE_HZ, 5)
        write_recording(f"20240501T00{2 * minute:02}00Z", np.column_stack([0 * samples, samples]))
    dataset = load_soundscape("--report", tmp_path / "site.html").sel(channel=2).dropna("time")
    rows = read_rows(tmp_path / "site-percentiles.csv")
    for column, expected_db in {
        "p50_db": dataset.psd.median("time"),
        "p95_db": np.sort(dataset.psd, axis=0)[19],
        "mean_db": average_db(dataset.psd, axis=0),
    }.items():
        assert [float(row[column]) for row in rows] == pytest.approx(expected_db, abs=0.06)
    rows = read_rows(tmp_path / "site-decidecades.csv")
    assert (len(rows), rows[1]["channel"], rows[1]["time"]) == (21, "2", "2024-05-01T00:02:00Z")
    assert float(rows[0]["band_63_hz_db"]) == pytest.approx(150, abs=0.02)
    assert not (tmp_path / "site-daily.csv").exists()


def test_gaps_within_a_file_stay_gaps(tmp_path, load_soundscape):
    noise = make_noise(20, rate_hz=16000)[:, None]
    segments = [(500, noise), (30_000, noise[:8000]), (35_000, noise), (170_000, noise)]
    dataset = load_soundscape(path=write_harp_file(tmp_path / "SITE.x.wav", segments))
    assert dataset.time.values[0] == np.datetime64("2024-05-01T06:30")
    assert dataset.effort.values.tolist() == [40, 0, 10, 10]  # 0.5 s holds no frame
    expected_db = 170 + 10 * np.log10(1e-4 / 8000)
    assert average_db(dataset.psd[[0, 2, 3]]) == pytest.approx(expected_db, abs=0.1)
