"""Private random generators, so that the library never disturbs the global ones."""

import numpy as np
import torch


def seeded_generator(*keys: int, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator that depends on `keys` alone; nearby keys give unrelated streams."""
    seed = np.random.SeedSequence(keys).generate_state(1, np.uint64)[0]
    return torch.Generator(device).manual_seed(int(seed))
