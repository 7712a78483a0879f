import copy
import math
import pickle

import pytest
import torch
from torch import nn

import fastattn
from tests.hf.common import assert_agree, assert_same_results
from tests.unpad.common import INNER, MASKS, WIDTH, chunks_of, mask_of, runs, tokens_seen

FUTURE = torch.ones(12, 12, dtype=torch.bool).triu(1)


def twins(batch_first=True, norm_first=False, dropout=0.0):
    layer = nn.TransformerEncoderLayer(
        WIDTH, 4, INNER, dropout, "gelu", batch_first=batch_first, norm_first=norm_first
    )
    stock = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
    for weight in stock.parameters():
        nn.init.normal_(weight, std=0.3)
    return stock, fastattn.patch(copy.deepcopy(stock), unpad=True)


def results(model, x, real, **masks):
    batch_first = model.layers[0].self_attn.batch_first
    out = model(x if batch_first else x.transpose(0, 1), **masks)
    out = (out if batch_first else out.transpose(0, 1)) * real[..., None]
    weights = dict(model.named_parameters(), x=x)
    gradients = torch.autograd.grad(out.logsumexp(-1).sum(), list(weights.values()))
    return out.detach(), dict(zip(weights, gradients, strict=True))


def assert_match(stock, ours, real, packed=True, **masks):
    x = torch.randn(*real.shape, WIDTH, requires_grad=True)
    masks = {"src_key_padding_mask": ~real} | masks
    expected = results(stock, x, real, **masks)
    with runs(real, packed):
        assert_same_results(results(ours, x, real, **masks), expected)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_real_tokens_and_gradients_match_with_any_padding(batch_first, norm_first):
    stock, ours = twins(batch_first, norm_first)
    for padding in MASKS:
        assert_match(stock, ours, mask_of(padding).bool())
        assert_match(stock, ours, mask_of(padding).bool(), mask=FUTURE)


def test_masks_that_do_more_than_pad_run_padded():
    stock, ours = twins()
    real = mask_of("right").bool()
    additive = torch.zeros(4, 12).masked_fill(~real, -math.inf)
    assert_match(stock, ours, real, src_key_padding_mask=additive)
    assert_match(stock, ours, real, False, src_key_padding_mask=additive + torch.rand(4, 12))
    assert_match(stock, ours, real, False, mask=FUTURE.triu(2))
    with pytest.raises(RuntimeError, match="is_causal"):
        ours(torch.randn(4, 12, WIDTH), src_key_padding_mask=~real, is_causal=True)


@torch.no_grad()
def test_inference_runs_in_chunks_after_pickling():
    stock, ours = (pickle.loads(pickle.dumps(model)).eval() for model in twins(dropout=0.5))
    real, x = mask_of("holes").bool(), torch.randn(4, 12, WIDTH)
    with chunks_of(14), tokens_seen() as counts:
        found = ours(x, src_key_padding_mask=~real)
    assert counts == [12, 12, 15, 15]
    assert_agree(found, stock(x, src_key_padding_mask=~real) * real[..., None])


def test_attention_dropout_stays_on_in_training():
    _, ours = twins()
    ours.layers[0].self_attn.dropout = 0.5
    x, padding = torch.randn(4, 12, WIDTH), mask_of("right") == 0
    assert not torch.allclose(ours(x, None, padding), ours(x, None, padding))


def test_a_decoder_that_reads_the_padding_of_its_memory_gets_it():
    stock = nn.Transformer(WIDTH, 4, 1, 1, INNER, 0.0, batch_first=True)
    ours = fastattn.patch(copy.deepcopy(stock), unpad=True)
    source, target, padding = (
        torch.randn(4, 12, WIDTH),
        torch.randn(4, 3, WIDTH),
        mask_of("right") == 0,
    )
    masks = {"src_key_padding_mask": padding}
    with pytest.warns(match="memory_key_padding_mask"):
        assert_agree(ours(source, target, **masks), stock(source, target, **masks))
    masks["memory_key_padding_mask"] = padding.clone()
    with tokens_seen() as counts:
        found = ours(source, target, **masks)
    assert counts == [22, 12]
    assert_agree(found, stock(source, target, **masks))
