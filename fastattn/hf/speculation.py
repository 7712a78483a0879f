"""Runs the layers of a transformers stack back to back, ahead of the host's loop over them.

On few tokens, the Python between two layers costs half as much as a layer, since the weights flush
it out of the processor's caches. So a layer's call also runs the layers that followed it last time,
on the guess that each will again get the last one's output, and otherwise the same arguments. The
host keeps its loop. A call that is as guessed takes its output, and any other discards the rest.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from operator import is_
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Module, ModuleList

from fastattn import _torch
from fastattn.backends import cpu
from fastattn.hf import layer_calls
from fastattn.hf.describing import Description, Link
from fastattn.hf.layer_calls import Keywords, LayerCall, Planner
from fastattn.host import scope
from fastattn.host.subclasses import original_of
from fastattn.layers import fusing
from fastattn.layers.parts import is_from_a_host

# Of a layer's input. Past this, Python's time no longer counts, and the outputs' memory does.
_MOST_ELEMENTS = 2**16

current: ContextVar["Speculation | None"] = ContextVar("fastattn_speculation", default=None)


def speculating(base: Any) -> dict[str, Any]:
    """The recipe for a module that loops over fused layers. Pickled models refer to it."""
    original: Any = original_of(base)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or is_grad_enabled():
            return base.forward(self, *args, **kwargs)
        # Only the host's own loop is known to change no weight and no cache between two layers.
        # Under torch.compile, even an eager loop may reach a layer's compiled code.
        is_known = is_from_a_host(original.forward) and _torch.compiler_callback() is None
        is_known = is_known and not scope.in_autograd_function()
        speculation = Speculation(self)
        token = current.set(speculation if is_known else None)
        try:
            out = base.forward(self, *args, **kwargs)
            speculation.note_miss()
            return out
        finally:
            current.reset(token)
            speculation.discard()

    return {"forward": forward}


class Speculation:
    """What has been run ahead in one call of a stack."""

    def __init__(self, stack: Module) -> None:
        self._stack = stack
        # The layers that were run ahead, with their descriptions and attention. The next is last.
        self._steps: list[tuple[Module, Description, Any]] = []
        self._outputs: list[Tensor] = []
        # Of the last layer that the host has called: its link, output and arguments.
        self._link: Link | None = None
        self._x: Any = None
        self._signature: tuple[Any, ...] = ()
        self._others: tuple[Any, ...] = ()

    def take(self, layer: Module, args: tuple[Any, ...], kwargs: Keywords) -> Tensor | None:
        """Gives the output of this call if it is the next one that was run ahead, or None."""
        if not self._outputs:
            return None
        is_next = layer is self._steps[-1][0] and self._follows(args, kwargs)
        if is_next and not _torch.tensor_version(self._x):
            self._link, self._x = self._steps.pop()[1].link, self._outputs.pop()
            return self._x
        self.note_miss()
        self.discard()
        return None

    def run(
        self,
        layer: Module,
        found: Description,
        call: LayerCall,
        args: tuple[Any, ...],
        kwargs: Keywords,
    ) -> Tensor:
        """Runs this call, and the layers that are expected to follow it."""
        x, steps, last, link = call.x, self._steps, self._link, found.link
        if link is None or not args or x.numel() > _MOST_ELEMENTS or is_grad_enabled():
            self._link = self._x = None
            return layer_calls.run(found, call)
        if last and not last.has_missed and self._follows(args, kwargs):
            last.successor = link
        self._signature, self._others = (len(args), *kwargs), (*args[1:], *kwargs.values())
        if link.successor:
            self._plan(layer, found, call)
        if steps:
            with torch.inference_mode(False):  # so that the outputs count edits
                outputs = cpu.run_layers(x, [(each.layer, (how,)) for _, each, how in steps[::-1]])
            steps.pop()
            self._x, self._outputs = outputs[0], outputs[:0:-1]
        else:
            self._x = layer_calls.run(found, call)
        self._link = link
        return self._x

    def note_miss(self) -> None:
        """Makes later calls stop before the first layer that was run ahead in vain, if any."""
        if self._steps and self._link:
            self._link.successor, self._link.has_missed = None, True

    def discard(self) -> None:
        for _, found, attention in self._steps:
            self._planner.give_back(found, attention)
        self._steps.clear()
        self._outputs.clear()

    def _follows(self, args: tuple[Any, ...], kwargs: Keywords) -> bool:
        """Whether a call gets the last one's output, and otherwise the very same arguments."""
        return (
            (len(args), *kwargs) == self._signature
            and args[0] is self._x
            and all(map(is_, (*args[1:], *kwargs.values()), self._others))
        )

    def _plan(self, layer: Any, found: Any, call: LayerCall) -> None:
        """Fills `_steps` with this layer and its successors, as far as they are unchanged."""
        planner = self._planner = Planner(call)
        later, rotations, indices = self._layers_after(layer), (None, found.rotation), set()
        while attention := planner.self_attention(found):
            self._steps.insert(0, (layer, found, attention))
            indices.add(found.own.layer_index)
            if (link := found.link.successor) is None or (layer := next(later, None)) is None:
                return
            found = fusing.known_description(layer, call.x.dtype)
            if not (found and found.link is link and found.rotation in rotations):
                return
            # A second claim on one layer of the cache could move rows that are not yet written.
            if call.cache is not None and found.own.layer_index in indices:
                return

    def _layers_after(self, layer: Module) -> Iterator[Module]:
        """Gives the later layers as the stack holds them now, when one may have a wrapper."""
        for child in _torch.children_of(self._stack).values():
            if type(child) is ModuleList and layer in (layers := iter(child)):
                return layers
        return iter(())
