"""The primitives for float32 on a CUDA GPU. A test holds each to its torch form."""
