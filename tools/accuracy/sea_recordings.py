"""Simulated shallow-water recordings for the ranging measurements, and a KRAKEN reference."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace
from scipy import fft

from rtacoustic import Config, Pipeline
from rtacoustic.config.acoustics import Medium
from rtacoustic.config.geometry import Array
from rtacoustic.files.audio import write_audio
from rtacoustic.files.tables import write_table
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.render import SceneRenderer
from rtacoustic.simulate.scene_file import Scene, Source, WaveguideSettings
from rtacoustic.simulate.shaping import normalize_rms

WATER_CONFIG = Config(medium=Medium(kind="water"))
RANGES_M = (1000.0, 5000.0)
SHIP = Source(sound="ship", range_m=RANGES_M, z_m=-10.0)
SEA_SCENE = Scene(
    sources=(SHIP,),
    array=Array(positions_m=((0.0, 0.0, -50.0),)),
    waveguide=WaveguideSettings(depth_m=100.0),
    sample_rate=4000,
    seconds=2.0,
    snr_db=10.0,
)


def run_pipeline(config, samples, rate_hz, topic):
    """Return the pipeline's messages on `topic` for the mono `samples`."""
    pipeline = Pipeline(config, rate_hz, 1, topics=[topic])
    return pipeline.process(samples) + pipeline.flush()


def simulate_clips(clip_count, seed, **overrides):
    """Render `SEA_SCENE` with `overrides`; return (samples, rate_hz, range_m) for each clip."""
    renderer = SceneRenderer(replace(SEA_SCENE, takes=clip_count, seed=seed, **overrides))
    return [
        (
            recording.samples[:, 0],
            renderer.rate_hz,
            recording.rendered_sources[0].get_spherical_coordinates(0)[2],
        )
        for recording in renderer
    ]


def save_clips(clips, directory):
    """Write `clips` and their labels.csv in the layout that `train ranger` reads."""
    directory.mkdir()
    for index, (samples, rate_hz, _) in enumerate(clips):
        write_audio(directory / f"{index}.wav", samples, rate_hz)
    rows = [{"file": f"{index}.wav", "range_m": clip[2]} for index, clip in enumerate(clips)]
    write_table(directory / "labels.csv", rows)
    return directory


def synthesize_from_responses(responses, frequencies_hz, ranges_m, rate_hz, duration_s, rng):
    """Filter coloured noise plus eight tonals by each response; return clips at 10 dB SNR.

    `responses` is (ranges, frequencies), from an independent propagation model. `frequencies_hz` is
    evenly spaced and starts at a multiple of its step.
    """
    step_hz = frequencies_hz[1] - frequencies_hz[0]
    fft_size, bins = round(rate_hz / step_hz), np.round(frequencies_hz / step_hz).astype(int)
    clips = []
    for response, range_m in zip(responses, ranges_m, strict=True):
        source = rng.normal(size=(len(bins), 2)) @ [1, 1j]
        source[rng.integers(len(bins), size=8)] *= rng.uniform(3, 20, 8)
        spectrum = np.zeros(fft_size // 2 + 1, complex)
        spectrum[bins] = source * frequencies_hz ** -rng.uniform(0, 1) * response
        sound = normalize_rms(fft.irfft(spectrum, fft_size))[: round(duration_s * rate_hz)]
        clips.append((add_noise(0.03 * sound, 10, rng), rate_hz, range_m))
    return clips


def compute_image_source_pressure(site, frequencies_hz, source_depth_m, sensor_depth_m, range_m):
    """Return the complex pressure at each frequency: image-source method, up to eight bounces."""
    depth_m, water_speed_mps, bottom_speed_mps, density_ratio, loss_db = site
    bounce_counts, mirror_signs = np.repeat(np.arange(-8, 9), 2), np.tile([1, -1], 17)
    vertical_offsets_m = np.abs(
        2 * bounce_counts * depth_m + mirror_signs * source_depth_m - sensor_depth_m
    )
    paths_m = np.hypot(range_m, vertical_offsets_m)
    refractive_index = (
        water_speed_mps / bottom_speed_mps * (1 - 1j * loss_db / (40 * np.pi * np.log10(np.e)))
    )
    water_term, bottom_term = (
        density_ratio * vertical_offsets_m / paths_m,
        np.sqrt(refractive_index**2 - (range_m / paths_m) ** 2),
    )
    gains = (
        mirror_signs
        * ((bottom_term - water_term) / (bottom_term + water_term)) ** np.abs(bounce_counts)
        / paths_m
    )
    return (
        np.exp(-2j * np.pi * np.outer(frequencies_hz, paths_m - range_m) / water_speed_mps) @ gains
    )


def compute_kraken_pressure(site, frequency_hz, source_depth_m, sensor_depth_m, ranges_m):
    """Return the complex pressure at each range, from pelagic's KRAKEN normal-mode model."""
    import pelagic

    depth_m, water_speed_mps, bottom_speed_mps, density_ratio, loss_db = site
    environment_text = f"""'Pekeris'
{frequency_hz}
1
'CVW'
0 0.0 {depth_m}
0.0 {water_speed_mps} 0.0 1.0 0.0 0.0 /
{depth_m} {water_speed_mps} 0.0 1.0 0.0 0.0 /
'A' 0.0
{depth_m} {bottom_speed_mps} 0.0 {density_ratio} {loss_db} 0.0 /
0.0 {bottom_speed_mps}
{max(ranges_m) / 1000}
1
{source_depth_m} /
1
{sensor_depth_m} /
"""
    field_text = f"""/
'RA'
9999
1
0.0 /
{len(ranges_m)}
{" ".join(str(range_m / 1000) for range_m in ranges_m)} /
1
{source_depth_m} /
1
{sensor_depth_m} /
1
0.0 /
"""
    with TemporaryDirectory() as directory:
        path = Path(directory, "site.env")
        path.write_text(environment_text)
        path.with_suffix(".flp").write_text(field_text)
        return np.ravel(pelagic.kraken.load(path).run().frequencies[0].field.pressure)
