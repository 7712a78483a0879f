"""The seed and the constants of counter-based dropout."""

import torch
from torch import Tensor


def draw_seed(device: torch.device) -> Tensor:
    """Draws a seed from torch's generator, so that its seeding and replays apply."""
    return torch.randint(2**62, (1,), dtype=torch.int64, device=device)


def threshold(p: float) -> int:
    """The dropout threshold: a score is kept when the top 31 bits of its hash reach it."""
    return min(round(p * 2**31), 2**31 - 1)


def keep_scale(p: float) -> float:
    """The factor on kept probabilities."""
    return 1 / (1 - p) if p < 1 else 0.0
