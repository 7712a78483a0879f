import copy
import io
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import fastattn
from fastattn.conformance import assert_within_tolerance
from fastattn.core import buffers
from fastattn.nn import MultiheadAttention
from tests.dropin.support import Doubled, passes, problems, randn, watch_kernels, with_gradients

pytestmark = [
    pytest.mark.filterwarnings("ignore:Support for mismatched"),
    pytest.mark.filterwarnings("ignore:.*nested.tensor"),
]


def randomised(module):
    for parameter in module.double().parameters():
        nn.init.normal_(parameter, std=0.3)
    return module


def pair(**options):
    stock = randomised(nn.MultiheadAttention(12, 3, **options))
    ours = MultiheadAttention(12, 3, **options, dtype=torch.float64)
    ours.load_state_dict(stock.state_dict())
    stock.load_state_dict(ours.state_dict())
    return ours, stock


def make_mask(kind, shape):
    blocked = torch.rand(shape) > 0.6
    blocked[..., 0] = False
    if kind in ("bool", None):
        return blocked if kind else None
    values = randn(*shape) if kind == "trained" else torch.zeros(shape, dtype=torch.float64)
    return values.masked_fill(blocked, -math.inf).requires_grad_(kind == "trained")


MASKS = st.sampled_from([None, "bool", "hiding", "trained"])
FLAGS = ("bias", "add_bias_kv", "add_zero_attn", "batch_first")


@settings(max_examples=200)
@given(
    flags=st.fixed_dictionaries(dict.fromkeys(FLAGS, st.booleans())),
    sharing=st.sampled_from(["self", "memory", "apart", "other widths"]),
    batch=st.sampled_from([None, 1, 2]),
    kinds=st.tuples(MASKS, MASKS),
    layout=st.sampled_from(["shared", "per head", "causal"]),
    weights=st.sampled_from([None, None, "averaged", "per head"]),
)
def test_multihead_attention_matches_torch(flags, sharing, batch, kinds, layout, weights):
    widths = {"kdim": 5, "vdim": 7} if sharing == "other widths" else {}
    modules = pair(**flags, **widths)
    queries, keys = 4, 4 if sharing == "self" else 6

    def tokens(length, width):
        if batch is None:
            return randn(length, width, grad=True)
        return randn(
            *((batch, length) if flags["batch_first"] else (length, batch)), width, grad=True
        )

    query = tokens(queries, 12)
    key = query if sharing == "self" else tokens(keys, widths.get("kdim", 12))
    value = key if sharing in ("self", "memory") else tokens(keys, widths.get("vdim", 12))
    padding = make_mask(kinds[0], (keys,) if batch is None else (batch, keys))
    blocked = make_mask(kinds[1], ((batch or 1) * 3,) * (layout == "per head") + (queries, keys))
    if layout == "causal":
        blocked = torch.ones(queries, keys, dtype=torch.bool).triu(1)
    arguments = (query, key, value, padding, bool(weights), blocked, weights == "averaged")
    trained = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    with watch_kernels() as spy:
        found, expected = (
            with_gradients(m(*arguments, layout == "causal"), [*trained, *m.parameters()])
            for m in modules
        )
    assert_close(found, expected)
    assert passes(spy) == ((0, 0) if weights == "per head" else (1, 1))
    assert spy.weights.call_count == bool(weights)
    with torch.no_grad(), watch_kernels() as spy:
        assert_close(
            modules[0](*arguments, layout == "causal")[: 1 + bool(weights)],
            expected[: 1 + bool(weights)],
        )
    assert spy.forward.call_count + spy.weights.call_count == 1


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", ["bool", "hiding"])
def test_the_kernels_read_one_projection_and_unmerged_masks(kernels, batch_first, kind):
    module, x = pair(batch_first=batch_first)[0], randn(5, 5, 12)
    out, _ = module(x, x, x, make_mask(kind, (5, 5)), False, make_mask(kind, (5, 5)))
    (problem,) = problems(kernels)
    assert len({tensor.untyped_storage().data_ptr() for tensor in problem[:3]}) == 1
    assert {problem.mask.shape, problem.bias.shape} == {(5, 1, 1, 5), (1, 1, 5, 5)}
    assert out.is_contiguous()
    written = buffers.new_output(problem)
    assert (written.transpose(1, 2) if batch_first else written.permute(2, 0, 1, 3)).is_contiguous()


