"""Makes fastattn known to transformers."""

import functools

from fastattn.core import checks
from fastattn.core.problem import BACKENDS

NAME = "fastattn"


def register(name: str = NAME, *, backend: str | None = None) -> None:
    """Make `attn_implementation=name` available. Calling it again is harmless.

    With a `backend`, every call runs on it. Without one, calls that torch runs faster go to torch.
    """
    checks.choice("backend", backend, BACKENDS)
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ModuleNotFoundError as error:
        raise ImportError("fastattn.hf needs transformers: pip install transformers") from error
    from fastattn.hf.attention import attention_forward
    from fastattn.hf.masks import build_mask

    AttentionInterface.register(name, functools.partial(attention_forward, backend=backend))
    # Without a mask function of the same name, transformers would pass no padding at all.
    AttentionMaskInterface.register(name, build_mask)
