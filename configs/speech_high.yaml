# The speech-high codec, at 8 kbit/s. Add data.train=FOLDER.
out: runs/speech_high
seed: 0
device: auto
model:
  type: speech
  bit_rate: 8000
  envelope_stages: 4
  stage_choices: [0, 2, 4, 6, 7, 8, 10, 12]
  tap_bits: 5
  gain_bits: 2
train:
  steps: 24000
  augment: 7
