"""A step of a whole model on ONNX Runtime, in a process of its own."""

import contextlib
import logging
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy
import onnx
import onnxruntime
import torch
from torch import Tensor

from fastattn.bench import measure, timing
from fastattn.bench.contenders import Unable
from fastattn.bench.peers.onnx import open_session

if TYPE_CHECKING:  # the other process has no use for transformers
    from fastattn.bench.model_steps import Subject

# The optimiser's names for our kinds of model. "bert" also serves any other encoder.
_MODEL_TYPES = {"decoder": "gpt2", "encoder-decoder": "t5", "vision encoder": "vit"}
_SIZES = ("num_attention_heads", "hidden_size")
_SPIN_SECONDS = 0.05  # torch's idle threads spin for a while before they sleep
_steps: list[Callable[[], Any]] = []  # in the other process, the one that it has loaded


@contextlib.contextmanager
def running(subject: "Subject", step: str) -> Iterator[tuple[list[Tensor], Callable[[int], float]]]:
    """Gives the step's results, and a function that takes the mean time of so many calls."""
    if step == "training":
        raise Unable("it runs inference only")
    if subject.model.dtype != torch.float32 or subject.model.device.type != "cpu":
        raise Unable("it is timed only in fp32 on a CPU")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as process:
        path = str(Path(folder, "model.onnx"))
        try:
            feed = _export(subject, step, path)
        except Exception as error:
            raise Unable(f"torch cannot export it: {measure.brief(error)[:120]}") from error
        tokens = subject.decoded_tokens if step == "decoding" else 0
        sizes = (getattr(subject.model.config, name, 0) for name in _SIZES)
        layout = (_MODEL_TYPES.get(subject.kind, "bert"), *sizes)
        loading = process.submit(_load, path, layout, torch.get_num_threads(), feed, tokens)
        result = torch.from_numpy(loading.result())
        result = result if subject.kind == "decoder" else subject.real_rows(result)
        yield [result], lambda calls: process.submit(_time, calls).result()


class _Step(torch.nn.Module):
    def __init__(self, subject: "Subject") -> None:
        super().__init__()
        self.subject, self.model = subject, subject.model

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Takes the batch, and for a token of decoding the keys and values of each layer."""
        batch = dict(zip(self.subject.batch, tensors, strict=False))
        subject, past = replace(self.subject, batch=batch), tensors[len(batch) :]
        if subject.kind != "decoder":
            return (subject.outputs(),)
        return subject.next_token(past) if past else tuple(subject.inference())


def _export(subject: "Subject", step: str, path: str) -> dict[str, Any]:
    """Gives the graph's inputs."""
    inputs, outputs = dict(subject.batch), ["result"]
    # With fixed sizes, the optimiser would not recognise attention.
    axes = {
        name: {0: "batch", 1: "length"} if subject.reads_text else {0: "batch"} for name in inputs
    }
    if step == "decoding":
        past = {f"past_{index}": tensor for index, tensor in enumerate(subject.past())}
        inputs["input_ids"] = inputs["input_ids"][:, -1:]
        inputs["attention_mask"] = torch.nn.functional.pad(
            inputs["attention_mask"], (0, 1), value=1
        )
        inputs |= past
        axes["attention_mask"][1] = "seen"
        axes |= {name: {0: "batch", 2: "past"} for name in past}
        outputs += [f"next_{name}" for name in past]
    # The optimiser's patterns are those of the tracing exporter, which is also much the quicker.
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Step(subject).eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            dynamo=False,
        )
    return {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}


def _load(
    path: str, layout: tuple[Any, ...], threads: int, feed: dict[str, Any], tokens: int
) -> Any:
    """Keeps the optimised graph if it gives what the exported one does. Gives its result."""
    from onnxruntime.transformers.optimizer import optimize_model

    logging.disable()  # the optimiser tells of each pattern that it does not find
    onnxruntime.set_default_logger_severity(4)
    _steps[:] = [_step(path, threads, feed, tokens)]
    result, optimized = _steps[0](), f"{path}.optimized"
    with contextlib.suppress(Exception):
        onnx.save(optimize_model(path, *layout).model, optimized, save_as_external_data=True)
        step = _step(optimized, threads, feed, tokens)
        if measure.distance(torch.from_numpy(found := step()), torch.from_numpy(result)) <= 1e-4:
            _steps[0], result = step, found
    return result


def _step(path: str, threads: int, feed: dict[str, Any], tokens: int) -> Callable[[], Any]:
    session = open_session(path, threads)
    feed = {each.name: feed[each.name] for each in session.get_inputs()}

    def decode() -> Any:
        given, logits = dict(feed), []
        for _ in range(tokens):
            result, *past = session.run(None, given)
            logits.append(result)
            given |= {f"past_{index}": array for index, array in enumerate(past)}
            mask = given["attention_mask"]
            given["attention_mask"] = numpy.concatenate([mask, mask[:, -1:]], 1)
        return numpy.concatenate(logits, 1)

    return decode if tokens else lambda: session.run(None, feed)[0]


def _time(calls: int) -> float:
    time.sleep(_SPIN_SECONDS)
    if calls > 1:
        _steps[0]()  # wakes its threads
    return timing.seconds_a_call(_steps[0], torch.device("cpu"), calls)
