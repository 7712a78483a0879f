"""ONNX Runtime's MultiHeadAttention. Its inputs are laid out for it before the timing starts."""

from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor

from fastattn.bench.contenders import Attend, dense_bias
from fastattn.bench.inputs import Inputs
from fastattn.bench.runner import Unable

_SLOTS = ("query", "key", "value", "bias", "key_padding_mask", "attention_bias")


def prepare(x: Inputs) -> Attend:
    w = x.workload
    if w.causal and w.queries != w.keys:
        raise Unable("its causal mask aligns the last query with the last key")
    q, k, v = x.q, x.k, x.v
    if w.queries == 1 and not (w.mask or w.bias):
        q = q.reshape(w.batch, -1, w.group, w.head_dim)  # a group's heads as queries of one head
    else:
        k, v = k.repeat_interleave(w.group, 1), v.repeat_interleave(w.group, 1)
    heads, queries = q.shape[1:3]
    if w.value_dim:  # it takes heads-first keys and values only at one width
        k, v = k.transpose(1, 2).flatten(2), v.transpose(1, 2).flatten(2)
    fixed = {"query": q.transpose(1, 2).flatten(2), "key": k, "value": v}
    fixed = {name: tensor.contiguous() for name, tensor in fixed.items()}

    def feed() -> dict[str, Any]:
        tensors = dict(fixed)
        if x.mask is not None:
            mask = x.mask[:, 0, 0] if x.mask.shape[2] == 1 else x.mask[:, 0]
            tensors["key_padding_mask"] = mask.expand(w.batch, *mask.shape[1:]).int().contiguous()
        if w.bias:
            tensors["attention_bias"] = dense_bias(x)
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    slots = [name if name in feed() else "" for name in _SLOTS]
    attributes = {"num_heads": heads, "unidirectional": int(w.causal)}
    session = new_session("MultiHeadAttention", feed(), slots, ["output"], attributes)

    def attend() -> Tensor:
        out = torch.from_numpy(session.run(None, feed())[0])
        out = out.view(w.batch, queries, heads, -1).transpose(1, 2)
        return out.reshape(w.batch, w.heads, w.queries, -1)

    return attend


def new_session(
    operator: str,
    feed: dict[str, Any],
    slots: list[str],
    outputs: list[str],
    attributes: dict[str, Any],
) -> Any:
    """A graph of one operator, whose inputs are `slots`."""
    make = onnx.helper
    node = make.make_node(operator, slots, outputs, domain="com.microsoft", **attributes)
    inputs = [
        make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    results = [make.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in outputs]
    model = make.make_model(
        make.make_graph([node], "attention", inputs, results),
        opset_imports=[make.make_opsetid("", 17), make.make_opsetid("com.microsoft", 1)],
        ir_version=8,
    )
    return open_session(model.SerializeToString())


def open_session(model: str | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
