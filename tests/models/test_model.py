import math

import pytest
import torch
from hypothesis import given
from torch import nn

from fastattn.backends import choice, cpu
from fastattn.core import eager
from fastattn.models import Encoder, Transformer, TransformerConfig
from fastattn.models.architecture.layers import Dropout
from fastattn.models.architecture.positions import relative_buckets
from tests.models.toys import model_options, source_lists, tiny_model


def test_the_defaults_are_the_base_model_of_the_paper():
    with torch.device("meta"):
        model = Transformer()
    theirs = nn.Transformer(device="meta", batch_first=True)
    layers = [*theirs.encoder.layers.parameters(), *theirs.decoder.layers.parameters()]
    assert sum(p.numel() for p in model.parameters()) == sum(map(torch.numel, layers)) + 37000 * 512


def torch_twin(layer, kind, **options):
    twin = kind(16, 4, 24, dropout=0, batch_first=True, **options)
    attention, feed_forward = layer.self_attention, layer.feed_forward
    twin.self_attn.in_proj_weight, twin.self_attn.in_proj_bias = attention.qkv.parameters()
    twin.self_attn.out_proj, twin.norm1 = attention.out, layer.self_attention_norm
    twin.linear1, twin.linear2 = feed_forward.up, feed_forward.down
    twin.norm2 = twin.norm3 = layer.feed_forward_norm
    if kind is nn.TransformerDecoderLayer:
        cross, theirs = layer.cross_attention, twin.multihead_attn
        theirs.in_proj_weight.data = torch.cat([cross.q.weight, cross.kv.weight])
        theirs.in_proj_bias.data = torch.cat([cross.q.bias, cross.kv.bias])
        theirs.out_proj, twin.norm2 = cross.out, layer.cross_attention_norm
    return twin


@pytest.mark.parametrize("norm_first", [False, True])
def test_logits_and_gradients_are_those_of_torchs_layers(norm_first):
    model = tiny_model(norm_first=norm_first)
    source, target = torch.randint(23, (2, 7)), torch.randint(23, (2, 5))
    table = model.encoder.embedding.weight
    angles = [[p / 10000 ** (i // 2 * 2 / 16) for i in range(16)] for p in range(7)]
    waves = torch.tensor(
        [[(math.sin, math.cos)[i % 2](a) for i, a in enumerate(row)] for row in angles]
    )

    memory, x = table[source] * 4 + waves, table[target] * 4 + waves[:5]
    for layer in model.encoder.layers:
        memory = torch_twin(layer, nn.TransformerEncoderLayer, norm_first=norm_first)(memory)
    memory, future = model.encoder.final_norm(memory), torch.ones(5, 5).triu(1).bool()
    for layer in model.decoder.layers:
        x = torch_twin(layer, nn.TransformerDecoderLayer, norm_first=norm_first)(x, memory, future)
    expected, found = model.decoder.final_norm(x) @ table.T, model(source, target)

    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(found) / 10
    torch.testing.assert_close(*(torch.autograd.grad(y, table, weights) for y in (found, expected)))


@given(model_options, source_lists)
def test_padding_on_either_side_changes_nothing(options, sources):
    model = tiny_model(**options).double()
    ids = torch.full((len(sources), 12), -100)
    for row, source in enumerate(sources):
        ids[row, row : row + len(source)] = torch.tensor(source)
    mask = ids >= 0
    logits = model(ids, ids, mask, mask.long())
    assert not logits[~mask].any()
    for row, source in enumerate(sources):
        alone = torch.tensor([source])
        torch.testing.assert_close(logits[row, mask[row]], model(alone, alone)[0])


@given(model_options)
def test_every_parameter_gets_a_gradient(options):
    model = tiny_model(attention_dropout=0.1, activation_dropout=0.1, **options).train()
    model(torch.randint(23, (2, 7)), torch.randint(23, (2, 5))).square().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


def test_all_attention_runs_on_our_kernels_with_no_square_mask_or_bias(monkeypatch):
    problems, forward = [], cpu.forward

    def recording(problem, *args, **options):
        problems.append(problem)
        return forward(problem, *args, **options)

    monkeypatch.setattr(cpu, "forward", recording)
    model, ids = tiny_model(positions="relative"), torch.tensor([[3, 4, 5], [6, 7, 0]])
    with torch.no_grad():
        model(ids, ids, ids > 0, ids > 0)
    assert len(problems) == 2 + 2 * 2
    with eager.observed():  # which takes attention out of the layers' native calls
        model.generate([[3, 4, 5], [6]], beams=3, max_new_tokens=4, min_new_tokens=4)
    assert len(problems) == 6 + 2 + 4 * 2 * 2
    # Only a decoding step's self-attention has either, and with a row for each beam at most.
    steps = problems[8::2]
    assert all(p.mask is None and p.bias is None for p in [*problems[:8], *problems[9::2]])
    assert all(p.q.shape[2] <= 3 for p in steps)
    assert {choice.choose(p)[0] for p in problems} == {"cpu"}
    # Six beams are the queries of the four source tokens' keys, which are stored once.
    first, last = problems[9], problems[-3]
    assert (last.q.shape[2], last.k.shape[2]) == (6, 4)
    assert last.k.data_ptr() == first.k.data_ptr()


def test_the_encoder_works_alone():
    model, source = tiny_model(), torch.randint(23, (2, 7))
    alone = Encoder(model.config).eval()
    alone.load_state_dict(model.encoder.state_dict())
    assert alone(source).shape == (2, 7, 16)
    assert torch.equal(alone(source), model.encoder(source))
    assert alone(source[:0]).shape == (0, 7, 16)


@pytest.mark.parametrize("p", [0.01, 0.3, 0.9])
def test_dropout_keeps_the_mean_and_drops_neighbours_independently(p):
    out = Dropout(p)(torch.ones(400_001))
    dropped, error = (out == 0).double(), 5 * (p * (1 - p) / len(out)) ** 0.5
    assert dropped.mean() == pytest.approx(p, abs=error)
    assert (dropped[1:] * dropped[:-1]).mean() == pytest.approx(p * p, abs=2 * error)
    assert out.max() == pytest.approx(1 / (1 - p), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 10, "heads": 4}, "do not divide"),
        ({"kv_heads": 3}, "kv_heads"),
        ({"positions": "rotary"}, "positions must be one of"),
        ({"gated": "yes"}, "gated must be True or False"),
        ({"end_id": 9, "target_vocab_size": 9}, "end_id"),
    ],
)
def test_a_bad_config_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TransformerConfig(**options)


@pytest.mark.parametrize(
    ("source", "mask", "message"),
    [
        (torch.full((1, 3), 23), None, "each token of source must be from 0 to 22"),
        (torch.ones(1, 65, dtype=torch.long), None, "source has 65 tokens"),
        (torch.ones(1, 3), None, "token ids"),
        (torch.ones(2, 3, dtype=torch.long), None, "source has 2 sequences"),
        (torch.ones(1, 3, dtype=torch.long), torch.zeros(1, 3), "bool or integer"),
    ],
)
def test_bad_input_is_refused(source, mask, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny_model()(source, torch.zeros(1, 2, dtype=torch.long), mask)


def test_the_table_of_relative_biases_stops_at_the_longest_sequence():
    model = tiny_model(positions="relative", relative_max_distance=2**28, max_length=9)
    assert model.encoder.self_attention_options()["relative_bias"].shape[1] == 19
    whole = relative_buckets(32, 128, False, 128)
    assert torch.equal(relative_buckets(32, 128, False, 9), whole[128 - 9 : 128 + 10])
