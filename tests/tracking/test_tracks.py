import numpy as np
import pytest

from rtacoustic.array.angles import spherical_to_cartesian, wrap_angle_deg
from rtacoustic.config import Config
from rtacoustic.config.geometry import Array, Locate, Region
from rtacoustic.config.models import ModelUse
from rtacoustic.messages.where import Bearing
from rtacoustic.pipeline.core import Pipeline
from rtacoustic.simulate.propagation import FreeField
from rtacoustic.simulate.render import SceneRenderer
from rtacoustic.simulate.scene_file import RoomSettings, Scene, Source
from rtacoustic.tracking.observation import Observation
from rtacoustic.tracking.tracker import Tracker

RATE_HZ, STEP_S = 16000, 0.128
COMPACT_ARRAY = Array(
    positions_m=((-0.032, 0), (0, -0.032), (0.032, 0), (0, 0.032)), heading_deg=90
)
WIDE_ARRAY = Array(positions_m=((0, 0), (5, 0), (5, 5), (0, 5)))
WIDE_REGION = Region((0, 5), (0, 5))


def render_scene(array, duration_s, *sources, **scene_options):
    (recording,) = SceneRenderer(Scene(sources, seconds=duration_s, array=array, **scene_options))
    return recording.samples


def collect_track_histories(samples, config, rate_hz=RATE_HZ):
    """Return each track's messages, asserting that only the last one has `ended` set."""
    pipeline = Pipeline(config, rate_hz, samples.shape[1], topics=["track"])
    histories_by_id = {}
    for track in pipeline.process(samples) + pipeline.flush():
        histories_by_id.setdefault(track.id, []).append(track)
    for history in histories_by_id.values():
        assert [track.ended for track in history] == [False] * (len(history) - 1) + [True]
    return list(histories_by_id.values())


def run_tracker(get_azimuths_deg, duration_s, seed=0):
    """Feed noisy bearings to a tracker; yield each window's end time and azimuths by track id."""
    rng, ids = np.random.default_rng(seed), iter(range(1, 99))
    tracker = Tracker(STEP_S, lambda: next(ids), lambda _: 1.0)
    for now_s in np.arange(2 * STEP_S, duration_s, STEP_S).tolist():
        bearings = [
            Bearing(
                **{"start_s": now_s - 2 * STEP_S, "end_s": now_s, "strength": 0.5, "rank": rank},
                azimuth_deg=(azimuth_deg + rng.normal(0, 2)) % 360,
                error_deg=4.0,
                **dict.fromkeys(("elevation_deg", "elevation_error_deg", "compass_deg")),
                ambiguity="none",
            )
            for rank, azimuth_deg in enumerate(get_azimuths_deg(now_s))
        ]
        tracker.process_window([Observation(bearing, None) for bearing in bearings], now_s)
        yield (
            now_s,
            {target.id: target.azimuth.value % 360 for target in tracker.targets if target.id},
        )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("rate_deg_per_s", "merge_deg"), [(15, 12), (15, 28), (6, 25), (40, 25)])
def test_track_ids_survive_crossing_with_merged_bearings(seed, rate_deg_per_s, merge_deg):
    def get_crossing_azimuths(time_s):
        offset_deg = rate_deg_per_s * time_s - 60
        return [0.3 * offset_deg] if abs(offset_deg) < merge_deg else [offset_deg, -offset_deg]

    *_, (time_s, final_azimuths) = run_tracker(get_crossing_azimuths, 120 / rate_deg_per_s, seed)
    assert final_azimuths == pytest.approx(
        {1: rate_deg_per_s * time_s - 60, 2: 420 - rate_deg_per_s * time_s}, abs=4
    )


def test_tracks_that_approach_and_reverse_keep_their_ids():
    def get_approach_azimuths(time_s):
        offset_deg = 20 + 12 * abs(time_s - 4)
        return [180 - offset_deg, 180 + offset_deg]

    *_, (time_s, final_azimuths) = run_tracker(get_approach_azimuths, 8)
    assert [final_azimuths[1], final_azimuths[2]] == pytest.approx(
        get_approach_azimuths(time_s), abs=4
    )


