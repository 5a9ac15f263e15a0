# Six hydrophones on a 2 m frame, which place fish in and around it: the large XAV array of
# Xavier Mouy (github.com/xaviermouy/XAV-arrays, BSD-3-Clause). Put in your own frame's positions.
# 0 degrees is parallel to the line from hydrophone 1 to hydrophone 3, and 90 degrees to that from
# 1 to 5.

input:
  # device: USB Audio            # part of its name in `rtacoustic devices`; default: the system's
  # sample_rate: 32000           # default: the device's or the file's
  channels: [1, 2, 3, 4, 5, 6]   # in the order of positions_m

array:
  positions_m:                   # x, y, z from the middle of the frame
    - [-0.858, -0.860, -0.671]
    - [-0.858, -0.860, 0.479]
    - [0.858, -0.860, -0.671]
    - [0.028, 0.000, -0.002]
    - [-0.858, 0.860, -0.671]
    - [0.858, 0.860, 0.671]
  position_error_m: 0.01         # how well you know them; it sets the error bars

medium:
  kind: water
  sound_speed_mps: 1484          # or give temperature_c, salinity_ppt and depth_m

locate:
  band_hz: [100, 1000]           # fish grunts and knocks
  region_m: {x: [-3, 3], y: [-3, 3], z: [-3, 3]}   # where they can be; turns position fixes on

# calibration:                   # without it, levels are in dB re full scale
#   sensitivity_db: -170         # re 1 V/uPa, from the hydrophones' certificates

# classify:
#   model: sounds.safetensors    # from `rtacoustic train classifier`

publish:
  endpoint: tcp://127.0.0.1:5556 # this machine only

# store:                         # keep events, and a clip of each
#   directory: data
#   max_gb: 5
