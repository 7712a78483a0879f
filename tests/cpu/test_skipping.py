import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn.backends import cpu
from fastattn.conformance import CaseInputs, verify
from fastattn.core.arguments import build_problem
from fastattn.core.problem import Wanted
from tests.cpu.helpers import each_fast_set

pytestmark = [each_fast_set, pytest.mark.usefixtures("launches")]

# Two documents, each a whole number of tiles.
DOCUMENT = torch.arange(384) // 192
MASK = (DOCUMENT[:, None] == DOCUMENT)[None, None]
TRIANGLE = torch.ones(1, 1, 64, 64, dtype=torch.bool).tril()
HUGE = [torch.finfo(torch.float32).min, -1e9, -1e4]


def inputs(queries=384, keys=384):
    return [torch.randn(1, 2, n, 16, requires_grad=True) for n in (queries, keys, keys)]


def additive(mask, hidden):
    return torch.zeros(mask.shape).masked_fill(~mask, hidden)


def skipped(q, k, v, **options):
    return fastattn.explain(q, k, v, **options).skipped


@pytest.mark.parametrize("hidden", [None, -math.inf, *HUGE])
def test_every_way_of_writing_a_mask_skips_its_empty_tiles(hidden):
    options = {"mask": MASK} if hidden is None else {"bias": additive(MASK, hidden)}
    tensors = inputs()
    assert skipped(*tensors, **options) == 0.5
    verify(CaseInputs(*tensors, options), "cpu")


def test_positions_skip_tiles():
    assert skipped(*inputs()) == 0
    assert skipped(*inputs(), causal=True) == pytest.approx(8 / 24)
    assert skipped(*inputs(), kv_lengths=[96]) == 0.75


@pytest.mark.parametrize("options", [{"mask": MASK}, {"bias": additive(MASK, -math.inf)}])
def test_empty_tiles_are_visited_in_neither_direction(options):
    """A visit would carry the second document's NaN into the first, through weights of 0."""
    q, k, v = inputs()
    with torch.no_grad():
        for tensor in (q, k, v):
            tensor[:, :, 192:] = math.nan
    out = fastattn.attention(q, k, v, **options)
    for result in (out, *torch.autograd.grad(out.sum(), (q, k, v))):
        assert result[:, :, :192].isfinite().all()


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"mask": TRIANGLE}, {"bias": additive(TRIANGLE, -math.inf)}]
)
def test_strips_of_a_tile_leave_out_the_keys_that_they_cannot_see(options):
    """The NaN lies in the one tile that all 64 queries share."""
    q, k, v = inputs(64, 64)
    with torch.no_grad():
        k[:, :, 32:] = v[:, :, 32:] = math.nan
    out = fastattn.attention(q, k, v, **options)
    for result in (out, *torch.autograd.grad(out.sum(), q)):
        assert result[:, :, :32].isfinite().all()
        assert result[:, :, 32:].isnan().all()


@pytest.mark.parametrize("rival", [1e5, math.nan])
def test_a_strip_keeps_a_key_that_could_outweigh_its_bias(rival):
    q, k, v = (t.detach() for t in inputs(64, 128))
    q, k[:, :, 90] = q.abs(), rival
    bias = additive(torch.ones(1, 1, 64, 128).tril(32) > 0, -1e4)
    bias[..., 96:] = -math.inf  # so that only the strips have suppressed keys
    out = fastattn.attention(q, k, v, bias=bias)
    expected = v[:, :, 90:91].expand_as(out) * (rival / rival)
    torch.testing.assert_close(out, expected, equal_nan=True)


@pytest.mark.parametrize("hidden", ["window", "mask", -math.inf, *HUGE])
@given(queries=st.integers(17, 200), offset=st.integers(-70, 70), width=st.integers(0, 100))
def test_a_band_in_strips_follows_the_formula(hidden, queries, offset, width):
    distance = torch.arange(queries)[:, None] + offset - torch.arange(150)
    mask = ((distance >= 0) & (distance <= width))[None, None]
    ways = {"window": {"window": (width, 0), "q_offset": offset}, "mask": {"mask": mask}}
    bias = torch.randn(1, 2, queries, 150)
    if hidden not in ways:
        bias.masked_fill_(~mask, hidden)
    options = {**ways.get(hidden, {}), "bias": bias.requires_grad_()}
    verify(CaseInputs(*inputs(queries, 150), options), "cpu")


