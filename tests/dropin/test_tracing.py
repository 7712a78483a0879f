"""torch.compile, torch.export, torch.jit.trace and opcheck."""

import io
import warnings
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import fastattn
from fastattn import attention
from fastattn.autograd import operators
from fastattn.compat import flash_attn
from fastattn.core.arguments import Packing, build_problem
from fastattn.core.problem import differentiable_of
from tests.dropin.support import naive, passes, qkv, randn, with_gradients

compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiling_once(examples):
    yield examples[0]
    with torch.compiler.set_stance("fail_on_recompile"):
        yield from examples[1:]


def many_options(function, q, k, v, bias, table, sinks, mask, lengths):
    options = {"bias": bias, "relative_bias": table, "sinks": sinks, "mask": mask, "softcap": 4.0}
    return function(
        q, k, v, causal=True, window=(5, None), kv_lengths=lengths, return_lse=True, **options
    )


def many_inputs(batch, queries, keys):
    trained = randn(1, 4, queries, keys, grad=True), randn(4, 5, grad=True), randn(4, grad=True)
    fixed = torch.rand(batch, 1, 1, keys) > 0.2, torch.randint(1, keys, (batch,))
    return *qkv(batch, queries=queries, keys=keys), *trained, *fixed


def test_dynamic_shapes_compile_once(kernels):
    function = compiled(partial(many_options, attention), dynamic=True)
    for sizes in compiling_once([(3, 7, 9), (5, 20, 11), (2, 13, 70)]):
        inputs = many_inputs(*sizes)
        expected = with_gradients(many_options(naive, *inputs), inputs[:6])
        assert_close(with_gradients(function(*inputs), inputs[:6]), expected)
    assert passes(kernels) == (3, 3)


def test_one_tensor_as_q_k_and_v_and_bad_values():
    function = compiled(lambda x, lengths: attention(x, x, x, kv_lengths=lengths))
    x, lengths = randn(2, 2, 5, 4, grad=True), torch.tensor([5, 2])
    expected = with_gradients(naive(x, x, x, kv_lengths=lengths), [x])
    assert_close(with_gradients(function(x, lengths), [x]), expected)
    with pytest.raises(ValueError, match=r"kv_lengths\[1\] is 6"):
        function(x, torch.tensor([5, 6]))


def test_inductor_draws_two_masks_and_reuses_them_in_backward():
    def twice(q, k, v):
        q = q.transpose(1, 2)
        return attention(q, k, v, dropout_p=0.5), attention(q, k, v, dropout_p=0.5)

    q, k = randn(1, 16, 2, 8, grad=True), randn(1, 2, 16, 8, grad=True)
    v = torch.eye(16, dtype=q.dtype).repeat(1, 2, 1, 1).requires_grad_()
    # With v the identity, an output is the dropped weights themselves.
    first, second = torch.compile(twice, fullgraph=True)(q, k, v)
    assert 0.35 < ((first == 0) == (second == 0)).double().mean() < 0.65
    weights = fastattn.attention_weights(q.transpose(1, 2), k)
    expected = [(weights * 2 * (out != 0)) @ v for out in (first, second)]
    assert_close(with_gradients((first, second), (q, k, v)), with_gradients(expected, (q, k, v)))


def test_compiled_packed_batch():
    function = partial(fastattn.varlen_attention, causal=True)
    traced = compiled(function, dynamic=True)
    for edges in compiling_once([[0, 3, 3, 6, 10], [0, 20, 21, 22, 23, 30]]):
        inputs = [randn(edges[-1], 2, 4, grad=True) for _ in range(3)]
        arguments = *inputs, torch.tensor(edges), torch.tensor(edges)
        expected = with_gradients(function(*arguments), inputs)
        assert_close(with_gradients(traced(*arguments), inputs), expected)


def test_compiled_call_moves_lengths_to_the_device():
    function = compiled(lambda x, n: attention(x, x, x, q_lengths=n, kv_lengths=[5, 2]))
    out = function(torch.empty(2, 2, 5, 4, device="meta"), torch.tensor([3, 4]))
    assert (out.shape, out.is_meta) == ((2, 2, 5, 4), True)


def test_compiled_flash_attn():
    def step(x, k_cache, v_cache, starts):
        x = flash_attn.flash_attn_func(x, x, x, causal=True, window_size=(2, -1))
        return flash_attn.flash_attn_with_kvcache(x, k_cache, v_cache, x, x, cache_seqlens=starts)

    x, starts = randn(2, 5, 2, 4), torch.tensor([3, 0])
    caches = randn(2, 9, 2, 4), randn(2, 9, 2, 4)
    twins = [cache.clone() for cache in caches]
    assert_close(compiled(step)(x, *caches, starts), step(x, *twins, starts))
    assert_close(list(caches), twins)


