"""Train the multi-source DOA network for compact arrays. Requires the `bench` extra.

Run it after any change to the output of `locate/frontend/stft.py` or
`locate/doa/spatial_features.py`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from joblib import Memory
from safetensors.numpy import save

from rtacoustic.array.angles import wrap_angle_deg
from rtacoustic.locate.doa.multi_source_network import (
    DECAY_FACTORS,
    RESIDUAL_BLOCK_COUNT,
    WEIGHTS_PATH,
    compute_logits,
    encode_features,
    expand_circulant_filters,
)
from rtacoustic.locate.doa.spatial_features import (
    AZIMUTH_COUNT,
    AZIMUTH_FEATURE_COUNT,
    GLOBAL_FEATURE_COUNT,
    SpatialFeatureExtractor,
)
from rtacoustic.locate.frontend.stft import OnsetWeightedStft, plan_frames
from tools.multi_source.scenes import HOP, RATE_HZ, STEP_COUNT, draw_log_uniform, draw_scenes

CHANNEL_COUNT, BATCH_SIZE, ROOMS_PER_SHARD = 40, 8, 25
FIRST_CLUTTERED_SEED = 100  # shards from this seed upward have cluttered arrays
TARGET_STD_DEG = 7  # of the Gaussian target centred on each source


def generate_shard(seed):
    """Return the features, targets and loss weights of each scene in ROOMS_PER_SHARD rooms."""
    rng, examples = np.random.default_rng(seed), []
    for _ in range(ROOMS_PER_SHARD):
        band_hz = (draw_log_uniform(rng, 100, 800), draw_log_uniform(rng, 2500, 7600))
        framing, extractor = (
            plan_frames(RATE_HZ, 0.256, band_hz if rng.random() < 0.2 else (150, 7600)),
            None,
        )
        for geometry, mix, positions_m, powers in draw_scenes(rng, seed >= FIRST_CLUTTERED_SEED):
            extractor = extractor or SpatialFeatureExtractor(framing, geometry)
            stft = OnsetWeightedStft(
                framing, geometry, np.arange(geometry.sensor_count), per_channel=False
            )
            buffer, step_features = np.ascontiguousarray(0.02 * mix.T, np.float32), []
            for step in range(STEP_COUNT):
                stft.process_window(buffer, step * HOP, is_contiguous=step > 0)
                step_features += extractor.extract_features(stft, is_contiguous=step > 0)
            parts = (
                *zip(*step_features, strict=True),
                *compute_targets(geometry, positions_m, powers),
            )
            examples.append([np.array(part, np.float16) for part in parts])
    return examples


def compute_targets(geometry, positions_m, powers):
    """Return the targets and loss weights, each (steps, azimuths).

    Targets are Gaussians at the active sources. Weights are 0 around decaying sources.
    """
    gaussians = np.exp(
        -0.5
        * ((distances_deg := compute_grid_distances_deg(geometry, positions_m)) / TARGET_STD_DEG)
        ** 2
    )
    max_powers = powers.max(axis=1, keepdims=True)
    is_active = powers > np.maximum(np.maximum(max_powers / 30, powers.max(axis=0) / 60), 1)
    recent_powers = np.maximum(powers, np.pad(powers, ((0, 0), (1, 0)))[:, :-1])
    is_decaying = ~is_active & (recent_powers > np.maximum(max_powers / 1000, 0.05))
    targets = (gaussians * is_active[..., None]).max(axis=0)
    weights = 1 - ((distances_deg < 20) & is_decaying[..., None]).any(axis=0) * (targets < 0.1)
    return np.pad([targets, weights], ((0, 0), (1, 0), (0, 0)))  # the first window has two steps


def compute_grid_distances_deg(geometry, positions_m):
    """Return the angle from each grid azimuth to each position or its nearer mirror image."""
    unit_vectors = positions_m / np.linalg.norm(positions_m, axis=-1, keepdims=True)
    azimuths, azimuth_scale = (
        [np.arctan2(unit_vectors[..., 1], unit_vectors[..., 0])],
        np.hypot(*unit_vectors.T[:2]).T,
    )
    if geometry.shape == "line":
        axis, cone = (
            np.arctan2(*geometry.axes[0, 1::-1]),
            np.arccos(unit_vectors @ geometry.axes[0]),
        )
        azimuths, azimuth_scale = [axis + cone, axis - cone], np.sin(cone).clip(0.4)
    elif geometry.shape == "flat" and abs(geometry.source_side_normal[2]) < 0.5:
        azimuths.append(2 * np.arctan2(*geometry.source_side_normal[1::-1]) + np.pi - azimuths[0])
    offsets_deg = np.degrees(azimuths)[..., None] - np.arange(AZIMUTH_COUNT) * 360 / AZIMUTH_COUNT
    return abs(wrap_angle_deg(offsets_deg)).min(axis=0) * azimuth_scale[..., None].clip(0.3)


def initialize_parameters():
    """Return randomly initialised tensors, keyed by their names in the weights file."""

    def draw_matrix(row_count, column_count, gain):
        return torch.randn(row_count, column_count) * gain / column_count**0.5

    parameters = {
        "own": draw_matrix(CHANNEL_COUNT, AZIMUTH_FEATURE_COUNT, 0.6),
        "common": draw_matrix(CHANNEL_COUNT, GLOBAL_FEATURE_COUNT, 0.3),
        "age": torch.zeros(CHANNEL_COUNT, 1, 1),
        "odds": draw_matrix(1, CHANNEL_COUNT, 0.1),
        "prior": torch.tensor([-2.5]),
    }
    for index in range(len(DECAY_FACTORS)):
        parameters[f"memory{index}"] = draw_matrix(
            CHANNEL_COUNT, CHANNEL_COUNT, 0.3
        ) + 0.5 * torch.eye(CHANNEL_COUNT)
    for index in range(RESIDUAL_BLOCK_COUNT):
        tap_count = AZIMUTH_COUNT // 2 + 1
        parameters[f"around{index}"] = draw_matrix(CHANNEL_COUNT, tap_count, 0.2) + torch.eye(
            1, tap_count
        )
        parameters[f"inward{index}"] = draw_matrix(CHANNEL_COUNT, CHANNEL_COUNT, 1)
        parameters[f"bias{index}"] = torch.zeros(CHANNEL_COUNT, 1, 1)
        parameters[f"outward{index}"] = draw_matrix(CHANNEL_COUNT, CHANNEL_COUNT, 0.3)
    return {name: value.requires_grad_() for name, value in parameters.items()}


def compute_batch_logits(parameters, azimuth_features, global_features):
    """Return logits (scenes, steps, azimuths), using causal exponential moving averages."""
    scene_count, step_count = azimuth_features.shape[:2]
    weights = expand_circulant_filters(parameters)
    embedding = encode_features(
        weights,
        azimuth_features.movedim(2, 0).flatten(1, 2),
        global_features.flatten(0, 1).T[..., None],
    )
    lags = torch.arange(step_count)[:, None] - torch.arange(step_count)
    decay_matrices = [decay ** lags.abs() * (lags >= 0) for decay in DECAY_FACTORS]
    by_scene = embedding.reshape(-1, step_count, AZIMUTH_COUNT)
    moving_averages = [
        (matrix / matrix.sum(1, True) @ by_scene).reshape(embedding.shape)
        for matrix in decay_matrices
    ]
    fill_fraction = (1 - DECAY_FACTORS[-1]) * decay_matrices[-1].sum(1, True).repeat(scene_count, 1)
    return compute_logits(weights, embedding, moving_averages, fill_fraction).reshape(
        scene_count, step_count, AZIMUTH_COUNT
    )


def compute_loss(parameters, examples):
    """Return the weighted binary cross-entropy of a batch of examples."""
    azimuth_features, global_features, targets, weights = (
        torch.from_numpy(np.array(part)).float() for part in zip(*examples, strict=True)
    )
    logits = compute_batch_logits(parameters, azimuth_features, global_features)
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, weights)


def train_network(examples, validation_examples, epoch_count):
    """Train with AdamW and a one-cycle schedule; return the parameters."""
    torch.manual_seed(0)
    rng, parameters = np.random.default_rng(0), initialize_parameters()
    optimiser = torch.optim.AdamW(parameters.values(), weight_decay=0.05, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser,
        5e-3,
        epoch_count * len(examples) // BATCH_SIZE,
        pct_start=0.05,
        cycle_momentum=False,
    )
    for epoch in range(epoch_count):
        losses = []
        for batch in rng.permutation(len(examples)).reshape(-1, BATCH_SIZE):
            optimiser.zero_grad()
            (loss := compute_loss(parameters, [examples[k] for k in batch])).backward()
            torch.nn.utils.clip_grad_norm_(parameters.values(), 0.3)
            optimiser.step()
            schedule.step()
            losses.append(loss.item())
        with torch.no_grad():
            validation_loss = compute_loss(parameters, validation_examples).item()
        print(
            f"epoch {epoch + 1}: loss {np.mean(losses):.4f}, held out {validation_loss:.4f}",
            flush=True,
        )
    return parameters


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", type=int, default=40, help=f"shards of {ROOMS_PER_SHARD} rooms")
    parser.add_argument(
        "--cluttered", type=int, default=18, help="shards of rooms with cluttered arrays"
    )
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("--cache", type=Path, help="directory that caches the generated examples")
    parser.add_argument("--output", type=Path, default=WEIGHTS_PATH)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        load_shard = Memory(args.cache or temporary_directory, verbose=0).cache(generate_shard)
        seeds = [
            *range(1, args.plain + 1),
            *range(FIRST_CLUTTERED_SEED, FIRST_CLUTTERED_SEED + args.cluttered),
        ]
        examples = [row for seed in seeds for row in load_shard(seed)]
        parameters = train_network(examples, load_shard(0), args.epochs)
    args.output.write_bytes(
        save({name: value.detach().numpy() for name, value in parameters.items()})
    )


if __name__ == "__main__":
    main()
