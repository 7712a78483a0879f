"""Decoding with many rows on one key head, and over pages that sequences share."""

import random

import pytest
import torch

import fastattn
from fastattn.backends import cpu
from fastattn.conformance import CaseInputs, verify
from tests.cpu.helpers import each_fast_set, each_instruction_set, kernel_threads

OPTIONS = {
    "none": lambda b, h, n, s: {},
    "causal": lambda b, h, n, s: {"causal": True, "sinks": torch.randn(h)},
    "window": lambda b, h, n, s: {"window": (330, 0), "alibi_slopes": torch.rand(b, h) / 99},
    "mask": lambda b, h, n, s: {"mask": torch.rand(b, h, n, s) < 0.5, "softcap": 2.0},
    "padding": lambda b, h, n, s: {"mask": torch.rand(b, 1, 1, s) < 0.5},
    "bias": lambda b, h, n, s: {"bias": torch.randn(b, 1, 1, s)},
}


def tree_of_pages(batch, slots, seed):
    """Each row after the first starts with some of an earlier row's pages."""
    rng, table = random.Random(seed), torch.arange(batch * slots).view(batch, slots)
    for b in range(1, batch):
        shared = rng.choice([0, slots // 2, slots - 2, slots])
        table[b, :shared] = table[rng.randrange(b), :shared]
    return table[torch.randperm(batch)]


@each_instruction_set
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize(
    ("heads", "queries", "dtype"),
    [(2, 1, torch.float32), (6, 3, torch.bfloat16), (70, 1, torch.float32)],
)
def test_shared_pages_give_what_copies_give(target, option, heads, queries, dtype, launches):
    batch, slots = 3 if heads == 70 else 7, 32
    table = tree_of_pages(batch, slots, seed=heads + len(option))
    k, v = torch.randn(batch * slots, 2, 16, 24).to(dtype), torch.randn(batch * slots, 2, 16, 9)
    q, v = torch.randn(batch, heads, queries, 24).to(dtype), v.to(dtype)
    options = OPTIONS[option](batch, heads, queries, 512)
    options["kv_lengths"] = torch.tensor([500, 500, 512, 500, 290, 500, 0][:batch])
    with kernel_threads(3):
        verify(CaseInputs(q, k, v, options, page_table=table), "cpu")
    assert launches() > 0


@each_fast_set
def test_a_shared_prefix_has_jobs_of_its_own(target, launches):
    def jobs(table):
        before = cpu._extension().jobs_run()
        with kernel_threads(1):
            fastattn.paged_attention(q, pool, pool, table)
        return cpu._extension().jobs_run() - before

    q, pool, table = (
        torch.randn(4, 1, 1, 8),
        torch.randn(20, 1, 128, 8),
        torch.arange(20).view(4, 5),
    )
    assert jobs(table) == 4
    table[:, :2] = table[0, :2]
    table[3, :4] = table[1, :4]
    assert jobs(table) == 2 + 4 + 4  # the two shared runs, each sequence's own, and its merge


@each_instruction_set
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize(("heads", "queries"), [(3, 1), (7, 1), (13, 1), (35, 2)])
def test_many_heads_on_a_latent(target, option, heads, queries, launches):
    q, k = torch.randn(2, heads, queries, 40), torch.randn(2, 1, 400, 40)
    options = OPTIONS[option](2, heads, queries, 400)
    found = fastattn.attention(q, k, k[..., :32], **options)  # it keeps nothing for a backward pass
    expected = fastattn.attention(q, k, k[..., :32], backend="reference", **options)
    torch.testing.assert_close(found, expected)
    assert launches() > 0
