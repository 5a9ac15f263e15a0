"""The underwater demo: a ship passes one hydrophone in shallow water."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from rtacoustic.config.geometry import Array
from rtacoustic.config.models import ModelUse
from rtacoustic.demo.playback import DemoScenario
from rtacoustic.files.audio import write_audio
from rtacoustic.messages.base import Message
from rtacoustic.messages.sound import Sonar
from rtacoustic.messages.what import Classification, Range
from rtacoustic.progress import ProgressCallback
from rtacoustic.simulate.dataset import write_dataset
from rtacoustic.simulate.render import RenderedSource, SceneRenderer
from rtacoustic.simulate.scene_file import Scene, Source, WaveguideSettings
from rtacoustic.training.classifier import train_classifier
from rtacoustic.training.evaluation.ranger import RANGE_TOLERANCE
from rtacoustic.training.options import TrainOptions
from rtacoustic.training.ranger import train_ranger

DEFAULT_DURATION_S = 20.0

_WATER_DEPTH_M, _SOURCE_Z_M = 100.0, -8.0
_RANGES_M = (1000.0, 5000.0)
_BASE_SCENE = Scene(
    sources=(),
    array=Array(positions_m=((0.0, 0.0, -50.0),)),
    waveguide=WaveguideSettings(depth_m=(_WATER_DEPTH_M - 1, _WATER_DEPTH_M + 1)),
    sample_rate=4000,
    snr_db=10.0,
)
_RECORDINGS_PER_CLASS = 200
_SHAFT_HZ, _BLADE_COUNT, _SPEED_MPS = 2.9, 4, 9.0
_CPA_RANGE_M, _START_OFFSET_M = 1100.0, 900.0  # closest point of approach; initial distance to it


def prepare_demo(directory: Path, duration_s: float, progress: ProgressCallback) -> DemoScenario:
    """Train the classifier and ranger and render the passage, writing files to `directory`."""
    training_sources = tuple(
        Source(sound=kind, range_m=_RANGES_M, z_m=_SOURCE_Z_M) for kind in ("ship", "boat")
    )
    training_scene = replace(
        _BASE_SCENE,
        sources=training_sources,
        seconds=2.0,
        takes=_RECORDINGS_PER_CLASS,
        separate=True,
        seed=1,
    )
    write_dataset(SceneRenderer(training_scene), directory / "training", progress)
    classifier_path, ranger_path = directory / "vessels.safetensors", directory / "site.safetensors"
    options = TrainOptions(evaluate=False, augment=0)
    train_classifier(directory / "training", options, progress).classifier.save(classifier_path)
    train_ranger(directory / "training", TrainOptions(evaluate=False), progress).ranger.save(
        ranger_path
    )

    progress("Simulating the passage", 0, 1)
    along_track_m = (-_START_OFFSET_M, _SPEED_MPS * duration_s - _START_OFFSET_M)
    track_m = tuple((x_m, _CPA_RANGE_M, _SOURCE_Z_M) for x_m in along_track_m)
    ship = Source(sound="ship", shaft_hz=_SHAFT_HZ, blades=_BLADE_COUNT, path_m=track_m)
    renderer = SceneRenderer(replace(_BASE_SCENE, sources=(ship,), seconds=duration_s))
    (recording,) = renderer
    write_audio(directory / "passage.wav", recording.samples, renderer.rate_hz)
    config = replace(
        renderer.config,
        node="demo",
        classify=ModelUse(model=classifier_path),
        range=ModelUse(model=ranger_path),
    )
    return DemoScenario(
        config, directory / "passage.wav", _RangeScorer(recording.rendered_sources[0])
    )


class _RangeScorer:
    """Scores each range estimate, and shows it with the latest class and propeller estimate."""

    topics: tuple[str, ...] = ("class", "range", "sonar")
    header = (
        f"A simulated ship, held out from training, passes a hydrophone in {_WATER_DEPTH_M:g} m of "
        f"water.\nIts shaft turns at {_SHAFT_HZ:.2f} Hz with {_BLADE_COUNT} blades, which takes "
        "several seconds to detect.\n\n"
        "  time   truth   range     predicted  range  interval      error   shaft"
    )

    def __init__(self, ship: RenderedSource) -> None:
        self._ship = ship
        self._labels: list[str] = []
        self._relative_errors: list[float] = []
        self._propeller_text = ""

    def score_message(self, message: Message) -> str | None:
        if isinstance(message, Classification):
            self._labels.append(message.label)
        elif isinstance(message, Sonar):
            shaft_hz = message.shaft_hz
            self._propeller_text = f"{shaft_hz:.2f} Hz, {message.blades} blades" if shaft_hz else ""
        if not isinstance(message, Range):
            return None
        true_range_m = self._ship.get_spherical_coordinates((message.start_s + message.end_s) / 2)[
            2
        ]
        self._relative_errors.append(abs(message.range_m / true_range_m - 1))
        return (
            f"{message.end_s:5.1f} s  {self._ship.source.name:7}{true_range_m:4.0f} m     "
            f"{self._labels[-1] if self._labels else '':10}{message.range_m:4.0f} m  "
            f"{message.low_m:4.0f} to {message.high_m:4.0f} {self._relative_errors[-1]:6.1%}   "
            f"{self._propeller_text}"
        ).rstrip()

    def format_summary(self) -> str:
        accuracy_text = error_text = "no messages received"
        if window_count := len(self._labels):
            correct_count = self._labels.count(self._ship.source.name)
            accuracy_text = (
                f"{correct_count / window_count:.0%} ({correct_count} of {window_count} windows)"
            )
        if self._relative_errors:
            within_tolerance = np.mean(np.less_equal(self._relative_errors, RANGE_TOLERANCE))
            error_text = (
                f"mean {np.mean(self._relative_errors):.1%}, with {within_tolerance:.0%} of "
                f"{len(self._relative_errors)} ranges within {RANGE_TOLERANCE:.0%}"
            )
        return (
            f"Accuracy: {accuracy_text}\nRange error: {error_text}\n"
            f"Shaft rate: {self._propeller_text or 'not detected; needs about 8 s'} "
            f"(truth: {_SHAFT_HZ:.2f} Hz, {_BLADE_COUNT} blades)"
        )
