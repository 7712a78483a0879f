import copy
import functools

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrize
from transformers.models.bert import modeling_bert

import fastattn
from tests.hf.common import assert_agree, assert_same_results, logits_and_gradients
from tests.unpad.common import WIDTH, batch, mask_of, runs, twins


class OwnAttention(nn.Module):
    def forward(self, x, *args, **kwargs):
        return x.mean(1, keepdim=True).expand_as(x), None


class OwnEmbeddings(modeling_bert.BertEmbeddings):
    def forward(self, input_ids, position_ids=None, **kwargs):
        return super().forward(input_ids)


class OwnBert(transformers.BertModel):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, attention_mask)


class OwnLayer(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return x.cumsum(1)


def bert(path=None, module=None, **settings):
    model = twins("bert")[0]
    model.config.update(settings)
    if path:
        model.set_submodule(path, module(model.config))
    return model


def gpt2():
    return transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1))


def encoder(kind=nn.TransformerEncoderLayer, width=8, **settings):
    return nn.TransformerEncoder(kind(width, 1, 8), 1, enable_nested_tensor=False, **settings)


REFUSED = {
    "GPT2Model: it is not one of": lambda: nn.ModuleList([bert(), gpt2()]),
    "Linear: it holds none of": lambda: nn.Linear(2, 2),
    "OwnBert: it has a forward": lambda: OwnBert(bert().config),
    "BertModel: its OwnAttention is not transformers' own": lambda: bert(
        "encoder.layer.1.attention.self", lambda _: OwnAttention()
    ),
    "BertModel: its config sets chunk_size": lambda: bert(chunk_size_feed_forward=2),
    "TransformerEncoder: its OwnLayer": lambda: encoder(OwnLayer),
    "TransformerEncoder: its head dim": lambda: encoder(width=1032),
}


def state_of(model):
    configs = [m.config for m in model.modules() if hasattr(m, "config")]
    return [type(m) for m in model.modules()], [c._attn_implementation for c in configs]


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_is_refused_by_name_and_left_as_it_was(message):
    model = REFUSED[message]()
    before = state_of(model)
    with pytest.raises(ValueError, match=f"cannot unpad {message}"):
        fastattn.patch(model, unpad=True)
    assert state_of(model) == before


def why_padded(model, inputs):
    with fastattn.report() as report:
        out = model(**inputs)
    (record,) = [record for record in report.layers if record.feature == "unpadded"]
    assert (record.why_not or "unpadded") in str(report)
    return record.why_not, out


