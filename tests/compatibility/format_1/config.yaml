node: pier
input: {sample_rate: 2000, channels: [1, 2, 3, 4], device_channels: 4, buffer_s: 0.064}
array:
  positions_m: [[0, 0, -10], [20, 0, -10], [20, 20, -10], [0, 20, -10]]
  position_error_m: 0.02
  origin_m: [100, 50]
  heading_deg: 30
  channel_delays_s: [0, 0.001, 0, 0]
  inverted: [3]
medium: {kind: water, sound_speed_mps: 1500}
calibration: {sensitivity_db: -170, gain_db: 20, full_scale_v: 2}
features: {n_fft: 128, hop: 64, n_mels: 12, n_mfcc: 6}
level: {interval_s: 2}
sonar: {enabled: true, channel: 2, lofar_hz: 500}
locate:
  band_hz: [100, 900]
  window_s: 0.512
  region_m: {x: [0, 20], y: [0, 20], z: -10}
  model: locator.safetensors
  method: network
  weighting: phat
classify: {model: classifier.safetensors, channel: 1}
range: {model: ranger.safetensors, channel: 1}
publish: {endpoint: "tcp://127.0.0.1:5591"}
store: {directory: store, max_gb: 1, pre_roll_s: 0.25, post_roll_s: 0.25, max_clip_s: 1}
