"""Reproduce "position from delays by a BP network": three TDOAs to x and y on a room's floor."""

from dataclasses import replace
from functools import cache

import numpy as np

import rtacoustic
from rtacoustic.files.audio import find_audio_files, read_audio
from rtacoustic.neural.fit import fit_regressor
from rtacoustic.neural.options import SECOND_ORDER_OPTIMIZERS, FitOptions
from rtacoustic.simulate.noise import add_noise
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.sounds import synthesize_sound
from tools.papers.common import create_panels, print_table, run_experiment

MICROPHONES_M = np.array([[4.9, 4.9, 1.0], [4.9, 5.1, 1.0], [5.1, 5.1, 1.0], [5.0, 5.0, 2.0]])
ROOM_SIZE_M, SOUND_SPEED_MPS, RATE_HZ = 10.0, 343.0, 16_000
PAIR_INDICES = [0, 3, 5]  # AB, BC and CD among all six
BEST_OPTIONS = FitOptions(
    hidden=(7, 7, 7), optimizer="lm", scaling="range", dtype="float64", epochs=1500
)
BEST_POINT_COUNT, TEST_POINT_COUNT, TEST_SEED = 1000, 1000, 2**32

NEURON_COUNTS = (1, 2, 3, 5, 7, 9, 13, 19, 28, 49)
LAYER_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
POINT_COUNTS = (400, 1000, 2000, 4000)
OPTIMIZERS = ("lm", "bayes", "rprop", "scg", "cgf")
SECOND_ORDER_EPOCH_COUNT, FIRST_ORDER_EPOCH_COUNT = 300, 5000


def generate_exact_examples(point_count, seed):
    """Return exact TDOAs AB, BC and CD in seconds (n, 3) and source positions in metres (n, 2)."""
    positions_m = np.random.default_rng(seed).uniform(0, ROOM_SIZE_M, (point_count, 2))
    sources_m = np.pad(positions_m, [(0, 0), (0, 1)])
    distances_m = np.linalg.norm(sources_m[:, None] - MICROPHONES_M, axis=2)
    return np.diff(distances_m) / SOUND_SPEED_MPS, positions_m


def compute_metrics(network, delays_s, positions_m):
    """Return the MSE in scaled units, the correlation R, and the median and maximum error in mm."""
    estimated_m = network.predict(delays_s)
    errors_mm = 1000 * np.linalg.norm(estimated_m - positions_m, axis=1)
    mse = np.mean(np.square((estimated_m - positions_m) / network.output_scaling.scale))
    correlation = np.corrcoef(estimated_m.ravel(), positions_m.ravel())[0, 1]
    return mse, correlation, np.median(errors_mm), errors_mm.max()


@cache
def measure_median_mse(
    run_count, hidden_sizes=BEST_OPTIONS.hidden, optimizer="lm", point_count=POINT_COUNTS[0]
):
    """Return the median held-out MSE over `run_count` seeds."""
    epoch_count = (
        SECOND_ORDER_EPOCH_COUNT
        if optimizer in SECOND_ORDER_OPTIMIZERS
        else FIRST_ORDER_EPOCH_COUNT
    )
    options = replace(BEST_OPTIONS, hidden=hidden_sizes, optimizer=optimizer, epochs=epoch_count)
    fits = (
        fit_regressor(*generate_exact_examples(point_count, s), replace(options, seed=s))
        for s in range(run_count)
    )
    return np.median(
        [
            compute_metrics(fit.network, *generate_exact_examples(TEST_POINT_COUNT, TEST_SEED))[0]
            for fit in fits
        ]
    )


def generate_measured_examples(data_directory, point_count=200):
    """Return TDOAs measured on 1 s of anechoic speech at 20 dB SNR, and the source positions."""
    if data_directory is None:
        speech_signals = [synthesize_sound("speech", 2, RATE_HZ, seed) for seed in range(6)]
    else:
        paths = [
            path for path in find_audio_files([data_directory / "dry"]) if "arctic" in path.name
        ]
        speech_signals = [read_audio(path, RATE_HZ)[0][:, 0] for path in paths]
    _, positions_m = generate_exact_examples(point_count, TEST_SEED)
    free_field, delays_s = FreeField(SOUND_SPEED_MPS), []
    for index, position_m in enumerate(positions_m):
        speech = speech_signals[index % len(speech_signals)][RATE_HZ // 2 :][:RATE_HZ]
        received = add_noise(
            free_field.propagate_sound(speech, RATE_HZ, [*position_m, 0], MICROPHONES_M), 20, index
        )
        delays_s.append(rtacoustic.time_delays(received, RATE_HZ, max_delay_s=0.004)[PAIR_INDICES])
    return np.array(delays_s), positions_m


def report_best_network(arguments):
    test_sets = {
        "exact": generate_exact_examples(TEST_POINT_COUNT, TEST_SEED),
        "measured": generate_measured_examples(arguments.data),
    }
    rows = []
    for seed in range(arguments.runs):
        network, history = fit_regressor(
            *generate_exact_examples(BEST_POINT_COUNT, seed), replace(BEST_OPTIONS, seed=seed)
        )
        for name, test_set in test_sets.items():
            mse, correlation, median_mm, max_mm = compute_metrics(network, *test_set)
            errors = f"{mse:.1e}", f"{correlation:.6f}", f"{median_mm:.3g}", f"{max_mm:.3g}"
            rows.append([name, seed, *errors, f"{history[-1].cpu_time_s:.1f}"])
    headings = ["Delays", "Seed", "MSE", "R", "Median, mm", "Largest, mm", "Training, s"]
    print_table(headings, sorted(rows))


def main(arguments):
    report_best_network(arguments)
    run_count = arguments.runs
    print(f"Held-out MSE in scaled units, the median of {run_count} runs.\n")
    mse_by_neurons = [
        measure_median_mse(run_count, hidden_sizes=(neuron_count,))
        for neuron_count in NEURON_COUNTS
    ]
    print_table(
        ["Neurons", *map(str, NEURON_COUNTS)], [["lm", *(f"{m:.0e}" for m in mse_by_neurons)]]
    )
    mse_by_layers = [
        measure_median_mse(run_count, hidden_sizes=(7,) * layer_count)
        for layer_count in LAYER_COUNTS
    ]
    print_table(["Layers", *map(str, LAYER_COUNTS)], [["lm", *(f"{m:.0e}" for m in mse_by_layers)]])
    mse_by_points = {
        t: [measure_median_mse(run_count, optimizer=t, point_count=n) for n in POINT_COUNTS]
        for t in OPTIMIZERS
    }
    print_table(
        ["Training points", *map(str, POINT_COUNTS)],
        ([optimizer, *(f"{m:.0e}" for m in errors)] for optimizer, errors in mse_by_points.items()),
    )
    with create_panels(arguments.plot, 3) as (neuron_axes, layer_axes, point_axes):
        neuron_axes.semilogy(NEURON_COUNTS, mse_by_neurons, ".-")
        neuron_axes.set(xlabel="neurons in one layer", ylabel="held-out MSE")
        layer_axes.semilogy(LAYER_COUNTS, mse_by_layers, ".-")
        layer_axes.set(xlabel="layers of seven")
        for optimizer, errors in mse_by_points.items():
            point_axes.semilogy(POINT_COUNTS, errors, ".-", label=optimizer)
        point_axes.set(xlabel="training points")


if __name__ == "__main__":
    run_experiment(main, __doc__, default_run_count=3)
