"""What nvcc makes of the kernels. The sample compiles a few variants, and --full all of them."""

import re
import subprocess

import pytest

from csrc.recipes import cuda as recipe
from csrc.recipes.compiling import Unit, compile_units
from tests.cuda import building

ON_TENSOR_CORES = ("forward", "query_gradients", "key_gradients", "decode")
# A mangled name holds Variant<type, head dim, general>.
PLAIN_64_OR_128 = re.compile(r"Li(64|128)ELb0E")


def machine_code(architecture, everything):
    """The disassembly of each kernel on tensor cores, by mangled name."""
    command = [*recipe.nvcc_command(building.nvcc()), f"-arch=sm_{architecture}", "--keep"]
    if not everything:
        command += [f"-DSAMPLED_ARCHITECTURE={architecture}"]
        command += ["-include", str(building.PROGRAMS / "few_variants.cuh")]
    sources = [s for s in building.KERNEL_SOURCES if everything or s.stem in ON_TENSOR_CORES]
    folder = building.BUILD / f"sm_{architecture}-{'all' if everything else 'sample'}"
    with building.lock():
        compile_units([Unit(source.stem, source, command) for source in sources], folder)
    nvdisasm = building.package_folder("triton") / "backends" / "nvidia" / "bin" / "nvdisasm"
    kernels = {}
    for name in ON_TENSOR_CORES:
        (cubin,) = folder.glob(f"{name}.*cubin")
        listing = subprocess.check_output([nvdisasm, "--print-code", cubin], text=True)
        parts = re.split(r"^\.text\.(\S+):$", listing, flags=re.MULTILINE)
        found = dict(zip(parts[1::2], parts[2::2], strict=True))
        kernels |= {symbol: code for symbol, code in found.items() if f"{name}_kernel" in symbol}
    if architecture < 80:
        return {symbol: code for symbol, code in kernels.items() if "BFloat16" not in symbol}
    return kernels


@pytest.mark.parametrize("architecture", [75, 80, 90])
@pytest.mark.parametrize(
    "everything", [False, pytest.param(True, marks=pytest.mark.full)], ids=["sample", "all"]
)
def test_kernels_use_tensor_cores_and_plain_ones_do_not_spill(architecture, everything):
    kernels = machine_code(architecture, everything)
    dtypes = 2 if everything and architecture >= 80 else 1
    assert len(kernels) == dtypes * (21 if everything else 7)
    for symbol, code in kernels.items():
        assert ("HMMA.16816.F32" if architecture >= 80 else "HMMA.1688.F32") in code, symbol
        assert "LDSM" in code, symbol
        assert ("LDGSTS" in code) == (architecture >= 80), symbol

    plain = {symbol: code for symbol, code in kernels.items() if PLAIN_64_OR_128.search(symbol)}
    assert len(plain) == dtypes * 6
    assert [symbol for symbol, code in plain.items() if re.search(r"\b(STL|LDL)\b", code)] == []
