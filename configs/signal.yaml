# The variable-rate codec, fitted to your own signals for smaller files. Add data.train=FILE_OR_FOLDER.
out: runs/signal
seed: 0
device: auto
model:
  type: signal
