"""The scan of masks, block masks and biases, and the tiles that it lets the kernels skip."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastattn
from fastattn.backends import cuda
from fastattn.conformance import CaseInputs, verify
from fastattn.core.arguments import build_problem
from fastattn.core.problem import Wanted
from tests.cuda.common import diagonal_blocks, inputs, on_both
from tests.cuda.emulation import emulate

TABLE_DTYPES = [torch.bool, torch.float16, torch.bfloat16, torch.float32]


def as_block_mask(visible):
    def function(b, h, i, j):
        return visible[b, h, i, j]

    return fastattn.create_block_mask(function, *visible.shape, visible.device, 64)


def as_option(visible, dtype):
    if dtype == "blocks":
        return {"mask": as_block_mask(visible)}
    return {"mask": visible} if dtype == torch.bool else {"bias": visible.float().log().to(dtype)}


def additive(visible, low=-1e9, dtype=torch.float32):
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, low)


def skipped(q, k, v, **options):
    return fastattn.explain(q, k, v, backend="cuda", **options).skipped


@on_both
@pytest.mark.parametrize("dtype", [*TABLE_DTYPES, "blocks"])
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
@pytest.mark.parametrize(("queries", "dim"), [(3, 16), (150, 16), (70, 128)])
@pytest.mark.parametrize("with_table", [False, True])
def test_a_block_mask_gives_the_bits_of_its_dense_mask(target, launches, queries, dim, with_table):
    """With a table's gradient, the query kernel also computes the tiles that it could skip."""
    q = torch.randn(2, 2, queries, dim, device=target.device).half()
    k, v = torch.randn(2, 2, 1, 270, dim, device=target.device).half()
    shares = torch.tensor([0, 0, 0.02, 0.5, 1])[torch.randint(5, (2, 2, 3, 5))]
    shares = shares.repeat_interleave(64, 2).repeat_interleave(64, 3)[..., :queries, :270]
    visible = (torch.rand_like(shares) < shares).to(target.device)
    table = torch.randn(2, 9, device=target.device) if with_table else None

    def results(mask):
        problem = build_problem(q, k, v, mask=mask, relative_bias=table, deterministic=True)
        result = cuda.forward(problem, with_stats=True)
        wanted = Wanted._make(getattr(problem, name) is not None for name in Wanted._fields)
        return result[:2], cuda.backward(problem, result, q, None, wanted)

    torch.testing.assert_close(results(as_block_mask(visible)), results(visible), rtol=0, atol=0)
    assert launches() > 0


def test_a_block_mask_keeps_bits_for_its_partial_cells_only():
    mask = fastattn.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 4096, 4096, "cpu")
    problem = build_problem(*inputs(4096, 4096), mask=mask)
    with emulate():
        assert cuda.extension().scan_bytes(problem) <= 5 * 64**2 + 512 * (2 * 64 + 1)


@on_both
@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("bad", [-3, 1, 2**31 - 1])
def test_a_cell_that_names_no_bits_is_empty(target, launches, queries, bad):
    q, k, v = inputs(queries, 128, device=target.device)
    cells = torch.tensor([-2, bad]).int().repeat(1, 1, math.ceil(queries / 64), 1).to(q.device)
    bits = cells.new_full((1, 64, 2), -1)
    problems = (
        build_problem(q, k, v)._replace(mask_cells=cells, mask_bits=bits),
        build_problem(q, k, v, kv_lengths=[64]),
    )
    assert torch.equal(*(cuda.forward(p, with_stats=False).out for p in problems))
    assert launches() > 0


@on_both
def test_decode_skips_the_keys_that_a_block_mask_hides_from_a_group_of_heads(target, launches):
    q, k, v = inputs(2, 1024, device=target.device)
    q = torch.cat([q, -q], 1)
    visible = torch.zeros(1, 2, 2, 1024, dtype=torch.bool, device=target.device)
    visible[:, 0, :, 192:256] = visible[:, 1, :, 640:768] = visible[:, 1, 1, -1] = True
    is_read = visible.any(1).any(1).view(-1, 16).any(1).repeat_interleave(16)
    poisoned, mask = v.masked_fill(~is_read[:, None], math.nan), as_block_mask(visible)
    found = fastattn.attention(q, k, poisoned, mask=mask, backend="cuda")
    assert torch.equal(found, fastattn.attention(q, k, v, mask=visible, backend="cuda"))
    assert skipped(q, k, v, mask=mask) == 12 / 16
    assert skipped(q, k, v, mask=visible) == 0
    assert launches() > 0


@on_both
def test_a_walk_goes_on_past_32_tiles(target, launches):
    for queries, keys in [(20, 2200), (2200, 20)]:
        q, k, v = (t.requires_grad_() for t in inputs(queries, keys, device=target.device))
        mask = torch.zeros(1, 1, 20, 2200, dtype=torch.bool, device=target.device)
        mask[..., 1000:1010] = mask[..., 2040:2190] = True
        verify(CaseInputs(q, k, v, {"mask": mask if queries == 20 else mask.mT}), "cuda")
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
    verify(CaseInputs(q, k, v, {"bias": bias}), "cuda")
    assert launches() > 0


def spoil(name, tensors, options):
    """Lets keys 64 and up matter to query 5, though their bias is -1e4."""
    q, k, v = tensors
    if name == "a huge product":
        q[..., 5, :], k[..., 100, :] = 100, 100
    elif name == "a row of nothing else":
        options["bias"][..., 5, :] = -1e4
    elif name.startswith("its other keys masked"):
        visible = torch.ones(1, 1, 128, 128, dtype=torch.bool)
        visible[..., 5, :64] = False
        options["mask"] = as_block_mask(visible) if name.endswith("blocks") else visible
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
        *(
            "its other keys masked by blocks",
            "alibi",
            "a relative bias",
            "a nan key",
            "a nan value",
        ),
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
