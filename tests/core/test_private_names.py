"""The contract with torch: each private name that we use exists, and its loss is never silent."""

import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastattn
from fastattn import _torch

NEEDS_CUDA_BUILD = "_cuda_"


@pytest.mark.parametrize("path", _torch.NAMES.paths)
def test_the_name_exists(path):
    if NEEDS_CUDA_BUILD in path and torch.version.cuda is None:
        pytest.skip("this torch is built without CUDA")
    assert pkgutil.resolve_name(path) is not None


def test_a_jagged_tensor_shows_its_shape():
    nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(5, 4)], layout=torch.jagged)
    assert _torch.jagged_shape(nested) == (1, 2, 5)
    with pytest.raises(RuntimeError, match="for jagged tensors"):
        _torch.jagged_shape(torch.ones(1))


def test_no_other_module_names_anything_private():
    private = re.compile(r"(?<![\w\"])torch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import [^\n]*\b_\w")
    package = Path(fastattn.__file__).parent
    sources = [*package.rglob("*.py"), *(package.parent / "kernels").rglob("*.py")]
    found = [
        f"{path.name}: {match[0]}"
        for path in sources
        if path.name != "_torch.py" and (match := private.search(path.read_text("utf-8")))
    ]
    assert found == []


RENAMED = """
import pkgutil, sys, torch
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda path: resolve(path + "_renamed" * (sys.argv[1] in path))
import fastattn, fastattn.compat.flash_attn, fastattn.distributed
x = torch.ones(1, 1, 2, 8)
for call in (fastattn.attention, torch.func.grad(lambda *x: fastattn.attention(*x).sum())):
    try:
        call(x, x, x)
        print("ran")
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("renamed", "eager", "transformed"),
    [
        (":", "fastattn needs torch", "fastattn needs torch"),
        ("_current_level", "forward_ad._current_level for telling", "_current_level"),
        ("_SingleLevelFunction", "ran", "_SingleLevelFunction for gradients under"),
    ],
    ids=["all", "a guard", "one feature's"],
)
def test_a_renamed_name_stops_only_what_needs_it(renamed, eager, transformed):
    done = subprocess.run([sys.executable, "-c", RENAMED, renamed], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, second = done.stdout.splitlines()
    assert eager in first
    assert transformed in second
