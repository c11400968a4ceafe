"""The quantizers, with their search and training."""
