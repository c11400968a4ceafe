# The first paper's CELP coder with NNVQ excitation, at 6 bits a vector. Add data.train=FOLDER.
out: runs/paper_celp
seed: 0
device: auto
model:
  type: celp
  codebook_size: 64
  excitation: nnvq
