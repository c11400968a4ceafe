# The first paper's baseline: a memoryless codebook from annealed LBG.
out: runs/paper_lbg
seed: 0
device: auto
data:
  gauss_markov: {a: 0.9, dim: 4}
model:
  type: codebook
  codebook_size: 16
train:
  temperature: 1.0
