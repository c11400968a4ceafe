# Your own .npy or CSV files, at 8 bits a row. Add data.train=FILE_OR_FOLDER.
out: runs/vectors
seed: 0
device: auto
data:
  group: 1
model:
  type: predictive
