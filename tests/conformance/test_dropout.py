import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn.backends import choice
from fastattn.core.arguments import build_problem
from fastattn.reference.dropout import keep_mask
from tests.conformance.every_target import each_target

SIGMAS = 5


def mask_of(p, seeds=(12345,), b=1, h=1, i=256, j=256):
    """Indexed by (seed, b, h, i, j)."""
    axes = [torch.tensor(seeds), *map(torch.arange, (b, h, i, j))]
    seed, *indices = (x.view(-1, *[1] * (4 - n)) for n, x in enumerate(axes))
    return keep_mask(seed, p, *indices)


def revealing_inputs(device, queries=70, keys=64):
    """Equal weights times an identity: the output shows which of them were kept."""
    q = torch.zeros(2, 2, queries, 16, dtype=torch.float16, device=device)
    v = torch.eye(keys, dtype=torch.float16, device=device).repeat(2, 1, 1, 1)
    return q, q.new_zeros(2, 1, keys, 16), v


@pytest.mark.parametrize("p", [1e-4, 0.01, 0.1, 0.5, 0.9])
def test_the_rate(p):
    kept = mask_of(p, i=1024, j=1024)
    assert abs((~kept).double().mean() - p) < SIGMAS * (p * (1 - p) / kept.numel()) ** 0.5


@pytest.mark.parametrize("axis", range(5), ids=["seed", "b", "h", "i", "j"])
@pytest.mark.parametrize("p", [0.1, 0.5])
def test_no_two_slices_are_correlated(axis, p):
    sizes = [2, 2, 2, 32, 32]
    sizes[axis] = 64
    kept = mask_of(p, range(sizes[0]), *sizes[1:]).movedim(axis, 0).flatten(1)
    correlation = torch.corrcoef(kept.double()) - torch.eye(64)
    assert correlation.abs().max() < SIGMAS / kept.shape[1] ** 0.5


def test_the_corners_of_rectangles_are_independent():
    """Keys by row and by column would show here, were the last mixing too weak."""
    signs = mask_of(0.5, i=1024, j=1024)[0, 0, 0].double() * 2 - 1
    pairs = (signs @ signs.T / 32)[~torch.eye(1024, dtype=torch.bool)]
    assert abs(pairs.square().mean() - 1) < 0.01


def test_the_high_half_of_the_seed_counts():
    first, second = mask_of(0.5, (7, 7 + 2**32))
    assert abs((first == second).double().mean() - 0.5) < SIGMAS * 0.5 / 256


@each_target()
@pytest.mark.parametrize("queries", [1, 70])
def test_every_back_end_drops_the_same_weights(target, launches, queries):
    problem = build_problem(*revealing_inputs(target.device, queries), dropout_p=0.3)
    problem = problem._replace(dropout_q_origin=2**27, dropout_k_origin=77)
    kept = choice.forward(problem._replace(backend=target.backend), with_stats=False).out.cpu() != 0
    b, h, i, j = torch.meshgrid(*map(torch.arange, kept.shape), indexing="ij")
    assert torch.equal(kept, keep_mask(problem.seed.cpu(), 0.3, b, h, i + 2**27, j + 77))
    assert launches() > 0


@each_target()
def test_a_rate_of_one_gives_zeros(target, launches):
    q, k, v = (t.requires_grad_() for t in revealing_inputs(target.device))
    out = fastattn.attention(q, k, v, dropout_p=1.0, backend=target.backend)
    assert not any(t.any() for t in (out, *torch.autograd.grad(out.sum(), (q, k, v))))
    assert launches() > 0


@each_target(lambda target: not target.emulated)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_replays_its_mask_and_the_next_call_draws_anew(
    target, launches, use_reentrant
):
    q, k, v = revealing_inputs(target.device, queries=1)

    def attend(v):
        return fastattn.attention(q[:, :1], k, v, dropout_p=0.5, backend=target.backend)

    out = checkpoint(attend, v.requires_grad_(), use_reentrant=use_reentrant)
    out.sum().backward()
    assert torch.equal(v.grad[..., 0] != 0, out[:, :, 0] != 0)
    assert not torch.equal(attend(v), out)
    assert launches() > 0
