"""What the extensions assume of torch's DLPack and of the field table."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from csrc.recipes.compiling import CSRC
from fastattn.backends import cpu
from fastattn.core.arguments import build_problem
from fastattn.core.problem import DIFFERENTIABLE, MASKING_BIAS, Gradients, Wanted
from tests.cpu.builds import tool

Q = torch.ones(1, 2, 3, 8)


def test_our_structs_are_those_of_torch_s_dlpack_header():
    include = Path(torch.__file__).with_name("include")
    source = Path(__file__).with_name("dlpack_layout.cpp")
    flags = ["-std=c++17", "-fsyntax-only", f"-I{CSRC}", f"-I{include}"]
    subprocess.run([tool("g++"), *flags, source], check=True)


@pytest.mark.parametrize(
    "change",
    [
        *({"bias": Q[..., :3].to(x)} for x in (torch.int16, torch.int32, torch.float8_e5m2)),
        {"bias": Q[..., :3].bool()},
        {"mask": Q[..., :3]},
        {"k": Q.half()},
        {"kv_lengths": torch.tensor([3], dtype=torch.int32)},
    ],
)
def test_an_unknown_dtype_is_an_error_in_native_code(change):
    with pytest.raises(TypeError, match="the kernels"):
        cpu.forward(build_problem(Q, Q, Q)._replace(**change), with_stats=False)


def test_an_extension_refuses_a_table_with_a_field_that_it_would_ignore():
    program = """
import torch, fastattn
from fastattn.core.problem import FIELDS, Field
FIELDS["novelty"] = Field()
fastattn.attention(*torch.ones(3, 1, 1, 2, 8))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "built for other fields" in done.stderr


def test_the_gradients_are_those_of_the_table():
    assert Wanted._fields == Gradients._fields == DIFFERENTIABLE


def test_every_back_end_takes_the_same_bias_for_a_mask():
    header = (CSRC / "common" / "problem.h").read_text("utf-8")
    assert f"kMaskingBias = {MASKING_BIAS:g};" in header
