# The array of She, Sun, Zhao, Li and Song: four microphones in the middle of a 10 x 10 x 5 m room,
# which place a source on the floor.
# 0 degrees is parallel to the line from microphone 2 to microphone 3, and 90 degrees to that from
# 1 to 2.

input:
  # device: Scarlett             # part of its name in `rtacoustic devices`; default: the system's
  # sample_rate: 48000           # default: the device's or the file's
  channels: [1, 2, 3, 4]         # in the order of positions_m

array:
  positions_m:                   # x, y, z from a corner of the floor
    - [4.9, 4.9, 1.0]
    - [4.9, 5.1, 1.0]
    - [5.1, 5.1, 1.0]
    - [5.0, 5.0, 2.0]
  position_error_m: 0.001        # how well you know them; it sets the error bars

medium:
  kind: air
  temperature_c: 20              # measure it: fixes depend on the speed of sound

locate:
  region_m: {x: [0, 10], y: [0, 10], z: 0}   # where sources can be; turns position fixes on

# classify:
#   model: sounds.safetensors    # from `rtacoustic train classifier`

publish:
  endpoint: tcp://127.0.0.1:5556 # this machine only

# store:                         # keep events, and a clip of each
#   directory: data
#   max_gb: 5
