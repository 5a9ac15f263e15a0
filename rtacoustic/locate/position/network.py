"""The locator model: a network from TDOAs to position, and the array it was trained for."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from rtacoustic.array.region import Region
from rtacoustic.config.section import NonNegative, Positive
from rtacoustic.dsp.jit import Doubles
from rtacoustic.errors import InputError
from rtacoustic.neural.layers import Network
from rtacoustic.neural.model_file import load_model, save_model


class LocatorHeader(Struct, frozen=True):
    speed_mps: Positive
    timing_error_s: NonNegative  # standard deviation of the training noise
    median_error_m: NonNegative  # on noise-free TDOAs from held-out positions
    survey_recordings: Annotated[int, Meta(ge=0)] = 0


@dataclass(frozen=True, eq=False)
class Locator:
    """A trained position network with its input projection, sensor positions and region."""

    header: LocatorHeader
    network: Network
    projection: Doubles  # (sensors, inputs): PCA from path differences to network inputs
    positions_m: Doubles  # as configured
    bounds_m: Doubles
    # Survey corrections, or zeros: each sensor's offset from its configured position (sensors, 3),
    # and its apparent extra path length (sensors,).
    shifts_m: Doubles
    lags_m: Doubles

    def predict_positions_m(self, paths_m: Doubles) -> Doubles:
        """Map `paths_m` (n, sensors), arrival times scaled by sound speed, to positions (n, 3)."""
        positions_m = np.tile(self.bounds_m[:, 0], (len(paths_m), 1))
        inputs = paths_m @ self.projection
        positions_m[:, self.bounds_m[:, 1] > self.bounds_m[:, 0]] = self.network.predict(inputs)
        return positions_m

    def apply_survey(self, region: Region) -> Region:
        """Return `region` with the sensor positions corrected by the survey."""
        geometry = replace(region.geometry, positions_m=self.positions_m + self.shifts_m)
        return replace(region, geometry=geometry)

    def save(self, path: Path) -> None:
        tensor_names = ("projection", "positions_m", "bounds_m", "shifts_m", "lags_m")
        arrays = {name: getattr(self, name) for name in tensor_names}
        save_model(path, "locator", self.header, [self.network], arrays)

    @classmethod
    def load(cls, path: Path) -> Locator:
        model = load_model(path, "locator", LocatorHeader)
        model.check_integrity(len(model.networks) == 1, "a locator has one network")
        network, positions_m = model.networks[0], model.get_array("positions_m", (None, 3))
        sensor_count, bounds_m = len(positions_m), model.get_array("bounds_m", (3, 2))
        unknown_count = np.count_nonzero(bounds_m[:, 1] > bounds_m[:, 0])
        model.check_integrity(
            network.output_count == unknown_count, "its outputs do not match its region"
        )
        return cls(
            model.header,
            network,
            model.get_array("projection", (sensor_count, network.input_count)).astype(np.float64),
            positions_m.astype(np.float64),
            bounds_m.astype(np.float64),
            model.get_array("shifts_m", (sensor_count, 3)).astype(np.float64),
            model.get_array("lags_m", (sensor_count,)).astype(np.float64),
        )

    def require_compatible(self, region: Region, path: Path) -> None:
        """Raise InputError if the model was trained for another array, medium or region."""
        mismatch = self._find_mismatch(region)
        if mismatch:
            raise InputError(
                f"the locator {path} does not fit the configuration: {mismatch}. Train it again "
                "with `rtacoustic train locator`, or remove locate.model"
            )

    def _find_mismatch(self, region: Region) -> str | None:
        geometry = region.geometry
        if len(self.positions_m) != geometry.sensor_count:
            return (
                f"it has {len(self.positions_m)} sensors, array.positions_m {geometry.sensor_count}"
            )
        displacements_m = np.linalg.norm(self.positions_m - geometry.positions_m, axis=1)
        if displacements_m.max() > 1e-5:
            sensor_index = int(displacements_m.argmax())
            return (
                f"it has sensor {sensor_index + 1} at {self.positions_m[sensor_index].tolist()}, "
                f"array.positions_m at {geometry.positions_m[sensor_index].tolist()}"
            )
        # Inputs are path lengths, so the sound speed may drift, but the medium must be the same.
        if abs(self.header.speed_mps / geometry.speed_mps - 1) > 0.1:
            return (
                f"it was trained for sound at {self.header.speed_mps:.0f} m/s, but the medium "
                f"has {geometry.speed_mps:.0f} m/s"
            )
        has_same_axes = np.array_equal(self.bounds_m[:, 1] > self.bounds_m[:, 0], region.free_axes)
        corners_m = region.bounds_m.T
        if not has_same_axes or not np.allclose(np.clip(corners_m, *self.bounds_m.T), corners_m):
            return (
                f"its region, x, y, z in {self.bounds_m.tolist()}, does not cover "
                f"locate.region_m, {region.bounds_m.tolist()}"
            )
        return None
