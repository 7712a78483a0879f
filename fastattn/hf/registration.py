"""Makes fastattn known to transformers, for as long as a model, a config or the user needs that."""

import contextlib
import functools
import importlib
import weakref
from typing import Any

from fastattn.core import checks
from fastattn.core.problem import BACKENDS
from fastattn.hf.names import NAME, backend_of
from fastattn.host import changes

# The configs that have been given one of our names, by their ids.
_configs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register(name: str = NAME, *, backend: str | None = None) -> None:
    """Make `attn_implementation=name` available for good. Calling it again is harmless.

    With a `backend`, every call runs on it. Without one, calls that torch runs faster go to torch.
    """
    checks.choice("backend", backend, BACKENDS)
    # transformers recognises its own implementations by these words, and would pass us no masks.
    if name == "eager" or any(word in name for word in ("flash", "sdpa", "flex_attention")):
        raise ValueError(f"transformers would take the name {name!r} for one of its own")
    with changes.lock:
        CHANGE.hold(register)
        _add_name(name, backend)


def watch(config: Any) -> None:
    """Keeps fastattn registered for as long as this config names it."""
    _configs[id(config)] = config


def _is_in_use() -> bool:
    from fastattn.hf._transformers import implementation

    # A config that is still being unpickled has no state yet.
    configs = list(_configs.values())
    return any(not vars(config) or implementation(config) in backend_of for config in configs)


def _install(change: changes.Change) -> None:
    try:
        from transformers import PreTrainedConfig
    except ModuleNotFoundError as error:
        raise ImportError("fastattn.hf needs transformers: pip install transformers") from error
    from fastattn.hf import hooks

    hooks.install(change, watch)
    change.set_attribute(PreTrainedConfig, "__reduce_ex__", _reduce_config)
    _add_name(NAME, None)


def _add_name(name: str, backend: str | None) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    from fastattn.hf._transformers import unregister
    from fastattn.hf.attention import attention_forward
    from fastattn.hf.masks import build_mask

    AttentionInterface.register(name, functools.partial(attention_forward, backend=backend))
    # Without a mask function of the same name, transformers would pass no padding at all.
    AttentionMaskInterface.register(name, build_mask)
    if name not in backend_of:
        CHANGE.on_undo(unregister, name)
        CHANGE.on_undo(backend_of.pop, name)
    backend_of[name] = backend


def _reduce_config(config: Any, protocol: int) -> Any:
    """Pickles a config so that unpickling registers our implementation, if it names one."""
    from fastattn.hf._transformers import implementation

    reduced = object.__reduce_ex__(config, protocol)
    name = implementation(config)
    if name not in backend_of:
        return reduced
    return new_config, (type(config), name, backend_of[name]), *reduced[2:]


def new_config(cls: type, name: str, backend: str | None) -> Any:
    """Unpickles a config and registers its implementation. Pickles name this function."""
    config: Any = object.__new__(cls)
    layers = cls.__module__.replace(".configuration_", ".modeling_")
    with contextlib.suppress(ImportError):  # the config of a model that is defined elsewhere
        importlib.import_module(layers)
    with changes.lock:
        is_new = name not in backend_of
        CHANGE.hold(config)
        watch(config)
        changes.release(config)
        if is_new:
            _add_name(name, backend)
        from fastattn.hf import model_classes

        model_classes.wrap_classes_of(layers, CHANGE)
    return config


CHANGE = changes.Change("transformers", _install, _is_in_use)
