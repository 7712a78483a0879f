"""A step of `generate_batch` on a GPU, where a CUDA graph captures it."""

from types import SimpleNamespace

import torch
from torch.testing import assert_close

from fastattn.hf.attention import attention_forward


class OnDevice(torch.Tensor):
    """Offsets that only a kernel may read."""

    is_cpu = False

    def __int__(self):
        raise AssertionError("the step waited for the device")

    item = tolist = __bool__ = __index__ = __int__


def step(q, k, v, of_queries, of_keys):
    layer = SimpleNamespace(is_causal=True, training=False)
    offsets = {"cu_seq_lens_q": of_queries, "cu_seq_lens_k": of_keys}
    bounds = {"max_length_q": 3, "max_length_k": 6}
    return attention_forward(layer, q, k, v, None, write_index=None, **offsets, **bounds)[0]


def test_it_reads_no_value_from_the_device():
    q, k = torch.empty(1, 2, 8, 16, device="meta"), torch.empty(1, 2, 20, 16, device="meta")
    offsets = torch.empty(4, dtype=torch.int32, device="meta")
    assert step(q, k, k, offsets, offsets).shape == (1, 8, 2, 16)


def test_the_filler_gets_zeros_and_changes_nothing():
    q, k, v = torch.randn(1, 2, 8, 16), *torch.randn(2, 1, 2, 20, 16)
    k[:, :, 11:] = v[:, :, 11:] = torch.nan
    offsets = torch.tensor([0, 3, 4, 4]), torch.tensor([0, 5, 11, 11])
    expected = step(q, k, v, *offsets)
    found = step(q, k, v, *(x.as_subclass(OnDevice) for x in offsets))
    assert_close(found.as_subclass(torch.Tensor), expected)
    assert expected[:, :4].all()
    assert not expected[:, 4:].any()
