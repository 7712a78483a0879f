"""AMD's plug-in for torch."""

import math

import torch
import zentorch  # noqa: F401  (importing it registers its operations)
from torch import Tensor

from fastattn.bench.contenders import Attend, dense_bias
from fastattn.bench.inputs import Inputs
from fastattn.bench.runner import Unable


def prepare(x: Inputs) -> Attend:
    w = x.workload
    if x.d_out is not None or w.dropout or not x.q.is_cpu:
        raise Unable("it runs inference on the CPU only")
    if w.value_dim:
        raise Unable("it needs values as wide as the keys")

    def attend() -> Tensor:
        additive = dense_bias(x) if w.bias else None
        if x.mask is not None:
            additive = torch.where(x.mask, x.q.new_zeros(()), -math.inf)
        sdpa = torch.ops.zentorch.zentorch_sdpa
        return sdpa(x.q, x.k, x.v, is_causal=w.causal, attn_mask=additive)[0]

    return attend
