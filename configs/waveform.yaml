# Audio in blocks of 4 samples at 8 kHz, at 2 bits a sample. Add data.train=FOLDER.
out: runs/waveform
seed: 0
device: auto
data:
  features: waveform
  sample_rate: 8000
  group: 4
model:
  type: predictive
  codebook_size: 256