def test_backward_reuses_the_scan_and_reads_no_full_tile_of_the_mask():
    mask = MASK.clone()
    problem = build_problem(*(t.detach() for t in inputs()), mask=mask)
    result = cpu.forward(problem, with_stats=True)
    rest = (torch.randn_like(result.out), None, Wanted(True, True, True, False, False, False))
    rescanned = cpu.backward(problem, result._replace(tiles=None), *rest)
    mask.logical_not_()
    assert all(map(torch.equal, cpu.backward(problem, result, *rest)[:3], rescanned[:3]))


def test_another_back_ends_scan_is_not_trusted():
    problem = build_problem(*(t.detach() for t in inputs()), mask=MASK)
    result = cpu.forward(problem, with_stats=True)
    rest = (torch.randn_like(result.out), None, Wanted(True, False, False, False, False, False))
    foreign = result._replace(tiles=torch.zeros(6, 4, dtype=torch.int8))
    assert torch.equal(
        cpu.backward(problem, foreign, *rest).q, cpu.backward(problem, result, *rest).q
    )


@pytest.mark.parametrize("hidden", HUGE)
def test_a_row_with_only_huge_biases_keeps_its_tiles(hidden):
    mask = MASK.clone()
    mask[..., 5, :] = False
    options = {"bias": additive(mask, hidden)}
    assert skipped(*inputs(), **options) == pytest.approx(10 / 24)


@pytest.mark.parametrize("rival", ["keys", "relative_bias", "alibi_slopes"])
def test_nothing_is_skipped_that_could_outweigh_the_bias(rival):
    q, k, v = (t.detach() for t in inputs())
    options = {"bias": additive((DOCUMENT == 0)[None, None, None], -1e4), "q_offset": -400}
    assert skipped(q, k, v, **options) == 0.5
    if rival == "keys":
        q, k[:, :, 300] = q.abs(), 1e5
    elif rival == "relative_bias":
        options[rival] = torch.zeros(2, 1601)
        options[rival][:, 800 + 400 + 192 :] = 3e4
    else:
        options[rival] = torch.full((2,), -100.0)
    assert skipped(q, k, v, **options) == 0
    found, expected = (
        fastattn.attention(q, k, v, backend=b, **options) for b in ("cpu", "reference")
    )
    assert torch.allclose(found, expected, atol=0.02)


@pytest.mark.parametrize("poisoned", [1, 2])
def test_a_finite_bias_does_not_hide_nan(poisoned):
    tensors = [t.detach() for t in inputs()]
    tensors[poisoned][:, :, -1] = math.nan
    assert fastattn.attention(*tensors, bias=additive(MASK, -1e9)).isnan().all()


@given(st.data())
def test_skipping_changes_nothing(data):
    queries, keys = data.draw(st.integers(1, 200)), data.draw(st.integers(1, 300))
    mask = torch.zeros(1, 1, queries, keys, dtype=torch.bool)
    for _ in range(3):
        rows, columns = data.draw(st.slices(queries)), data.draw(st.slices(keys))
        mask[0, 0, list(range(queries))[rows]] |= torch.isin(
            torch.arange(keys), torch.tensor(list(range(keys))[columns])
        )
    hidden = data.draw(st.sampled_from([None, -math.inf, HUGE[0]]))
    options = {"mask": mask} if hidden is None else {"bias": additive(mask, hidden)}
    verify(
        CaseInputs(*inputs(queries, keys), {**options, "causal": data.draw(st.booleans())}), "cpu"
    )


def test_a_mask_longer_than_one_run_of_the_scan():
    mask = (torch.arange(10_000) % 4700 > 4500).expand(1, 1, 20, -1).clone()
    verify(CaseInputs(*inputs(20, 10_000), {"mask": mask}), "cpu")
    verify(CaseInputs(*inputs(20, 10_000), {"bias": additive(mask, -1e9)}), "cpu")
