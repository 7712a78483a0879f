"""Makes fastattn known to transformers."""

import contextlib
import functools
import importlib
from typing import Any

from fastattn.core import checks
from fastattn.core.problem import BACKENDS
from fastattn.hf.names import NAME, backend_of


def register(name: str = NAME, *, backend: str | None = None) -> None:
    """Make `attn_implementation=name` available. Calling it again is harmless.

    With a `backend`, every call runs on it. Without one, calls that torch runs faster go to torch.
    """
    checks.choice("backend", backend, BACKENDS)
    # transformers recognises its own implementations by these words, and would pass us no masks.
    if name == "eager" or any(word in name for word in ("flash", "sdpa", "flex_attention")):
        raise ValueError(f"transformers would take the name {name!r} for one of its own")
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
    except ModuleNotFoundError as error:
        raise ImportError("fastattn.hf needs transformers: pip install transformers") from error
    from fastattn.hf import hooks
    from fastattn.hf.attention import attention_forward
    from fastattn.hf.masks import build_mask

    AttentionInterface.register(name, functools.partial(attention_forward, backend=backend))
    # Without a mask function of the same name, transformers would pass no padding at all.
    AttentionMaskInterface.register(name, build_mask)
    if not backend_of:
        hooks.install()
        PreTrainedConfig.__reduce_ex__ = _reduce_config  # type: ignore[method-assign, assignment]
    backend_of[name] = backend


def _reduce_config(config: Any, protocol: int) -> Any:
    """A config that names one of our implementations registers it where it is unpickled."""
    from fastattn.hf._transformers import implementation

    reduced = object.__reduce_ex__(config, protocol)
    name = implementation(config)
    if name not in backend_of:
        return reduced
    return new_config, (type(config), name, backend_of[name]), *reduced[2:]


def new_config(cls: type, name: str, backend: str | None) -> Any:
    """Pickled models refer to this function, so it must keep its name and place."""
    if name not in backend_of:
        register(name, backend=backend)
    from fastattn.hf.layer_arguments import wrap_layers_of

    with contextlib.suppress(ImportError):  # the config of a model that is defined elsewhere
        layers = importlib.import_module(cls.__module__.replace(".configuration_", ".modeling_"))
        wrap_layers_of(layers.__name__)
    return object.__new__(cls)
