# The first paper's source at 1 bit a sample, with a wide search and long training.
out: runs/gauss_markov_best
seed: 0
device: auto
data:
  gauss_markov: {a: 0.9, dim: 4}
model:
  type: predictive
  codebook_size: 16
  hidden: 32
  beam: 256
  lookahead: 64
train:
  steps: 4000
  batch_size: 24
  window: 64
  beam: 64
  learning_rate: 0.005
  temperature: 0.02
  augment: 0
