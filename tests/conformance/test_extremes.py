"""Sizes at the two ends: nothing to do, and more than 16 or 32 bits can count."""

import pytest
import torch

import fastattn
from fastattn.conformance import CaseInputs, assert_within_tolerance, verify
from fastattn.core.arguments import build_problem
from fastattn.reference import formula
from tests.conformance.every_target import each_target

at_full_speed = each_target(lambda target: not target.emulated and target.backend != "reference")


@each_target()
@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)])
def test_nothing_to_do(target, launches, sizes):
    batch, heads, queries, keys = sizes
    q, k, v = (
        torch.randn(batch, heads, n, 8, device=target.device).half().requires_grad_()
        for n in (queries, keys, keys)
    )
    out, lse = fastattn.attention(q, k, v, causal=True, return_lse=True, backend=target.backend)
    assert torch.equal(out, torch.zeros_like(q))
    assert lse.isneginf().all()
    for tensor, gradient in zip((q, k, v), torch.autograd.grad(out.sum(), (q, k, v)), strict=True):
        assert torch.equal(gradient, torch.zeros_like(tensor))


@at_full_speed
@pytest.mark.parametrize(("batch", "heads"), [(65537, 1), (1, 65537)])
def test_huge_grid(target, launches, batch, heads):
    shape = (batch, heads, 2, 8)
    q, k, v = (torch.randn(shape, device=target.device).half().requires_grad_() for _ in range(3))
    verify(CaseInputs(q, k, v), target.backend)
    assert launches() > 0


@at_full_speed
@pytest.mark.full
def test_huge_index(target, launches):
    length, rows = 65537, slice(-40, None)
    q, k, v = (torch.randn(1, 1, length, 16, device=target.device).half() for _ in range(3))
    mask = torch.zeros(1, 1, length, length, dtype=torch.bool, device=target.device)
    mask[:, :, rows] = torch.rand(40, length, device=target.device) < 0.01
    options = {"mask": mask, "dropout_p": 0.3}
    torch.manual_seed(1)
    out = fastattn.attention(q.requires_grad_(), k, v, backend=target.backend, **options)
    torch.manual_seed(1)
    problem = build_problem(q, k, v, **options)
    exact, naive = (formula.attend(problem, dtype, rows)[0] for dtype in (torch.float64, q.dtype))
    assert_within_tolerance("out", out[:, :, rows], exact, naive)
    assert not out[:, :, :-40].any()
    assert_within_tolerance(
        "d_q", *(torch.autograd.grad(o.sum(), q)[0] for o in (out, exact, naive))
    )
    assert launches() > 0


@at_full_speed
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(target, launches, axis):
    shape, strides = (2, 2, 130, 64), [2 * 130 * 64, 130 * 64, 64, 1]
    strides[axis] = 2**31 + 2**16 if axis < 2 else 2**24 + 2**16
    # Pages that are never touched cost no memory.
    spread = torch.empty_strided(shape, strides, dtype=torch.float16, device=target.device)
    spread.copy_(torch.randn(shape))
    q, k, v = (spread.detach().requires_grad_() for _ in range(3))
    verify(CaseInputs(q, k, v, {"causal": True}), target.backend)
    assert launches() > 0