def test_every_mode_agrees_on_a_fully_masked_head_and_a_float_bias():
    module, x = pair(batch_first=True)[0], randn(2, 5, 12)
    bias = randn(6, 5, 5)
    bias[1] = -math.inf
    expected, _ = module(x, x, x, attn_mask=bias, need_weights=False)
    assert expected.isfinite().all()
    assert_close(module(x, x, x, attn_mask=bias)[0], expected)
    with torch.no_grad():
        for need_weights in (False, True):
            assert_close(module.eval()(x, x, x, None, need_weights, bias)[0], expected)


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_acts_only_in_training(need_weights):
    (module, stock), x = pair(dropout=0.5), randn(5, 2, 12)
    expected = stock.eval()(x, x, x)[0]
    assert not torch.allclose(module(x, x, x, need_weights=need_weights)[0], expected)
    assert_close(module.eval()(x, x, x, need_weights=need_weights)[0], expected)


@pytest.mark.parametrize("options", [{"add_bias_kv": True}, {"kdim": 5, "vdim": 5}])
@pytest.mark.parametrize("need_weights", [False, True])
def test_grouped_heads_equal_repeated_weights(options, need_weights):
    grouped = randomised(MultiheadAttention(16, 4, num_kv_heads=2, **options))
    state = grouped.state_dict()

    def repeated(tensor, axis=0):
        return tensor.unflatten(axis, (2, 4)).repeat_interleave(2, axis).flatten(axis, axis + 1)

    for name, tensor in state.items():
        if name.startswith("in_proj"):
            state[name] = torch.cat([tensor[:16], repeated(tensor[16:24]), repeated(tensor[24:])])
        elif name[:2] in ("k_", "v_", "bi"):
            state[name] = repeated(tensor, 2 if name.startswith("bias") else 0)
    stock = nn.MultiheadAttention(16, 4, **options).double()
    stock.load_state_dict(state)
    x, memory = randn(3, 2, 16), randn(6, 2, options.get("kdim", 16))
    arguments = x, memory, memory, None, need_weights
    assert_close(grouped(*arguments), stock(*arguments))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": randn(4, 2, 11)}, ValueError, "query must have shape"),
        ({"key": randn(4, 3, 12)}, ValueError, "key must have shape"),
        ({"value": randn(5, 2, 12)}, ValueError, "value must have shape"),
        ({"attn_mask": randn(2, 4, 4)}, ValueError, "attn_mask must have shape"),
        ({"key_padding_mask": randn(4, 2)}, ValueError, "key_padding_mask must have shape"),
        ({"key_padding_mask": torch.ones(2, 4).long()}, TypeError, "bool or float"),
        ({"is_causal": True}, RuntimeError, "attn_mask"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        pair()[0](**dict.fromkeys(("query", "key", "value"), randn(4, 2, 12)) | change)


def test_grouped_heads_must_divide():
    with pytest.raises(ValueError, match="num_kv_heads"):
        MultiheadAttention(12, 3, num_kv_heads=2)


def transformer(**options):
    return randomised(nn.Transformer(16, 2, 2, 1, 8, dropout=0.0, **options))


def batch_for(model, padded=True):
    source, target = randn(3, 7, 16), randn(3, 5, 16)
    if not model.batch_first:
        source, target = source.transpose(0, 1), target.transpose(0, 1)
    inputs = {"src": source, "tgt": target, "tgt_mask": torch.ones(5, 5).triu(1).bool()}
    if padded:
        # The decoder is left to read the encoder's padding, which torch zeroes in some modes.
        inputs["src_key_padding_mask"] = torch.arange(7) >= torch.tensor([[6], [2], [4]])
        inputs["tgt_key_padding_mask"] = torch.arange(5) >= torch.tensor([[1], [5], [3]])
    return inputs


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True}, {"batch_first": True, "norm_first": True, "activation": "gelu"}],
)
def test_patched_transformer_matches_in_training_and_eval(kernels, options, padded):
    stock = transformer(**options)
    models, inputs = (fastattn.patch(copy.deepcopy(stock)), stock), batch_for(stock, padded)
    assert_close(*(with_gradients(model(**inputs), model.parameters()) for model in models))
    assert passes(kernels) == (4, 4)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert_close(*(model.eval()(**inputs) for model in models))
    assert passes(kernels) == (12, 4)
    assert problems(kernels)[4].is_packed == (padded and options == {"batch_first": True})


