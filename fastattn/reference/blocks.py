"""Cuts a problem of any layout into small dense ones, and sums their results.

A block holds whole rows of scores, so each has a softmax of its own. Time and memory follow the
real tokens: sequences are grouped by length, and a block leaves out the keys beyond its window and
those that a block mask hides from it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastattn import _torch
from fastattn.core.dropout import keep_scale
from fastattn.core.mods import cells
from fastattn.core.mods.evaluation import Points
from fastattn.core.mods.steps import Trace
from fastattn.core.problem import FIELDS, TENSORS, UNBOUNDED, Problem, ceil_div, replaced
from fastattn.reference import chunked, densify, formula
from fastattn.reference.sequences import Group, SequenceSizes

# A block's scores, queries and keys. On a CPU they should stay in each thread's cache.
ELEMENTS_PER_THREAD = 2**18
ELEMENTS_ON_AN_ACCELERATOR = 2**23
# With fewer rows, adding to the keys' gradients would cost more than the scores do.
FEWEST_ROWS = 128

_SLICED_FIELDS = [name for name in TENSORS if FIELDS[name].kind not in ("indices", "seed", "words")]
_QUERY_ROWS, _KEY_ROWS = "BHLN", "BGSN"
# The axes of each tensor that a block reads or writes, as in the field table, with G for the key
# heads. Per-row numbers such as "lse" have a last axis of size 1.
_AXES = {
    **{name: FIELDS[name].axes.replace(".", "") for name in _SLICED_FIELDS},
    **{name: _KEY_ROWS for name in _SLICED_FIELDS if FIELDS[name].axes == "BHSN"},
    **dict.fromkeys(("out", "d_out", "lse", "d_lse", "stats"), _QUERY_ROWS),
    "d_weights": "BHLS",
}
_BROADCAST = {"d_weights", *(name for name in _SLICED_FIELDS if FIELDS[name].broadcasts)}

Tensors = dict[str, Tensor]
Keys = range | Tensor  # a tensor lists them in order


class ScoreBlock:
    """Some heads, queries and keys of a group of sequences. `problem` is that part alone."""

    def __init__(
        self, sequences: SequenceSizes, group: Group, kv_heads: range, rows: range, keys: Keys
    ) -> None:
        p = self._whole = sequences.problem
        self._sequences, members = sequences, group.members
        heads_per_kv = p.heads // p.kv_heads
        heads = range(kv_heads.start * heads_per_kv, kv_heads.stop * heads_per_kv)
        self._ranges = {"H": heads, "G": kv_heads, "L": rows}
        self._keys: Tensor | None = None
        if isinstance(keys, range):
            self._ranges["S"] = keys
        else:
            self._keys = keys.to(p.q.device)
        self._members: Tensor | None = None
        if isinstance(members, range):
            self._ranges["B"] = members
        else:
            self._members = torch.tensor(members, device=p.q.device)

        first_key = keys.start if isinstance(keys, range) else 0
        shift = rows.start - first_key
        kv_lengths = self._own(sequences.kv_lengths, -first_key, group.has_padded_keys)
        if kv_lengths is not None and self._keys is not None:
            kv_lengths = (self._keys < kv_lengths[:, None]).sum(1)
        offset = None
        if group.offsets is not None and group.offsets[0] == group.offsets[1]:
            offset = group.offsets[0] + shift
        fields: dict[str, Any] = {
            name: self.take(name, tensor)
            for name in _SLICED_FIELDS
            if (tensor := getattr(p, name)) is not None
        }
        if p.mask_cells is not None and p.mask_bits is not None:
            fields["mask"] = cells.look_up(cells.Cells(p.mask_cells, p.mask_bits), self.points())
        own = replaced(
            p,
            **fields,
            q_lengths=self._own(sequences.q_lengths, -rows.start, group.has_padded_queries),
            kv_lengths=kv_lengths,
            q_offsets=self._own(sequences.offsets, shift, offset is None),
            q_offset=offset,
            cu_seqlens_q=None,
            cu_seqlens_k=None,
            page_table=None,
            batch=len(members),
            max_q=len(rows),
            max_k=len(keys),
            mask_cells=None,
            mask_bits=None,
        )
        self.problem = densify.dequantized(own)

    def take(self, name: str, tensor: Tensor) -> Tensor:
        """This block's part of a tensor shaped like `name`. Floats get the scores' dtype."""
        if self._is_scattered(name):
            pages, slots, inside = self._tokens(_AXES[name][2])
            heads = self._ranges[_AXES[name][1]]
            gathered = tensor[:, heads.start : heads.stop].transpose(1, 2)[pages, slots]
            part = torch.where(inside, gathered.transpose(1, 2), 0)
        else:
            part = self._view(name, tensor)
            if self._has_listed_members(name, tensor):
                part = part[self._members]
            if self._keys is not None and self._has_listed_keys(name, tensor):
                part = part.index_select(_AXES[name].index("S"), self._keys)
        dtype = self._whole.score_dtype
        return part if part.dtype in (dtype, torch.bool) else part.to(dtype)

    def add(self, name: str, total: Tensor, part: Tensor) -> None:
        """Adds this block's `part` into `total`: the transpose of `take`."""
        if self._is_scattered(name):
            pages, slots, inside = self._tokens(_AXES[name][2])
            heads = self._ranges[_AXES[name][1]]
            total, part = total[:, heads.start : heads.stop], torch.where(inside, part, 0)
            if isinstance(pages, Tensor):
                total.transpose(1, 2).index_put_((pages, slots), part.transpose(1, 2), True)
            else:
                total[0].index_add_(1, slots.flatten(), part.transpose(0, 1).flatten(1, 2))
        elif self._members is not None and self._has_listed_members(name, total):
            self._view(name, total).index_add_(0, self._members, part)
        elif self._keys is not None and self._has_listed_keys(name, total):
            self._view(name, total).index_add_(_AXES[name].index("S"), self._keys, part)
        else:
            self._view(name, total).add_(part)

    def covers(self, name: str, shape: tuple[int, ...], part: Tensor) -> bool:
        """Whether `part` is all of a tensor, in the tensor's own order."""
        return part.shape == shape and not self._is_scattered(name)

    def dropout_factors(self) -> Tensor | None:
        p = self.problem
        if p.seed is None:
            return None
        return formula.survivors(p, self.points()).to(p.q.dtype) * keep_scale(p.dropout_p)

    def points(self) -> Points:
        """The indices of its scores in the whole problem."""
        b = self._numbers("B") if self._members is None else self._members
        h, i, j = map(self._numbers, "HLS")
        return Points(b[:, None, None, None], h[:, None, None], i[:, None], j)

    def first_positions(self) -> Tensor | int:
        """The position of the first query of each of its sequences, in the whole problem."""
        offsets = self._sequences.offsets
        return self._of_members(offsets) if isinstance(offsets, Tensor) else offsets

    @property
    def trace(self) -> Trace | None:
        return self._sequences.trace

    def _view(self, name: str, tensor: Tensor) -> Tensor:
        for axis, letter in enumerate(_AXES[name]):
            part, size = self._ranges.get(letter), tensor.shape[axis]
            if part is not None and len(part) != size and not (size == 1 and name in _BROADCAST):
                tensor = tensor.narrow(axis, part.start, len(part))
        return tensor

    def _has_listed_members(self, name: str, tensor: Tensor) -> bool:
        return self._members is not None and _AXES[name][0] == "B" and tensor.shape[0] > 1

    def _has_listed_keys(self, name: str, tensor: Tensor) -> bool:
        return "S" in _AXES[name] and tensor.shape[_AXES[name].index("S")] > 1

    def _is_scattered(self, name: str) -> bool:
        axes, p = _AXES[name], self._whole
        return (axes == _QUERY_ROWS and p.is_packed) or (
            axes == _KEY_ROWS and (p.is_packed or p.is_paged)
        )

    def _tokens(self, letter: str) -> tuple[Tensor | int, Tensor, Tensor]:
        """The page and the row in it of each query or key, and whether its sequence has it."""
        p, sequences, numbers = self._whole, self._sequences, self._numbers(letter)
        counts = self._of_members(sequences.q_extents if letter == "L" else sequences.kv_lengths)
        inside = numbers < counts[:, None]
        pages: Tensor | int = 0
        if p.page_table is not None:
            pages = self._of_members(p.page_table)[:, numbers // p.k.shape[2]] * inside
            slots = numbers % p.k.shape[2]
        else:
            edges = p.cu_seqlens_q if letter == "L" else p.cu_seqlens_k
            slots = (self._of_members(edges)[:, None] + numbers) * inside
        return pages, slots, inside[:, None, :, None]

    def _numbers(self, letter: str) -> Tensor:
        if letter == "S" and self._keys is not None:
            return self._keys
        part = self._ranges[letter]
        return torch.arange(part.start, part.stop, device=self._whole.q.device)

    def _of_members(self, values: Any) -> Tensor:
        if self._members is not None:
            return values[self._members]
        return values[self._ranges["B"].start : self._ranges["B"].stop]

    def _own(self, values: Any, shift: int, needed: bool) -> Tensor | None:
        return self._of_members(values) + shift if needed else None


Compute = Callable[[ScoreBlock], Tensors]


def sum_over(problem: Problem, shapes: dict[str, tuple[int, ...]], compute: Compute) -> Tensors:
    """The results of `compute`, summed into tensors of `shapes`, in the scores' dtype.

    Every transform of torch can follow this.
    """
    sequences = SequenceSizes(problem)
    totals: Tensors = {}
    keys = contextlib.nullcontext() if sequences.trace is None else _torch.with_transforms()
    with keys, chunked.without_autocast(problem.q.device):
        blocks = _blocks(sequences)
        block = next(blocks, None)
        while block is not None:
            parts, following = compute(block), next(blocks, None)
            for name, shape in shapes.items():
                if name not in parts:
                    continue
                part = parts[name]
                if name not in totals:
                    if following is None and block.covers(name, shape, part):
                        totals[name] = part
                        continue
                    totals[name] = part.new_zeros(shape)  # under vmap, batched as the part is
                block.add(name, totals[name], part)
            block = following
    edges = {_QUERY_ROWS: problem.cu_seqlens_q, _KEY_ROWS: problem.cu_seqlens_k}
    for name, shape in shapes.items():
        if name not in totals:
            totals[name] = problem.q.new_zeros(shape, dtype=problem.score_dtype)
        if _AXES[name] in edges:
            totals[name] = sequences.poison(totals[name], edges.get(_AXES[name]))
    return totals


def count(problem: Problem) -> int:
    return sum(1 for _ in _cuts(SequenceSizes(problem)))


def _blocks(sequences: SequenceSizes) -> Iterator[ScoreBlock]:
    return (ScoreBlock(sequences, *cut) for cut in _cuts(sequences))


def _cuts(sequences: SequenceSizes) -> Iterator[tuple[Group, range, range, Keys]]:
    p = sequences.problem
    if not p.heads:
        return
    budget = ELEMENTS_ON_AN_ACCELERATOR
    if p.q.is_cpu:
        budget = ELEMENTS_PER_THREAD * torch.get_num_threads()
        budget *= 1 if sequences.trace is None else 3  # torch.func takes long to start
    heads_per_kv, width = p.heads // p.kv_heads, max(p.q.shape[3], p.v.shape[3])
    fewest_rows = ceil_div(FEWEST_ROWS, heads_per_kv)
    hides_keys = min(p.left, p.right) < UNBOUNDED or sequences.cells is not None

    def elements(rows: int, keys: int) -> int:
        """The elements of one key head of one sequence."""
        return max(1, heads_per_kv * rows * (keys + width) + keys * width)

    @functools.cache
    def most_members(queries: int, keys: int) -> int:
        return max(1, budget // (p.kv_heads * elements(queries, keys)))

    for group in sequences.groups(most_members):
        most_rows = fewest_rows  # the fewer the rows, the more keys are hidden from them all
        if not hides_keys or group.keys <= FEWEST_ROWS:
            most_rows = max(fewest_rows, budget // (heads_per_kv * (group.keys + width)))
        for rows in _even_parts(group.queries, most_rows):
            keys = _keys_seen(sequences, group, range(p.kv_heads), rows)
            most_heads = budget // (len(group.members) * elements(len(rows), len(keys)))
            for kv_heads in _even_parts(p.kv_heads, max(1, most_heads)):
                if sequences.cells is not None and sequences.cells.shape[1] > 1:
                    keys = _keys_seen(sequences, group, kv_heads, rows)
                yield group, kv_heads, rows, keys


def _keys_seen(sequences: SequenceSizes, group: Group, kv_heads: range, rows: range) -> Keys:
    p, found, side = sequences.problem, sequences.cells, cells.SIDE
    keys = _keys_in_window(p, group, rows)
    if found is None or not keys:
        return keys
    found = found[:, :, rows.start // side : ceil_div(rows.stop, side)]
    if len(found) > 1:
        found = found[list(group.members)]
    if found.shape[1] > 1:
        found = found.unflatten(1, (p.kv_heads, -1))[:, kv_heads.start : kv_heads.stop]
    columns = (found != cells.EMPTY).flatten(0, -2).any(0).nonzero()
    listed = (columns * side + torch.arange(side, device="cpu")).flatten()
    listed = listed[(listed >= keys.start) & (listed < keys.stop)]
    hull = range(int(listed[0]), int(listed[-1]) + 1) if len(listed) else range(0)
    # A block that has gaps between its keys cannot tell their distances from its queries.
    by_distance = p.options() & {"left", "right", "alibi_slopes", "relative_bias"}
    can_list = isinstance(group.members, range) and not by_distance
    return listed if can_list and len(listed) < len(hull) else hull


def _keys_in_window(p: Problem, group: Group, rows: range) -> range:
    if group.offsets is None:
        return range(group.keys)
    start = min(max(rows.start + group.offsets[0] - p.left, 0), group.keys)
    return range(start, min(max(rows.stop + group.offsets[1] + p.right, start), group.keys))


def _even_parts(length: int, most: int) -> list[range]:
    size = ceil_div(length, ceil_div(length, most)) if length else 1
    return [range(start, min(start + size, length)) for start in range(0, length, size)]
