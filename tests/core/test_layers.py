"""import-linter holds the package's layers, but cannot see the Triton kernels from its root."""

import re
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[2] / "kernels" / "triton"


def test_the_triton_kernels_import_only_the_core():
    sources = "".join(path.read_text("utf-8") for path in KERNELS.glob("*.py"))
    imported = re.findall(r"^\s*(?:from|import) fastattn(?:\.| import )(\w+)", sources, re.M)
    assert set(imported) == {"core", "kernels"}
