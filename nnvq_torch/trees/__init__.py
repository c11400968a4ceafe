"""Trees of codewords, and their design."""
