"""Measure the waveguide, the ranger, LOFAR, DEMON and the levels. About five minutes of CPU."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from rtacoustic import Pipeline
from rtacoustic.config.acoustics import Calibration, Level
from rtacoustic.config.models import ModelUse
from rtacoustic.files.audio import find_audio_files, read_audio
from rtacoustic.simulate.modes import WaveguideParameters
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.scene_file import Source, WaveguideSettings
from rtacoustic.simulate.sounds import synthesize_sound
from rtacoustic.simulate.waveguide import Waveguide
from rtacoustic.training.augmentation.augmenter import generate_coloured_noise
from rtacoustic.training.ranger import train_ranger
from tools.accuracy.sea_recordings import (
    RANGES_M,
    SHIP,
    WATER_CONFIG,
    compute_image_source_pressure,
    compute_kraken_pressure,
    run_pipeline,
    save_clips,
    simulate_clips,
    synthesize_from_responses,
)
from tools.papers.common import print_table

SAND_SITE = WaveguideParameters(100.0, 1500.0, 1700.0, 1.8, 0.5)
TRAIN_COUNT, TEST_COUNT = 1000, 400


def waveguide(data_directory):
    """Transmission loss error against KRAKEN at 81 ranges from 1 to 5 km."""
    ranges_m, click = np.linspace(*RANGES_M, 81), np.eye(1, 4000, 400)[0]
    rows = []
    for site in (SAND_SITE, WaveguideParameters(30.0, 1480.0, 1600.0, 1.5, 1.0)):
        received = [
            Waveguide(site).propagate_sound(click, 4000, (r, 0, -10), [(0, 0, -25)])
            for r in ranges_m
        ]
        spectra = np.array([np.fft.rfft(samples[:, 0], 40000) for samples in received])
        for frequency_hz in (50, 200, 800, 1500):
            expected = compute_kraken_pressure(site, frequency_hz, 10, 25, ranges_m)
            errors_db = np.abs(20 * np.log10(np.abs(spectra[:, 10 * frequency_hz] / expected)))
            median_db, p90_db = np.percentile(errors_db, [50, 90])
            rows.append((f"{site.depth_m:g}", frequency_hz, f"{median_db:.2f}", f"{p90_db:.2f}"))
    print_table(("Water (m)", "Frequency (Hz)", "Median (dB)", "90th percentile (dB)"), rows)


def ranging(data_directory):
    """`train ranger` with default options, then the pipeline's estimates on held-out clips."""
    with TemporaryDirectory() as directory:
        models = {}

        def generate_rows():
            for name, training_clips, test_sets in _generate_trials():
                models[name] = config = _train_ranger_config(
                    training_clips, Path(directory, str(len(models)))
                )
                for test_name, clips in test_sets.items():
                    yield name, test_name, *_compute_range_metrics(config, clips)

        headings = ("Answered", "Within 10%", "Mean error", "Interval holds", "Half-width")
        print_table(("Trained on", "Tested on", *headings), generate_rows())
        selected_configs = [models[name] for name in ("100 m", "100 ± 2 m", "Loose site")]
        print_table(
            ("Answered, of", "100 m", "100 ± 2 m", "Loose site"),
            (
                (
                    name,
                    *(
                        f"{np.mean(list(map(bool, _estimate_ranges(model_config, clips)))):.1%}"
                        for model_config in selected_configs
                    ),
                )
                for name, clips in _generate_outlier_sets(data_directory)
            ),
        )


def _make_waveguide_override(depth_m, **options):
    return {"waveguide": WaveguideSettings(depth_m=depth_m, **options)}


