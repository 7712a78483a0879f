"""Which calls to check: each option alone, sizes around tile edges, and random mixtures."""

import random
from dataclasses import dataclass, replace

import torch

from fastattn.core.problem import MAX_GPU_HEAD_DIM

# A case takes at most one variant of each feature. `inputs.py` gives the variants their meaning.
FEATURES = {
    "mask": ("keys", "random", "blocks", "queries", "band"),
    "bias": ("full", "shared", "heads", "keys", "queries", "t5", "-inf", "min", "-1e9"),
    "causal": ("on",),
    "window": ("left", "right", "both"),
    "q_offset": ("int", "tensor"),
    "q_lengths": ("on",),
    "kv_lengths": ("on",),
    "scale": ("small", "negative", "zero"),
    "softcap": ("on",),
    "alibi_slopes": ("heads", "batch"),
    "relative_bias": ("near", "far"),
    "sinks": ("on",),
    "dropout_p": ("on",),
    "lse": ("on",),
    "layout": ("packed", "paged"),
    "strides": ("blhd", "transposed", "offset", "shared"),
    "frozen": ("all", "qkv", "kv"),
}
_EDGES = (1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 95, 96, 97, 127, 128, 129, 191, 193, 256)
_LONG = (257, 383, 385, 512, 640, 1025)
_HEAD_DIMS = (1, 3, 8, 16, 24, 32, 40, 63, 64, 80, 96, 128, 160, 192, 256, 320, 512)
_HEADS = ((1, 1), (2, 2), (2, 1), (3, 3), (4, 2), (4, 1), (6, 2), (8, 1))


@dataclass(frozen=True)
class Limits:
    """The dtypes and sizes of the cases: what a back end takes, and what is worth the wait."""

    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)
    head_dim: int = MAX_GPU_HEAD_DIM
    length: int = 1025
    heads: int = 8


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype
    batch: int = 2
    heads: int = 2
    kv_heads: int = 1
    queries: int = 150
    keys: int = 201
    head_dim: int = 64
    value_dim: int = 64
    features: tuple[tuple[str, str], ...] = ()
    seed: int = 0

    def __str__(self) -> str:
        sizes = (
            f"B{self.batch}-H{self.heads}k{self.kv_heads}-L{self.queries}-S{self.keys}"
            f"-D{self.head_dim}v{self.value_dim}"
        )
        features = [name if kind == "on" else f"{name}={kind}" for name, kind in self.features]
        return "-".join([str(self.dtype).removeprefix("torch."), sizes, *features])


def option_cases(limits: Limits) -> list[Case]:
    """Every variant by itself and then all features at once, with many queries and with few."""
    alone = [((name, kind),) for name, kinds in FEATURES.items() for kind in kinds]
    together = tuple(
        (name, kinds[0]) for name, kinds in FEATURES.items() if name not in ("layout", "frozen")
    )
    layouts = [(*together, ("layout", kind)) for kind in FEATURES["layout"]]
    cases = []
    for index, features in enumerate([(), *alone, together, *layouts]):
        names = {name for name, _ in features}
        if names == {"q_offset"}:
            features = (*features, ("causal", "on"))
        if features == (("frozen", "qkv"),):
            features = (*features, ("bias", "shared"))
        case = Case(limits.dtypes[index % len(limits.dtypes)], features=features, seed=index)
        cases += [case, replace(case, queries=1 + index % 3, keys=min(640, limits.length))]
    return cases


def shape_cases(limits: Limits) -> list[Case]:
    """Plain and causal calls over lengths around tile edges, and over head dims."""
    lengths = [n for n in (*_EDGES, *_LONG) if n <= limits.length]
    dims = [d for d in _HEAD_DIMS if d <= limits.head_dim]
    shapes = [(n, n, 64, 64) for n in lengths]
    shapes += [(n, m, 32, 32) for n, m in zip(lengths, reversed(lengths), strict=True)]
    shapes += [(n, 131, d, d) for d in dims for n in (1, 70)]
    shapes += [(70, 131, d, e) for d, e in zip(dims, reversed(dims), strict=True)]
    return [
        Case(
            limits.dtypes[index // 2 % len(limits.dtypes)],
            1,
            2,
            2 - index % 3 // 2,
            *shape,
            features=(("causal", "on"),) if index % 4 in (1, 2) else (),
            seed=index,
        )
        for index, shape in enumerate(shapes)
    ]


def random_case(limits: Limits, seed: int) -> Case:
    rng = random.Random(seed)
    lengths = [n for n in (*_EDGES, *_LONG) if n <= limits.length]
    dims = [d for d in _HEAD_DIMS if d <= limits.head_dim]
    heads, kv_heads = rng.choice([pair for pair in _HEADS if pair[0] <= limits.heads])
    queries = rng.choice(lengths)
    head_dim = rng.choice(dims)
    share = rng.choice((0.1, 0.3, 0.5))
    return Case(
        rng.choice(limits.dtypes),
        rng.randint(1, 3),
        heads,
        kv_heads,
        queries,
        rng.choice((queries, rng.choice(lengths), rng.choice(lengths))),
        head_dim,
        rng.choice((head_dim, head_dim, rng.choice(dims))),
        tuple((n, rng.choice(kinds)) for n, kinds in FEATURES.items() if rng.random() < share),
        seed,
    )
