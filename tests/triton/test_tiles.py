"""Which tiles the kernels visit, and that the answer holds with tiles of any shape."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn.conformance import Case, make_call, verify
from fastattn.core.arguments import build_problem
from fastattn.kernels.tile_table import TABLE
from fastattn.reference import formula
from tests.conformance.every_target import each_target

on_triton = each_target(lambda target: target.backend == "triton")


def test_every_tile_divides_the_padding_of_saved_rows():
    for entry in TABLE.values():
        for held, streamed, _, _ in entry.values():
            assert 128 % held == 128 % streamed == 0


@st.composite
def visibility(draw):
    queries, keys = draw(st.integers(17, 200)), draw(st.integers(2, 300))
    side = st.none() | st.integers(0, 150)
    options = {
        "window": (draw(side), draw(side)),
        "q_offset": draw(st.integers(-100, 300)),
        "q_lengths": [draw(st.integers(0, queries))],
        "kv_lengths": [draw(st.integers(0, keys))],
    }
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    cells = torch.rand(4, 5, generator=generator) < 0.6
    mask = cells.repeat_interleave(64, 0).repeat_interleave(64, 1)[None, None, :queries, :keys]
    return queries, keys, options, mask


@on_triton
@pytest.mark.parametrize("as_bias", [False, True])
@given(visibility(), st.booleans())
def test_lists_hold_each_visible_tile_once(target, launches, as_bias, drawn, holds_keys):
    from fastattn.kernels.call import KernelLaunch
    from fastattn.kernels.scan import scan
    from fastattn.kernels.structs import Tiles
    from fastattn.kernels.tile_lists import list_tiles

    queries, keys, options, mask = drawn
    q, k = (torch.zeros(1, 1, n, 16, device=target.device) for n in (queries, keys))
    mask = mask.to(target.device)
    dense = {"bias": mask.float().log()} if as_bias else {"mask": mask}
    problem = build_problem(q, k, k, **options, **dense)
    call = KernelLaunch(problem)
    lists = list_tiles(call, scan(call), Tiles(64, 32, 1, 1), holds_keys)

    visible = formula.scores(problem, torch.float32)[0, 0].isfinite()
    held_length = options["kv_lengths" if holds_keys else "q_lengths"][0]
    visible = (visible.T if holds_keys else visible)[:held_length]
    for n, entries in enumerate(lists.data[0, 0].tolist()):
        full_count, partial_count, suppressed_count, _, *rest = entries
        full, partial = rest[:full_count], entries[lists.middle - partial_count : lists.middle]
        assert suppressed_count == 0
        tiles = visible[64 * n : 64 * n + 64].split(32, 1)
        assert sorted(full + partial) == [t for t, tile in enumerate(tiles) if tile.any()]
        assert all(tiles[t].all() and tiles[t].shape[1] == 32 for t in full)


@on_triton
@pytest.mark.parametrize("kind", ["causal", "mask", "bias"])
def test_explain_counts_the_skipped_tiles(target, launches, kind):
    q = torch.zeros(1, 2, 1024, 64, dtype=torch.float16, device=target.device)
    lower = torch.ones(1, 1, 1024, 1024, dtype=torch.bool, device=target.device).tril()
    value = {"causal": True, "mask": lower, "bias": lower.float().log()}[kind]
    assert fastattn.explain(q, q, q, backend="triton").skipped == 0
    assert 0.43 < fastattn.explain(q, q, q, backend="triton", **{kind: value}).skipped < 0.5


@on_triton
def test_hidden_tiles_are_never_read(target, launches):
    q, k, v = (torch.randn(1, 1, 256, 16, device=target.device).half() for _ in range(3))
    k[:, :, 128:] = v[:, :, 128:] = torch.nan
    mask = torch.ones(1, 1, 256, 256, dtype=torch.bool, device=target.device)
    mask[..., 128:] = False
    out = fastattn.attention(q.requires_grad_(), k, v, mask=mask, backend="triton")
    assert out.isfinite().all()
    assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()


SMALL = Case(torch.float16, 1, 2, 1, 70, 140, 16, 16)
SHAPE_CASES = [
    replace(SMALL, features=(("relative_bias", "near"), ("q_offset", "tensor"))),
    replace(SMALL, features=(("relative_bias", "near"), ("mask", "blocks"), ("bias", "keys"))),
    replace(SMALL, features=(("window", "both"), ("bias", "shared"), ("dropout_p", "on"))),
    replace(SMALL, batch=3, features=(("layout", "packed"), ("causal", "on"), ("sinks", "on"))),
    replace(SMALL, queries=9, keys=600, features=(("window", "left"), ("alibi_slopes", "heads"))),
]


@on_triton
@pytest.mark.parametrize("case", SHAPE_CASES, ids=str)
@pytest.mark.parametrize("sides", [(64, 32), pytest.param((16, 64), marks=pytest.mark.full)])
def test_oblong_tiles(target, launches, case, sides):
    """The interpreter's own tiles are large and square, unlike those of any card."""
    from fastattn.kernels import tiles
    from fastattn.kernels.structs import Tiles

    def choose(slot):
        return Tiles(16, 64, 4, 2) if slot.kernel == "decode" else Tiles(*sides, 4, 2)

    with mock.patch.object(tiles, "choose", choose):
        verify(make_call(case, target.device), "triton")


@on_triton
def test_the_launcher_follows_measured_tiles(target, launches):
    from fastattn.kernels import tiles
    from fastattn.kernels.call import KernelLaunch

    q = torch.zeros(1, 1, 40, 24, dtype=torch.float16, device=target.device)
    slot = KernelLaunch(build_problem(q, q, q)).slot("forward")
    default, *_, other = tiles.candidates(slot)
    with pytest.raises(ValueError, match="not among the candidate tiles"):
        tiles.follow({slot: (96, 64, 4, 2)})
    for measured, shape in (({slot: other}, other), ({}, default)):
        tiles.follow(measured)
        assert "{}x{} tiles".format(*shape) in fastattn.explain(q, q, q, backend="triton").why
