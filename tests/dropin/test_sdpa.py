import inspect
import itertools
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn import override_sdpa, sdpa
from fastattn import scaled_dot_product_attention as ours
from fastattn.backends import handover
from fastattn.conformance import assert_within_tolerance
from tests.dropin.support import passes, problems, qkv, randn, watch_kernels, with_gradients


def assert_as_torch(inputs, *args, **kwargs):
    trained = [x for x in (*inputs, *args) if torch.is_tensor(x) and x.requires_grad]
    with watch_kernels() as spy:
        found = with_gradients(ours(*inputs, *args, **kwargs), trained)
    assert passes(spy) == (1, 1)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(found, with_gradients(torch_sdpa(*inputs, *args, **kwargs), trained))


@settings(max_examples=150)
@given(st.data())
def test_every_rank_and_broadcast(data):
    def thinned(shape, keep):
        kept = shape[data.draw(st.integers(0, len(shape) - keep)) :]
        return [size if data.draw(st.integers(0, 3)) else 1 for size in kept]

    leading = data.draw(st.lists(st.integers(1, 3), max_size=4))
    queries, keys = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 5))
    tails = (queries, 3), (keys, 3), (keys, 2)
    q, k, _ = inputs = [randn(*thinned(leading, 0), *tail, grad=True) for tail in tails]
    mask_shape = thinned((q @ k.mT).shape, 0)
    kind = data.draw(st.sampled_from(["none", "causal", "bool", "float"]))
    masks = {"bool": torch.rand(mask_shape) > 0.4, "float": randn(*mask_shape, grad=True)}
    assert_as_torch(inputs, masks.get(kind), 0.0, kind == "causal", scale=0.7)


@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
@pytest.mark.parametrize(("k_heads", "v_heads"), [(2, 2), (2, 3), (1, 3), (6, 1)])
def test_grouped_heads(leading, k_heads, v_heads):
    inputs = [randn(*leading, heads, 5, 4, grad=True) for heads in (6, k_heads, v_heads)]
    assert_as_torch(inputs, enable_gqa=True)


def test_is_causal_is_top_left():
    q, k, v = qkv(kv_heads=4, queries=1, keys=8)
    assert_close(ours(q, k, v, is_causal=True), v[:, :, :1])


@pytest.mark.filterwarnings("ignore:Lower right")
@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize(("queries", "keys"), [(3, 8), (8, 3), (5, 5)])
def test_causal_bias_objects(kernels, make, queries, keys):
    inputs, bias = qkv(kv_heads=4, queries=queries, keys=keys), make(queries, keys)
    expected = torch_sdpa(*inputs, bias._materialize())
    assert_close(ours(*inputs, bias), expected)
    assert [problem.mask for problem in problems(kernels)] == [None]
    with override_sdpa():
        assert_close(torch_sdpa(*inputs, bias), expected)
    assert kernels.forward.call_count == 2


def test_broadcast_inputs_are_not_copied(kernels):
    q, k, mask = randn(3, 2, 4, 5, 8), randn(5, 8), torch.rand(5, 5) > 0.5
    ours(q, k, k, mask)
    (problem,) = problems(kernels)
    assert (problem.k.data_ptr(), problem.k.stride(0)) == (k.data_ptr(), 0)
    assert problem.mask.shape == (1, 1, 5, 5)


