"""Other libraries' interfaces, on our kernels."""

from fastattn.compat import flash_attn

__all__ = ["flash_attn"]
