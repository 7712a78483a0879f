import math
import re

import pytest
import torch

import fastattn
from fastattn.backends import cpu


def ones(*shape, **settings):
    return torch.ones(shape, **settings)


GOOD = {"q": ones(2, 4, 3, 8), "k": ones(2, 2, 5, 8), "v": ones(2, 2, 5, 8)}
BAD = [
    ({"q": [1.0]}, "q must be a tensor"),
    ({"k": ones(2, 5, 8)}, "k must be (batch, heads, length, head dim)"),
    ({"v": ones(2, 2, 6, 8)}, "k (2, 2, 5, 8) and v (2, 2, 6, 8)"),
    ({"q": ones(2, 9, 3, 8)}, "q (2, 9, 3, 8) and k (2, 2, 5, 8)"),
    ({"q": ones(1, 4, 3, 8)}, "batch and head dim"),
    ({"v": ones(2, 2, 5, 1025)}, "from 1 to 1024"),
    ({"q": ones(1).expand(2, 4, 2**28 + 1, 8)}, "at most 268435456"),
    ({"k": GOOD["k"].half()}, "q, k and v must share one dtype"),
    ({name: t.long() for name, t in GOOD.items()}, "not torch.int64"),
    ({"v": GOOD["v"].to("meta")}, "v is on meta"),
    ({"k": GOOD["k"].to_sparse()}, "k must be a dense tensor"),
    ({"mask": ones(2, 1, 1, 5)}, "as bias"),
    ({"mask": ones(2, 5, dtype=torch.bool)}, "mask[:, None, None, :]"),
    ({"mask": ones(2, 2, 3, 5, dtype=torch.bool)}, "mask (2, 2, 3, 5) does not broadcast"),
    ({"bias": ones(1, 1, 3, 5, dtype=torch.bool)}, "bias must have a float dtype"),
    ({"bias": ones(1, 1, 3, 5, device="meta")}, "bias is on meta"),
    ({"causal": "no"}, "causal must be True or False"),
    ({"window": 4}, "window must be a pair"),
    ({"window": (-1, 0)}, "window (None is unbounded)"),
    ({"q_offset": 1.5}, "q_offset must be an integer"),
    ({"q_offset": 2**40}, "q_offset must be from"),
    ({"q_offset": [0, 2**40]}, "q_offset[1] is"),
    ({"q_lengths": [3, 4]}, "q_lengths[1] is 4, outside 0 to 3"),
    ({"kv_lengths": torch.tensor([-1, 5])}, "kv_lengths[0] is -1"),
    ({"kv_lengths": [5]}, "kv_lengths must have shape (2,)"),
    ({"kv_lengths": ones(2)}, "kv_lengths must have an integer dtype"),
    ({"scale": math.nan}, "scale must be from"),
    ({"scale": ones(1)}, "scale must be a number"),
    ({"softcap": 0}, "softcap must be from"),
    ({"alibi_slopes": ones(2)}, "alibi_slopes must have shape (4,) or (2, 4)"),
    ({"alibi_slopes": ones(4, requires_grad=True)}, "alibi_slopes has no gradient"),
    ({"relative_bias": ones(4, 4)}, "relative_bias must have 2R+1 columns"),
    ({"sinks": ones(1, 4)}, "sinks must have shape (4,)"),
    ({"dropout_p": 1.1}, "dropout_p must be from 0 to 1"),
    ({"backend": "flash"}, "backend must be None or one of"),
]


@pytest.fixture(autouse=True)
def _no_kernel_may_run(monkeypatch):
    monkeypatch.setattr(cpu, "forward", lambda *_: pytest.fail("a kernel ran"))


@pytest.mark.parametrize(("change", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_argument_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        fastattn.attention(**GOOD | change)


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        ([], {}, "cu_seqlens_q must start with 0"),
        ([1, 4, 6], {}, "cu_seqlens_q must run from 0 to the 6 tokens"),
        ([0, 7, 6], {}, "cu_seqlens_q falls after entry 1"),
        ([0, 6], {}, "cu_seqlens_k must have shape (2,)"),
        ([0, 2, 6], {"max_seqlen_q": 3}, "max_seqlen_q is 3, but a sequence has 4"),
        ([0, 2, 6], {"q_lengths": [3, 3]}, "q_lengths[0] is 3, outside 0 to 2"),
    ],
)
def test_bad_packing_is_named(edges, options, message):
    x = ones(6, 2, 8)
    with pytest.raises(ValueError, match=re.escape(message)):
        fastattn.varlen_attention(x, x, x, edges, [0, 3, 6], **options)


def test_bad_pages_are_named():
    q, pool, table = ones(1, 2, 1, 8), ones(3, 2, 16, 8), torch.tensor([[0, 3]])
    with pytest.raises(ValueError, match=re.escape("page_table[0, 1] is 3, outside 0 to 2")):
        fastattn.paged_attention(q, pool, pool, table, kv_lengths=[17])
    with pytest.raises(ValueError, match="a power of two from 16, not 12"):
        fastattn.paged_attention(q, pool[:, :, :12], pool[:, :, :12], table)
    with pytest.raises(ValueError, match="q requires a gradient"):
        fastattn.paged_attention(q.requires_grad_(), pool, pool, table)


def test_a_named_back_end_says_why_it_cannot_run():
    with pytest.raises(RuntimeError, match=r"the cuda back end cannot run this call: \w"):
        fastattn.attention(**GOOD, backend="cuda")
