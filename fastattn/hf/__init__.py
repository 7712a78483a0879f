"""fastattn as an attention implementation of Hugging Face transformers."""

from typing import TYPE_CHECKING, Any

from fastattn.hf.names import NAME
from fastattn.hf.registration import register

if TYPE_CHECKING:
    from fastattn.hf.cache import Cache

__all__ = ["NAME", "Cache", "register"]


def __getattr__(name: str) -> Any:
    if name == "Cache":  # `import fastattn` must not import transformers
        from fastattn.hf.cache import Cache

        return Cache
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
