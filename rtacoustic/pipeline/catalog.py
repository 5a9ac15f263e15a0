"""The stage that produces each topic, and the configuration that the topic requires."""

from collections.abc import Callable, Iterable

from rtacoustic.array.profile import ArrayProfile
from rtacoustic.config import Config
from rtacoustic.errors import InputError
from rtacoustic.messages.codec import PRIVATE_TOPICS, TOPICS, parse_topics
from rtacoustic.stage import Stage, StageContext
lazy from rtacoustic.clicks.event_stage import ClickEventStage
lazy from rtacoustic.clicks.stage import ClickStage
lazy from rtacoustic.events.stage import EventStage
lazy from rtacoustic.levels.stage import LevelStage
lazy from rtacoustic.locate.stage import LocateStage
lazy from rtacoustic.multilateration.stage import MultilaterationStage
lazy from rtacoustic.pipeline.features import FeatureStage
lazy from rtacoustic.recognize.detector_stage import DetectStage
lazy from rtacoustic.recognize.stage import ClassStage
lazy from rtacoustic.separation.stage import AudioStage
lazy from rtacoustic.sonar.range_stage import RangeStage
lazy from rtacoustic.sonar.stage import SonarStage
lazy from rtacoustic.tracking.stage import TrackStage

# In execution order. A stage is imported only when it is used, to keep start-up fast.
_STAGES: dict[tuple[str, ...], Callable[[], Callable[[StageContext], Stage]]] = {
    ("features",): lambda: FeatureStage,
    ("level",): lambda: LevelStage,
    ("sonar", "spectrum"): lambda: SonarStage,
    ("class",): lambda: ClassStage,
    ("detection",): lambda: DetectStage,
    ("range",): lambda: RangeStage,
    ("delays", "bearing", "fix"): lambda: LocateStage,
    ("track", "steering"): lambda: TrackStage,
    ("audio",): lambda: AudioStage,
    ("click", "click_report"): lambda: ClickStage,
    ("event",): lambda: EventStage,
}
# For a sparse array, one stage replaces those of these topics.
_SPARSE_TOPICS = ("delays", "bearing", "fix", "track", "event")


def _find_unmet_requirement(config: Config, topic: str) -> str | None:
    """Return why `config` cannot produce `topic`, or None if it can."""
    needs_array = topic in ("delays", "bearing", "fix", "track", "audio")
    if needs_array and len(config.array.positions_m or ()) < 2:
        return "needs array.positions_m, with two or more sensors, in the configuration"
    if topic == "fix" and not (
        config.locate.region_m or config.locate.model or ArrayProfile.is_sparse(config)
    ):
        return "needs locate.region_m in the configuration"
    if topic == "audio" and ArrayProfile.is_sparse(config):
        return "needs closer sensors: those of array.positions_m form a distributed network"
    if topic == "class" and config.classify.model is None:
        return "needs classify.model in the configuration, or --model"
    if topic == "click" and config.click is None:
        return "needs click.band_hz in the configuration"
    if topic == "range" and config.range.model is None:
        return "needs range.model in the configuration, or --model"
    return "comes only from the daemon (`run` or `replay`)" if topic == "status" else None


def get_available_topics(config: Config, *, include_private: bool = False) -> frozenset[str]:
    """Return the topics that a pipeline with `config` produces by default."""
    excluded_topics = () if include_private else PRIVATE_TOPICS
    is_sonar_enabled = config.sonar.is_enabled_in(config.medium)
    return frozenset(
        topic
        for topic in TOPICS
        if topic not in excluded_topics
        and not _find_unmet_requirement(config, topic)
        and (is_sonar_enabled or topic != "sonar")
    )


def validate_topics(config: Config, topics: Iterable[str]) -> frozenset[str]:
    """Return the parsed `topics`, or raise InputError naming the missing configuration key."""
    names = parse_topics(topics)
    for topic in names:
        if requirement := _find_unmet_requirement(config, topic):
            raise InputError(f"the topic '{topic}' {requirement}")
    return frozenset(names)


def build_stages(context: StageContext) -> list[Stage]:
    """Build the stages for `context.topics`, and add their upstream topics to it."""
    stages: list[Stage] = []
    available_topics = get_available_topics(context.config) | {"steering"}
    if context.config.detect.model is not None:
        available_topics |= {"detection"}  # internal: built for a stage that lists it as upstream
    stage_types = _STAGES
    if ArrayProfile.is_sparse(context.config):
        stage_types = {key: value for key, value in _STAGES.items() if key[0] not in _SPARSE_TOPICS}
        stage_types[_SPARSE_TOPICS] = lambda: MultilaterationStage
    for topics, import_stage in reversed(stage_types.items()):
        if context.topics.isdisjoint(topics):
            continue
        stages.insert(0, import_stage()(context))
        if "event" in topics and context.config.click is not None:
            stages[0] = ClickEventStage(context, stages[0])
            available_topics |= {"click_report"}  # internal
        context.topics |= available_topics.intersection(stages[0].upstream_topics)
    return stages
