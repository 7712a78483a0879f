import re

from csrc.recipes.compiling import CSRC

LAYERS = ["hardware", "launch", "tiles", "scores", "kernels"]  # as docs/cuda.md lists them


def test_no_include_runs_upward():
    root = CSRC / "cuda"
    assert {folder.name for folder in root.iterdir() if folder.is_dir()} == set(LAYERS)
    for path in root.glob("*/*"):
        included = re.findall(r'#include "cuda/(\w+)/', path.read_text(encoding="utf-8"))
        assert set(included) <= set(LAYERS[: LAYERS.index(path.parent.name) + 1]), path
