# The speech-default codec, at 4.8 kbit/s. Add data.train=FOLDER.
out: runs/speech_default
seed: 0
device: auto
model:
  type: speech
  bit_rate: 4800
  envelope_stages: 3
  stage_choices: [0, 1, 2, 3, 4, 5, 6, 7]
  tap_bits: 3
  gain_bits: 1
train:
  steps: 24000
  augment: 7
