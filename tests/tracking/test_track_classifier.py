import pytest

from rtacoustic.array.angles import wrap_angle_deg
from rtacoustic.config import Config
from rtacoustic.config.geometry import Array, Locate
from rtacoustic.config.models import ModelUse
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.simulate.render import SceneRenderer
from rtacoustic.simulate.scene_file import Scene, Source

RATE_HZ = 16000
COMPACT_ARRAY = Array(positions_m=((-0.032, 0), (0, -0.032), (0.032, 0), (0, 0.032)))


def collect_track_labels(model_path, max_sources, duration_s, *sources):
    """Return (end time, azimuth, label) of each track message that has a detection."""
    (recording,) = SceneRenderer(Scene(sources, seconds=duration_s, array=COMPACT_ARRAY))
    config = Config(
        array=COMPACT_ARRAY, locate=Locate(max_sources=max_sources), classify=ModelUse(model_path)
    )
    tracks = Pipeline(config, RATE_HZ, 4, topics=["track"]).process(recording.samples)
    return [(track.end_s, track.azimuth_deg, track.label) for track in tracks if track.heard]


def get_labels_near(labelled_tracks, azimuth_deg, after_s=0.0):
    nearby_labels = [
        (time_s, label)
        for time_s, track_azimuth_deg, label in labelled_tracks
        if abs(wrap_angle_deg(track_azimuth_deg - azimuth_deg)) < 10
    ]
    return {label for time_s, label in nearby_labels if time_s > after_s} - {None}


@pytest.mark.parametrize("change_s", [2.1, 2.2, 2.3])
def test_new_track_does_not_inherit_label_of_preceding_loud_source(small_classifier, change_s):
    loud = Source("horn", seconds=change_s, azimuth_deg=30, level_db=-20)
    quiet = Source("drone", start_s=change_s, azimuth_deg=200, level_db=-45)
    assert get_labels_near(collect_track_labels(small_classifier, 1, 4.5, loud, quiet), 200) - {
        "unknown"
    } == {"drone"}


def test_track_is_relabelled_soon_after_class_changes(small_classifier):
    first, second = (
        Source("drone", seconds=4, azimuth_deg=30),
        Source("horn", start_s=4, azimuth_deg=30),
    )
    assert get_labels_near(
        collect_track_labels(small_classifier, 1, 6.5, first, second), 30, after_s=5.6
    ) == {"horn"}


@pytest.mark.parametrize(
    ("other_sound", "expected_label"), [("drone", "drone"), ("noise", "unknown")]
)
def test_concurrent_source_of_same_or_unknown_class_is_labelled_correctly(
    small_classifier, other_sound, expected_label
):
    labelled_tracks = collect_track_labels(
        small_classifier,
        2,
        4,
        Source("drone", azimuth_deg=30),
        Source(other_sound, azimuth_deg=120),
    )
    assert (
        get_labels_near(labelled_tracks, 30, after_s=2),
        get_labels_near(labelled_tracks, 120, after_s=2),
    ) == ({"drone"}, {expected_label})
