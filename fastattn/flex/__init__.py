"""FlexAttention's interface: attention under any mask function and score function."""

from fastattn.flex.attention import flex_attention
from fastattn.flex.masks import create_block_mask
from fastattn.flex.pictures import plot_mod

__all__ = ["create_block_mask", "flex_attention", "plot_mod"]
