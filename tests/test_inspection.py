import torch

import fastattn
from fastattn.backends import cpu


def test_explain_names_the_kernel_and_counts_skipped_tiles():
    q = torch.randn(1, 2, 2048, 16)
    dense = fastattn.explain(q, q, q)
    assert (dense.backend, dense.kernel, dense.skipped) == ("cpu", cpu.instruction_set(), 0)
    causal = fastattn.explain(q, q, q, causal=True)
    assert 0.4 < causal.skipped <= 0.5
    triangle = torch.ones(1, 1, 2048, 2048, dtype=torch.bool).tril()
    assert fastattn.explain(q, q, q, mask=triangle).skipped == causal.skipped
    assert f"{causal.kernel} kernel, {causal.skipped:.0%} of tiles skipped" in str(causal)


def test_explain_leaves_the_generator_alone():
    q = torch.randn(1, 1, 4, 8)
    state = torch.get_rng_state()
    fastattn.explain(q, q, q, dropout_p=0.5)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_weights_are_those_that_attention_applies():
    q, k = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 9, 8)
    options = {"causal": True, "kv_lengths": [9, 3], "sinks": torch.randn(4), "dropout_p": 0.3}
    torch.manual_seed(1)
    weights = fastattn.attention_weights(q, k, **options)
    torch.manual_seed(1)
    applied = fastattn.attention(q, k, torch.eye(9).expand(2, 2, 9, 9), **options)
    torch.testing.assert_close(weights, applied)
