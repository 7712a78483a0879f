"""The lower precisions on what pretrained models really ask: outliers, sinks and shared means."""

from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import transformers

import fastattn
from fastattn.backends import cpu
from fastattn.conformance import CaseInputs, verify
from tests.cpu.test_precision import assert_int8_is_within_its_bound, running

pytestmark = [pytest.mark.hub, pytest.mark.full]


def calls_of(name):
    model = fastattn.patch(transformers.AutoModel.from_pretrained(name, dtype=torch.float32))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = " ".join(topics["objects"].split())
    tokens = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
    with mock.patch.object(cpu, "forward", wraps=cpu.forward) as forward, torch.no_grad():
        model(tokens.input_ids)
    for (p, _), _ in forward.call_args_list:
        yield CaseInputs(p.q, p.k, p.v, {"scale": p.scale, "causal": p.right == 0})


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_every_layer_is_within_its_bound(name):
    calls = list(calls_of(name))
    assert len(calls) >= 6
    with running("avx2", "high"):
        for call in calls:
            q, k, v = (t.detach().requires_grad_() for t in (call.q, call.k, call.v))
            verify(CaseInputs(q, k, v, call.options | {"precision": "high"}), "cpu")
    with running("avx-vnni", "int8"):
        for call in calls:
            assert_int8_is_within_its_bound(call, whole=0.05, row=0.3)
