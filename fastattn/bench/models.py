"""Times a step of a whole transformers model: stock, patched, and on ONNX Runtime."""

import contextlib
import copy
from dataclasses import replace
from typing import Any

import fastattn.hf
from fastattn.bench import runner, sides, timing
from fastattn.bench.model_steps import Subject
from fastattn.bench.results import Cell, Row
from fastattn.bench.runner import Unable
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
    with contextlib.ExitStack() as stack:
        entrants = _warmed_up(subject, step, backend, cells, stack)
        if cells["eager"].is_fault:
            raise RuntimeError(
                f"{name} does not run even on eager attention: {cells['eager'].note}"
            )
        functions: dict[str, timing.Function] = {}
        for contender, entrant in entrants.items():
            with runner.recorded(cells[contender], device):
                if step == "decoding":  # the stock models share a cache, which `sdpa` fills sooner
                    filler = entrants.get("sdpa", entrant) if contender in _STOCK else entrant
                    entrant.cache = filler.cache = filler.cache or filler.filled_cache()
                entrant.model.train(step == "training")
                functions[contender] = entrant.step(step)
        if with_onnx:
            stack.enter_context(sides.ending_processes())
            with runner.recorded(cells["onnx"], device):
                with runner.optional_imports():
                    from fastattn.bench.peers import onnx_model
                functions["onnx"], from_onnx = onnx_model.prepare(subject, step)
        agree = _agreement(subject)

        def check(contender: str, results: Any) -> None:
            if step != "training":  # dropout is on, so the short run has checked the gradients
                agree(contender, from_onnx(results) if contender == "onnx" else results)

        runner.run(functions, check, cells, device, effort)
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
    entrants, agree = {}, _agreement(subject)
    for contender in [contender for contender in cells if contender != "onnx"]:
        with runner.recorded(cells[contender], subject.model.device):
            entrant = _entrant(subject, contender, backend)
            stack.callback(fastattn.unpatch, entrant.model)
            short = entrant.shortened()
            short.cache = short.filled_cache() if step == "decoding" else None
            with fastattn.report() as report:
                agree(contender, short.step(step)())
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


def _agreement(subject: Subject) -> runner.Agreement:
    """Holds each contender to `eager`, with room for rounding that grows through the layers."""
    tolerance = max(4 * runner.rounding_tolerance(subject.model.dtype), 1e-3)
    return runner.Agreement(tolerance, _ROUNDING)
