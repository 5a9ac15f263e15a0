"""No kernel is compiled or loaded in mid-stream, whichever channels fail."""

import subprocess
import sys

import pytest
import yaml

# Runs in a new process, in which no other test has loaded a kernel. Numba reports a compilation as
# numba:compile, and takes the compiler lock also to load a kernel from the disk cache.
SCRIPT = """
import sys
from itertools import combinations

import numpy as np
from numba.core import event

from rtacoustic import Pipeline, load_config
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.sounds import synthesize_sound

config = load_config(sys.argv[1])
positions_m = np.array(config.array.positions_m)
samples = np.random.default_rng(0).normal(0, 1e-4, (24000, len(positions_m)))
for kind, source_m in (("speech", [3.0, 4, 0]), ("drone", [7.0, -3, 0])):
    sound = 0.1 * synthesize_sound(kind, 1.5, 16000, 1)
    samples += FreeField().propagate_sound(sound, 16000, source_m, positions_m)[:24000]
pipeline = Pipeline(config, 16000, len(positions_m), defer_background_tasks=True)
with event.install_recorder("numba:compiler_lock") as warm_up_locks:
    pipeline.warm_up()
assert warm_up_locks.buffer
channels = range(len(positions_m))
for subset in (subset for size in channels for subset in combinations(channels, size + 1)):
    is_alive = np.isin(channels, subset)
    with (
        event.install_recorder("numba:compile") as compilations,
        event.install_recorder("numba:compiler_lock") as locks,
    ):
        pipeline.process(samples * is_alive)
    assert not compilations.buffer and not locks.buffer, subset
    assert [state == "dead" for state in pipeline.health] == list(~is_alive), subset
    pipeline.restart()
"""


@pytest.mark.parametrize(
    ("positions_m", "locate"),
    [
        ([[0, 0, 0], [0.06, 0, 0], [0, 0.06, 0], [0.8, 0, 0.3], [6, 5, 0]], {"max_sources": 2}),
        (
            [[4.9, 4.9, 1], [4.9, 5.1, 1], [5.1, 5.1, 1], [5, 5, 2]],
            {"region_m": {"x": [0, 10], "y": [0, 10], "z": 0}, "method": "geometry"},
        ),
        ([[-0.03, 0, 0], [0, -0.03, 0], [0.03, 0, 0], [0, 0, 0.03]], {"max_sources": 2}),
        ([[-30, -30, 0], [30, -30, 0], [30, 30, 0], [-30, 30, 0]], {}),
    ],
    ids=["distributed to wide and compact", "wide to compact", "3-D to flat and line", "sparse"],
)
def test_channel_failure_compiles_no_kernel(tmp_path, small_classifier, positions_m, locate):
    config = {"array": {"positions_m": positions_m}, "locate": locate}
    config["classify"] = {"model": str(small_classifier)}
    (tmp_path / "array.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-c", SCRIPT, tmp_path / "array.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
