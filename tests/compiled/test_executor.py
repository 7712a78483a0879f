"""The executor reports what it is there to find."""

import pytest
import torch
import triton
import triton.language as tl

from fastattn.conformance import make_call
from fastattn.kernels.call import KernelLaunch
from fastattn.kernels.structs import Operands, Tiles
from tests.compiled.card import Fault
from tests.compiled.test_kernels import small

pytestmark = pytest.mark.parametrize("arch", [90])


@triton.jit
def fill_kernel(p: Operands, out: tl.tensor, step: tl.tensor, c: tl.constexpr) -> None:
    tl.store(out + tl.program_id(0) * step + tl.arange(0, 16), tl.program_id(0) + 1)


def fill(out, step):
    KernelLaunch(make_call(small()).problem()).launch(
        fill_kernel, 2, Tiles(16, 16, 1, 1), out, step
    )
    return out


def test_a_kernel_writes_to_the_callers_tensor(card):
    assert fill(torch.zeros(32), 16).tolist() == [1] * 16 + [2] * 16


def test_an_access_past_a_view_is_a_fault_even_within_its_storage(card):
    with pytest.raises(Fault, match="unmapped address"):
        fill(torch.zeros(64)[:31], 16)


def test_two_programs_that_write_one_address_race(card):
    with pytest.raises(Fault, match="programs race"):
        fill(torch.zeros(32), 15)
