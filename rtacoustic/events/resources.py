"""What the event finders share."""

from dataclasses import dataclass

from rtacoustic.config.events import EventSettings
from rtacoustic.events.direction import DirectionEstimator
from rtacoustic.events.foreground import ForegroundLocator
from rtacoustic.events.labels import EventLabeller
from rtacoustic.events.levels import LevelMeter


@dataclass(frozen=True)
class EventResources:
    """The parts that are built once for a stage. Those for an array or a model may be None."""

    settings: EventSettings
    hop_s: float  # between frames
    meter: LevelMeter
    locator: ForegroundLocator | None
    directions: DirectionEstimator | None
    labeller: EventLabeller | None
    model_window_s: float  # of the classifier, or 0

    @property
    def memory_s(self) -> float:
        """How long a later window may still ask for an event's energy."""
        locate_s = self.locator.window.length / self.locator.window.rate_hz if self.locator else 0
        return max(2.5 * self.model_window_s, locate_s, 1.0) + 0.5
