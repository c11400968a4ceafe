"""The design of a tree of codewords."""
