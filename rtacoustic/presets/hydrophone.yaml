# One hydrophone: levels, LOFAR and DEMON, events, and with models, class and range.
# It measures no direction, so it has no 0 degrees.

input:
  # device: USB Audio            # part of its name in `rtacoustic devices`; default: the system's
  # sample_rate: 48000           # default: the device's or the file's
  channels: [1]

medium:
  kind: water
  temperature_c: 10
  salinity_ppt: 35
  depth_m: 10                    # of the hydrophone; these three give the speed of sound

# calibration:                   # without it, levels are in dB re full scale
#   sensitivity_db: -170         # re 1 V/uPa, from the hydrophone's certificate
#   gain_db: 0
#   full_scale_v: 1.0            # peak volts at sample value 1

level:
  interval_s: 1                  # 60 suits a long record of ambient noise

sonar:
  lofar_hz: 2000                 # the top of the LOFAR display; tonals are sought up to 48 kHz

# range:
#   model: site.safetensors      # from `rtacoustic train ranger`

# classify:
#   model: sounds.safetensors    # from `rtacoustic train classifier`

publish:
  endpoint: tcp://127.0.0.1:5556 # this machine only

# store:                         # keep events, and a clip of each
#   directory: data
#   max_gb: 5
