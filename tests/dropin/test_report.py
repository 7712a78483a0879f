"""`report`, and the events in torch's profiler."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import fastattn
from fastattn.backends import cpu


def test_a_report_lists_each_call_with_its_kernel_shapes_time_and_reason():
    q, k = torch.randn(1, 4, 300, 16, requires_grad=True), torch.randn(1, 2, 400, 16)
    wide = torch.randn(1, 1, 2, 2048)
    fastattn.attention(q, k, k, window=(10, 0))
    with fastattn.report() as report:
        fastattn.attention(q, k, k, window=(10, 0)).sum().backward()
        F.scaled_dot_product_attention(k, k, k)
        with fastattn.override_sdpa():
            F.scaled_dot_product_attention(wide, wide, wide)
    fastattn.attention(q, k, k)

    forward, backward, unconverted, left = report.calls
    assert [(call.backend, call.step) for call in report.calls] == [
        *[("cpu", "forward"), ("cpu", "backward")],
        *[("torch", "forward")] * 2,
    ]
    assert forward.kernel == fastattn.explain(q, k, k).kernel
    assert cpu.instruction_set() in forward.kernel
    assert (backward.q_shape, backward.k_shape, backward.dtype) == (q.shape, k.shape, q.dtype)
    assert forward.skipped == fastattn.explain(q, k, k, window=(10, 0)).skipped > 0
    assert all(call.seconds > 0 for call in report.calls)
    assert "not converted" in unconverted.why
    assert "head dims" in left.why


def test_every_host_gives_the_same_reason_for_a_call_that_stays_with_torch():
    x = torch.randn(1, 3, 1030)
    sizes = {"hidden_size": 1030, "num_attention_heads": 1, "intermediate_size": 1}
    bert = transformers.BertModel(
        transformers.BertConfig(vocab_size=1, num_hidden_layers=1, **sizes)
    )
    module = fastattn.patch(torch.nn.MultiheadAttention(1030, 1))
    with fastattn.report() as report:
        fastattn.patch(bert)(inputs_embeds=x)
        module(x, x, x, need_weights=False)
        with fastattn.override_sdpa():
            F.scaled_dot_product_attention(x, x, x)
    why = "our kernels take head dims from 1 to 1024"
    assert [(call.backend, call.why) for call in report.calls] == [("torch", why)] * 3


def test_printing_groups_the_steps_of_decoding():
    cache, x = fastattn.KVCache(1, 2, 50, 8), torch.randn(1, 2, 1, 8)
    with fastattn.report() as outer, fastattn.report() as report:
        for _ in range(30):
            cache.append(x, x)
            cache.attend(x)
            fastattn.attention(x[:, :1], x[:, :1], x[:, :1])
    header, *lines = str(report).splitlines()
    assert header.split()[:3] == ["back", "end", "kernel"]
    assert sorted((line.split()[4], line.split()[6]) for line in lines) == [
        ("1,1,1,8", "30"),
        ("1,2,1,8", "30"),
    ]
    assert outer.calls == report.calls


def test_an_error_ends_a_report():
    x = torch.randn(1, 1, 2, 8)
    with pytest.raises(ZeroDivisionError), fastattn.report() as report:
        _ = 1 / 0
    fastattn.attention(x, x, x)
    assert "No call" in str(report)


def test_the_profiler_shows_named_events_with_shapes():
    q, k = torch.randn(1, 4, 30, 16, requires_grad=True), torch.randn(1, 2, 40, 16)
    fixed = q.detach()
    fastattn.attention(fixed, k, k)
    with torch.profiler.profile(record_shapes=True) as profile:
        fastattn.attention(fixed, k, k)
        fastattn.attention(q, k, k).sum().backward()
    found = [(e.name, e.input_shapes) for e in profile.events() if e.name.startswith("fastattn::")]
    shapes = [list(q.shape), list(k.shape), list(k.shape)]
    assert found == [("fastattn::cpu_forward", shapes)] * 2 + [("fastattn::cpu_backward", shapes)]
