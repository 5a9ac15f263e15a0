import numpy as np


def test_error_bounds_widen_when_doa_differs_between_low_and_high_bands(testbed):
    def estimate_bearings(low_azimuth):
        spectrum, low_band = (
            np.fft.rfft(testbed.make_bursts(2)),
            np.fft.rfftfreq(32000, 1 / 16000) < 2500,
        )
        samples = sum(
            testbed.simulate_free_field(
                np.fft.irfft(spectrum * band),
                testbed.to_cartesian(azimuth),
                testbed.compact_array,
                None,
            )
            for band, azimuth in ((low_band, low_azimuth), (~low_band, 40))
        )
        return testbed.run_pipeline(
            testbed.make_config(testbed.compact_array), testbed.add_noise(samples, 20)
        )

    unbiased, biased = estimate_bearings(40), estimate_bearings(48)
    assert max(b.error_deg for b in unbiased) < 3
    assert len(biased) >= 12
    for azimuth in (40, 48):
        assert (
            np.mean(testbed.compute_angle_errors(biased, azimuth) <= [b.error_deg for b in biased])
            > 0.9
        )
