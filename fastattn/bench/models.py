"""Times a step of a whole transformers model: stock, patched, and on ONNX Runtime."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import fastattn.hf
from fastattn.bench import measure, timing
from fastattn.bench.contenders import Absent, Unable
from fastattn.bench.model_steps import Subject
from fastattn.bench.results import Cell, Row
from fastattn.dropin.reporting import Report
from fastattn.hf import switching

_STOCK = ("eager", "sdpa")
_PATCH_OPTIONS: dict[str, dict[str, Any]] = {
    "unpad": {"unpad": True},
    "int8 weights": {"weights": "int8"},
}
_ROUNDING = {"int8 weights": 0.1, "int8 cache": 0.05}  # by relative norm
# Under a name of its own, with the back end fixed, no call is ever left to torch.
_FIXED_BACKEND = "fastattn_measured"


def measure_step(
    name: str,
    subject: Subject,
    step: str,
    backend: str | None,
    effort: timing.Effort,
    with_onnx: bool,
) -> Row:
    """`step` is query, inference, decoding or training."""
    titles = {"query": "one query", "decoding": f"decoding {subject.decoded_tokens} tokens"}
    cells = {contender: Cell() for contender in _contenders(subject, step, with_onnx)}
    title, device = titles.get(step, step), subject.model.device
    if step == "query":
        subject, step = subject.query(), "inference"
    functions, timers, estimates = {}, {}, {}
    with contextlib.ExitStack() as stack:
        entrants = _warmed_up(subject, step, backend, cells, stack)
        if cells["eager"].is_fault:
            raise RuntimeError(
                f"{name} does not run even on eager attention: {cells['eager'].note}"
            )
        judge = Judge(subject.model.dtype)
        for contender, entrant in entrants.items():
            with measure.recorded(cell := cells[contender], device):
                if step == "decoding":  # the stock models share a cache, which `sdpa` fills sooner
                    filler = entrants.get("sdpa", entrant) if contender in _STOCK else entrant
                    entrant.cache = filler.cache = filler.cache or filler.filled_cache()
                entrant.model.train(step == "training")
                results, cell.memory, seconds = measure.first_calls(entrant.step(step), device)
                if step != "training":
                    judge.check(contender, results)
                functions[contender], estimates[contender] = entrant.step(step), seconds
        are_long = min(estimates.values(), default=0) > measure.LONG_SECONDS
        earlier = {contender: [seconds] for contender, seconds in estimates.items() if are_long}
        if with_onnx:
            with measure.recorded(cells["onnx"], device):
                results, timer = _on_onnx(subject, step, stack)
                judge.check("onnx", results)
                estimates["onnx"], timers["onnx"] = timer(1), timer
        samples = timing.interleave(
            functions, estimates, device, effort, earlier=earlier, timers=timers
        )
    for contender in samples:
        cells[contender].samples = samples[contender]
    return Row(name, subject.shape, str(subject.model.dtype).removeprefix("torch."), title, cells)


def _contenders(subject: Subject, step: str, with_onnx: bool) -> list[str]:
    applies = {
        "onnx": with_onnx,
        "fastattn": True,
        "unpad": subject.reads_text and step in ("inference", "training"),
        "int8 weights": subject.model.device.type == "cpu" and step != "training",
        "int8 cache": step == "decoding",
    }
    return [*_STOCK, *(name for name in applies if applies[name])]


def _warmed_up(
    subject: Subject,
    step: str,
    backend: str | None,
    cells: dict[str, Cell],
    stack: contextlib.ExitStack,
) -> dict[str, Subject]:
    """The contenders in this process that pass a short run, in which dropout is off."""
    entrants, judge = {}, Judge(subject.model.dtype)
    for contender in [contender for contender in cells if contender != "onnx"]:
        with measure.recorded(cells[contender], subject.model.device):
            entrant = _entrant(subject, contender, backend)
            stack.callback(fastattn.unpatch, entrant.model)
            short = entrant.shortened()
            short.cache = short.filled_cache() if step == "decoding" else None
            with fastattn.report() as report:
                judge.check(contender, short.step(step)())
            if contender not in _STOCK:
                cells[contender].note = _what_ran(report)
            entrants[contender] = entrant
    return entrants


def _entrant(subject: Subject, contender: str, backend: str | None) -> Subject:
    """Each contender has modules of its own. They share the weights, so that a large model fits."""
    shared = {id(x): x for x in (*subject.model.parameters(), *subject.model.buffers())}
    model = copy.deepcopy(subject.model, shared)
    if contender in _STOCK:
        if contender == "sdpa" and not model._supports_sdpa:
            raise Unable("transformers does not offer it for this model")
        model.set_attn_implementation(contender)
        return replace(subject, model=model)
    try:
        fastattn.patch(model, **_PATCH_OPTIONS.get(contender, {}))
    except ValueError:
        if contender != "unpad":
            raise
        raise Unable(f"fastattn cannot unpad {type(model).__name__}") from None
    if backend:
        fastattn.hf.register(_FIXED_BACKEND, backend=backend)
        switching.switch(model, _FIXED_BACKEND)
    # `generate` gives a patched model our cache too.
    quantize = "int8" if contender == "int8 cache" else None
    return replace(
        subject, model=model, new_cache=lambda: fastattn.hf.Cache(model.config, quantize)
    )


def _what_ran(report: Report) -> str:
    kernels = ["torch" if call.backend == "torch" else call.kernel for call in report.calls]
    features = [layer.feature for layer in report.layers if layer.why_not is None]
    return ", ".join(dict.fromkeys([*(kernels or ["the model's own attention"]), *features]))


def _on_onnx(
    subject: Subject, step: str, stack: contextlib.ExitStack
) -> tuple[list[Tensor], Callable[[int], float]]:
    try:
        from fastattn.bench.peers import onnx_model
    except ModuleNotFoundError as error:
        raise Absent(f"{error.name} is not installed") from error
    return stack.enter_context(onnx_model.running(subject, step))


class Judge:
    """Holds each contender to the first, which is `eager`. Rounding grows through the layers."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.expected: list[Tensor] = []
        self.tolerance = max(4 * measure.rounding_tolerance(dtype), 1e-3)

    def check(self, contender: str, results: list[Tensor]) -> None:
        tolerance = self.tolerance + _ROUNDING.get(contender, 0)
        self.expected = self.expected or results
        for away in map(measure.distance, results, self.expected):
            if not away <= tolerance:
                raise measure.Disagreement(f"its result is {away:.2g} of its norm from eager's")
