"""The tolerance rule, against a formula that calls the user's functions on whole index tensors."""

import dataclasses
import math

import torch

import fastattn
from fastattn.conformance import tolerance
from tests.flex import patterns


def inputs(s, dtype, kv_heads=None, head_dim=16):
    generator = torch.Generator().manual_seed(1)
    kv = (s.batch, kv_heads or s.heads, s.keys, head_dim)
    shapes = (s.batch, s.heads, s.queries, head_dim), kv, kv
    return [
        torch.randn(x, generator=generator).to(s.device, dtype).requires_grad_() for x in shapes
    ]


def indices(batch, heads, queries, keys, device="cpu"):
    b, h, i, j = (torch.arange(n, device=device) for n in (batch, heads, queries, keys))
    return b[:, None, None, None], h[:, None, None], i[:, None], j


def formula(q, k, v, score_mod=None, mask_mod=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[3])
    at = indices(*scores.shape, q.device)
    if score_mod:
        scores = score_mod(scores, *at).to(q.dtype).expand_as(scores)
    if mask_mod:
        scores = torch.where(mask_mod(*at), scores, -math.inf)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = torch.where(is_empty, 0, scores)
    out = torch.where(is_empty, 0, scores.softmax(-1) @ v)
    return out, torch.where(is_empty[..., 0], -math.inf, scores.logsumexp(-1))


def results(attend, leaves, d_out):
    out, lse = attend()
    gradients = torch.autograd.grad(out, leaves, d_out.to(out), allow_unused=True)
    gradients = [
        torch.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients, strict=True)
    ]
    return [out, lse, *gradients]


def verify(score=None, mask=None, s=None, dtype=torch.float32, size=32, attend=None, **options):
    """`score` and `mask` are makers from `patterns`. `attend` stands in for ours."""
    s = s or patterns.Setting()
    qkv = inputs(s, dtype, options.pop("kv_heads", None))
    d_out = torch.randn_like(qkv[0])
    blocks, mask_mod = patterns.block_mask(mask, s, size) if mask else (None, None)

    def run(function, dtype, tables):
        own = dataclasses.replace(s, dtype=tables, trained=[])
        score_mod, leaves = (
            score and score(own),
            [x.detach().to(dtype).requires_grad_() for x in qkv],
        )
        return lambda: function(*leaves, score_mod), [*leaves, *own.trained]

    def by_formula(*arguments):
        return formula(*arguments, mask_mod)

    def by_kernels(*arguments):
        function = attend or fastattn.flex_attention
        return function(*arguments, blocks, enable_gqa=True, return_lse=True, **options)

    wide = torch.promote_types(dtype, torch.float32)
    found = results(*run(by_kernels, dtype, wide), d_out)
    # As in the conformance suite, fp64 is allowed fp32's error, scaled, for each of the two sides.
    rough, factor = (torch.float32, 2 * 2.0**-29) if dtype == torch.float64 else (dtype, 1)
    naive = results(*run(by_formula, rough, torch.float32), d_out)
    exact = results(*run(by_formula, torch.float64, torch.float64), d_out)
    scales = [tolerance.magnitude(x) for x in exact]
    scales[1] = max(scales[1], 1)

    # As in the conformance suite, a gradient's scale includes the terms that cancel in it.
    attend_exactly, leaves = run(by_formula, torch.float64, torch.float64)
    lse, size = attend_exactly()[1], (exact[0].detach() * d_out).norm(dim=-1)
    for _ in range(4):
        signs = torch.randn_like(size).sign()
        terms = (
            torch.autograd.grad(lse, leaves, size * signs, True, allow_unused=True)
            if lse.requires_grad
            else ()
        )
        for place, term in enumerate(terms, 2):
            scales[place] = max(scales[place], 0 if term is None else tolerance.magnitude(term))

    names = ["out", "lse", "d_q", "d_k", "d_v", *(f"d_captured_{n}" for n in range(len(found) - 5))]
    for name, ours, by_rough, right, scale in zip(names, found, naive, exact, scales, strict=True):
        error = factor * tolerance.largest_error(by_rough, right)
        tolerance.assert_within(name, ours, right, error, scale, dtype)
