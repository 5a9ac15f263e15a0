"""The root configuration struct."""

import socket
from pathlib import Path

from msgspec import field

from rtacoustic.config.acoustics import Calibration, Level, Medium, Sonar
from rtacoustic.config.click import ClickSettings
from rtacoustic.config.events import EventSettings
from rtacoustic.config.geometry import Array, Locate
from rtacoustic.config.models import Features, ModelUse
from rtacoustic.config.section import Section
from rtacoustic.config.station import Input, Publish, Store
from rtacoustic.errors import InputError


class Config(Section, frozen=True):
    """Every section is optional. Change one with `msgspec.structs.replace`."""

    node: str = field(default_factory=socket.gethostname)
    input: Input = Input()
    array: Array = Array()
    medium: Medium = Medium()
    calibration: Calibration = Calibration()
    features: Features = Features()
    level: Level = Level()
    sonar: Sonar = Sonar()
    locate: Locate = Locate()
    classify: ModelUse = ModelUse()
    detect: ModelUse = ModelUse()
    range: ModelUse = ModelUse()
    event: EventSettings = EventSettings()
    click: ClickSettings | None = None
    publish: Publish = Publish()
    store: Store | None = None

    def __post_init__(self) -> None:
        positions, channels = self.array.positions_m, self.input.channels
        if positions and channels and len(positions) != len(channels):
            raise InputError(
                f"input.channels picks {len(channels)} channels but array.positions_m has "
                f"{len(positions)} positions; give one position for each channel"
            )

    @property
    def model_paths(self) -> list[Path]:
        sections = (self.classify, self.detect, self.range, self.locate)
        return [section.model for section in sections if section.model]

    @property
    def referenced_paths(self) -> list[Path]:
        """The files that affect the results: models, response curve and noise recording."""
        optional_paths = [self.calibration.response, self.locate.noise_recording]
        return [*self.model_paths, *filter(None, optional_paths)]
