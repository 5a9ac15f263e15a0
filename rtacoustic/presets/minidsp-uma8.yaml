# miniDSP UMA-8, with the raw 8-channel firmware.
# The positions are published ones, not checked on hardware. `rtacoustic check` tries this file, and
# `rtacoustic calibrate` corrects the channel order and the positions from a few claps.
# 0 degrees points from the centre (channel 1) to midway between the microphones on channels 3 and
# 4, and 90 degrees to the one on channel 2.
# Where that is relative to the USB socket is not confirmed: clap on one side and read
# `rtacoustic sub --topics bearing`.

input:
  device: micArray               # part of its name in `rtacoustic devices`
  sample_rate: 48000
  channels: [1, 2, 3, 4, 5, 6, 7] # in the order of positions_m

array:
  positions_m:                   # x, y, z; azimuth runs anticlockwise from +x
    - [0, 0, 0]
    - [0, 0.043, 0]
    - [0.037, 0.021, 0]
    - [0.037, -0.021, 0]
    - [0, -0.043, 0]
    - [-0.037, -0.021, 0]
    - [-0.037, 0.021, 0]
  # heading_deg: 90              # compass direction of +x, for compass_deg

medium:
  kind: air
  temperature_c: 20

locate:
  max_sources: 1                 # an array this small gives directions, not positions

# classify:
#   model: sounds.safetensors    # from `rtacoustic train classifier`

publish:
  endpoint: tcp://127.0.0.1:5556 # this machine only

# store:                         # keep events, and a clip of each
#   directory: data
#   max_gb: 5
