# The speech-low codec, at 3.2 kbit/s. Add data.train=FOLDER.
out: runs/speech_low
seed: 0
device: auto
model:
  type: speech
  bit_rate: 3200
  envelope_stages: 3
  stage_choices: [0, 1, 2, 3]
  tap_bits: 3
  gain_bits: 1
train:
  steps: 24000
  augment: 7
