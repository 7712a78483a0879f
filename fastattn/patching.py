"""The name under which release 0.1.0 pickled a patched subclass of `nn.MultiheadAttention`."""

from typing import Any

from fastattn.dropin.classes import new_converted


def _new_converted(original: type) -> Any:
    return new_converted(object.__new__, [original], calls_sdpa=False)
