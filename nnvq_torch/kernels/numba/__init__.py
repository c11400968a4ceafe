"""The primitives for float32 on a CPU. A test holds each to its torch form."""
