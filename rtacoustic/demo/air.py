"""The airborne demo: four sound classes move within a square of four microphones."""

import math
from itertools import cycle
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from rtacoustic.array.angles import spherical_to_cartesian
from rtacoustic.array.geometry import Geometry, select_band_hz
from rtacoustic.array.region import Region as SeenRegion
from rtacoustic.array.region import estimate_timing_error_s
from rtacoustic.config.geometry import Array, Locate, Region
from rtacoustic.config.models import ModelUse
from rtacoustic.demo.playback import DemoScenario
from rtacoustic.files.audio import write_audio
from rtacoustic.locate.position.network_training import train_locator
from rtacoustic.messages.base import Message
from rtacoustic.messages.what import Classification
from rtacoustic.messages.where import Fix
from rtacoustic.progress import ProgressCallback
from rtacoustic.simulate.dataset import write_dataset
from rtacoustic.simulate.render import RenderedSource, SceneRenderer
from rtacoustic.simulate.scene_file import Scene, Source
from rtacoustic.training.classifier import train_classifier
from rtacoustic.training.options import TrainOptions

DEFAULT_DURATION_S = 16.0
SOUND_KINDS = ("speech", "drone", "siren", "claps")

_SIDE_M = 4.0
_ARRAY = Array(
    positions_m=((0, 0, 0), (_SIDE_M, 0, 0), (_SIDE_M, _SIDE_M, 0), (0, _SIDE_M, 0)),
    position_error_m=0.002,
)
_SNR_DB = 25.0
_SLOT_S, _PAUSE_S = 4.0, 0.8  # each source's time slot starts with a pause
_SPEED_MPS = 0.3
_RECORDINGS_PER_CLASS = 15


def prepare_demo(directory: Path, duration_s: float, progress: ProgressCallback) -> DemoScenario:
    """Train the classifier and locator and render the scene, writing files to `directory`."""
    training_scene = Scene(
        sources=tuple(Source(sound=kind) for kind in SOUND_KINDS),
        seconds=1.5,
        snr_db=(10.0, 35.0),
        takes=_RECORDINGS_PER_CLASS,
        separate=True,
        seed=1,
    )
    write_dataset(SceneRenderer(training_scene), directory / "training", progress)
    classifier_path, locator_path = (
        directory / "sounds.safetensors",
        directory / "locator.safetensors",
    )
    options = TrainOptions(evaluate=False, augment=2)
    train_classifier(directory / "training", options, progress).classifier.save(classifier_path)

    progress("Training the locator", 0, 1)
    renderer = SceneRenderer(
        Scene(sources=_create_sources(duration_s), array=_ARRAY, seconds=duration_s, snr_db=_SNR_DB)
    )
    config = replace(
        renderer.config,
        node="demo",
        classify=ModelUse(model=classifier_path),
        locate=Locate(region_m=Region(x=(0, _SIDE_M), y=(0, _SIDE_M)), model=locator_path),
    )
    region = SeenRegion.from_config(config, Geometry.from_config(config))
    train_locator(region, estimate_timing_error_s(select_band_hz(config, renderer.rate_hz))).save(
        locator_path
    )

    (recording,) = renderer
    write_audio(directory / "scene.wav", recording.samples, renderer.rate_hz)
    return DemoScenario(
        config, directory / "scene.wav", _PositionScorer(recording.rendered_sources)
    )


def _create_sources(duration_s: float) -> tuple[Source, ...]:
    """Return consecutive sources that cycle through SOUND_KINDS, each on a straight path."""
    rng = np.random.default_rng(0)
    slot_count = max(1, round(duration_s / _SLOT_S))
    source_duration_s = duration_s / slot_count - _PAUSE_S
    sources = []
    for slot_index, kind in zip(range(slot_count), cycle(SOUND_KINDS)):
        midpoint_m = np.append(rng.uniform(1, _SIDE_M - 1, 2), 0)
        half_path_m = spherical_to_cartesian(
            rng.uniform(0, 360), _SPEED_MPS * source_duration_s / 2
        )
        path_m = (tuple(midpoint_m - half_path_m), tuple(midpoint_m + half_path_m))
        start_s = slot_index * duration_s / slot_count + _PAUSE_S
        sources.append(
            Source(sound=kind, start_s=start_s, seconds=source_duration_s, path_m=path_m)
        )
    return tuple(sources)


class _PositionScorer:
    """Scores the class and position of windows that lie entirely within one source's interval."""

    topics: tuple[str, ...] = ("class", "fix")
    header = (
        f"Simulated sounds, held out from training, move within a {_SIDE_M:g} m square, "
        "with a microphone at each corner.\n\n"
        "  time   truth       x      y     predicted conf      x      y     error"
    )

    def __init__(self, rendered_sources: list[RenderedSource]) -> None:
        self._rendered_sources = rendered_sources
        self._is_correct: list[bool] = []
        self._errors_m: list[float] = []
        self._latest_fix: Fix | None = None

    def score_message(self, message: Message) -> str | None:
        true_source = self._find_active_source(message)
        if true_source and isinstance(message, Fix):
            self._latest_fix = message
            self._errors_m.append(_compute_error_m(message, true_source))
        if not (true_source and isinstance(message, Classification)):
            return None
        self._is_correct.append(message.label == true_source.source.name)
        fix = (
            self._latest_fix
            if self._latest_fix and self._latest_fix.start_s >= message.start_s
            else None
        )
        x_m, y_m, _ = true_source.get_position_m(_get_midpoint_s(fix or message))
        fix_text = "      no fix"
        if fix:
            fix_text = (
                f"{fix.x_m:5.2f}  {fix.y_m:5.2f} {100 * _compute_error_m(fix, true_source):6.1f} cm"
            )
        return (
            f"{message.end_s:5.1f} s  {true_source.source.name:8}{x_m:5.2f}  {y_m:5.2f}     "
            f"{message.label:9}{message.confidence:5.0%}  {fix_text}"
        )

    def format_summary(self) -> str:
        accuracy_text = error_text = "no messages received"
        if self._is_correct:
            correct_count, window_count = sum(self._is_correct), len(self._is_correct)
            accuracy_text = (
                f"{correct_count / window_count:.0%} ({correct_count} of {window_count} windows)"
            )
        if self._errors_m:
            median_cm, p90_cm = 100 * np.percentile(self._errors_m, [50, 90])
            error_text = (
                f"median {median_cm:.1f} cm, 90th percentile {p90_cm:.1f} cm "
                f"({len(self._errors_m)} fixes)"
            )
        return f"Accuracy: {accuracy_text}\nPosition error: {error_text}"

    def _find_active_source(self, message: Message) -> RenderedSource | None:
        for source in self._rendered_sources:
            if source.start_s <= message.start_s and message.end_s <= source.end_s + 0.01:
                return source
        return None


def _get_midpoint_s(message: Message) -> float:
    return (message.start_s + message.end_s) / 2


def _compute_error_m(fix: Fix, true_source: RenderedSource) -> float:
    return math.dist((fix.x_m, fix.y_m), true_source.get_position_m(_get_midpoint_s(fix))[:2])
