"""A kernel first compiled during streaming would stall the daemon for seconds."""

import subprocess
import sys

COUNT_SIGNATURES_SCRIPT = """
import sys
from numba.core.dispatcher import Dispatcher
from rtacoustic.config import Config
from rtacoustic.config.geometry import Array
from rtacoustic.pipeline.core import Pipeline

array = Array(positions_m=((-0.032, 0), (0, -0.032), (0.032, 0), (0, 0.032)))
Pipeline(Config(array=array), 16000, 4, topics=["bearing"]).warm_up()
for module in (
    "doa.refinement", "doa.spatial_features", "doa.wavefront", "frontend.sensor_mismatch",
    "frontend.stft", "tdoa.bias", "tdoa.gcc",
):
    for name, kernel in vars(sys.modules[f"rtacoustic.locate.{module}"]).items():
        if name.startswith("_") and isinstance(kernel, Dispatcher):
            print(name, len(kernel.signatures))
"""


def test_warm_up_compiles_all_compact_array_kernels():
    command = [sys.executable, "-c", COUNT_SIGNATURES_SCRIPT]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) > 10
    assert [line for line in lines if line.endswith(" 0")] == []
