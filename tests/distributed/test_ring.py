import datetime
import os
import random
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import noop_mask
from torch.testing import assert_close

from fastattn import create_block_mask
from fastattn.conformance import assert_within_tolerance
from fastattn.distributed import peers, positions, ring_attention, shard, unshard, zigzag
from tests.distributed.world import MEMBERS, World, groups
from tests.dropin.support import naive, problems, qkv, randn, watch_kernels

FEATURES = {
    "causal": lambda rng, queries, keys: True,
    "window": lambda rng, queries, keys: (rng.randint(0, keys), rng.choice([None, 0, 3])),
    "q_lengths": lambda rng, queries, keys: [rng.randint(0, queries) for _ in range(2)],
    "kv_lengths": lambda rng, queries, keys: [rng.randint(0, keys) for _ in range(2)],
    "q_offset": lambda rng, queries, keys: rng.choice([-2, [keys // 2, 1]]),
    "scale": lambda *_: -0.4,
    "softcap": lambda *_: 2.0,
    "alibi_slopes": lambda *_: torch.rand(2, 4),
    "relative_bias": lambda *_: randn(4, 9, grad=True),
    "sinks": lambda *_: randn(4, grad=True),
    "dropout_p": lambda *_: 0.3,
}
each_size = pytest.mark.parametrize("size", MEMBERS)


def whole_results(inputs, options, upstream):
    tables = [options[name] for name in ("relative_bias", "sinks") if name in options]
    torch.manual_seed(100)
    outputs = naive(*inputs, return_lse=True, **options)
    trained = [tensor for tensor in (*inputs, *tables) if tensor.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, trained, upstream, materialize_grads=True)]


def ring_results(group, inputs, options, upstream):
    tables = [options[name] for name in ("relative_bias", "sinks") if name in options]
    local = [shard(tensor, 2, group) for tensor in inputs]
    torch.manual_seed(100 + dist.get_rank(group))
    outputs = ring_attention(*local, group=group, return_lse=True, **options)
    trained = [tensor for tensor in local if tensor.requires_grad]
    found = torch.autograd.grad(outputs, trained + tables, [shard(x, 2, group) for x in upstream])
    for share in found[len(trained) :]:
        dist.all_reduce(share, group=group)
    return [unshard(x, 2, group) for x in (*outputs, *found[: len(trained)])] + [
        *found[len(trained) :]
    ]


def compare(size, names, queries, keys, seed=0, frozen=""):
    torch.manual_seed(seed)
    rng, inputs = random.Random(seed), qkv(queries=queries, keys=keys, grad=False)
    options = {name: FEATURES[name](rng, queries, keys) for name in names}
    for b, length in enumerate(options.get("kv_lengths", [])):
        inputs[1][b, :, length:] = inputs[2][b, :, length:] = torch.nan
    for name, tensor in zip("qkv", inputs, strict=True):
        tensor.requires_grad_(name not in frozen)
    upstream = randn(2, 4, queries, 6), randn(2, 4, queries)
    with watch_kernels() as spy:
        found = ring_results(groups[size], inputs, options, upstream)
    assert_close(found, whole_results(inputs, options, upstream))
    assert spy.forward.call_count == spy.backward.call_count
    return spy.forward.call_count


@each_size
@pytest.mark.parametrize(
    "names", [(), *((name,) for name in FEATURES), tuple(FEATURES)], ids="+".join
)
def test_each_option_matches_one_process(world, size, names):
    assert sum(world.run(compare, size, names, 37, 37, ranks=MEMBERS[size])) > 0


@each_size
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 8)) for seed in range(80)]
)
def test_mixtures_and_awkward_lengths(world, size, seed):
    rng = random.Random(f"{size} {seed}")
    queries, keys = (rng.choice([1, 2, 5, 24, 67, 290]) for _ in range(2))
    names = [name for name in FEATURES if rng.random() < 0.4]
    frozen = rng.choice(["", "", "q", "k", "kv"])
    arguments = size, names, queries, rng.choice([queries, keys]), seed, frozen
    world.run(compare, *arguments, ranks=MEMBERS[size])


