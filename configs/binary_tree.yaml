# A binary tree with Huffman codes, on your own files. Add data.train=FILE_OR_FOLDER.
out: runs/binary_tree
seed: 0
device: auto
model:
  type: binary_tree
  max_leaves: 256
  prune: true
