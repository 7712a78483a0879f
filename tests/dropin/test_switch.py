"""`enable` and `disable`, and what the hook in torch's dispatcher leaves alone."""

import os
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import attention as torch_attention
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastattn
from tests.dropin.support import naive, qkv, randn, with_gradients


@pytest.fixture
def enabled():
    fastattn.enable()
    yield
    fastattn.disable()


def backends_of(report):
    return [(call.backend, call.step) for call in report.calls]


def in_a_thread(function, *args):
    found = []
    thread = threading.Thread(target=lambda: found.append(function(*args)))
    thread.start()
    thread.join()
    return found[0]


def in_inference_mode(function, *args):
    with torch.inference_mode():
        return function(*args).clone()


def compiled(function, *args):
    return torch.compile(function, fullgraph=True, backend="aot_eager")(*args)


def per_sample(function, *args):
    gradient = torch.func.grad(lambda *x: function(*x).square().sum())
    return torch.vmap(gradient)(*(x[:, None] for x in args))


WAYS = {
    "ordinary": lambda function, *args: function(*args),
    "thread": in_a_thread,
    "inference mode": in_inference_mode,
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "compiled": compiled,
    "vmap": lambda function, *args: torch.vmap(function)(*args),
    "per-sample gradients": per_sample,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("way", WAYS)
def test_enable_reaches_every_call_and_disable_undoes_it(way):
    inputs = qkv(kv_heads=4, value_dim=8)

    def function(q, k, v):
        return torch_sdpa(q, k, v, is_causal=True)

    def run():
        with fastattn.report() as report:
            out = WAYS[way](function, *inputs)
            is_leaf = not out.requires_grad or way == "per-sample gradients"
            found = out if is_leaf else with_gradients(out, inputs)
        return found, {call.backend for call in report.calls} - {"torch"}

    expected, before = run()
    fastattn.enable()
    try:
        found, during = run()
    finally:
        fastattn.disable()
    assert_close(found, expected)
    assert (before, during, run()[1]) == (set(), {"cpu"}, set())


def test_it_reaches_stock_modules_biases_dropout_and_autocast(enabled):
    (q, k, v), bias = qkv(), randn(1, 4, 7, 9, grad=True)
    x, stock = torch.randn(5, 2, 8), nn.MultiheadAttention(8, 2, dropout=0.5)
    with fastattn.report() as report:
        out = torch_sdpa(q, k, v, bias, enable_gqa=True)
        found = with_gradients(out, [q, bias])
        with torch.autocast("cpu", torch.bfloat16):
            assert stock(x, x, x, need_weights=False)[0].dtype == torch.bfloat16
    assert_close(found, with_gradients(naive(q, k, v, bias=bias), [q, bias]))
    assert backends_of(report) == [("cpu", "forward"), ("cpu", "backward"), ("cpu", "forward")]


def test_jagged_tensors_are_reached(enabled):
    parts = [randn(n, 2, 8) for n in (3, 6)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    found = torch_sdpa(x, x, x, is_causal=True).transpose(1, 2).unbind()
    for part, out in zip(parts, found, strict=True):
        part = part.transpose(0, 1)[None]
        assert_close(out, naive(part, part, part, causal=True)[0].transpose(0, 1))


def test_bad_calls_raise_torchs_own_errors(enabled):
    q, k, v = qkv(kv_heads=4)
    for inputs in ((q, k[..., :3], v), (q, k.float(), v), (q[0, 0, 0],) * 3):
        with pytest.raises(RuntimeError):
            torch_sdpa(*inputs)


def test_a_foreign_tensor_subclass_stays_with_torch(enabled):
    from torch.utils._pytree import tree_map_only

    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            made = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
            made.inner = inner
            return made

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            assert func.namespace == "aten"
            args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
            return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))

    inputs = qkv(kv_heads=4, value_dim=8, grad=False)
    assert_close(torch_sdpa(*map(Wrapper, inputs)).inner, naive(*inputs))