def test_autocast_casts_as_torch_does():
    q, k, v = (tensor.bfloat16() for tensor in qkv(kv_heads=4, grad=False))
    with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
        found, theirs = (f(q.float(), k.float(), v) for f in (ours, torch_sdpa))
    assert found.dtype == theirs.dtype == torch.bfloat16
    assert_within_tolerance("out", found, torch_sdpa(q.double(), k.double(), v.double()), theirs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": [1.0]}, TypeError, "query must be a tensor"),
        ({"key": randn(8)}, ValueError, "key must be"),
        ({"key": randn(2, 2, 9, 8), "value": randn(2, 2, 9, 8)}, ValueError, "enable_gqa"),
        ({"key": randn(2, 3, 9, 8), "enable_gqa": True}, ValueError, r"\(2, 3, 9, 8\)"),
        ({"value": randn(2, 4, 6, 8)}, ValueError, r"\(2, 4, 9, 8\).*\(2, 4, 6, 8\)"),
        ({"attn_mask": torch.ones(7, 9, dtype=torch.int64)}, TypeError, "attn_mask"),
        ({"attn_mask": randn(2, 9)}, ValueError, "attn_mask"),
        ({"attn_mask": causal_lower_right(2, 9)}, ValueError, "attn_mask is for 2"),
        ({"attn_mask": causal_lower_right(7, 9), "is_causal": True}, ValueError, "is_causal"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip(("query", "key", "value"), qkv(kv_heads=4), strict=True))
    with pytest.raises(error, match=message):
        ours(**arguments | change)


def test_the_signature_is_torchs():
    names = [
        argument.name
        for argument in torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ]
    assert list(inspect.signature(ours).parameters) == [*names, "backend", "precision"]


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors_run_as_one_packed_call(kernels, holes, is_causal):
    inputs = randn(12, 4, 8, grad=True), randn(15, 2, 8, grad=True), randn(15, 2, 6, grad=True)
    q_side = ([1, 4, 6, 12], [2, 2, 4]) if holes else ([0, 3, 4, 12], [3, 1, 8])
    k_side = ([2, 7, 9, 15], [5, 1, 3]) if holes else ([0, 7, 9, 15], [7, 2, 6])
    q_index, k_index = ([torch.tensor(x) for x in side][: 1 + holes] for side in (q_side, k_side))
    nested = [
        torch.nested.nested_tensor_from_jagged(values, *index).transpose(1, 2)
        for values, index in zip(inputs, (q_index, k_index, k_index), strict=True)
    ]
    out = ours(*nested, is_causal=is_causal, enable_gqa=True)
    assert out.shape[:3] == nested[0].shape[:3]

    def sequences(values, side):
        return [values[start : start + n].transpose(0, 1) for start, n in zip(*side, strict=False)]

    each = zip(*map(sequences, inputs, (q_side, k_side, k_side)), strict=True)
    expected = [torch_sdpa(*one, is_causal=is_causal, enable_gqa=True) for one in each]
    found = sequences(out.transpose(1, 2).values(), q_side)
    assert_close(with_gradients(found, inputs), with_gradients(expected, inputs))
    assert [problem.is_packed for problem in problems(kernels)] == [True]


def test_override_covers_one_block_of_one_thread(kernels):
    inputs = qkv(kv_heads=4)
    with override_sdpa():
        found = F.scaled_dot_product_attention(*inputs), torch_sdpa(*inputs[:2], value=inputs[2])
        other = threading.Thread(target=torch_sdpa, args=inputs)
        other.start()
        other.join()
    assert_close(found, (torch_sdpa(*inputs),) * 2)
    assert kernels.forward.call_count == 2


def test_override_leaves_to_torch_what_we_have_no_kernel_for(kernels):
    inputs = qkv(kv_heads=4, dim=1100)
    with override_sdpa():
        found = torch_sdpa(*inputs)
    assert_close(found, torch_sdpa(*inputs))
    assert not kernels.forward.called


def dropping(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5).square()


def seeded_gradients(function, inputs, backward_context=torch.enable_grad):
    torch.manual_seed(1)
    copies = [tensor.detach().requires_grad_() for tensor in inputs]
    loss = function(*copies).sum()
    with backward_context():
        loss.backward()
    return [tensor.grad for tensor in copies]


def overridden(function):
    def run(*inputs):
        with override_sdpa():
            return function(*inputs)

    return run


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_context", [torch.enable_grad, override_sdpa])
def test_a_checkpoint_is_recomputed_as_it_was_run(reentrant, backward_context):
    def saved(function):
        return partial(checkpoint, function, use_reentrant=reentrant)

    gradients = partial(seeded_gradients, inputs=qkv(kv_heads=4), backward_context=backward_context)
    expected = gradients(lambda *inputs: ours(*inputs, dropout_p=0.5).square())
    assert_close(gradients(overridden(saved(dropping))), expected)
    assert_close(gradients(overridden(saved(saved(dropping)))), expected)
    assert_close(gradients(saved(overridden(dropping))), expected)
    assert_close(gradients(saved(dropping)), gradients(dropping))


def test_another_librarys_checkpoint_keeps_one_dropout_mask():
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            return dropping(*inputs)

    inputs = qkv(kv_heads=4)
    torch.manual_seed(1)
    found = overridden(Recomputed.apply)(*inputs)
    torch.manual_seed(1)
    assert_close(found, dropping(*inputs))


def test_override_under_the_compiler(kernels):
    inputs = qkv(kv_heads=4)
    function = torch.compile(lambda *x: torch_sdpa(*x), fullgraph=True, backend="aot_eager")
    assert_close(overridden(function)(*inputs), torch_sdpa(*inputs))
    inside = torch.compile(overridden(torch_sdpa), fullgraph=True, backend="aot_eager")
    assert_close(inside(*inputs), torch_sdpa(*inputs))
    assert kernels.forward.call_count == 2


def test_only_unmasked_calls_of_converted_code_are_left_to_torch(kernels):
    inputs, x = qkv(kv_heads=4), torch.randn(5, 2, 8)
    padding = torch.rand(2, 5) > 0.5
    converted = fastattn.patch(torch.nn.MultiheadAttention(8, 2))
    with mock.patch.object(handover, "why_torch", lambda q, k, v, work, p: work != "masked"):
        overridden(partial(torch_sdpa, is_causal=True))(*inputs)
        converted(x, x, x, need_weights=False)
        assert not kernels.forward.called
        overridden(torch_sdpa)(*inputs, torch.rand(7, 9) > 0.5)
        converted(x, x, x, padding, need_weights=False)
        ours(*inputs)
        fastattn.nn.MultiheadAttention(8, 2)(x, x, x, need_weights=False)
    assert kernels.forward.call_count == 4


def layouts(*shape):
    """The same values with the axes in every order in memory, and some with gaps or repeats."""
    x = torch.randn(shape)
    for order in itertools.permutations(range(len(shape))):
        yield x.permute(order).contiguous().permute(*map(order.index, range(len(shape))))
    yield x[:1].expand(shape)
    yield torch.randn(*shape[:-1], 3 * shape[-1])[..., : shape[-1]]


@pytest.mark.parametrize("shape", [(2, 4, 6, 8), (4, 6, 8), (6, 8), (2, 3, 1, 6, 8)])
@pytest.mark.parametrize(
    "kind", ["dense", "dropout", "narrow v", "mask", "3-d mask", "trained mask", "one key head"]
)
def test_the_output_has_torch_s_strides(shape, kind):
    options = {
        "dropout": {"dropout_p": 0.1},
        "mask": {"attn_mask": torch.rand(6, 6) > 0.3},
        "3-d mask": {"attn_mask": torch.randn((1,) * (len(shape) > 2) + (6, 6))},
        "trained mask": {"attn_mask": torch.randn(6, 6, requires_grad=True)},
    }.get(kind, {})
    for q in layouts(*shape):
        k = q[..., :1, :, :] if kind == "one key head" and q.dim() > 2 else q
        v = k[..., :4] if kind == "narrow v" else k
        theirs = F.scaled_dot_product_attention(q, k, v, **options)
        axes = [axis for axis, size in enumerate(theirs.shape) if size > 1]
        for _ in ("validated", "from its plan"):
            ours = fastattn.scaled_dot_product_attention(q, k, v, **options)
            assert [ours.stride(axis) for axis in axes] == [theirs.stride(axis) for axis in axes]


@pytest.mark.parametrize("from_inference_mode", [False, True])
@pytest.mark.parametrize(("rank", "dtype"), [(4, torch.bool), (5, torch.bool), (5, torch.float64)])
def test_what_torch_does_not_keep_may_be_changed_in_place(rank, dtype, from_inference_mode):
    """Every release of torch fuses rank 4, and runs its formula on rank 5."""
    x = torch.randn((1, 2, 2, 6, 8)[-rank:], dtype=torch.float64, requires_grad=True)

    def gradient(function):
        with torch.inference_mode(from_inference_mode):
            mask = torch.ones(6, 6).tril().to(dtype)
        total = 0
        for step in range(3):
            out = function(x, x, x, mask)
            total = total + (out.add_(x) if rank == 5 else out).square().sum()
            with torch.inference_mode(from_inference_mode):
                mask[step + 1 :, step] = 0
        return torch.autograd.grad(total, x)

    assert_close(
        gradient(fastattn.scaled_dot_product_attention), gradient(F.scaled_dot_product_attention)
    )


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("of_q", "of_k"), [((4,), (4,)), ((), ()), ((2, 4), (1, 4)), ((2, 4), (1,)), ((1,), (2, 4))]
)
@pytest.mark.parametrize("queries", [1, 70])
def test_other_ranks_and_broadcasts_are_validated_once(of_q, of_k, autocast, queries):
    with (
        mock.patch.object(sdpa, "from_options", wraps=sdpa.from_options) as validator,
        torch.autocast("cpu", torch.float16, autocast),
    ):
        for keys in (5, 6, 200):
            q, (k, v) = torch.randn(*of_q, queries, 8), torch.randn(2, *of_k, keys, 8)
            bias, near = torch.randn(queries, keys), 1e-2 if autocast else 1e-5
            assert_close(ours(q, k, v, bias), torch_sdpa(q, k, v, bias), rtol=0, atol=near)
    assert validator.call_count == 1
