"""OpenVINO's ScaledDotProductAttention, held to fp32."""

import math
import sys
from typing import Any, cast

import torch
from torch import Tensor

from fastattn.bench.contenders import Attend, dense_bias
from fastattn.bench.inputs import Inputs
from fastattn.bench.runner import Unable

# OpenVINO's model converter reports each import over the network. The runtime does without it.
sys.modules.setdefault("openvino.tools.ovc", cast(Any, None))

import openvino  # noqa: E402
from openvino import opset13 as ops  # noqa: E402


def prepare(x: Inputs) -> Attend:
    w = x.workload
    if w.causal and (w.mask or w.queries != w.keys):
        raise Unable("it takes a causal mask only by itself, on a square")
    q, k, v = x.q, x.k, x.v
    if w.queries == 1 and not (w.mask or w.bias):
        q = q.reshape(w.batch, -1, w.group, w.head_dim)  # a group's heads as queries of one head
    else:
        k, v = k.repeat_interleave(w.group, 1), v.repeat_interleave(w.group, 1)
    fixed = [tensor.contiguous() for tensor in (q, k, v)]

    def feed() -> list[Any]:
        additive = [dense_bias(x)] if w.bias else []
        if x.mask is not None:
            additive = [torch.where(x.mask, 0.0, -math.inf)]
        return [tensor.numpy() for tensor in (*fixed, *additive)]

    inputs = [ops.parameter(list(array.shape), openvino.Type.f32) for array in feed()]
    graph = openvino.Model([ops.scaled_dot_product_attention(*inputs, causal=w.causal)], inputs)
    request = new_request(graph)
    return lambda: infer(request, feed()).reshape(w.batch, w.heads, w.queries, -1)


def new_request(graph: Any, **settings: str) -> Any:
    common = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": str(torch.get_num_threads()),
    }
    return openvino.Core().compile_model(graph, "CPU", common | settings).create_infer_request()


def infer(request: Any, feed: list[Any]) -> Tensor:
    return torch.from_numpy(request.infer(feed, share_inputs=True, share_outputs=True)[0])
