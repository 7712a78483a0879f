"""Sinusoidal positions, and T5's buckets of relative positions."""

import math

import torch
from torch import Tensor


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """A row for each position, with sines in the even columns and cosines in the odd."""
    exponents = torch.arange(0, width, 2, dtype=torch.float32, device=positions.device) / width
    angles = positions[:, None] * 10000.0**-exponents
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]


def relative_buckets(buckets: int, max_distance: int, causal: bool, longest: int) -> Tensor:
    """The bucket of each key position minus query position, out to max_distance either way.

    Near distances have a bucket each, and far ones share buckets that widen geometrically.
    A causal stack spends all its buckets on the past. Distances over `longest` are left out.
    """
    radius = min(max_distance, longest)
    offsets = torch.arange(-radius, radius + 1, device="cpu")
    a_side = buckets if causal else buckets // 2
    distances = (-offsets).clamp(min=0) if causal else offsets.abs()
    exact = a_side // 2
    # In fp32, as the published models were trained: some distances lie right on a boundary.
    share = (distances.clamp(min=exact).float() / exact).log() / math.log(max_distance / exact)
    far = (exact + (share * (a_side - exact)).long()).clamp(max=a_side - 1)
    found = torch.where(distances < exact, distances, far)
    return found if causal else found + a_side * (offsets > 0)
