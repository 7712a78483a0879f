"""Every option, in every documented shape, on every way in."""

import itertools
import random
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import fastattn
from fastattn.cache import quantize
from fastattn.core import indices
from fastattn.core.arguments import OPTIONS
from tests.dropin.support import naive, qkv, randn, with_gradients

B, H, L, S = 2, 4, 7, 9
BROADCASTS = list(itertools.product((1, B), (1, H), (1, L), (1, S)))


def index_forms(*values):
    return {
        "list": lambda: list(values),
        "int64": lambda: torch.tensor(values),
        "int32": lambda: torch.tensor(values, dtype=torch.int32),
    }


FORMS = {
    "mask": {str(shape): lambda shape=shape: torch.rand(shape) > 0.2 for shape in BROADCASTS}
    | {"integer": lambda: torch.randint(3, (B, 1, L, S))}
    | {"expanded": lambda: (torch.rand(S) > 0.2).expand(B, H, L, S)},
    "bias": {str(shape): partial(randn, *shape, grad=True) for shape in BROADCASTS}
    | {"half": lambda: torch.randn(1, H, L, S).half()}
    | {"expanded": lambda: randn(S).expand(B, H, L, S)},
    "causal": {"on": lambda: True},
    "window": {"both": lambda: (2, 1), "left": lambda: (2, None), "right": lambda: [None, 1]},
    "q_offset": {"int": lambda: -1, **index_forms(0, 4)},
    "q_lengths": index_forms(L, 3),
    "kv_lengths": index_forms(S, 4),
    "scale": {"float": lambda: 0.2, "int": lambda: 1},
    "softcap": {"float": lambda: 1.5},
    "alibi_slopes": {"heads": lambda: torch.rand(H), "batch": lambda: torch.rand(B, H)},
    "relative_bias": {
        "near": partial(randn, H, 5, grad=True),
        "float32": lambda: torch.randn(H, 1),
    },
    "sinks": {"trained": partial(randn, H, grad=True), "float32": lambda: torch.randn(H)},
    "score_mod": {"smooth": lambda: lambda s, b, h, i, j: (s - (i - j) / (h + 2)).tanh()},
    "dropout_p": {"half": lambda: 0.5},
    "backend": {"cpu": lambda: "cpu", "reference": lambda: "reference"},
    "deterministic": {"on": lambda: True},
    "precision": {"exact": lambda: "exact", "high": lambda: "high"},
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def trained(inputs):
    return [x for x in inputs if x.requires_grad]


def eager(function, inputs):
    return with_gradients(function(*inputs), trained(inputs))


def compiled(function, inputs):
    torch.compiler.reset()
    return eager(torch.compile(function, fullgraph=True, backend="aot_eager"), inputs)


def exported(function, inputs):
    program = torch.export.export(Module(function), tuple(inputs)).module()
    torch.manual_seed(1)
    return eager(program, inputs)


def mapped(function, inputs):
    """Over the queries alone, and then over every tensor."""
    twice = [torch.stack([x, x.flip(-1)]) for x in inputs]
    over_queries = torch.vmap(function, (0, *[None] * (len(inputs) - 1)), randomness="same")
    results = over_queries(twice[0], *inputs[1:]), torch.vmap(function, randomness="same")(*twice)
    return with_gradients([part for result in results for part in result], trained(inputs))


def tangents(function, inputs):
    primals = tuple(x.detach() for x in trained(inputs))

    def of_trained(*values):
        values = iter(values)
        return function(*(next(values) if x.requires_grad else x for x in inputs))

    return torch.func.jvp(of_trained, primals, tuple(x.cos() for x in primals))


def double_backward(function, inputs):
    out, lse = function(*inputs)
    loss = out.square().sum() + lse.sum()
    first = torch.autograd.grad(loss, trained(inputs), create_graph=True)
    return with_gradients(first, trained(inputs))


def cases():
    rng = random.Random(0)
    for way in (eager, compiled, exported, mapped, tangents, double_backward):
        for name in sorted({*OPTIONS} - {"k_scales", "v_scales"}):
            in_sample = rng.choice(list(FORMS[name])) if rng.random() < 0.5 else None
            for form in FORMS[name]:
                is_quick = way not in (compiled, exported) or form == in_sample
                marks = [] if is_quick else [pytest.mark.full]
                yield pytest.param(way, name, form, id=f"{way.__name__}-{name}-{form}", marks=marks)


@pytest.mark.parametrize(("way", "name", "form"), list(cases()))
def test_option(way, name, form):
    value = FORMS[name][form]()
    inputs = [*qkv(B, H, queries=L, keys=S), *[value] * torch.is_tensor(value)]
    options = {"causal": name == "q_offset", "return_lse": True}

    def call(attention, q, k, v, given=value):
        out, lse = attention(q, k, v, **options | {name: given})
        return out, lse.clamp(min=-99)

    torch.manual_seed(1)
    found = way(partial(call, fastattn.attention), inputs)
    torch.manual_seed(1)
    expected = (eager if way in (compiled, exported) else way)(partial(call, naive), inputs)
    assert_close(found, expected)


@pytest.mark.parametrize("way", ["compiled", "exported", "mapped"])
def test_int8_keys(way):
    q, k, v = qkv(grad=False)
    inputs = q, *quantize(k), *quantize(v)

    def call(q, k, k_scales, v, v_scales):
        return fastattn.attention(q, k, v, k_scales=k_scales, v_scales=v_scales, causal=True)

    if way == "compiled":
        found = torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs)
    elif way == "exported":
        found = torch.export.export(Module(call), inputs).module()(*inputs)
    else:
        found = torch.vmap(call)(*(torch.stack([x.flip(0), x]) for x in inputs))[1]
    k, v = (x.double() * scales for x, scales in (inputs[1:3], inputs[3:]))
    assert_close(found, naive(q, k, v, causal=True))
    with pytest.raises(ValueError, match="int8 keys have no backward"):
        torch.func.jvp(lambda q: call(q, *inputs[1:]), (q,), (q,))


def test_ends_align_whatever_the_padded_sizes():
    q, k, v = qkv(1, queries=12, keys=12, grad=False)
    expected = naive(q[:, :, :3], k[:, :, :9], v[:, :, :9], causal=True)
    for rows in (3, 11, 12):
        found = fastattn.attention(q[:, :, :rows], k, v, causal=True, q_lengths=[3], kv_lengths=[9])
        assert_close(found[:, :, :3], expected)


def test_lengths_reach_a_captured_graph_as_fills():
    values = torch.tensor([[5, 5, 2], [2, -1, 5]])
    with torch.profiler.profile() as profile:
        assert torch.equal(indices._copy_by_fills(values, values.device), values)
    names = [event.name for event in profile.events()]
    assert (names.count("aten::fill_"), names.count("aten::copy_")) == (4, 0)
