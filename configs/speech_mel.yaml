# Speech as 40 log-mel bands every 10 ms, at 8 bits a frame. Add data.train=FOLDER.
out: runs/speech_mel
seed: 0
device: auto
data:
  features: log_mel
  sample_rate: 16000
  bands: 40
model:
  type: predictive
  codebook_size: 256
train:
  steps: 4500
  learning_rate: 0.004
