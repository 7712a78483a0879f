"""What this machine is, what it can do at best, and how much memory a call takes."""

import contextlib
import ctypes
import importlib.metadata
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

import fastattn
from fastattn import backends
from fastattn.bench.timing import seconds_a_call

T = TypeVar("T")

_PACKAGES = ("triton", "transformers", "onnxruntime", "openvino", "zentorch")
_COPIED_FLOATS = {"cpu": 2**26, "cuda": 2**27}  # far more than any cache holds
_ASSUMED_FREE_MEMORY = 4 * 10**9


def environment(device: torch.device) -> dict[str, str]:
    found = {
        "processor": _processor(),
        "torch dispatch": torch.backends.cpu.get_cpu_capability(),
        "threads": str(torch.get_num_threads()),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "fastattn": fastattn.__version__,
        "torch": str(torch.__version__),
    }
    if device.type == "cuda":
        found = {"gpu": torch.cuda.get_device_name(device), **found}
        found |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    return found | versions(_PACKAGES)


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Of those that are installed."""
    found = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def has_native_bf16() -> bool:
    """Whether the processor multiplies bf16. torch also runs it where AVX-512 must emulate that."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"))


def _processor() -> str:
    """With its family and model, since a cloud gives several generations one name."""
    fields = dict(
        re.findall(r"^(model name|cpu family|model)\s*: (.+)", _system_file("/proc/cpuinfo"), re.M)
    )
    if len(fields) < 3:
        return fields.get("model name") or platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def peak_flops(device: torch.device) -> float | None:
    """A second: of fp32 multiply-adds on a CPU, and of a large 16-bit matrix product on a GPU."""
    if device.type == "cpu":
        cpu = cast(Any, backends.load("cpu"))
        return None if cpu.unavailable() else 1e9 * cpu.fma_peak(torch.get_num_threads())
    side = 8192
    matrix = torch.randn(side, side, device=device, dtype=torch.float16)
    if torch.cuda.is_bf16_supported(including_emulation=False):
        matrix = matrix.bfloat16()
    return 2 * side**3 / _best_time(lambda: matrix @ matrix, device)


def bandwidth(device: torch.device) -> float:
    """Bytes a second of a large copy, read plus written. On a CPU, of a plain read if higher."""
    source = torch.rand(_COPIED_FLOATS[device.type], device=device)
    target = torch.empty_like(source)
    copying = 2 * source.nbytes / _best_time(lambda: target.copy_(source), device)
    if device.type != "cpu":
        return copying
    return max(copying, source.nbytes / _best_time(source.sum, device))


def _best_time(function: Callable[[], object], device: torch.device) -> float:
    calls = 1 if device.type == "cpu" else 4
    return min(seconds_a_call(function, device, calls) for _ in range(4))


@contextlib.contextmanager
def threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached
    free = _kilobyte_field("/proc/meminfo", "MemAvailable") or _ASSUMED_FREE_MEMORY
    container_limit = _system_file("/sys/fs/cgroup/memory.max").strip()
    return min(free, int(container_limit)) if container_limit.isdigit() else free


def with_peak_memory(function: Callable[[], T], device: torch.device) -> tuple[T, int | None]:
    """The result, and the most bytes that the call added. None where the system does not tell."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return function(), torch.cuda.max_memory_allocated() - before
    # Resident memory, unlike torch's own accounts, includes what native code allocates.
    if platform.libc_ver()[0] != "glibc":
        return function(), None
    ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    except OSError:
        return function(), None
    before = _kilobyte_field("/proc/self/status", "VmRSS")
    return function(), max(0, _kilobyte_field("/proc/self/status", "VmHWM") - before)


def _kilobyte_field(path: str, name: str) -> int:
    match = re.search(rf"{name}:\s*(\d+) kB", _system_file(path))
    return 1024 * int(match[1]) if match else 0


def _system_file(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
