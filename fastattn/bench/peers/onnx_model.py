"""A step of a whole model on ONNX Runtime, in a process of its own."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy
import onnx
import onnxruntime
import torch
from torch import Tensor

from fastattn.bench.peers.onnx import open_session
from fastattn.bench.runner import Unable, brief, distance
from fastattn.bench.sides import Remote, remote
from fastattn.bench.timing import Function

if TYPE_CHECKING:  # the other process has no use for transformers
    from fastattn.bench.model_steps import Subject

# The optimiser's names for our kinds of model. "bert" also serves any other encoder.
_MODEL_TYPES = {"decoder": "gpt2", "encoder-decoder": "t5", "vision encoder": "vit"}
_SIZES = ("num_attention_heads", "hidden_size")


def prepare(subject: "Subject", step: str) -> tuple[Remote, Callable[[Tensor], list[Tensor]]]:
    """Gives the step, and a function that brings its result to the form of the model's own."""
    if step == "training":
        raise Unable("it runs inference only")
    if subject.model.dtype != torch.float32 or subject.model.device.type != "cpu":
        raise Unable("it is timed only in fp32 on a CPU")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = str(Path(folder, "model.onnx"))
        try:
            feed = _export(subject, step, path)
        except Exception as error:
            raise Unable(f"torch cannot export it: {brief(error)[:120]}") from error
        tokens = subject.decoded_tokens if step == "decoding" else 0
        sizes = (getattr(subject.model.config, name, 0) for name in _SIZES)
        layout = (_MODEL_TYPES.get(subject.kind, "bert"), *sizes)
        function = remote("onnx", _load, path, layout, feed, tokens)
    return function, lambda x: [x if subject.kind == "decoder" else subject.real_rows(x)]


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


def _load(path: str, layout: tuple[Any, ...], feed: dict[str, Any], tokens: int) -> Function:
    """The step on the optimised graph, if that gives what the exported one does."""
    from onnxruntime.transformers.optimizer import optimize_model

    logging.disable()  # the optimiser tells of each pattern that it does not find
    onnxruntime.set_default_logger_severity(4)
    exported = _step(path, feed, tokens)
    with contextlib.suppress(Exception):
        model = optimize_model(path, *layout).model
        onnx.save(model, f"{path}.optimized", save_as_external_data=True)
        optimized = _step(f"{path}.optimized", feed, tokens)
        if distance(optimized(), exported()) <= 1e-4:
            return optimized
    return exported


def _step(path: str, feed: dict[str, Any], tokens: int) -> Function:
    session = open_session(path)
    feed = {each.name: feed[each.name] for each in session.get_inputs()}

    def decode() -> Tensor:
        given, logits = dict(feed), []
        for _ in range(tokens):
            result, *past = session.run(None, given)
            logits.append(result)
            given |= {f"past_{index}": array for index, array in enumerate(past)}
            mask = given["attention_mask"]
            given["attention_mask"] = numpy.concatenate([mask, mask[:, -1:]], 1)
        return torch.from_numpy(numpy.concatenate(logits, 1))

    return decode if tokens else lambda: torch.from_numpy(session.run(None, feed)[0])
