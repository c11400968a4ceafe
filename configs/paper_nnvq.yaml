# The first paper's best system: recurrent networks of 6 units, a trained codebook, annealing.
out: runs/paper_nnvq
seed: 0
device: auto
data:
  gauss_markov: {a: 0.9, dim: 4}
model:
  type: nnvq
  codebook_size: 16
  hidden: 6
  recurrent: true
  learn_codebook: true
train:
  steps: 3000
  window: 16
  temperature: 0.3
  augment: 0
