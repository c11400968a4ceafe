"""Finding codes without memory: through residual stages, or down a tree."""
