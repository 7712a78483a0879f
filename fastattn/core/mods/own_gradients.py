"""Records a custom autograd Function as ordinary steps: its value and its derivatives."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from fastattn.core.mods.steps import Form, Step

# In these, a gradient is scaled or chosen, and so a backward pass is its slope times its gradient.
_SCALES = ("mul", "rmul", "neg", "clone", "to", "float", "double")
_SCALES_THE_FIRST = ("div", "truediv")


def with_slope(value: Tensor, source: Tensor, slope: Tensor) -> Tensor:
    """`value`, whose gradient also reaches `source`, times `slope`."""
    if has_torch_function((value, source, slope)):
        return handle_torch_function(with_slope, (value, source, slope), value, source, slope)
    return _WithSlope.apply(value, source, slope)


def inlined(recorder: Any, function: Any, arguments: tuple[Any, ...]) -> Tensor | None:
    """Records `function.apply(*arguments)` step by step. None if it must stay one opaque step."""
    counts = len(recorder.steps), len(recorder.values)
    if all(x.dim() == 0 for x in arguments if isinstance(x, Tensor)):
        # A rule for vmap is what torch would run. If that applies the Function again, this is it.
        has_rule = not function.generate_vmap_rule and function not in recorder.mapped
        try:
            result = (_by_vmap_rule if has_rule else _by_slopes)(recorder, function, arguments)
        except (AttributeError, IndexError, RuntimeError, TypeError):
            result = None  # it needs a real context, or real batches
        if recorder.has_value(result) and isinstance(result, Tensor) and result.dim() == 0:
            return result
    del recorder.steps[counts[0] :], recorder.values[counts[1] :]
    return None


def _by_vmap_rule(recorder: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
    axes = tuple(0 if recorder.has_value(x) else None for x in arguments)
    recorder.mapped.append(function)
    try:
        with recorder:
            return function.vmap(
                SimpleNamespace(batch_size=1, randomness="error"), axes, *arguments
            )[0]
    finally:
        recorder.mapped.pop()


def _by_slopes(recorder: Any, function: Any, arguments: tuple[Any, ...]) -> Tensor | None:
    needs = tuple(isinstance(x, Tensor) and x.is_floating_point() for x in arguments)
    context = SimpleNamespace(needs_input_grad=needs)
    context.save_for_backward = lambda *saved: setattr(context, "saved_tensors", saved)
    with recorder:
        result = function.forward(*arguments)
        function.setup_context(context, arguments, result)
        result = result.detach()
        seed = torch.ones_like(result)
        first, seeded = len(recorder.steps), len(recorder.values) - 1
        slopes = function.backward(context, seed)
    slopes = slopes if isinstance(slopes, tuple) else (slopes,)
    scaled = _multiples_of(seeded, recorder.steps[first:])
    for source, slope, is_needed in zip(arguments, slopes, needs, strict=False):
        if is_needed and slope is not None:
            if recorder.form_of(slope) not in scaled:
                return None
            with recorder:
                result = with_slope(result, source, slope)
    return result


def _multiples_of(seed: int, steps: list[Step]) -> set[Form]:
    """The values that are known to be proportional to value `seed`, which `steps` follow."""
    found: set[Form] = {("value", seed)}
    touched, number = set(found), seed + 1
    for step in steps:
        name, own = step.name.strip("_"), [x for x in step.operands() if x in touched]
        values = {("value", number + n) for n in range(len(step.results))}
        number += len(step.results)
        touched |= values if own else set()
        is_first = name in _SCALES_THE_FIRST and own == [step.arguments[0]] and not step.keywords
        if len(own) == 1 and own[0] in found and (name in _SCALES or is_first):
            found |= values
    return found


class _WithSlope(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, source: Tensor, slope: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient * ctx.saved_tensors[0], None
