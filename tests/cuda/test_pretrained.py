"""The main job through these kernels: a pretrained model on padded text, forward and backward."""

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import fastattn.hf
from tests.cuda.common import on_both

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "The ferry left the harbour an hour late, because fog had settled over the estuary before "
    "dawn and the pilot would not risk the narrow channel. Most of the passengers slept through "
    "the crossing. A few stood at the rail with paper cups of tea, and watched the marker buoys "
    "appear and vanish one after another. By the time the island came into view the sun had "
    "burned the fog away, the bakery by the pier had sold its last loaf, and the only bus of the "
    "morning was already climbing the hill without them. The harbour master, who had seen all "
    "this many times, unlocked the waiting room and put the kettle on. He told them that the "
    "walk to the village took forty minutes, and that it was prettier than the ride.",
    "Knead the dough until it springs back, then leave it somewhere warm for an hour.",
    "Is it raining?",
]


def embed_and_differentiate(implementation, dtype, device):
    """The states of the real tokens, and each layer's gradient of its q, k and v projections."""
    model = AutoModel.from_pretrained(MODEL, attn_implementation=implementation, dtype=dtype)
    batch = AutoTokenizer.from_pretrained(MODEL)(TEXTS, padding=True, return_tensors="pt").to(
        device
    )
    assert batch.input_ids.shape[1] > 128  # so that padding fills whole tiles
    states = model.to(device)(**batch).last_hidden_state[batch.attention_mask.bool()].float()
    target = torch.randn(states.shape, generator=torch.Generator().manual_seed(0)).to(device)
    weights = {n: w for n, w in model.named_parameters() if ".self." in n and n.endswith("weight")}
    gradients = torch.autograd.grad((states * target).sum(), list(weights.values()))
    return {"states": states.detach(), **dict(zip(weights, gradients, strict=True))}


@pytest.mark.hub
@pytest.mark.full
@on_both
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_it_agrees_with_eager(target, launches, dtype):
    """Against eager in fp32, its error is at most twice that of eager in the same dtype."""
    fastattn.hf.register("fastattn_cuda", backend="cuda")
    exact = embed_and_differentiate("eager", torch.float32, target.device)
    eager = embed_and_differentiate("eager", dtype, target.device)
    ours = embed_and_differentiate("fastattn_cuda", dtype, target.device)
    layers = 6
    assert len(exact) == 1 + 3 * layers
    for name, expected in exact.items():
        assert (ours[name] - expected).norm() <= 2 * (eager[name] - expected).norm(), name
    assert launches() >= 4 * layers
