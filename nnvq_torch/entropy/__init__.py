"""Lossless codes for the indices."""
