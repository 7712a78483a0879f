"""What the benchmarks run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

MASKS = ("padding", "window", "documents", "prefix", "random")


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    head_dim: int
    group: int = 1  # query heads for each key head
    value_dim: int | None = None  # None: as head_dim
    causal: bool = False
    mask: str | None = None  # given as a bool tensor: one of MASKS
    bias: str | None = None  # trainable: dense, which is (1,H,L,S), or relative
    dropout: float = 0.0
    token_major: bool = False  # (B,L,H,D) in memory, as models have it
    backward: bool = True  # whether there is a forward+backward row too
    dtype: str = "float32"
    threads: int | None = None  # None: torch's setting

    @property
    def shape(self) -> str:
        heads = f"{self.heads}({self.heads // self.group})" if self.group > 1 else self.heads
        dims = f"{self.head_dim}/{self.value_dim}" if self.value_dim else self.head_dim
        return f"{self.batch},{heads},{self.queries},{self.keys},{dims}"

    def capped(self, length: int) -> "Workload":
        """The same kind of work on at most `length` tokens and two sequences."""
        queries, keys = min(self.queries, length), min(self.keys, length)
        return replace(self, batch=min(self.batch, 2), queries=queries, keys=keys)


CPU = (
    Workload("dense", 1, 8, 2048, 2048, 64),
    Workload("causal-grouped", 1, 8, 2048, 2048, 128, group=4, causal=True),
    Workload("encoder", 8, 12, 128, 128, 64),
    Workload("short", 64, 8, 32, 32, 64),
    Workload("padded", 8, 12, 512, 512, 64, mask="padding"),
    Workload("window", 1, 4, 4096, 4096, 64, mask="window"),
    Workload("dropout", 2, 8, 1024, 1024, 64, dropout=0.1),
    Workload("bias", 4, 8, 512, 512, 64, bias="dense"),
    Workload("narrow-values", 1, 8, 1024, 1024, 192, value_dim=128),
    Workload("decode-long", 4, 32, 1, 8192, 128, group=4, backward=False),
    Workload("decode-short", 1, 12, 1, 256, 64, backward=False),
)


def _gpu() -> list[Workload]:
    def sized(kind: str, length: int, dim: int) -> Workload:
        return Workload(
            f"{kind}-{length}-d{dim}", 16384 // length, 2048 // dim, length, length, dim
        )

    dims, lengths = (64, 128), (512, 4096, 16384)
    rows = [sized("dense", n, d) for d in dims for n in lengths]
    rows += [replace(sized("causal", n, d), causal=True) for d in dims for n in lengths]
    masks = (("padding", 4096), ("window", 8192), ("documents", 8192))
    rows += [replace(sized(kind, n, d), mask=kind) for kind, n in masks for d in dims]
    rows += [replace(sized("relative", 2048, d), bias="relative") for d in dims]
    rows += [
        Workload("decode-16384-d64", 8, 32, 1, 16384, 64, backward=False),
        Workload("decode-32768-d128", 8, 32, 1, 32768, 128, group=4, backward=False),
        Workload("decode-131072-d128", 1, 32, 1, 131072, 128, group=4, backward=False),
    ]
    return [replace(row, dtype="bfloat16") for row in rows]


def _sweep() -> list[Workload]:
    """Shapes away from the main table. Each changes one thing about a plain call."""
    base = Workload("", 1, 4, 512, 512, 64)

    def square(n: int) -> Workload:
        heads = max(1, min(8, 4096 // n))
        return Workload(f"length-{n}", 1, heads, n, n, 64, backward=1 < n < 8192)

    rows = [square(n) for n in (1, 7, 33, 100, 257, 1000, 2049, 4096, 16384)]
    rows += [
        Workload(f"cross-{n}x{m}", 1, 4, n, m, 64, backward=min(n, m) > 8)
        for n, m in (
            (1, 1000),
            (1, 16384),
            (4, 4096),
            (16, 4096),
            (8, 131072),
            (4096, 1),
            (4096, 77),
        )
    ]
    rows += [replace(base, name=f"dim-{d}", head_dim=d) for d in (32, 40, 64, 80, 96, 128, 256)]
    rows += [replace(base, name=f"mask-{kind}", batch=2, mask=kind) for kind in MASKS]
    return [
        *rows,
        replace(base, name="causal", causal=True),
        replace(base, name="relative", bias="relative"),
        replace(base, name="one-head", heads=1),
        replace(base, name="one-head-decode", heads=1, queries=1, keys=16384, backward=False),
        replace(base, name="token-major", heads=12, token_major=True),
        Workload("beams", 256, 8, 1, 16, 64, backward=False),
        Workload("pooling", 32, 12, 1, 197, 64, token_major=True),
        Workload("one-key", 256, 16, 3, 1, 128, token_major=True, backward=False),
        replace(base, name="half", dtype="float16"),
        replace(base, name="one-thread", threads=1),
        replace(base, name="one-thread-decode", queries=1, keys=4096, backward=False, threads=1),
    ]


GPU = tuple(_gpu())
SWEEP = tuple(_sweep())
GROWING = ("growing-causal", "growing-dropout")


def by_length(device: str) -> list[Workload]:
    """Two kinds of call over growing lengths, for the plot of time and memory."""
    on_cpu = device == "cpu"
    lengths = (256, 512, 1024, 2048, 4096) if on_cpu else (1024, 2048, 4096, 8192, 16384)
    heads, dtype = (2, "float32") if on_cpu else (16, "bfloat16")
    return [
        Workload(name, 1, heads, n, n, 64, causal=True, dropout=dropout, dtype=dtype)
        for name, dropout in ((GROWING[0], 0.0), (GROWING[1], 0.1))
        for n in lengths
    ]


def pick(workloads: Sequence[Workload], patterns: Sequence[str]) -> list[Workload]:
    """A pattern is a name, the first words of names (as `dense`), or a glob (as `*-d128`)."""

    def matches(workload: Workload, pattern: str) -> bool:
        return fnmatchcase(workload.name, pattern) or fnmatchcase(workload.name, f"{pattern}-*")

    for pattern in patterns:
        if not any(matches(workload, pattern) for workload in workloads):
            names = ", ".join(workload.name for workload in workloads)
            raise ValueError(f"no workload matches {pattern!r}; there are {names}")
    return [w for w in workloads if not patterns or any(matches(w, p) for p in patterns)]
