import pytest

from rtacoustic.array.geometry import Geometry
from rtacoustic.array.profile import ArrayProfile
from rtacoustic.locate.localizer import plan_localization_frames


@pytest.mark.parametrize("rate_hz", [8000, 16000, 22050, 48000, 192000])
@pytest.mark.parametrize(
    ("aperture_m", "expected_profile"),
    [(0.33, "compact"), (0.36, "wide"), (1.35, "wide"), (1.4, "distributed")],
)
def test_profile_boundaries_are_1_and_4_ms_at_any_rate(
    testbed, rate_hz, aperture_m, expected_profile
):
    config = testbed.make_config([[0, 0], [aperture_m, 0]])
    geometry = Geometry.from_config(config)
    frame_s = plan_localization_frames(config, geometry, rate_hz).nominal_frame_s
    assert ArrayProfile.from_geometry(geometry, frame_s).value == expected_profile
