"""The main job: a pretrained model on padded text, forward and backward, against `eager`."""

from unittest import mock

import pytest
import torch

import fastattn
from fastattn.backends import choice
from fastattn.backends import triton as backend
from fastattn.core.problem import Problem
from tests.conformance.every_target import each_target

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "The ferry leaves at dawn.",
    "The river froze late that year, so the ferry ran until the middle of January. Each morning "
    "the pilot walked down to the landing with a long pole and tested the ice along the bank. If "
    "it cracked at the first blow he rang the bell, and the farmers brought down their milk, their "
    "eggs and the children bound for school. If it held, he went home and mended nets. Nobody "
    "argued with the pole. When the crossing closed at last, the village counted its flour and "
    "its firewood, moved the school into the back room of the bakery, and waited for the ice to "
    "grow thick enough to carry a horse and a loaded sledge, which took another nineteen days.",
]


def embed_and_differentiate(model, batch):
    """The hidden states of real tokens, and the gradients of a similarity loss, each flattened."""
    real = batch["attention_mask"].bool()
    hidden = model(**batch).last_hidden_state.float()
    embeddings = (hidden * real[..., None]).sum(1) / real.sum(1, keepdim=True)
    # The factor keeps fp16 gradients from underflowing, as a loss scaler would.
    loss = 256 * (1 - torch.cosine_similarity(*embeddings, dim=0))
    gradients = torch.autograd.grad(loss, list(model.encoder.parameters()))
    return hidden[real].detach().flatten(), torch.cat([g.flatten() for g in gradients]).float()


def assert_agrees_with_eager(convert, device="cpu", dtype=torch.float16, **config):
    """Against eager in fp32, the converted model errs at most twice as much as eager in `dtype`."""
    import transformers

    def load(dtype):
        model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="eager", **config)
        return model.to(device, dtype).eval()

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    assert batch["attention_mask"][0].sum() < 16 < 128 < batch["attention_mask"][1].sum()
    exact = embed_and_differentiate(load(torch.float32), batch)
    model = load(dtype)
    eager = embed_and_differentiate(model, batch)
    convert(model)
    ours = embed_and_differentiate(model, batch)
    for found, rounded, expected in zip(ours, eager, exact, strict=True):
        errors = [float((x - expected).norm() / expected.norm()) for x in (found, rounded)]
        print("relative error: ours {:.2e}, eager {:.2e}".format(*errors))
        assert errors[0] <= 2 * errors[1] < 0.05


@pytest.mark.hub
@pytest.mark.full
@each_target(lambda target: target.backend == "triton")
def test_a_pretrained_encoder_agrees_with_eager(target, launches, compile_calls):
    layers = 3 if target.emulated else 6  # the interpreter takes seconds a layer
    with (
        mock.patch.object(choice, "_backend_for", return_value=backend),
        mock.patch.object(backend, "backward", side_effect=backend.backward) as backward,
    ):
        assert_agrees_with_eager(fastattn.patch, target.device, num_hidden_layers=layers)
    assert backward.call_count == layers
    assert launches() > 0

    # The same calls, as a card would get them.
    problems = [
        Problem(*(x.detach().cpu() if torch.is_tensor(x) else x for x in call.args[0]))
        for call in backward.call_args_list
    ]
    for arch in (80, 90):
        for call in compile_calls(arch, *problems):
            assert {"forward_kernel", "keys_kernel", "round_kernel"} <= set(call.launched)
            assert not any(report["miscompiles"] for report in call.kernels.values())