def test_outlier_bearings_neither_initiate_nor_move_tracks():
    def get_azimuths_with_echoes(time_s):
        return [100] if round(time_s / STEP_S) % 10 < 8 else [37 * (time_s // 1.28) + 150]

    for time_s, azimuths_by_id in run_tracker(get_azimuths_with_echoes, 7):
        assert time_s < 1 or azimuths_by_id == pytest.approx({1: 100}, abs=5)


def test_converging_sources_merge_into_one_track():
    def get_merging_azimuths(time_s):
        return [50, 110 - 15 * time_s] if time_s < 3 else [50]

    *_, (_, final_azimuths) = run_tracker(get_merging_azimuths, 12)
    assert list(final_azimuths.values()) == pytest.approx([50], abs=4)


@pytest.mark.parametrize(("failure_s", "expected_deg"), [(0, (110, 250)), (1.5, (250, 110))])
def test_track_reports_both_azimuths_after_one_of_three_channels_fails(failure_s, expected_deg):
    array = Array(positions_m=COMPACT_ARRAY.positions_m[:3])
    noise = 0.1 * np.random.default_rng(0).standard_normal(4 * RATE_HZ)
    samples = FreeField().propagate_sound(
        noise, RATE_HZ, spherical_to_cartesian(250, 3), np.c_[array.positions_m, [0, 0, 0]]
    )
    samples[round(failure_s * RATE_HZ) :, 1] = 0
    (history,) = collect_track_histories(samples, Config(array=array))
    track = history[-1]
    assert (track.ambiguity, track.elevation_deg) == ("cone", None)
    assert (track.azimuth_deg, track.alternate_azimuth_deg) == pytest.approx(expected_deg, abs=2)


@pytest.mark.parametrize("seed", range(5))
def test_elevation_stays_within_its_measurements_when_they_jump_or_stop(seed):
    rng, tracker = np.random.default_rng(seed), Tracker(STEP_S, lambda: 1, lambda _: 1.0)
    for index, elevation_deg in enumerate([60, 30, *rng.choice([0, 30, 60], 40), *[None] * 20]):
        bearing = Bearing(
            **{"start_s": index * STEP_S, "end_s": (index + 2) * STEP_S, "strength": 0.5},
            **{"azimuth_deg": 40, "error_deg": 4, "rank": 0, "compass_deg": None},
            elevation_deg=elevation_deg,
            elevation_error_deg=rng.choice([2, 40]),
            ambiguity="mirror",
        )
        observations = [] if elevation_deg is None else [Observation(bearing, None)]
        tracker.process_window(observations, bearing.end_s)
        assert 0 <= tracker.targets[0].elevation.value <= 60


def test_track_id_survives_short_gap_and_expires_after_timeout():
    sources = [
        Source("speech", start_s=start_s, seconds=1.5, azimuth_deg=359) for start_s in (0.5, 4, 10)
    ]
    first, second = collect_track_histories(
        render_scene(COMPACT_ARRAY, 12, *sources), Config(array=COMPACT_ARRAY)
    )
    assert (first[0].start_s, first[-1].end_s, second[0].end_s) == pytest.approx(
        (0.5, 8.7, 10.2), abs=0.3
    )
    assert np.diff([track.end_s for track in first]) == pytest.approx(STEP_S)
    assert not any(track.heard for track in first if 2.2 < track.start_s < 3.7)
    for track in first:
        assert abs(wrap_angle_deg(track.azimuth_deg - 359)) < min(track.error_deg, 5)
        assert track.compass_deg == pytest.approx(91, abs=5)
        assert track.label is None


def test_alternating_sources_keep_their_ids_and_labels(small_classifier):
    sources = [
        Source(kind, start_s=2 * turn, seconds=1.8, azimuth_deg=azimuth_deg)
        for turn, (kind, azimuth_deg) in enumerate([("speech", 30), ("drone", 200)] * 2)
    ]
    histories = collect_track_histories(
        render_scene(COMPACT_ARRAY, 8, *sources),
        Config(array=COMPACT_ARRAY, classify=ModelUse(small_classifier)),
    )
    assert [(history[-1].label, round(history[-1].azimuth_deg, -1)) for history in histories] == [
        *(("speech", 30), ("drone", 200))
    ]
    ends_s = [track.end_s for history in histories for track in history if not track.ended]
    assert len(ends_s) == len(set(ends_s))  # max_sources is 1


def test_new_source_at_nearby_azimuth_does_not_inherit_label(small_classifier):
    first = Source("drone", seconds=2, azimuth_deg=30)
    samples = render_scene(COMPACT_ARRAY, 6, first, Source("speech", start_s=3.5, azimuth_deg=42))
    histories = collect_track_histories(
        samples, Config(array=COMPACT_ARRAY, classify=ModelUse(small_classifier))
    )
    labels = {
        track.label
        for history in histories
        for track in history
        if track.heard and track.start_s > 3
    }
    assert labels - {None, "unknown"} == {"speech"}


def test_position_track_continues_through_centre_of_wide_array():
    samples = render_scene(WIDE_ARRAY, 6, Source("speech", path_m=((1, 2.5), (4, 2.5))))
    (history,) = collect_track_histories(
        samples, Config(array=WIDE_ARRAY, locate=Locate(region_m=WIDE_REGION, method="geometry"))
    )
    errors_m = [
        np.hypot(track.x_m - 1 - (track.start_s + track.end_s) / 4, track.y_m - 2.5)
        for track in history
    ]
    assert np.percentile(errors_m, 90) < 0.1
    assert (
        max(abs(wrap_angle_deg(track.azimuth_deg)) for track in history if track.start_s > 4) < 10
    )


@pytest.mark.parametrize("rate_hz", [16000, 48000])
def test_simultaneous_sources_in_reverberation_get_separate_labels(small_classifier, rate_hz):
    sources = Source("speech", azimuth_deg=30), Source("drone", azimuth_deg=120)
    samples = render_scene(
        COMPACT_ARRAY, 4, *sources, room=RoomSettings((7, 6, 3), 0.3), sample_rate=rate_hz
    )
    config = Config(
        array=COMPACT_ARRAY, locate=Locate(max_sources=2), classify=ModelUse(small_classifier)
    )
    azimuths_by_label = {
        history[-1].label: history[-1].azimuth_deg
        for history in collect_track_histories(samples, config, rate_hz)
    }
    assert azimuths_by_label == pytest.approx({"speech": 30, "drone": 120}, abs=10)
