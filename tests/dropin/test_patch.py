"""`patch` on modules that call torch's function and on pipelines, and the ways out."""

import copy
import functools
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as renamed
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastattn
from tests.dropin.support import Doubled, with_gradients

pytestmark = pytest.mark.filterwarnings("error:fastattn")


def helper(*args, **kwargs):
    return renamed(*args, **kwargs)


class Mixer(nn.Module):
    """A hand-written layer, whose name says nothing."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.qkv, self.dropout = nn.Linear(16, 48), dropout

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return x + self.mix(q, k, v).transpose(1, 2).flatten(2)

    def mix(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)


class ThroughHelper(Mixer):
    def mix(self, q, k, v):
        return helper(q, k, v)


class HoldsIt(Mixer):
    def __init__(self):
        super().__init__()
        self.function = functools.partial(renamed, is_causal=True)

    def mix(self, q, k, v):
        return self.function(q, k, v)


class TableAttention(Mixer):
    """Only its name shows what it does."""

    def mix(self, q, k, v):
        return TABLE["fused"](q, k, v)


TABLE = {"fused": renamed}


class ByHand(Mixer):
    def mix(self, q, k, v):
        return (q @ k.mT).softmax(-1) @ v


class EitherWay(Mixer):
    def __init__(self, fused_attn):
        super().__init__()
        self.fused_attn = fused_attn

    def mix(self, q, k, v):
        return renamed(q, k, v) if self.fused_attn else (q @ k.mT).softmax(-1) @ v


class Head(nn.Module):
    def forward(self, x):
        return F.softmax(x @ x.mT, -1) @ x


class NaiveAttention(ByHand):
    pass


class Replayed(Mixer):
    def mix(self, q, k, v):
        return checkpoint(lambda *x: helper(*x, dropout_p=0.5), q, k, v, use_reentrant=False)


def ran(function, *args, **kwargs):
    with fastattn.report() as report:
        result = function(*args, **kwargs)
    return result, [call.backend for call in report.calls if call.step == "forward"]


@pytest.mark.parametrize("kind", [Mixer, ThroughHelper, HoldsIt, TableAttention])
def test_patch_reaches_a_module_that_calls_torchs_function_and_no_other(kind):
    stock, x = nn.Sequential(kind(), Mixer()), torch.randn(2, 9, 16, requires_grad=True)
    patched = fastattn.patch(fastattn.patch(copy.deepcopy(stock)))
    (found, ours), (expected, theirs) = ran(patched, x), ran(stock, x)
    assert (ours, theirs) == (["cpu"] * 2, ["torch"] * 2)
    assert_close(with_gradients(found, [x]), with_gradients(expected, [x]))
    assert repr(patched) == repr(stock)
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert ran(twin, x)[1] == ours


def test_other_operators_see_no_mode():
    class Watcher(Mixer):
        def mix(self, *qkv):
            assert not torch.overrides.has_torch_function(qkv)
            return helper(*qkv)

    fastattn.patch(Watcher())(torch.randn(1, 3, 16))
    with fastattn.override_sdpa():
        Watcher()(torch.randn(1, 3, 16))


def test_a_method_called_directly_or_kept_by_an_offloading_hook():
    module, q = Mixer(), torch.randn(1, 2, 5, 8)
    module.kept_forward = module.forward
    fastattn.patch(module)
    assert ran(module.mix, q, q, q)[1] == ["cpu"]
    assert module.kept_forward == module.forward
    assert fastattn.unpatch(module).kept_forward.__func__ is Mixer.forward


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_replay_the_same_dropout(reentrant):
    x = torch.randn(2, 9, 16, requires_grad=True)
    model = fastattn.patch(nn.Sequential(Mixer(0.5), Replayed()))

    def gradient(function):
        torch.manual_seed(1)
        x.grad = None
        function(x).square().sum().backward()
        return x.grad

    found, backends = ran(gradient, functools.partial(checkpoint, model, use_reentrant=reentrant))
    assert set(backends) == {"cpu"}
    assert_close(found, gradient(model))


def test_an_error_ends_the_scope():
    with pytest.raises(RuntimeError):
        fastattn.patch(Mixer())(torch.randn(1, 3, 5))
    assert ran(Mixer(), torch.randn(1, 3, 16))[1] == ["torch"]


def test_the_compiler_tells_patched_modules_from_stock_ones():
    stock, x = nn.Sequential(Mixer()), torch.randn(2, 9, 16)
    patched = fastattn.patch(copy.deepcopy(stock))
    run = torch.compile(lambda model, x: model(x), fullgraph=True, backend="aot_eager")
    found, backends = ran(run, patched, x)
    assert backends == ["cpu"]
    assert_close(found, stock(x))
    assert "cpu" not in ran(run, stock, x)[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_attention_that_stays_as_it_was_is_named():
    scripted = torch.jit.trace(Mixer(), torch.randn(1, 3, 16))
    model = nn.Sequential(Mixer(), NaiveAttention(), NaiveAttention(), Head(), scripted)
    left = r"NaiveAttention \(1 and 1 more\), Head \(3\), TopLevelTracedModule \(4\)$"
    with pytest.warns(UserWarning, match=f"converted only part of Sequential.*: {left}"):
        fastattn.patch(model)
    with pytest.warns(UserWarning, match=r"nothing to convert in Head.*: Head \(Head\)"):
        fastattn.patch(Head())


def test_a_module_whose_flag_chooses_its_own_code_is_named():
    with pytest.warns(UserWarning, match=r"only part of Sequential.*: EitherWay \(1\)$"):
        model = fastattn.patch(nn.Sequential(EitherWay(True), EitherWay(False)))
    model[1].fused_attn = True
    assert ran(model, torch.randn(1, 3, 16))[1] == ["cpu"] * 2


def tiny_bert(**options):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=20, num_hidden_layers=1, initializer_range=0.5, **sizes)
    return BertForSequenceClassification(config).eval()


def test_a_transformers_model_with_attention_of_its_own_is_named():
    from transformers import DebertaV2Config, DebertaV2Model

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    deberta = DebertaV2Model(DebertaV2Config(vocab_size=20, num_hidden_layers=1, **sizes))
    with pytest.warns(UserWarning, match="converted only part of.*DebertaV2Attention"):
        fastattn.patch(nn.ModuleList([tiny_bert(), deberta]))


def test_a_transformers_pipeline():
    from transformers import BertTokenizer, pipeline

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "cat"]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    classify = pipeline("text-classification", tiny_bert(), tokenizer=tokenizer, device="cpu")
    texts = ["a cat", "a red red cat"]
    expected = [found["score"] for found in classify(texts, batch_size=2)]
    for change, backend in ((fastattn.patch, "cpu"), (fastattn.unpatch, "torch")):
        assert change(classify) is classify
        found, backends = ran(classify, texts, batch_size=2)
        assert backends == [backend]
        assert [each["score"] for each in found] == pytest.approx(expected, abs=1e-5)


def test_a_diffusers_pipeline(tmp_path):
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    pipeline = DDIMPipeline(unet, DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def image(pipeline):
        generator = torch.Generator().manual_seed(0)
        return pipeline(generator=generator, num_inference_steps=2, output_type="np").images

    expected, theirs = ran(image, pipeline)
    found, ours = ran(image, fastattn.patch(pipeline))
    assert (ours, theirs) == (["cpu"] * 8, ["torch"] * 8)
    assert_close(found, expected, rtol=0, atol=1e-4)
    pipeline.save_pretrained(tmp_path)
    assert ran(image, DDIMPipeline.from_pretrained(tmp_path))[1] == theirs


def test_a_diffusers_model_that_goes_through_its_table_of_back_ends():
    from diffusers import FluxTransformer2DModel

    sizes = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 2, 2)}
    model = FluxTransformer2DModel(1, 4, 4, 1, 1, 8, 2, **sizes)
    inputs = torch.randn(1, 6, 4), torch.randn(1, 3, 8), torch.randn(1, 8), torch.ones(1)
    inputs += torch.randn(6, 3), torch.randn(3, 3)
    expected = model(*inputs).sample
    found, backends = ran(fastattn.patch(model), *inputs)
    assert backends == ["cpu"] * 2
    assert_close(found.sample, expected)


class Everything(nn.Module):
    def __init__(self, with_bert=True):
        super().__init__()
        self.bert = tiny_bert().bert if with_bert else None
        layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.doubled, self.mixer = Doubled(16, 2, batch_first=True), Mixer()

    def forward(self, x, is_real):
        if self.bert is not None:
            x = self.bert(inputs_embeds=x, attention_mask=is_real).last_hidden_state
        x = self.encoder(x, src_key_padding_mask=is_real == 0)
        return self.mixer(self.doubled(x, x, x, is_real == 0, need_weights=False)[0])


def batch(*lengths):
    is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randn(*is_real.shape, 16), is_real.long()


@pytest.mark.parametrize("unpad", [False, True])
def test_unpatch_gives_the_model_as_it_was(unpad):
    model, inputs = Everything().eval(), batch(7, 4)
    parametrize.register_parametrization(model.doubled, "in_proj_weight", nn.Tanh())

    def state():
        return [
            (type(m).__mro__, set(vars(m)), len(m._forward_pre_hooks), len(m._forward_hooks))
            for m in model.modules()
        ]

    expected, before = model(*inputs), state()
    assert ran(fastattn.patch(model, unpad=unpad), *inputs)[1] == ["cpu"] * 4
    found, backends = ran(fastattn.unpatch(fastattn.unpatch(model)), *inputs)
    assert backends == ["torch"] * 4
    assert torch.equal(found, expected)
    assert state() == before


def test_unpatch_leaves_our_own_module_alone():
    module = fastattn.nn.MultiheadAttention(8, 2, num_kv_heads=1)
    assert type(fastattn.unpatch(fastattn.patch(module))) is fastattn.nn.MultiheadAttention
    assert module.num_kv_heads == 1


def test_pickles_of_this_release_and_of_the_first_work_in_a_new_process(tmp_path):
    model, inputs = Everything(with_bert=False).eval(), batch(7, 4)
    expected = model(*inputs)
    torch.save((fastattn.patch(model), inputs, expected), tmp_path / "new.pt")
    script = """
