# The first paper's source at 1 bit a sample, with no look-ahead.
out: runs/gauss_markov_causal
seed: 0
device: auto
data:
  gauss_markov: {a: 0.9, dim: 4, train_vectors: 8000000, test_vectors: 2000000}
model:
  type: predictive
  codebook_size: 16
  hidden: 32
  beam: 1
train:
  steps: 12000
  batch_size: 512
  window: 16
  learning_rate: 0.01
  temperature: 0.02
  augment: 0