class Shifted(nn.Module):
    """It takes one tensor, as a linear layer does, but adds the token before."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x + x.roll(1, 1))


def shift(model):
    attention = model.encoder.layer[0].attention.self
    attention.value = Shifted(attention.value)


def wrap_forward(module):
    inner = module.forward
    module.forward = lambda x: inner(x.roll(1, 1))


EDITS = {
    "its Shifted is not known": shift,
    "its OwnAttention is not": lambda m: m.set_submodule(
        "encoder.layer.1.attention.self", OwnAttention()
    ),
    "its OwnEmbeddings is not known": lambda m: setattr(m.embeddings, "__class__", OwnEmbeddings),
    "its Linear has a wrapped forward": lambda m: wrap_forward(m.encoder.layer[0].output.dense),
    "has a config of its own": lambda m: m.encoder.layer.append(copy.deepcopy(m.encoder.layer[0])),
    "its Linear is parametrized": lambda m: parametrize.register_parametrization(
        m.pooler.dense, "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("reason", EDITS)
def test_a_part_that_is_not_on_the_allow_list_runs_padded_and_is_named(reason):
    (stock, ours), inputs = twins("bert"), batch()
    assert why_padded(ours, inputs)[0] is None
    EDITS[reason](stock), EDITS[reason](ours)
    with pytest.warns(match=f"with its padding: .*{reason}"):
        why, found = why_padded(ours, inputs)
    assert reason in why
    assert_agree(found[0], stock(**inputs)[0])


def test_functions_and_class_methods_that_mix_tokens_run_padded(monkeypatch):
    model = fastattn.patch(encoder(), unpad=True)
    inputs = {"src": torch.randn(12, 4, 8), "src_key_padding_mask": mask_of("right") == 0}
    model.layers[0].activation = lambda x: x.cumsum(0)
    with pytest.warns(match="its activation is not known"):
        model(**inputs)
    monkeypatch.setattr(modeling_bert.BertOutput, "forward", lambda self, x, rest: rest.cumsum(1))
    with pytest.warns(match="its BertOutput is not known"):
        twins("bert")[1](**batch())


def test_a_packed_run_is_thrown_away_unless_every_attention_layer_got_the_boundaries(monkeypatch):
    (stock, ours), inputs = twins("llama"), batch()
    kind = type(stock.layers[0].self_attn)
    forward = kind.forward

    @functools.wraps(forward)  # as a release of transformers might
    def drop_keywords(self, *args, fastattn_unpadded=None, **kwargs):
        passed = {"fastattn_unpadded": fastattn_unpadded} if self.layer_idx == 0 else {}
        return forward(self, *args, **kwargs, **passed)

    monkeypatch.setattr(kind, "forward", drop_keywords)
    with pytest.warns(match="did not get the boundaries"):
        assert_agree(ours(**inputs)[0], stock(**inputs)[0])


@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_and_dora_are_known(use_dora):
    import peft

    targets = ["q_proj", "down_proj", "embed_tokens"]
    settings = peft.LoraConfig(target_modules=targets, use_dora=use_dora, init_lora_weights=False)
    stock = peft.get_peft_model(twins("llama", "AutoModelForCausalLM")[0], settings)
    ours, inputs = fastattn.patch(copy.deepcopy(stock), unpad=True), batch()
    mask = inputs["attention_mask"]
    assert why_padded(ours, inputs)[0] is None
    assert_same_results(*(logits_and_gradients(model, inputs, mask) for model in (ours, stock)))


def test_the_report_says_why_an_ordinary_call_ran_padded():
    ours, inputs = twins("bert")[1], batch()
    assert "first column" in why_padded(ours, batch("left"))[0]
    assert "attention mask" in why_padded(ours, {"input_ids": inputs["input_ids"]})[0]
    assert "weights" in why_padded(ours, inputs | {"output_attentions": True})[0]


@pytest.mark.parametrize("path", ["", "bert"])
def test_a_forward_that_a_closure_wrapped_before_the_patch(path):
    stock, inputs = twins("bert", "AutoModelForMaskedLM")[0], batch()
    inputs["labels"] = inputs["input_ids"]  # the loss counts the padding
    expected, wrapped = stock(**inputs).loss, stock.get_submodule(path)
    inner = wrapped.forward
    wrapped.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    with pytest.warns(match="with its padding"):
        why, found = why_padded(fastattn.patch(stock, unpad=True), inputs)
    assert ("wrapped before" if path else "its loss counts") in why
    assert_agree(found.loss, expected)


def test_a_diffusion_pipeline_is_refused():
    import diffusers

    pipeline = diffusers.SanaPipeline(None, twins("gemma2")[0], None, None, None)
    with pytest.raises(ValueError, match=r"cannot unpad SanaPipeline: .* at padding"):
        fastattn.patch(pipeline, unpad=True)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "global"])
def test_hooks_inside_a_stack_see_the_padded_batch(kind):
    _, ours = twins("bert")
    inputs, shapes = batch(), []
    hooked = ours.encoder.layer[1].intermediate

    def hook(module, tensors, *_):
        if module is hooked:
            shapes.append(tensors[0].shape)

    register = getattr(hooked, f"register_{kind}_hook", None)
    register = register or nn.modules.module.register_module_forward_hook
    with register(hook), pytest.warns(match="with its padding: .* hook"):
        ours(**inputs)[0].sum().backward()
    assert shapes == [(4, 12, WIDTH)]
    with runs(inputs["attention_mask"], packed=True):
        ours(**inputs)


def test_a_hook_on_the_stack_itself_does_not_stop_unpadding():
    _, ours = twins("bert")
    inputs, shapes = batch(), []
    ours.register_forward_hook(lambda module, args, out: shapes.append(out[0].shape))
    with torch.no_grad(), runs(inputs["attention_mask"], packed=True):
        ours(**inputs)
    assert shapes == [(4, 12, WIDTH)]
