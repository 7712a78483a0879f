"""Reads and writes what `fastattn tune` measured on a card, and draws conclusions from it."""

import functools
import importlib
import importlib.metadata
import json
import math
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import torch

from fastattn import backends, files
from fastattn.backends import cards
from fastattn.backends.cards import Card
from fastattn.core.variants import Variant

FORMAT = 1
GPU_BACKENDS = ("triton", "cuda")
# Figures that come with the package. The user's own take their place.
SHIPPED = Path(__file__).with_name("tuned")

# What a call asks beyond q, k and v. "masked" may have tiles to skip: a mask, a window, lengths or
# packing. "bias" adds to every score. "unfused" is what none of torch's attention kernels has:
# softcap, sinks and score functions.
Work = Literal["dense", "causal", "masked", "bias", "unfused"]
# The options that each work's timings stand for. Any other of `Problem.options()`, such as a new
# one, makes a call "unfused", which is never timed.
_TIMED_OPTIONS: dict[Work, tuple[str, ...]] = {
    "dense": (
        "q_offsets",
        "page_table",
        "seed",
        "deterministic",
        "precision",
        "k_scales",
        "v_scales",
    ),
    "causal": ("right",),
    "masked": (
        *("left", "q_lengths", "kv_lengths", "cu_seqlens_q", "cu_seqlens_k"),
        *("mask_cells", "mask_bits"),
    ),
    "bias": ("relative_bias", "alibi_slopes"),
}
_WORK_OF = {name: work for work, names in _TIMED_OPTIONS.items() for name in names}


class CallKind(NamedTuple):
    """The class of calls that one set of timings stands for."""

    work: Work
    element_size: int
    width: int  # the power of two, from 64, that holds both head dims
    decoding: bool
    training: bool


def kind_of(
    work: Work, dtype: torch.dtype, head_dim: int, decoding: bool, training: bool
) -> CallKind:
    work = "dense" if decoding and work == "causal" else work
    return CallKind(
        work, dtype.itemsize, max(64, 1 << (head_dim - 1).bit_length()), decoding, training
    )


def kind_of_variant(variant: Variant) -> CallKind:
    works: list[Work] = [_WORK_OF.get(name, "unfused") for name in variant.options]
    if variant.mask or variant.bias:
        # An additive mask is shared by the heads.
        works.append("bias" if variant.bias and variant.bias[0] else "masked")
    work: Work = max(["dense", *works], key=get_args(Work).index)
    width = max(variant.head_dim, variant.value_dim)
    return kind_of(work, variant.dtype, width, variant.few_queries, variant.with_stats)


class Timing(NamedTuple):
    kind: CallKind
    scores: int  # batch x heads x queries x keys
    seconds: dict[str, float]  # for "torch", and each of our back ends that ran and was right
    wrong: Sequence[str] = ()  # the back ends whose results were not torch's


class MeasuredTiles(NamedTuple):
    """One tuned tile shape: the fields of the Triton kernels' `Slot`, then of their `Tiles`."""

    arch: str
    element_size: int
    width: int
    kernel: str
    with_options: bool
    held: int
    streamed: int
    warps: int
    stages: int

    @property
    def slot(self) -> tuple[Any, ...]:
        return self[:5]


@dataclass(frozen=True, eq=False)
class Tuning:
    card: Card
    versions: dict[str, str]
    tiles: list[MeasuredTiles]
    timings: list[Timing]

    def ranking(self, kind: CallKind) -> list[str]:
        """Our back ends that ran every size of this kind, fastest first."""
        rows = [timing.seconds for timing in self.timings if timing.kind == kind]
        names = [name for name in GPU_BACKENDS if rows and all(name in row for row in rows)]
        return sorted(names, key=lambda name: statistics.geometric_mean(row[name] for row in rows))

    def found_wrong(self, backend: str, kind: CallKind) -> bool:
        return any(backend in timing.wrong for timing in self.timings if timing.kind == kind)

    def least_scores(self, kind: CallKind) -> float | None:
        """The scores from which we beat torch at every size timed, or None if none was."""
        rows = sorted((t for t in self.timings if t.kind == kind), key=lambda t: -t.scores)
        if not rows:
            return None
        ranking, least = self.ranking(kind), math.inf
        for _, scores, seconds, _ in rows:
            if not ranking or seconds[ranking[0]] >= seconds.get("torch", math.inf):
                return least
            least = scores
        return 0

    def save(self, path: Path) -> None:
        content = {
            "format": FORMAT,
            "card": self.card._asdict(),
            "versions": self.versions,
            "tiles": [entry._asdict() for entry in self.tiles],
            "timings": [
                timing._asdict() | {"kind": timing.kind._asdict()} for timing in self.timings
            ],
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_whole(path, json.dumps(content, indent=1).encode() + b"\n")

    @classmethod
    def load(cls, path: Path) -> "Tuning":
        try:
            content = json.loads(path.read_bytes())
            if content["format"] != FORMAT:
                raise ValueError(f"it has format {content['format']!r}, and we read {FORMAT}")
            tiles = [MeasuredTiles(**entry) for entry in content["tiles"]]
            timings = [
                Timing(**row | {"kind": CallKind(**row["kind"])}) for row in content["timings"]
            ]
            if not all(map(_is_sound, timings)):
                raise ValueError("it holds a timing that is not a positive time of a known work")
            hash(tuple(tiles))  # a list or an object in place of a number
            return cls(Card(**content["card"]), dict(content["versions"]), tiles, timings)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is not a result of fastattn tune: {error!r}") from error


def _is_sound(timing: Timing) -> bool:
    numbers = (timing.scores, *timing.seconds.values())
    is_known = timing.kind.work in get_args(Work) and isinstance(timing.wrong, (list, tuple))
    return is_known and all(0 < number < math.inf for number in numbers)


_in_use: dict[Card, Tuning | None] = {}


def path_for(card: Card) -> Path:
    return cards.folder(card) / "tuning.json"


def for_card(card: Card) -> Tuning | None:
    if card not in _in_use:
        use(card, _find(card))
    return _in_use[card]


def use(card: Card, tuning: Tuning | None) -> None:
    """Follow `tuning` on this card for the rest of the process."""
    before, _in_use[card] = _in_use.get(card), tuning
    if any(each and each.tiles for each in (before, tuning)):
        _follow_tiles()


def _find(card: Card) -> Tuning | None:
    for path in (path_for(card), SHIPPED / f"{card.file_name}.json"):
        try:
            return Tuning.load(path)
        except OSError:
            continue
        except ValueError as error:
            warnings.warn(f"{error}. It is ignored: run fastattn tune again", stacklevel=2)
    return None


def _follow_tiles() -> None:
    if backends.load("triton").unavailable():
        return
    tiles: Any = importlib.import_module("fastattn.kernels.tiles")
    entries = [entry for tuning in _in_use.values() if tuning for entry in tuning.tiles]
    measured = {tiles.Slot(*entry.slot): entry[-4:] for entry in entries}
    # Tiles that another release measured may not suit this one's kernels.
    tiles.follow({slot: x for slot, x in measured.items() if x in tiles.candidates(slot)})


@functools.cache
def versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__)}
    try:
        found["fastattn"] = importlib.metadata.version("fastattn")
    except importlib.metadata.PackageNotFoundError:
        found["fastattn"] = "a checkout"
    if not backends.load("triton").unavailable():
        found["triton"] = importlib.import_module("triton").__version__
    return found