def test_compiled_autocast():
    q, k, v = (tensor.detach().float() for tensor in qkv())
    with torch.autocast("cpu", torch.bfloat16):
        found = compiled(attention)(q, k, v.bfloat16())
    assert_close(found, attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


@pytest.mark.full
def test_compiled_transforms():
    q, k, v = qkv(grad=False)

    def transformed(f):
        per_sample = torch.vmap(torch.func.grad(lambda q: f(q, k, v).square().sum()))
        return per_sample(torch.stack([q, -q])), torch.func.jvp(
            lambda k: f(q, k, v), (k,), (k * k,)
        )

    assert_close(compiled(transformed)(attention), transformed(naive))


@pytest.mark.full
def test_compiled_patched_layer(kernels):
    layer = torch.nn.TransformerDecoderLayer(16, 2, 8, dropout=0.0, dtype=torch.float64)
    traced = compiled(fastattn.patch(layer), dynamic=True)
    for length in compiling_once([5, 12]):
        x, memory = randn(length, 3, 16, grad=True), randn(length + 2, 3, 16, grad=True)
        masks = {
            "tgt_mask": torch.ones(length, length, dtype=torch.bool).triu(1),
            "tgt_key_padding_mask": torch.arange(length) >= torch.tensor([[5], [2], [4]]),
        }
        found = with_gradients(traced(x, memory, **masks), (x, memory))
        assert_close(found, with_gradients(layer(x, memory, **masks), (x, memory)))
    assert passes(kernels) == (8, 8)


def test_compiled_module(kernels):
    module = fastattn.nn.MultiheadAttention(16, 2, dropout=0.3, dtype=torch.float64)
    x, padding = randn(5, 3, 16, grad=True), torch.arange(5) >= torch.tensor([[5], [2], [4]])

    def seeded(function):
        torch.manual_seed(1)
        return with_gradients(function(x, x, x, padding, False), [x, *module.parameters()])

    assert_close(seeded(compiled(module)), seeded(module))
    assert passes(kernels) == (2, 2)


class Model(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return fastattn.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.full)])
def test_export_keeps_shapes_free_and_every_derivative(strict):
    batch, queries, keys = torch.export.dims("batch", "queries", "keys")
    by_key = {0: batch, 2: keys}
    shapes = ({0: batch, 2: queries}, by_key, by_key, {0: queries, 1: keys})
    example = *qkv(grad=False), torch.rand(7, 9) > 0.3
    file = io.BytesIO()
    program = torch.export.export(Model(), example, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    assert operators.forward in [node.target for node in program.graph.nodes]
    file.seek(0)
    loaded = torch.export.load(file).module()

    q, k, v = inputs = qkv(3, queries=11, keys=11)
    mask = torch.rand(11, 11) > 0.3
    expected = partial(naive, mask=mask[None, None])
    assert_close(
        with_gradients(loaded(*inputs, mask), inputs), with_gradients(expected(*inputs), inputs)
    )
    found = torch.func.jvp(lambda q: loaded(q, k, v, mask), (q,), (q * q,))
    assert_close(found, torch.func.jvp(lambda q: expected(q, k, v), (q,), (q * q,)))


def test_a_jit_trace_runs_on_other_shapes():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(lambda q, k, v: attention(q, k, v, causal=True), qkv(grad=False))
    inputs = qkv(3, queries=4, keys=30)
    assert_close(traced(*inputs), naive(*inputs, causal=True))


def example_problem(layout):
    q, k, v, bias, table, sinks, mask, lengths = many_inputs(2, 7, 9)
    if layout == "dense":
        q = q.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
        options = {"bias": bias, "relative_bias": table, "sinks": sinks, "mask": mask}
        return build_problem(q, k, v, kv_lengths=lengths, dropout_p=0.3, **options)
    if layout == "packed":
        return build_problem(*qkv(1), Packing([0, 2, 7], [0, 5, 9]), causal=True)
    return build_problem(*qkv(keys=16, grad=False), None, torch.tensor([[1], [0]]))


@pytest.mark.parametrize(
    "layout", ["dense", *(pytest.param(n, marks=pytest.mark.full) for n in ("packed", "paged"))]
)
def test_opcheck(layout):
    problem = example_problem(layout)
    torch.library.opcheck(operators.forward, tuple(problem))
    if layout != "paged":
        fields = [field.detach() if torch.is_tensor(field) else field for field in problem]
        out, lse, stats = operators.forward(*fields)
        upstream = out, stats, torch.randn_like(out), torch.randn_like(lse)
        wanted = [tensor is not None for tensor in differentiable_of(problem)]
        torch.library.opcheck(operators.backward, (*upstream, wanted, *fields))
