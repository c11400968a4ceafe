"""Codebook design for a fixed set of vectors."""