def test_torchs_registry_offers_the_switch():
    inputs = qkv(kv_heads=4, grad=False)
    assert "fastattn" in torch_attention.list_flash_attention_impls()
    with fastattn.report() as report:
        torch_attention.activate_flash_attention_impl("fastattn")
        torch_sdpa(*inputs)
        torch_attention.restore_flash_attention_impl()
        torch_sdpa(*inputs)
    assert [call.backend for call in report.calls] == ["cpu", "torch"]


def test_an_export_keeps_torchs_operator_while_the_hook_is_in(enabled):
    class Model(nn.Module):
        def forward(self, q, k, v):
            return torch_sdpa(q, k, v)

    program = torch.export.export(Model(), qkv(kv_heads=4, grad=False))
    for each in (program, program.run_decompositions({})):
        assert "aten.scaled_dot_product_attention" in str(each.graph)


@pytest.mark.full
def test_the_compilers_cache_on_disk_keeps_the_two_states_apart(tmp_path):
    script = """
import sys, torch
if sys.argv[1] == "on":
    import fastattn
    fastattn.enable()
function = torch.compile(lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q))
function(torch.ones(1, 2, 8, 8))
with torch.profiler.profile() as profile:
    function(torch.ones(1, 2, 8, 8))
print(any("fastattn" in event.name for event in profile.events()))
"""
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    found = [
        subprocess.check_output([sys.executable, "-c", script, state], env=environment, text=True)
        for state in ("on", "off", "on")
    ]
    assert found == ["True\n", "False\n", "True\n"]


Q_LENGTHS, K_LENGTHS = (5, 0, 70, 9), (8, 3, 70, 4)


def edges(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def each_sequence(q, k, v, used=K_LENGTHS, **options):
    outs = []
    parts = zip(q.split(Q_LENGTHS), k.split(K_LENGTHS), v.split(K_LENGTHS), used, strict=True)
    for q, k, v, keys in parts:
        one = [x.transpose(0, 1)[None] for x in (q, k[:keys], v[:keys])]
        outs.append(naive(*one, **options)[0].transpose(0, 1))
    return torch.cat(outs)


@pytest.fixture
def varlen(enabled):
    from torch.nn.attention import varlen

    return varlen


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 2)])
@pytest.mark.parametrize("way", ["ordinary", "compiled"])
def test_torchs_varlen_attn_runs_on_a_cpu(varlen, window, way):
    inputs = [torch.randn(sum(n), 2, 8).requires_grad_() for n in (Q_LENGTHS, K_LENGTHS, K_LENGTHS)]
    packing = edges(Q_LENGTHS), edges(K_LENGTHS), 70, 70

    def function(*x):
        return varlen.varlen_attn(*x, *packing, window_size=window, scale=0.3)

    out = WAYS[way](function, *inputs)
    fastattn.disable()
    sides = tuple(None if side < 0 else side for side in window)
    expected = each_sequence(*inputs, window=sides, scale=0.3)
    assert_close(with_gradients(out, inputs), with_gradients(expected, inputs))


def test_varlen_attn_with_grouped_heads_used_lengths_and_pages(varlen):
    if not hasattr(varlen, "varlen_attn_out"):
        pytest.skip("this torch has none of these options")
    q, (k, v), used = randn(84, 4, 8), randn(2, 85, 2, 8), torch.tensor([6, 3, 50, 1]).int()
    expected = each_sequence(q, k, v, used, causal=True)
    options = {"window_size": (-1, 0), "enable_gqa": True, "seqused_k": used}
    found = varlen.varlen_attn(q, k, v, edges(Q_LENGTHS), edges(K_LENGTHS), 70, 70, **options)
    assert_close(found, expected)

    pages = torch.zeros(2, 4, 80, 2, 8, dtype=q.dtype)
    for b, part in enumerate(torch.stack([k, v]).split(K_LENGTHS, 1)):
        pages[:, b, : part.shape[1]] = part
    pages, table = pages.view(2, 20, 16, 2, 8).flip(1), 19 - torch.arange(20).view(4, 5).int()
    out = torch.empty_like(q)
    varlen.varlen_attn_out(
        out, q, *pages, edges(Q_LENGTHS), None, 70, 70, block_table=table, **options
    )
    assert_close(out, expected)
