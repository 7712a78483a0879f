"""ONNX Runtime's GroupQueryAttention, on a cache that it updates in place."""

import onnxruntime
import torch
from torch import Tensor

from fastattn.bench.contenders import Attend
from fastattn.bench.inputs import Inputs
from fastattn.bench.peers.onnx import new_session
from fastattn.bench.runner import Unable


def prepare(x: Inputs) -> Attend:
    w = x.workload
    is_causal = w.queries == w.keys if w.causal else w.queries == 1
    if not is_causal or w.mask or w.bias or w.value_dim or w.head_dim % 8:
        raise Unable("it takes only causal calls and decoding steps, with no other option")
    # The newest tokens are written over their own places in the cache at every call.
    new = [t[:, :, -w.queries :].transpose(1, 2).flatten(2).contiguous() for t in (x.q, x.k, x.v)]
    tensors = dict(zip(("query", "key", "value"), new, strict=True))
    tensors |= {"past_key": x.k.contiguous().clone(), "past_value": x.v.contiguous().clone()}
    tensors["seqlens_k"] = torch.full((w.batch,), w.keys - 1, dtype=torch.int32)
    tensors["total_sequence_length"] = torch.tensor([w.keys], dtype=torch.int32)
    feed = {name: tensor.numpy() for name, tensor in tensors.items()}
    outputs = ["output", "present_key", "present_value"]
    attributes = {"num_heads": w.heads, "kv_num_heads": w.heads // w.group}
    session = new_session("GroupQueryAttention", feed, list(feed), outputs, attributes)

    out = torch.empty_like(new[0])
    arrays = feed | {"output": out.numpy()}
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a) for name, a in arrays.items()}
    binding = session.io_binding()
    for name in feed:
        binding.bind_ortvalue_input(name, values[name])
    for name in outputs:
        binding.bind_ortvalue_output(name, values[name.replace("present", "past")])

    def attend(_bound_memory: object = (arrays, values)) -> Tensor:
        session.run_with_iobinding(binding)
        return out.view(w.batch, w.queries, w.heads, -1).transpose(1, 2)

    return attend
