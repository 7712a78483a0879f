"""Times a whole transformers model on `eager`, `sdpa` and fastattn, unpadded and cached too."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import fastattn.hf
from fastattn.bench import measure, timing
from fastattn.bench.contenders import Unable
from fastattn.bench.model_steps import CACHES, DECODED_TOKENS, Subject
from fastattn.bench.results import Cell, Row
from fastattn.dropin import unpad

# Under a name of its own, with the back end fixed, no call is ever left to torch.
_OURS = "fastattn_measured"
_PEERS = ("eager", "sdpa")
_INT8_TOLERANCE = 0.05


class Stopwatch:
    """Adds up the time inside the attention function, forward and backward."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.spans: list[list[Any]] = []
        self.first_call: tuple[Tensor, Tensor, Tensor] | None = None

    def now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self) -> float:
        spans = [(span[0], span[-1]) for span in self.spans if span]
        if self.on_gpu:
            torch.cuda.synchronize()
            return sum(start.elapsed_time(end) for start, end in spans) / 1000
        return sum(end - start for start, end in spans)

    def around(self, attend: Callable[..., Any]) -> Callable[..., Any]:
        def timed(
            module: Any, query: Tensor, key: Tensor, value: Tensor, *more: Any, **kw: Any
        ) -> Any:
            inputs = [t.view_as(t) if t.requires_grad else t for t in (query, key, value)]
            self.first_call = self.first_call or (query.detach(), key.detach(), value.detach())
            start = self.now()
            out, weights = attend(module, *inputs, *more, **kw)
            backward: list[Any] = []  # from the output's gradient to the last of the inputs'
            self.spans += [[start, self.now()], backward]
            for tensor in (out, *inputs):
                if tensor.requires_grad:
                    tensor.register_hook(lambda _: backward.append(self.now()))
            return out, weights

        return timed

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        find = ALL_ATTENTION_FUNCTIONS.get_interface
        vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = lambda *args: self.around(find(*args))
        try:
            yield
        finally:
            del vars(ALL_ATTENTION_FUNCTIONS)["get_interface"]


def measure_step(
    name: str, subject: Subject, step: str, backend: str, effort: timing.Effort
) -> Row:
    """`step` is inference, training or decoding."""
    fastattn.hf.register(_OURS, backend=backend)
    model, cells = subject.model, {contender: Cell() for contender in _contenders(subject, step)}
    device = model.device
    dtype = str(model.dtype).removeprefix("torch.")
    title = f"decoding {DECODED_TOKENS} tokens" if step == "decoding" else step
    row = Row(name, subject.shape, dtype, title, cells)

    # The short run warms up, and checks a training step while its dropout is off.
    model.eval()
    short, judge = subject.shortened(), Judge(model.dtype)
    for contender, cell in cells.items():
        watch = Stopwatch(device)
        with measure.recorded(cell, device), watch.watching():
            _switch(short, step, contender)
            judge.check(contender, short.step(step)())
        if cell.status == "ok" and watch.first_call is None:
            raise ValueError(f"{name} has attention code of its own, which cannot be replaced")
    if cells["eager"].is_fault:
        raise RuntimeError(f"{name} does not run even on eager attention: {cells['eager'].note}")

    if cells["fastattn"].status == "ok":
        _switch(subject, step, "fastattn")  # which fills the default cache sooner than `eager`
    model.train(step == "training")
    judge, estimates = Judge(model.dtype), {}
    for contender in [contender for contender, cell in cells.items() if cell.status == "ok"]:
        cell, watch = cells[contender], Stopwatch(device)
        with measure.recorded(cell, device), watch.watching():
            _switch(subject, step, contender)
            results, cell.memory, seconds = measure.first_calls(
                _afresh(subject, step, watch), device
            )
            if step != "training":
                judge.check(contender, results)
            estimates[contender] = seconds
            row.attention_share[contender] = watch.seconds() / seconds
            if contender == "fastattn" and watch.first_call:
                cell.note = fastattn.explain(*watch.first_call, backend=backend).kernel
    are_long = min(estimates.values(), default=0) > measure.LONG_SECONDS
    earlier = {contender: [seconds] for contender, seconds in estimates.items() if are_long}
    functions = dict.fromkeys(estimates, subject.step(step))
    switch = functools.partial(_switch, subject, step)
    samples = timing.interleave(functions, estimates, device, effort, switch, earlier)
    for contender in samples:
        cells[contender].samples = samples[contender]
    model.eval()
    return row


def _contenders(subject: Subject, step: str) -> list[str]:
    names = [*_PEERS, "fastattn"]
    if step == "decoding":
        return [*names, *CACHES]
    fills_cache = subject.kind == "decoder" and step == "inference"
    return [*names, "unpad"] if subject.reads_text and not fills_cache else names


def _switch(subject: Subject, step: str, contender: str) -> None:
    """All contenders share one model, so that a large one fits in memory."""
    model = subject.model
    if contender == "sdpa" and not model._supports_sdpa:
        raise Unable("transformers does not offer it for this model")
    unpad.restore(model)
    if contender == "unpad":
        try:
            unpad.convert(unpad.plan(model))
        except ValueError:
            raise Unable(f"fastattn cannot unpad {type(model).__name__}") from None
    model.set_attn_implementation(contender if contender in _PEERS else _OURS)
    subject.use_cache(contender if contender in CACHES else "default", step)


def _afresh(subject: Subject, step: str, watch: Stopwatch) -> Callable[[], list[Tensor]]:
    def run() -> list[Tensor]:
        watch.spans.clear()
        return subject.step(step)()

    return run


class Judge:
    """Holds each contender to the first, which is `eager`. Rounding grows through the layers."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.expected: list[Tensor] = []
        self.tolerance = max(4 * measure.rounding_tolerance(dtype), 1e-3)

    def check(self, contender: str, results: list[Tensor]) -> None:
        tolerance = self.tolerance + (_INT8_TOLERANCE if CACHES.get(contender) else 0)
        self.expected = self.expected or results
        for away in map(measure.distance, results, self.expected):
            if not away <= tolerance:
                raise measure.Disagreement(f"its result is {away:.2g} of its norm from eager's")
