"""How the models learn: from a data set in `fit`, and from the batches of a host."""
