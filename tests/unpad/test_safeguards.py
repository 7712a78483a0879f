import pytest
import torch
import transformers
from torch import nn
from transformers.models.bert import modeling_bert

import fastattn
from tests.hf.common import assert_agree
from tests.unpad.common import WIDTH, batch, runs, twins


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)

    def forward(self, x, *args, **kwargs):
        return self.base(x) + self.up(self.down(x))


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
    "BertModel: its OwnEmbeddings has a forward": lambda: bert("embeddings", OwnEmbeddings),
    "BertModel: one of its attention layers": lambda: bert(
        "encoder.layer.1.attention.self", lambda _: OwnAttention()
    ),
    "BertModel: its Conv1d mixes": lambda: bert("embeddings.dropout", lambda _: nn.Conv1d(1, 1, 3)),
    "BertModel: its config sets chunk_size": lambda: bert(chunk_size_feed_forward=2),
    "TransformerEncoder: its OwnLayer": lambda: encoder(OwnLayer),
    "TransformerEncoder: its BatchNorm1d": lambda: encoder(norm=nn.BatchNorm1d(8)),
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


def test_modules_added_later_are_checked_too():
    stock, ours = twins("bert")
    inputs = batch()
    mask = inputs["attention_mask"]
    adapter, own = LowRank(stock.encoder.layer[0].attention.self.query), OwnAttention()
    for model in (stock, ours):
        model.encoder.layer[0].attention.self.query = adapter
    with runs(mask, packed=True):
        found = ours(**inputs).pooler_output
    assert_agree(found, stock(**inputs).pooler_output)
    for model in (stock, ours):
        model.encoder.layer[1].attention.self = own
    with pytest.warns(match="with its padding: one of its attention layers"):
        assert_agree(ours(**inputs)[0], stock(**inputs)[0])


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
    with register(hook), pytest.warns(match="hook.* would see packed tensors"):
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