def _generate_trials():
    """Yield (name, training clips, test sets by name)."""
    matched_clips = simulate_clips(TEST_COUNT, 2)
    low_snr_sets = {f"{snr} dB SNR": simulate_clips(TEST_COUNT, 2, snr_db=snr) for snr in (0, -10)}
    yield "100 m", simulate_clips(TRAIN_COUNT, 1), {"The same": matched_clips, **low_snr_sets}
    depth_sets = {
        f"{depth} m": simulate_clips(TEST_COUNT, 2, **_make_waveguide_override(depth))
        for depth in (98, 99, 101, 102)
    }
    training_clips = simulate_clips(TRAIN_COUNT, 1, **_make_waveguide_override((98, 102)))
    yield "100 ± 2 m", training_clips, {"100 m": matched_clips, **depth_sets}
    yield "The same, 100 clips", training_clips[:100], {"102 m": depth_sets["102 m"]}
    variable_site = _make_waveguide_override(
        (98, 102), sound_speed_mps=(1480, 1500), bottom_speed_mps=(1650, 1750)
    )
    variable_site["sources"] = (replace(SHIP, z_m=(-20.0, -4.0)),)
    yield (
        "Loose site",
        simulate_clips(TRAIN_COUNT, 1, **variable_site),
        {"The same": simulate_clips(TEST_COUNT, 2, **variable_site)},
    )

    rng = np.random.default_rng(3)
    ranges_m = np.sort(rng.choice(np.arange(*RANGES_M), TRAIN_COUNT + TEST_COUNT, replace=False))
    frequencies_hz = np.arange(200, 2000) / 4
    site = WaveguideParameters(100.0, 1490.0, 1650.0, 1.6, 0.8)
    responses = np.array(
        [compute_kraken_pressure(site, f, 30, 70, ranges_m) for f in frequencies_hz]
    ).T
    clips = synthesize_from_responses(responses, frequencies_hz, ranges_m, 2000, 3, rng)
    clips = [clips[k] for k in rng.permutation(len(clips))]
    yield "KRAKEN", clips[:TRAIN_COUNT], {"The same": clips[TRAIN_COUNT:]}

    ranges_m, frequencies_hz = (
        rng.uniform(200, 1000, TRAIN_COUNT + TEST_COUNT),
        np.arange(500.0, 6000),
    )
    sites = (WaveguideParameters(rng.uniform(29.5, 30.5), 1500, 1650, 1.7, 0.5) for _ in ranges_m)
    responses = (
        compute_image_source_pressure(next(sites), frequencies_hz, 5, 20, r) for r in ranges_m
    )
    clips = synthesize_from_responses(responses, frequencies_hz, ranges_m, 16000, 0.75, rng)
    yield "Image sources", clips[:TRAIN_COUNT], {"The same": clips[TRAIN_COUNT:]}


