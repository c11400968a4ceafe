# The first paper's source at 1 bit a sample, with a delayed-decision search.
out: runs/gauss_markov
seed: 0
device: auto
data:
  gauss_markov: {a: 0.9, dim: 4}
model:
  type: predictive
  codebook_size: 16
  hidden: 32
  beam: 32
  lookahead: 32
train:
  steps: 3000
  batch_size: 32
  window: 48
  learning_rate: 0.007
  temperature: 0.02
  augment: 0
