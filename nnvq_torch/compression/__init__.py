"""From tensors, files and folders to the compressed format, and back."""
