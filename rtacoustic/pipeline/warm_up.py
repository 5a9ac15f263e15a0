"""A synthetic signal that exercises the usual code paths of every stage, to compile its kernels."""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from rtacoustic.config.section import to_xyz
from rtacoustic.dsp.jit import Floats
from rtacoustic.stage import StageContext
lazy from rtacoustic.array.geometry import Geometry
lazy from rtacoustic.array.profile import ArrayProfile
lazy from rtacoustic.locate.localizer import plan_localization_frames

_BURST_S = 0.4
_SETTLING_S = 2.0  # for channel health, tracks and events
_MAX_SUBSET_SIZE = 6


def generate_warm_up_blocks(context: StageContext, window_s: float) -> Iterator[Floats]:
    """Yield blocks (samples, selected channels) of noise bursts from one source position.

    They last longer than `window_s`. After that channels fail, in each way that selects other
    localisation kernels.
    """
    config, rng = context.config, np.random.default_rng(0)
    sample_count = 1 << round(math.log2(_BURST_S * context.sample_rate))
    sensors_m = np.array(
        [to_xyz(p) for p in config.array.positions_m or [(0, 0)] * context.channel_count]
    )
    source_m = sensors_m.mean(axis=0) + np.array([30.0, 20.0, 10.0])
    if region := config.locate.region_m:
        extents = (region.x, region.y, region.z)
        source_m = np.array([np.quantile(extent, 0.4) for extent in extents])
    delays_s = np.linalg.norm(sensors_m - source_m, axis=1) / config.medium.speed_mps
    bins_hz = np.fft.rfftfreq(sample_count, 1 / context.sample_rate)
    steering_vectors = np.exp(-2j * np.pi * np.outer(bins_hz, delays_s - delays_s.min()))
    burst = 0.1 * rng.standard_normal(sample_count) * (np.arange(sample_count) > sample_count // 3)
    signal = np.fft.irfft(np.fft.rfft(burst)[:, None] * steering_vectors, axis=0)
    block = (signal + 1e-3 * rng.standard_normal(signal.shape)).astype(np.float32)
    block_s = sample_count / context.sample_rate
    for _ in range(math.ceil((window_s + _SETTLING_S) / block_s)):
        yield block
    if not (
        context.topics.isdisjoint(("delays", "bearing", "fix")) or ArrayProfile.is_sparse(config)
    ):
        geometry = Geometry.from_config(config)
        framing = plan_localization_frames(config, geometry, context.sample_rate)
        duration_s = framing.window.length / framing.window.rate_hz + _SETTLING_S
        for channels in _select_channel_subsets(geometry, framing.nominal_frame_s):
            partial_block = block * np.isin(np.arange(context.channel_count), channels)
            for _ in range(math.ceil(duration_s / block_s)):
                yield partial_block


def _select_channel_subsets(geometry: Geometry, frame_s: float) -> list[tuple[int, ...]]:
    """Return a subset of channels for each other profile and shape that failures can leave.

    The profile depends only on the aperture, so sensor pairs reach every profile. Clusters of
    nearest neighbours add the shapes, and are preferred because they run more of the kernels.
    """
    positions_m = geometry.positions_m
    distances_m = np.linalg.norm(positions_m[:, None] - positions_m, axis=2)
    subsets = set(combinations(range(len(positions_m)), 2)) | {
        tuple(sorted(neighbours[:size]))
        for neighbours in np.argsort(distances_m).tolist()
        for size in range(3, _MAX_SUBSET_SIZE + 1)
    }

    def classify_subset(channels: tuple[int, ...]) -> tuple[ArrayProfile, str]:
        subarray = geometry.select_sensors(np.array(channels))
        return ArrayProfile.from_geometry(subarray, frame_s), subarray.shape

    largest_subsets = {classify_subset(subset): subset for subset in sorted(subsets, key=len)}
    largest_subsets.pop(classify_subset(tuple(range(len(positions_m)))), None)
    return list(largest_subsets.values())
