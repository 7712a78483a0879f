import pytest
import torch

from tests.targets.cuda import TARGETS

EMULATED, _, GPU = TARGETS
on_both = pytest.mark.parametrize(
    "target", [EMULATED, pytest.param(GPU, marks=pytest.mark.gpu)], ids=lambda t: t.name
)


def inputs(queries, keys, dim=16, dtype=torch.float16, device="cpu"):
    return [torch.randn(1, 1, n, dim, device=device).to(dtype) for n in (queries, keys, keys)]


def diagonal_blocks(length, side=64, device="cpu"):
    block = torch.arange(length, device=device) // side
    return (block[:, None] == block)[None, None]
