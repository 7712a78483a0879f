"""OpenVINO decoding from its 8-bit cache, which only a stateful graph reaches."""

import math
from typing import Any

import torch
from torch import Tensor

from fastattn.bench.contenders import Attend
from fastattn.bench.inputs import Inputs
from fastattn.bench.peers.openvino import infer, new_request, openvino, ops
from fastattn.bench.runner import Unable

# Every call appends a key, which a mask then hides. On a long cache that adds little to its time.
_LEAST_KEYS = 4096


def prepare(x: Inputs) -> Attend:
    w = x.workload
    if w.queries > 1 or w.keys < _LEAST_KEYS or w.causal or w.mask or w.bias or w.value_dim:
        raise Unable(f"it is run only on decoding steps over {_LEAST_KEYS} keys or more")
    request = new_request(_graph(w.heads, w.group, w.head_dim), KV_CACHE_PRECISION="u8")
    cached = {"k": x.k, "v": x.v}
    for state in request.query_state():
        state.state = openvino.Tensor(cached[state.name].contiguous().numpy())
    step = [x.q, x.k[:, :, -1:], x.v[:, :, -1:], torch.arange(w.batch, dtype=torch.int32)]
    feed = [tensor.contiguous().numpy() for tensor in step]
    mask = torch.zeros(w.batch, 1, 1, w.keys)

    def attend() -> Tensor:
        nonlocal mask
        mask = torch.nn.functional.pad(mask, (0, 1), value=-math.inf)
        return infer(request, [*feed, mask.numpy()])

    return attend


def _graph(heads: int, group: int, dim: int) -> Any:
    """The pattern that its CPU plug-in fuses: ReadValue, Gather, Concat and Assign."""
    floats, cache_shape = openvino.Type.f32, [-1, heads // group, -1, dim]
    q = ops.parameter([-1, heads, -1, dim], floats)
    new = [ops.parameter(cache_shape, floats) for _ in "kv"]
    beams, mask = ops.parameter([-1], openvino.Type.i32), ops.parameter([-1, 1, -1, -1], floats)
    whole, assignments = [], []
    for name, tokens in zip("kv", new, strict=True):
        info = openvino.op.util.VariableInfo()
        info.data_shape, info.data_type = openvino.PartialShape(cache_shape), floats
        info.variable_id = name
        variable = openvino.op.util.Variable(info)
        rows = ops.concat([ops.gather(ops.read_value(variable), beams, 0), tokens], 2)
        assignments.append(ops.assign(rows, variable))
        if group > 1:
            repeats = ops.constant([1, 1, group, 1, 1], openvino.Type.i32)
            repeated = ops.broadcast(
                ops.unsqueeze(rows, 2), repeats, broadcast_spec="BIDIRECTIONAL"
            )
            rows = ops.reshape(repeated, [0, heads, -1, dim], special_zero=True)
        whole.append(rows)
    out = ops.result(ops.scaled_dot_product_attention(q, *whole, mask))
    return openvino.Model([out], assignments, [q, *new, beams, mask])
