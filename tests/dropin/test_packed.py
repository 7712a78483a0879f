from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fastattn
from tests.dropin.support import naive, passes, randn, watch_kernels, with_gradients

LENGTHS = st.sampled_from([0, 1, 5, 64, 70])


@given(st.lists(st.tuples(LENGTHS, LENGTHS), max_size=4), st.booleans())
def test_one_call_equals_each_sequence_alone(lengths, causal):
    edges = torch.tensor([(0, 0), (3, 4), *lengths]).cumsum(0).T
    queries, keys = edges[:, -1].tolist()
    q, k, v = (
        randn(queries, 4, 8, grad=True),
        randn(keys, 2, 8, grad=True),
        randn(keys, 2, 6, grad=True),
    )
    options = {"causal": causal, "relative_bias": randn(4, 7, grad=True)}
    trained = q, k, v, options["relative_bias"]
    with watch_kernels() as spy:
        found = with_gradients(fastattn.varlen_attention(q, k, v, *edges, **options), trained)
    alone = [
        naive(*(x.transpose(0, 1)[None] for x in (q[a:b], k[c:d], v[c:d])), **options)[0]
        for (a, b), (c, d) in zip(*map(pairwise, edges.tolist()), strict=True)
    ]
    assert_close(found, with_gradients(torch.cat(alone, 1).transpose(0, 1), trained))
    assert passes(spy) == (1, 1)
