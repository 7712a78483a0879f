"""Converted transformers models under tracers that do not know our operator."""

import pytest
import torch

import fastattn
from tests.hf.common import assert_agree, batch, tiny

pytestmark = pytest.mark.filterwarnings("ignore")


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


def traced(model, example, tmp_path):
    module = torch.jit.trace(model, example, check_trace=False)
    assert "fastattn::" not in str(module.inlined_graph)
    return module


def through_onnx(model, example, tmp_path):
    import onnxruntime

    names, path = ["input_ids", "attention_mask"], str(tmp_path / "model.onnx")
    sizes = dict.fromkeys(names, {0: "batch", 1: "length"})  # noqa: RUF024
    torch.onnx.export(model, example, path, dynamic_shapes=sizes)
    session = onnxruntime.InferenceSession(path)
    return lambda *x: session.run(None, {n: t.numpy() for n, t in zip(names, x, strict=True)})[0]


@pytest.mark.parametrize(
    ("kind", "export"),
    [
        *[(kind, traced) for kind in ("llama", "gemma2", "gpt_oss")],
        pytest.param("gemma2", through_onnx, marks=pytest.mark.full),
    ],
)
def test_the_exported_model_agrees_with_eager_at_another_length(kind, export, tmp_path):
    fastattn.hf.register()
    eager, ours = tiny(kind)
    run = export(Logits(ours).eval(), tuple(batch("right", 9).values()), tmp_path)
    ids, is_real = batch("left").values()
    found = torch.as_tensor(run(ids, is_real))
    assert_agree(found[is_real.bool()], Logits(eager)(ids, is_real)[is_real.bool()])