def _generate_outlier_sets(data_directory):
    """Yield (name, clips) for out-of-distribution sets, which the ranger should reject."""
    rng = np.random.default_rng(4)
    yield (
        "Noise, white to brown",
        [(generate_coloured_noise(8000, rng), 4000, 0) for _ in range(TEST_COUNT)],
    )
    ships = (add_noise(synthesize_sound("ship", 2, 4000, rng), 10, rng) for _ in range(TEST_COUNT))
    yield "Ships with no waveguide", [(ship, 4000, 0) for ship in ships]
    for name, range_m in (("300 to 850 m", (300, 850)), ("6 to 12 km", (6000, 12000))):
        yield (
            f"Ships at {name}",
            simulate_clips(TEST_COUNT, 4, sources=(replace(SHIP, range_m=range_m),)),
        )
    for depth_m in (70, 130):
        yield (
            f"Ships in {depth_m} m of water",
            simulate_clips(TEST_COUNT, 4, **_make_waveguide_override(depth_m)),
        )
    for name in ("deepship2", "esc10") if data_directory else ():
        sounds = (
            read_audio(path, 4000)[0][:, 0] for path in find_audio_files([data_directory / name])
        )
        window_arrays = (sound[: len(sound) // 8000 * 8000].reshape(-1, 8000) for sound in sounds)
        yield (
            f"`{name}` (real)",
            [(window, 4000, 0) for windows in window_arrays for window in windows],
        )


def _train_ranger_config(clips, directory):
    train_ranger(save_clips(clips, directory)).ranger.save(directory / "site.safetensors")
    return replace(WATER_CONFIG, range=ModelUse(model=directory / "site.safetensors"))


def _estimate_ranges(config, clips):
    """Yield the range message for each clip's first window, or None."""
    pipeline = Pipeline(config, clips[0][1], 1, topics=["range"])
    for samples, _, _ in clips:
        pipeline.restart()
        messages = pipeline.process(samples) + pipeline.flush()
        yield messages[0] if messages and messages[0].start_s == 0 else None


def _compute_range_metrics(config, clips):
    pairs = zip(_estimate_ranges(config, clips), clips, strict=True)
    estimates = [
        (message.range_m, message.low_m, message.high_m, clip[2])
        for message, clip in pairs
        if message
    ]
    if not estimates:
        return "0.0%", *"----"
    range_m, low_m, high_m, truth_m = np.array(estimates).T
    errors, is_covered = np.abs(range_m / truth_m - 1), (low_m <= truth_m) & (truth_m <= high_m)
    fractions = (
        len(estimates) / len(clips),
        np.mean(errors <= 0.1),
        errors.mean(),
        is_covered.mean(),
    )
    return [f"{fraction:.1%}" for fraction in (*fractions, np.median(high_m / range_m) - 1)]


def propellers(data_directory):
    """Simulated ships and boats at 0 dB SNR, evaluated after 16 s; then noise only."""
    rng, rows = np.random.default_rng(5), []
    for kind, shaft_hz, blade_range in (("ship", (1.3, 4), (4, 7)), ("boat", (8, 20), (3, 5))):
        for rate_hz in (2000, 8000, 48000):
            correct_count, wrong_count, errors = 0, 0, [0.0]
            for _ in range(40):
                truth_hz, blade_count = rng.uniform(*shaft_hz), int(rng.integers(*blade_range))
                source = Source(sound=kind, shaft_hz=truth_hz, blades=blade_count)
                sound = add_noise(source.synthesize_signal(16, rate_hz, rng), 0, rng)
                if (
                    last_report := run_pipeline(WATER_CONFIG, sound, rate_hz, "sonar")[-1]
                ).shaft_hz:
                    error = abs(last_report.shaft_hz / truth_hz - 1)
                    is_correct = error <= 0.02 and last_report.blades == blade_count
                    correct_count, wrong_count = (
                        correct_count + is_correct,
                        wrong_count + (not is_correct),
                    )
                    errors.append(error * is_correct)
            rows.append(
                (
                    kind,
                    rate_hz,
                    correct_count,
                    40 - correct_count - wrong_count,
                    wrong_count,
                    f"{max(errors):.2%}",
                )
            )
    print_table(("Vessel", "Rate (Hz)", "Right", "None", "Wrong", "Worst error if right"), rows)
    noises = (generate_coloured_noise(60 * 8000, rng) for _ in range(60))
    reports = [
        report for noise in noises for report in run_pipeline(WATER_CONFIG, noise, 8000, "sonar")
    ]
    shaft_count = sum(report.shaft_hz is not None for report in reports)
    tonal_count = sum(bool(report.tonals_hz) for report in reports)
    print(
        f"An hour of noise: of {len(reports)} reports, {shaft_count} have a shaft, "
        f"{tonal_count} a tonal.\n"
    )


def tonals(data_directory):
    """Five sinusoids, each 15 dB above the noise in a 1 Hz band, evaluated after 10 s."""
    rng, rows = np.random.default_rng(6), []
    for rate_hz in (2000, 48000, 384000):
        time_s, errors_hz, false_tonal_count = np.arange(10 * rate_hz) / rate_hz, [], 0
        for _ in range(10):
            truths_hz = np.geomspace(20, min(0.4 * rate_hz, 40000), 5) * rng.uniform(0.9, 1.1, 5)
            sound = sum(np.sin(2 * np.pi * truth_hz * time_s) for truth_hz in truths_hz)
            sound += rng.standard_normal(len(time_s)) * np.sqrt(rate_hz / 4 / 10**1.5)
            detected_hz = np.array(
                run_pipeline(WATER_CONFIG, 1e-3 * sound, rate_hz, "sonar")[-1].tonals_hz
            )
            distances_hz = np.abs(detected_hz[:, None] - truths_hz)
            errors_hz += distances_hz.min(axis=0, initial=np.inf).tolist()
            false_tonal_count += int(np.sum(distances_hz.min(axis=1) > 0.5))
        matched_errors_hz = [error_hz for error_hz in errors_hz if error_hz <= 0.5]
        rows.append(
            (
                rate_hz,
                f"{len(matched_errors_hz)} of {len(errors_hz)}",
                f"{max(matched_errors_hz):.2f}",
                false_tonal_count,
            )
        )
    print_table(("Rate (Hz)", "Found", "Worst error (Hz)", "False lines"), rows)


def levels(data_directory):
    """A sinusoid at each band centre, in its second interval, and 60 s of white noise."""
    rng, rows = np.random.default_rng(7), []
    config = replace(WATER_CONFIG, calibration=Calibration(sensitivity_db=-170))
    for rate_hz in (2000, 48000, 384000):
        minute_config = replace(config, level=Level(interval_s=60))
        (level,) = run_pipeline(
            minute_config, 0.1 * rng.standard_normal(60 * rate_hz), rate_hz, "level"
        )
        bands_hz, time_s = np.array(level.bands_hz), np.arange(2 * rate_hz) / rate_hz
        widths_hz = bands_hz * (10**0.05 - 10**-0.05)
        noise_errors_db = (
            np.array(level.bands_db[0]) - 150 - 10 * np.log10(widths_hz * 2 / rate_hz)
        )[bands_hz > 99]
        sine_errors_db = []
        for band, centre_hz in enumerate(bands_hz):
            sine = 0.1 * np.sqrt(2) * np.sin(2 * np.pi * (centre_hz * time_s + rng.random()))
            second_level = run_pipeline(config, sine, rate_hz, "level")[1]
            sine_errors_db.append(
                (second_level.rms_db[0] - 150, second_level.bands_db[0][band] - 150)
            )
        max_errors_db = (*np.abs(sine_errors_db).max(axis=0), np.abs(noise_errors_db).max())
        band_range = f"{bands_hz[0]:.0f} to {bands_hz[-1]:.0f}"
        rows.append((rate_hz, band_range, *(f"{error_db:.2f}" for error_db in max_errors_db)))
    print_table(("Rate (Hz)", "Bands (Hz)", "Sine, RMS", "Sine, band", "Noise, band"), rows)


def ships(data_directory):
    """The last propeller estimate for each recording of `deepship2`."""
    rows = []
    for path in find_audio_files([data_directory / "deepship2"]) if data_directory else ():
        samples, rate_hz = read_audio(path)
        reports = run_pipeline(WATER_CONFIG, samples, rate_hz, "sonar")
        propeller_labels = [
            f"{report.shaft_hz:.2f} Hz × {report.blades}" for report in reports if report.shaft_hz
        ]
        modulations = [
            f"a beat of {report.modulation_hz:.2f} Hz" for report in reports if report.modulation_hz
        ]
        rows.append(
            (
                path.stem,
                len(reports[-1].tonals_hz),
                (propeller_labels or modulations or ["none"])[-1],
            )
        )
    print_table(("Recording", "Tonals", "Propeller"), rows)


PARTS = {part.__name__: part for part in (waveguide, ranging, propellers, tonals, levels, ships)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory of public recordings")
    parser.add_argument("--only", choices=PARTS, action="append", help="a part; default: all")
    arguments = parser.parse_args()
    with threadpool_limits(1):
        for name in arguments.only or PARTS:
            print(f"{name}: {PARTS[name].__doc__}\n")
            PARTS[name](arguments.data)