import sys, torch
layer, x, expected = torch.load(sys.argv[1], weights_only=False)
import fastattn
model, inputs, wanted = torch.load(sys.argv[2], weights_only=False)
for _ in range(2):
    with fastattn.report() as report:
        torch.testing.assert_close(layer(x, x), expected)
        torch.testing.assert_close(model(*inputs), wanted)
    print(*(call.backend for call in report.calls))
    fastattn.unpatch(torch.nn.ModuleList([layer, model]))
"""
    files = Path(__file__).with_name("patched_v1.pt"), tmp_path / "new.pt"
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", script, *files], cwd=root, text=True)
    assert output.split() == ["cpu"] * 5 + ["torch"] * 5


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_jit_trace_of_a_patched_model_holds_only_torchs_operators():
    model, inputs = Everything().eval(), batch(7, 4)
    expected = model(*(longer := batch(3, 12, 9)))
    traced = torch.jit.trace(fastattn.patch(model), inputs, check_trace=False)
    assert "fastattn::" not in str(traced.inlined_graph)
    assert_close(traced(*longer), expected)


@pytest.mark.parametrize("how", ["patch", pytest.param("enable", marks=pytest.mark.full)])
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_patched_model_exports_to_onnx(dynamo, how, tmp_path):
    import onnx
    import onnxruntime

    model, inputs, path = Everything().eval(), batch(7, 4), str(tmp_path / "model.onnx")
    expected = model(*(other := batch(3, 12, 9)))
    axes, names = {0: "batch", 1: "length"}, ["x", "is_real"]
    sizes = {"dynamic_shapes" if dynamo else "dynamic_axes": dict.fromkeys(names, axes)}
    fastattn.patch(model) if how == "patch" else fastattn.enable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(model, inputs, path, input_names=names, dynamo=dynamo, **sizes)
    finally:
        fastattn.disable()
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    if not dynamo:  # that exporter fixes the sizes in nn.MultiheadAttention, stock or ours
        other, expected = inputs, model(*inputs)
    feed = {name: tensor.numpy() for name, tensor in zip(names, other, strict=True)}
    (found,) = onnxruntime.InferenceSession(path).run(None, feed)
    assert_close(torch.from_numpy(found), expected, rtol=1e-4, atol=1e-4)


def test_torch_export_and_fx_take_a_patched_caller():
    stock, x = Mixer(), torch.randn(2, 9, 16)
    patched, length = fastattn.patch(copy.deepcopy(stock)), torch.export.Dim("length")
    program = torch.export.export(patched, (x[:, :5].clone(),), dynamic_shapes=[{1: length}])
    found, backends = ran(program.module(), x)
    assert backends == ["cpu"]
    assert_close(found, stock(x))
    assert_close(torch.fx.symbolic_trace(patched)(x), stock(x))
