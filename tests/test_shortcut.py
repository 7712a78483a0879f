from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn import functional, sdpa, shortcut
from fastattn.backends import cpu
from fastattn.core.arguments import build_problem

Q, K = torch.randn(1, 4, 2, 8), torch.randn(1, 2, 5, 8)
PLAIN = {"q": Q, "k": K, "v": K, "causal": False, "q_offset": None, "scale": None}
PLAIN |= {"window": None, "dropout_p": 0.0, "backend": None, "grouped": True}


@given(
    sizes=st.tuples(*[st.integers(1, n) for n in (3, 3, 2, 9, 9, 20, 20)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    causal=st.booleans(),
    window=st.none() | st.tuples(*[st.none() | st.integers(0, 5)] * 2),
    q_offset=st.none() | st.integers(-9, 9),
    scale=st.none() | st.floats(-2, 2),
    trained=st.sets(st.integers(0, 2)),
)
def test_it_gives_the_general_way_s_result(sizes, dtype, causal, window, q_offset, scale, trained):
    batch, kv_heads, group, queries, keys, dim, value_dim = sizes
    q = torch.randn(batch, queries, kv_heads * group, dim, dtype=dtype).transpose(1, 2)
    k, v = (torch.randn(batch, kv_heads, keys, width, dtype=dtype) for width in (dim, value_dim))
    leaves = [(q, k, v)[index].requires_grad_() for index in trained]
    options = {"causal": causal, "window": window, "q_offset": q_offset, "scale": scale}
    expected = functional.solve(build_problem(q, k, v, **options), None, False)
    out = shortcut.attend(**PLAIN | options | {"q": q, "k": k, "v": v})
    assert torch.equal(out, expected)
    assert out.stride() == expected.stride()
    if leaves:
        found, wanted = (torch.autograd.grad(result, leaves, out) for result in (out, expected))
        assert all(map(torch.equal, found, wanted))


def test_both_functions_take_it():
    with (
        mock.patch.object(functional, "build_problem", side_effect=AssertionError),
        mock.patch.object(sdpa, "build_problem", side_effect=AssertionError),
        mock.patch.object(cpu, "forward", wraps=cpu.forward) as forward,
    ):
        fastattn.attention(Q, K, K, causal=True)
        fastattn.scaled_dot_product_attention(Q, K, K, is_causal=True, enable_gqa=True)
    assert [call.args[0].q_offset for call in forward.call_args_list] == [None, 0]


DOUBTFUL = {
    "lazily negated": {"k": torch._neg_view(K)},
    "another device": {"k": K.to("meta")},
    "sparse": {"v": K.to_sparse()},
    "two dtypes": {"v": K.double()},
    "integers": {"q": Q.int(), "k": K.int(), "v": K.int()},
    "rank 3": {"q": Q[0]},
    "fewer values than keys": {"v": K[:, :, 1:]},
    "no keys": {"k": K[:, :, :0], "v": K[:, :, :0]},
    "no heads": {"q": Q[:, :0]},
    "groups that were not allowed": {"grouped": False},
    "a number for causal": {"causal": 1},
    "a negative window": {"window": (-1, 0)},
    "a huge offset": {"q_offset": 2**31},
    "offsets": {"q_offset": [1]},
    "a NaN scale": {"scale": float("nan")},
    "dropout": {"dropout_p": 0.5},
    "another back end": {"backend": "reference"},
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubtful_call_is_left_to_the_general_way(name):
    assert shortcut.attend(**PLAIN | DOUBTFUL[name]) is None


def test_autocast_is_left_to_the_general_way():
    with torch.autocast("cpu"):
        assert fastattn.attention(Q, K, K).dtype == torch.bfloat16
