"""Sources of vector sequences: generators, arrays and files."""
