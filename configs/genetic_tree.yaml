# A genetic tree with Huffman codes, on your own files. Add data.train=FILE_OR_FOLDER.
out: runs/genetic_tree
seed: 0
device: auto
model:
  type: genetic_tree
  max_leaves: 256
