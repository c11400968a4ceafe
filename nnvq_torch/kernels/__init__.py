"""Stateless search primitives: a torch form for any device, and a fused form for the CPU."""