def test_a_module_swapped_in_by_hand_is_not_bypassed(kernels):
    layer = nn.TransformerEncoderLayer(16, 4, 8, batch_first=True)
    layer.self_attn = MultiheadAttention(16, 4, batch_first=True, num_kv_heads=2)
    with torch.no_grad():
        layer.eval()(torch.randn(2, 5, 16))
    assert kernels.forward.call_count == 1


def test_an_existing_optimizer_keeps_training():
    stock = transformer()
    patched, inputs = copy.deepcopy(stock), batch_for(stock)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (patched, stock)]
    assert fastattn.patch(fastattn.patch(patched)) is patched
    for model, optimizer in zip((patched, stock), optimizers, strict=True):
        model(**inputs).square().mean().backward()
        optimizer.step()
    assert_close(patched.state_dict(), stock.state_dict())


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_copies_stay_patched_and_subclasses_keep_their_methods(kernels, duplicate):
    model = transformer(batch_first=True)
    model.decoder.layers[0].self_attn = randomised(Doubled(16, 2, batch_first=True))
    inputs = batch_for(model)
    expected = model(**inputs)
    twin = duplicate(fastattn.patch(model))
    nn.init.zeros_(model.decoder.layers[0].self_attn.in_proj_weight)
    assert_close(twin(**inputs), expected)
    assert kernels.forward.call_count == 4


def test_a_parametrized_module(kernels):
    module, x = pair()[1], randn(4, 2, 12)
    parametrize.register_parametrization(module, "in_proj_weight", nn.Tanh())
    expected = module(x, x, x, need_weights=False)
    assert_close(fastattn.patch(module)(x, x, x, need_weights=False), expected)
    parametrize.remove_parametrizations(module, "in_proj_weight")
    assert_close(module(x, x, x, need_weights=False), expected)
    assert kernels.forward.call_count == 2


def test_heads_too_wide_for_the_kernels_still_work_once_patched():
    module, x = nn.MultiheadAttention(1032, 1).double(), randn(3, 2, 1032)
    arguments = x, x, x, make_mask("bool", (2, 3)), False, make_mask("bool", (3, 3))
    expected = module(*arguments)
    assert_close(fastattn.patch(module)(*arguments), expected)


def test_patched_layer_under_autocast(kernels):
    layer = fastattn.patch(nn.TransformerEncoderLayer(16, 2, 8))
    with torch.autocast("cpu", torch.bfloat16):
        layer(torch.randn(5, 2, 16), torch.randn(5, 5), torch.zeros(2, 5)).sum().backward()
    assert [problem.q.dtype for problem in problems(kernels)] == [torch.bfloat16]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_padded_batch_in_eval_with_and_without_autocast(kernels, dtype):
    stock = transformer(batch_first=True).encoder.eval()
    x, padding = randn(3, 7, 16), torch.arange(7) >= torch.tensor([[6], [0], [4]])
    patched = fastattn.patch(copy.deepcopy(stock).float())
    with torch.no_grad():
        exact = stock(x, src_key_padding_mask=padding)
        rough = stock.to(dtype)(x.to(dtype), src_key_padding_mask=padding)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            found = patched(x.float(), src_key_padding_mask=padding)
    assert_within_tolerance("out", found, exact, rough, dtype)
    assert [problem.q.dtype for problem in problems(kernels)] == [dtype] * 2


def test_torch_fx_traces_a_patched_model(kernels):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = pair()[1]

        def forward(self, x):
            return self.attention(x, x, x, need_weights=False)[0]

    model, x = Model(), randn(4, 2, 12)
    expected = model(x)
    assert_close(torch.fx.symbolic_trace(fastattn.patch(model))(x), expected)
    assert kernels.forward.call_count == 1


def test_patch_switches_a_transformers_model(kernels):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 9}
    model = BertModel(BertConfig(**sizes, num_attention_heads=2, num_hidden_layers=1))
    inputs = torch.randint(9, (2, 6)), torch.arange(6) < torch.tensor([[6], [3]])
    expected = model.double().eval()(*inputs).pooler_output
    fastattn.patch(nn.ModuleList([model]))
    assert_close(model(*inputs).pooler_output, expected)
    assert kernels.forward.call_count == 1


def test_patch_says_when_there_is_nothing_to_convert():
    with pytest.warns(UserWarning, match="nothing to convert in Linear"):
        fastattn.patch(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model must be"):
        fastattn.patch(nn.Linear)
