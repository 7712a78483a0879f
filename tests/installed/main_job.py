"""Checks an installed fastattn: a patched pretrained model runs fused and agrees with stock.

cibuildwheel runs this too, so it needs nothing of the checkout.
"""

import torch
from transformers import AutoModel, AutoTokenizer

import fastattn
from fastattn import _cpu

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The ferry left an hour late, and nobody on the quay could say why. " * 8, "It snowed."]

batch = AutoTokenizer.from_pretrained(NAME)(TEXTS, padding=True, return_tensors="pt")
is_token = batch["attention_mask"].bool()
model = AutoModel.from_pretrained(NAME, attn_implementation="eager").eval()
with torch.no_grad():
    expected = model(**batch).last_hidden_state
    fastattn.patch(model)
    jobs = _cpu.jobs_run()
    found = model(**batch).last_hidden_state
    assert _cpu.jobs_run() > jobs
    with fastattn.report() as report:
        model(**batch)

torch.testing.assert_close(found[is_token], expected[is_token], atol=2e-5, rtol=0)
assert [call.backend for call in report.calls] == ["cpu"] * model.config.num_hidden_layers
layers = [(layer.feature, layer.why_not) for layer in report.layers]
assert layers == [("fused", None)] * model.config.num_hidden_layers
print(report)
