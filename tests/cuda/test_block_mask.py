"""The scan of masks and biases, and the tiles that it lets the kernels skip."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastattn
from fastattn.backends import cuda
from fastattn.conformance import Call, verify
from fastattn.core.arguments import build_problem
from tests.cuda.common import diagonal_blocks, inputs, on_both
from tests.cuda.emulation import emulate

TABLE_DTYPES = [torch.bool, torch.float16, torch.bfloat16, torch.float32]


def as_option(visible, dtype):
    return {"mask": visible} if dtype == torch.bool else {"bias": visible.float().log().to(dtype)}


def additive(visible, low=-1e9, dtype=torch.float32):
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, low)


def skipped(q, k, v, **options):
    return fastattn.explain(q, k, v, backend="cuda", **options).skipped


@on_both
@pytest.mark.parametrize("dtype", TABLE_DTYPES)
def test_hidden_tiles_are_never_computed(target, launches, dtype):
    """A weight of zero would carry NaN from one block of the diagonal to the others."""
    q, k, v = (t.requires_grad_() for t in inputs(320, 320, device=target.device))
    options = as_option(diagonal_blocks(320, 128, target.device), dtype)
    poison = torch.zeros_like(v)
    poison[:, :, 128:256] = math.nan
    out = fastattn.attention(q + poison, k + poison, v + poison, backend="cuda", **options)
    for result in (out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out))):
        assert torch.equal(result.isnan(), poison.isnan())
    assert launches() > 0


@settings(max_examples=40)
@given(st.data())
def test_a_scan_finds_a_single_entry_in_any_layout(data):
    """With equal scores and v the identity, the output shows which keys each query saw."""
    queries, keys = (
        data.draw(st.sampled_from([17, 64, 65, 144])),
        data.draw(st.sampled_from([63, 64, 65, 128])),
    )
    shape = data.draw(st.sampled_from([(queries, keys), (queries, keys), (1, keys), (queries, 1)]))
    i, j = (data.draw(st.integers(0, size - 1)) for size in shape)
    mostly_visible = data.draw(st.booleans())
    visible = torch.full((1, 1, *shape), mostly_visible)
    visible[0, 0, i, j] = not mostly_visible
    if data.draw(st.booleans()):
        visible = visible.mT.contiguous().mT
    q, k, _ = inputs(queries, keys)
    v = torch.eye(keys).half()[None, None]
    options = as_option(visible, data.draw(st.sampled_from(TABLE_DTYPES)))
    with emulate():
        out = fastattn.attention(0 * q, k, v, backend="cuda", **options)
    assert torch.equal(out > 0, visible.expand_as(out))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16])
def test_an_expanded_table_takes_no_more_room_than_its_source(dtype):
    q, k, v = (t.expand(2, 3, -1, -1) for t in inputs(20, 150))
    ((name, row),) = as_option(torch.rand(1, 1, 1, 150) < 0.5, dtype).items()
    problem = build_problem(q, k, v, **{name: row})
    expanded = problem._replace(**{name: row.expand(2, 3, 20, 150)})
    with emulate():
        expected, found = (cuda.forward(p, with_stats=True) for p in (problem, expanded))
    assert torch.equal(found.out, expected.out)
    assert found.tiles.shape == expected.tiles.shape


@on_both
def test_a_walk_goes_on_past_32_tiles(target, launches):
    for queries, keys in [(20, 2200), (2200, 20)]:
        q, k, v = (t.requires_grad_() for t in inputs(queries, keys, device=target.device))
        mask = torch.zeros(1, 1, 20, 2200, dtype=torch.bool, device=target.device)
        mask[..., 1000:1010] = mask[..., 2040:2190] = True
        verify(Call(q, k, v, {"mask": mask if queries == 20 else mask.mT}), "cuda")
    assert launches() > 0


@on_both
@pytest.mark.parametrize(
    ("low", "dtype"),
    [
        (-1e9, torch.float32),
        (-1e4, torch.float16),
        *((torch.finfo(t).min, t) for t in TABLE_DTYPES[1:]),
    ],
)
def test_an_additive_mask_skips_tiles(target, launches, low, dtype):
    q, k, v = (t.requires_grad_() for t in inputs(256, 256, device=target.device))
    bias = additive(diagonal_blocks(256, 128, target.device), low, dtype)
    assert skipped(q, k, v, bias=bias) == 0.5
    verify(Call(q, k, v, {"bias": bias}), "cuda")
    assert launches() > 0


def spoil(name, tensors, options):
    """Lets keys 64 and up matter to query 5, though their bias is -1e4."""
    q, k, v = tensors
    if name == "a huge product":
        q[..., 5, :], k[..., 100, :] = 100, 100
    elif name == "a row of nothing else":
        options["bias"][..., 5, :] = -1e4
    elif name == "its other keys masked":
        options["mask"] = torch.ones(1, 1, 128, 128, dtype=torch.bool)
        options["mask"][..., 5, :64] = False
    elif name == "its other keys out of the window":
        options.update(window=(0, None), q_offset=59)
    elif name == "its other keys almost as low":
        options["bias"][..., 5, :64] = -9999
    elif name == "alibi":
        options["alibi_slopes"] = torch.tensor([-200.0])
    elif name == "a relative bias":
        options["relative_bias"] = torch.zeros(1, 201)
        options["relative_bias"][0, -1] = 1e4
    else:
        {"a nan key": k, "a nan value": v}[name][..., 100, 3] = math.nan


@pytest.mark.parametrize(
    "name",
    [
        *("a huge product", "a row of nothing else", "its other keys masked"),
        *("its other keys out of the window", "its other keys almost as low"),
        *("alibi", "a relative bias", "a nan key", "a nan value"),
    ],
)
def test_an_additive_mask_skips_nothing_that_could_matter(name):
    tensors, options = inputs(128, 128), {"bias": additive(diagonal_blocks(128), -1e4)}
    spoil(name, tensors, options)
    expected = fastattn.attention(*(t.float() for t in tensors), backend="reference", **options)
    hiding = options | {"bias": options["bias"].masked_fill(~diagonal_blocks(128), -math.inf)}
    with emulate():
        out, if_skipped = (
            fastattn.attention(*tensors, backend="cuda", **o) for o in (options, hiding)
        )
    torch.testing.assert_close(out.float(), expected, atol=1e-2, rtol=0, equal_nan=True)
    assert not torch.allclose(if_skipped[..., 5, :], out[..., 5, :], atol=2e-2)