def compare_in_low_precision(dtype):
    inputs = [x.to(dtype).requires_grad_() for x in qkv(queries=150, keys=150, grad=False)]
    upstream, options = (randn(2, 4, 150, 6).to(dtype), torch.zeros(2, 4, 150)), {"causal": True}
    exact = whole_results([tensor.double() for tensor in inputs], options, upstream)
    rough = whole_results(inputs, options, upstream)
    found = ring_results(None, inputs, options, upstream)
    for each in zip(("out", "lse", "dq", "dk", "dv"), found, exact, rough, strict=True):
        assert_within_tolerance(*each, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_low_precision(world, dtype):
    world.run(compare_in_low_precision, dtype)


def test_a_ring_of_one(world):
    world.run(alone)


def alone():
    groups[1], _ = dist.new_subgroups(1)
    assert compare(1, ("causal", "sinks"), 9, 9) == 3


def blocks_computed(options):
    with watch_kernels() as spy:
        ring_attention(*qkv(queries=16, keys=16, grad=False), **options)
    assert all(problem.max_q == problem.max_k == 8 for problem in problems(spy))
    return spy.forward.call_count


def test_hidden_blocks_are_skipped_and_causal_work_is_even(world):
    assert world.run(blocks_computed, {}) == [16] * 4
    assert world.run(blocks_computed, {"causal": True}) == [9] * 4
    assert world.run(blocks_computed, {"window": (1, 0)}) == [3, 4, 4, 4]
    assert world.run(blocks_computed, {"kv_lengths": [8, 3]}) == [2] * 4


def order_of_events():
    events, start, wait = [], dist.batch_isend_irecv, peers.Transfer.wait

    def noting(event, function):
        return lambda *args: (events.append(event), function(*args))[1]

    with (
        watch_kernels() as spy,
        mock.patch.object(dist, "batch_isend_irecv", noting("(", start)),
        mock.patch.object(peers.Transfer, "wait", noting(")", wait)),
    ):
        for kernel in (spy.forward, spy.backward):
            kernel.side_effect = noting("x", kernel.side_effect)
        ring_attention(*qkv(queries=8, keys=8), group=groups[3]).sum().backward()
    return "".join(events)


def test_transfers_overlap_the_arithmetic(world):
    forward, backward = "(xxxx)(xxxx)xxxx", "(xxxx)(xxxx()xxxx)()"
    assert world.run(order_of_events, ranks=MEMBERS[3]) == [forward + backward] * 3


@given(st.integers(0, 200), st.integers(1, 9))
def test_the_chunks_cover_any_length_evenly(length, ranks):
    chunks = sorted(chunk for rank in range(ranks) for chunk in zigzag.chunks(length, rank, ranks))
    assert [i for c in chunks for i in range(c.start, c.start + c.size)] == list(range(length))
    shares = [zigzag.shard_length(length, rank, ranks) for rank in range(ranks)]
    assert max(shares) - min(shares) <= 1


def split_and_rejoin(size):
    group = groups[size]
    for length in (0, 1, 5, 24, 31):
        x = randn(2, length, 3, grad=True)
        mine = positions(length, group)
        assert_close(shard(x, -2, group), x[:, mine])
        for whole in (x, x > 0, x.bfloat16(), (9 * x).short()):
            assert torch.equal(unshard(shard(whole, 1, group), -2, group), whole)
        local = shard(x, 1, group)
        assert_close(torch.autograd.grad(unshard(local, 1, group), local, x)[0], local)
    return positions(8, group).tolist()


@each_size
def test_shard_unshard_and_positions(world, size):
    found = world.run(split_and_rejoin, size, ranks=MEMBERS[size])
    assert size != 2 or found == [[0, 1, 6, 7], [2, 3, 4, 5]]


ODD_ONE_OUT = {
    "causal or window": lambda: {"causal": True},
    "dropout_p": lambda: {"dropout_p": 0.1},
    "kv_lengths": lambda: {"kv_lengths": [3, 4]},
    "sinks": lambda: {"sinks": randn(4)},
    "heads": lambda: {"q": randn(2, 2, 6, 8)},
    "dtype": lambda: dict(
        zip("qkv", (x.float() for x in qkv(2, 4, 2, 6, 6, 8, 6, False)), strict=True)
    ),
    "requires a gradient": lambda: {"k": randn(2, 2, 6, 8, grad=True)},
    "tokens of q": lambda: {"q": randn(2, 4, 9, 8)},
    "softcap must be": lambda: {"softcap": -1},
    "q must be a tensor": lambda: {"q": None},
    "takes no mask": lambda: {"mask": torch.ones(1, 1, 1, 6, dtype=torch.bool)},
    "no mask, which": lambda: {"mask": create_block_mask(noop_mask, None, None, 6, 6, "cpu")},
    "takes no bias": lambda: {"bias": randn(1, 1, 6, 6)},
    "no option 'casual'": lambda: {"casual": True},
    "backend must be": lambda: {"backend": "fast"},
}


def disagree(message):
    arguments = dict(zip("qkv", qkv(queries=6, keys=6, grad=False), strict=True))
    with pytest.raises((ValueError, TypeError), match=message):
        ring_attention(**arguments | (ODD_ONE_OUT[message]() if dist.get_rank() == 2 else {}))
    assert ring_attention(**arguments).isfinite().all()


@pytest.mark.parametrize("message", ODD_ONE_OUT)
def test_every_rank_hears_of_a_disagreement(world, message):
    world.run(disagree, message)


def refusals():
    inputs = qkv(queries=6, keys=6)
    with pytest.raises(ValueError, match=r"kv_lengths\[0\] is 25, outside 0 to 24"):
        ring_attention(*inputs, kv_lengths=[25, 1])
    with pytest.raises(ValueError, match="disagree on sinks"):
        ring_attention(*inputs, sinks=randn(4) + dist.get_rank())
    with pytest.raises(ValueError, match="disagree on the shape of x"):
        unshard(randn(2, 1 + dist.get_rank()), 0)
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(ring_attention(*inputs).sum(), inputs, create_graph=True)
    if dist.get_rank() not in MEMBERS[2]:
        with pytest.raises(ValueError, match="not a member"):
            ring_attention(*inputs, group=groups[2])


def test_refusals(world):
    world.run(refusals)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        ring_attention(*qkv())


TIMEOUT_SECONDS = 4


def lose_a_rank(how):
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=TIMEOUT_SECONDS))
    out = ring_attention(*qkv(queries=8, keys=8), group=group)
    dist.barrier()
    if dist.get_rank() == 1:
        return os._exit(1) if how == "dies" else None
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        out.sum().backward()
    return time.monotonic() - start


@pytest.mark.parametrize("how", ["dies", pytest.param("falls silent", marks=pytest.mark.full)])
def test_the_others_fail_when_a_rank_is_lost(tmp_path, how):
    world = World(3, tmp_path, timeout_seconds=60)
    try:
        first, _, last = world.run(lose_a_rank, how, may_die=[1])
    finally:
        world.close()
    assert max(first, last) < 3 * TIMEOUT_SECONDS


def crash(rank):
    if dist.get_rank() == rank:
        os._exit(3)
    return dist.get_rank()


def test_a_rank_that_crashes_fails_its_own_test_and_no_later_one(world):
    with pytest.raises(AssertionError, match="rank 2 died: status 3"):
        world.run(crash, 2)
    assert world.run(crash, None) == [0, 1, 2, 3]
