"""fastattn as an attention implementation of Hugging Face transformers."""

from fastattn.hf.registration import NAME, register

__all__ = ["NAME", "register"]
