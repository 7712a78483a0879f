"""DistributedDataParallel, FSDP, DTensors and torch's context_parallel."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.testing import assert_close

import fastattn
from tests.distributed.world import mesh
from tests.dropin.support import naive, passes, problems, qkv, randn, watch_kernels


def data_parallel(kind):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 8, 0.0, batch_first=True, norm_first=True)
    stock, x, padding = layer.double(), randn(4, 6, 16), torch.arange(6) > torch.arange(4)[:, None]
    model = copy.deepcopy(stock)
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(fastattn.patch(model))
    else:
        if kind == "patch, then fsdp":
            fastattn.patch(model)
        fully_shard(model.self_attn, mesh=mesh(4))
        fastattn.patch(fully_shard(model, mesh=mesh(4)))
    mine = slice(dist.get_rank(), dist.get_rank() + 1)
    with watch_kernels() as spy:
        model(x[mine], src_key_padding_mask=padding[mine]).square().mean().backward()
    stock(x, src_key_padding_mask=padding).square().mean().backward()
    found = [p.grad if kind == "ddp" else p.grad.full_tensor() for p in model.parameters()]
    assert_close(found, [parameter.grad for parameter in stock.parameters()])
    assert passes(spy) == (1, 1)


@pytest.mark.parametrize("kind", ["ddp", "patch, then fsdp", "fsdp, then patch"])
def test_data_parallel_gradients_match_one_process(world, kind):
    world.run(data_parallel, kind)


def on_dtensors(axes, batch, heads, kv_heads):
    grid = mesh(4) if len(axes) == 1 else mesh(2, 2)
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    inputs = qkv(batch, heads, kv_heads)
    tables = {
        "bias": randn(1, heads, 7, 9, grad=True),
        "relative_bias": randn(heads, 5, grad=True),
        "sinks": randn(heads, grad=True),
    }
    options = tables | {"causal": True, "return_lse": True, "alibi_slopes": torch.rand(heads)}
    options |= {"mask": torch.rand(batch, 1, 7, 9) > 0.2, "kv_lengths": torch.randint(9, (batch,))}
    spread = [distribute_tensor(x.detach(), grid, placements).requires_grad_() for x in inputs]
    with watch_kernels() as spy:
        out, lse = fastattn.attention(*spread, **options)
    assert list(out.placements) == placements
    assert all(problem.q.shape == spread[0].to_local().shape for problem in problems(spy))

    def results(out, lse, inputs):
        loss = out.square().sum() + lse.sin().sum()
        return [out, lse, *torch.autograd.grad(loss, [*inputs, *tables.values()])]

    found = results(out.full_tensor(), lse.full_tensor(), spread)
    found[2:5] = [gradient.full_tensor() for gradient in found[2:5]]
    assert_close(found, results(*naive(*inputs, **options), inputs))
    return spy.forward.call_count


@pytest.mark.parametrize(
    ("axes", "batch", "heads", "kv_heads"),
    [
        ((0,), 5, 4, 2),
        ((1,), 2, 8, 4),
        ((1,), 2, 4, 1),
        ((1,), 1, 6, 6),
        ((0, 1), 2, 4, 2),
        ((None, 1), 2, 4, 2),
    ],
)
def test_dtensors_sharded_by_batch_or_head(world, axes, batch, heads, kv_heads):
    assert sum(world.run(on_dtensors, axes, batch, heads, kv_heads)) >= 3


def compiled_on_dtensors():
    q, k, v = qkv(kv_heads=4, grad=False)
    spread = [distribute_tensor(x, mesh(4), [Shard(1)]).requires_grad_() for x in (q, k, v)]
    out = torch.compile(fastattn.attention, fullgraph=True, backend="aot_eager")(*spread)
    (found,) = torch.autograd.grad(out.full_tensor().square().sum(), spread[0])
    assert_close(found.full_tensor(), torch.func.grad(lambda q: naive(q, k, v).square().sum())(q))


@pytest.mark.full
def test_dtensors_under_the_compiler(world):
    world.run(compiled_on_dtensors)


def dropout_on_dtensors():
    x = distribute_tensor(randn(1, 1, 9, 4).repeat(1, 2, 1, 1), mesh(2, 2), [Replicate(), Shard(1)])
    torch.manual_seed(dist.get_rank())
    return fastattn.scaled_dot_product_attention(x, x, x, dropout_p=0.5).to_local().tolist()


def test_replicas_drop_alike_and_shards_do_not(world):
    first, second, first_again, second_again = world.run(dropout_on_dtensors)
    assert first == first_again != second == second_again


def never_the_local_shard_alone():
    q, k, v = qkv(2, 4, 4, 16, 16, 8, 8, grad=False)
    by_head, by_position = (
        [distribute_tensor(x, mesh(4), [Shard(d)]) for x in (q, k, v)] for d in (1, 2)
    )
    for function in (fastattn.attention, fastattn.scaled_dot_product_attention):
        for inputs in (by_position, (by_head[0], *by_position[1:])):
            with pytest.raises(ValueError, match="ring_attention"):
                function(*inputs)
    with pytest.raises(TypeError, match="all be DTensors"):
        fastattn.attention(by_head[0], k, v)
    with pytest.raises(ValueError, match="2 heads of k do not divide among 4"):
        fastattn.attention(by_head[0], *[distribute_tensor(k[:, :2], mesh(4))] * 2)
    with pytest.raises(TypeError, match="no DTensor"):
        fastattn.distributed.ring_attention(*by_position)

    module, x = fastattn.nn.MultiheadAttention(8, 2), torch.randn(4, 1, 8)
    compiled = torch.compile(fastattn.attention, backend="eager", disable=dist.get_rank() > 0)
    compiled(q[:, :, :4].clone(), k[:, :, :4].clone(), v[:, :, :4].clone())
    with context_parallel(mesh(4), buffers=[q, k, v], buffer_seq_dims=[2, 2, 2]):
        for function in (fastattn.attention, fastattn.scaled_dot_product_attention, compiled):
            with pytest.raises(RuntimeError, match="context_parallel"):
                function(q, k, v)
        for need_weights in (False, True):
            with pytest.raises(RuntimeError, match="context_parallel"):
                module(x, x, x, need_weights=need_weights)
        with fastattn.override_sdpa(), pytest.raises(RuntimeError, match="ring_attention"):
            F.scaled_dot_product_attention(q, k, v)
    assert_close(fastattn.attention(q, k, v), naive(q, k, v))


def test_a_split_sequence_is_refused(world):
    world.run(never_the_local_shard_alone)
