# Sony PlayStation Eye: four microphones in a line.
# The positions are published ones, not checked on hardware. `rtacoustic check` tries this file, and
# `rtacoustic calibrate` corrects the channel order and the positions from a few claps.
# 0 degrees is perpendicular to the row of microphones; sources are assumed to be on the lens side.
# 90 degrees is the end with channel 4. Whether that is the camera's left, as it should be, is not
# confirmed: clap there, and negate every y if `rtacoustic sub --topics bearing` shows 270.

input:
  device: USB Camera             # part of its name in `rtacoustic devices`
  sample_rate: 16000
  channels: [1, 2, 3, 4]         # in the order of positions_m

array:
  positions_m:                   # x, y, z; azimuth runs anticlockwise from +x
    - [0, -0.03, 0]
    - [0, 0.01, 0]
    - [0, -0.01, 0]
    - [0, 0.03, 0]
  facing: [1, 0, 0]              # a line cannot tell front from back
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
