"""The decoder's self-attention cache: for each sentence, the prefix tree of its hypotheses.

Beams share most of their past. So a token's key and value are stored once, as a node of the tree,
and never copied. A sentence's beams attend together as its queries, and a mask shows each of them
its own ancestors. A node that no hypothesis descends from any more is used again.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastattn.core import eager
from fastattn.functional import attention
from fastattn.layers import product
from fastattn.layers.heads import Destination, prepare_heads
from fastattn.layers.planned import Attention, plan, stand_in
from fastattn.models.architecture.stacks import Decoder

_FIRST_CAPACITY = 48  # nodes a sentence; it doubles as needed


class Hypothesis(NamedTuple):
    """One output in the making. Beam search has several for a sentence."""

    sentence: int
    history: list[int]  # begins with the start token
    parent: int | None = None  # which of the last step's hypotheses it continues
    log_probability: float = 0.0


class _StepLayout(NamedTuple):
    """Where one step's rows stand in the cache, and on the (slots, beams) grid of its queries."""

    nodes: tuple[Tensor, Tensor]  # each row's slot and new node
    grid: tuple[int, int]
    to_grid: Tensor | None  # the row of each cell; None if the rows are the cells, in order
    from_grid: Tensor | None  # the cell of each row
    keys: int
    options: dict[str, Any]


class PrefixTreeCache:
    def __init__(self, decoder: Decoder, slots: int, device: torch.device) -> None:
        """`slots` is the most sentences at a time."""
        self._device, self._options = device, decoder.attention_options()
        self._config = decoder.config
        self._relative_bias = decoder.self_attention_options().get("relative_bias")
        self._slots: dict[int, int] = {}  # by sentence
        self._has_branched = False
        self._paths: list[int] = []  # for each of the last step's rows, a bit for each of its nodes
        self._positions = np.zeros((slots, _FIRST_CAPACITY), np.int64)  # of each node's token
        self._storage: dict[int, list[Tensor]] = {}  # by layer: k and v, (slots, heads, nodes, dim)

    def begin_step(self, hypotheses: Sequence[Hypothesis]) -> None:
        """Give the last token of each hypothesis a node. Those of a sentence lie together."""
        counts = {
            s: len(list(rows)) for s, rows in itertools.groupby(h.sentence for h in hypotheses)
        }
        self._assign_slots(list(counts))
        beams, height = max(counts.values()), max(self._slots.values()) + 1
        self._has_branched |= beams > 1
        paths = [0 if h.parent is None else self._paths[h.parent] for h in hypotheses]
        nodes: list[int] = []
        slots, cells, lengths = [], [], [0] * height
        for sentence, count in counts.items():
            slot, first = self._slots[sentence], len(nodes)
            taken = functools.reduce(operator.or_, paths[first : first + count])
            for beam in range(count):
                lowest_free = ~taken & (taken + 1)
                taken |= lowest_free
                paths[first + beam] |= lowest_free
                slots.append(slot)
                nodes.append(lowest_free.bit_length() - 1)
                cells.append(slot * beams + beam)
            lengths[slot] = taken.bit_length()
        self._paths, keys = paths, max(lengths)
        if keys > self._positions.shape[1]:
            self._grow(2 * keys)
        positions = [len(h.history) - 1 for h in hypotheses]
        self._positions[slots, nodes] = positions

        options = dict(self._options)
        if min(lengths) < keys:
            options["kv_lengths"] = self._tensor(lengths)
        if any(path.bit_count() < lengths[slot] for path, slot in zip(paths, slots, strict=True)):
            options["mask"] = self._mask(cells, height * beams, keys).view(height, 1, beams, keys)
        if self._relative_bias is not None and beams == 1 and not self._has_branched:
            # A lone path's nodes are in the order of their positions.
            options |= {"relative_bias": self._relative_bias}
        elif self._relative_bias is not None:
            options["bias"] = self._bias(self._relative_bias, slots, positions, height, keys)
        to_grid = from_grid = None
        if cells != list(range(height * beams)):
            rows = np.zeros(height * beams, np.int64)  # an empty cell repeats row 0, and is dropped
            rows[cells] = range(len(cells))
            to_grid, from_grid = self._tensor(rows), self._tensor(cells)
        self._step = _StepLayout(
            nodes=(self._tensor(slots), self._tensor(nodes)),
            grid=(height, beams),
            to_grid=to_grid,
            from_grid=from_grid,
            keys=keys,
            options=options,
        )

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store this step's k and v, and attend. All are (rows, heads, head dim)."""
        step = self._step
        keys, values = self._make_storage(layer, k.dtype)
        if k.is_cpu and k.dtype in product.DTYPES and eager.is_plain_eager((q, k, v)):
            new = [x.unsqueeze(2) for x in (q, k, v)]
            prepare_heads(new, destination=Destination(keys, values, step.nodes[1], step.nodes[0]))
        else:
            keys.transpose(1, 2).index_put_(step.nodes, k)
            values.transpose(1, 2).index_put_(step.nodes, v)
        k, v = (
            x.as_strided((step.grid[0], x.shape[1], step.keys, x.shape[3]), x.stride())
            for x in (keys, values)
        )
        if step.to_grid is not None:
            q = q.index_select(0, step.to_grid)
        out: Any = attention(torch.unflatten(q, 0, step.grid).transpose(1, 2), k, v, **step.options)
        out = out.transpose(1, 2).flatten(0, 1)
        return out if step.from_grid is None else out.index_select(0, step.from_grid)

    def planned(self, dtype: torch.dtype, layers: int) -> list[Attention] | None:
        """Plans each layer's `attend` at this step. None if the rows must be rearranged."""
        step, config = self._step, self._config
        if step.to_grid is not None:
            return None
        q = stand_in((step.grid[0], config.heads, step.grid[1], config.head_width), dtype)
        k = stand_in((step.grid[0], config.key_heads, step.keys, config.head_width), dtype)
        problem = plan(q, k, step.options)
        if problem is None:
            return None
        storage = [self._make_storage(layer, dtype) for layer in range(layers)]
        slots, nodes = step.nodes
        return [
            Attention(problem, (k, v, 0), destination=Destination(k, v, nodes, slots))
            for k, v in storage
        ]

    def _make_storage(self, layer: int, dtype: torch.dtype) -> list[Tensor]:
        if layer not in self._storage:
            slots, capacity = self._positions.shape
            shape = slots, self._config.key_heads, capacity, self._config.head_width
            self._storage[layer] = [
                torch.empty(shape, dtype=dtype, device=self._device) for _ in "kv"
            ]
        return self._storage[layer]

    def _assign_slots(self, sentences: list[int]) -> None:
        """Gives each new sentence the lowest free slot, which it keeps to its end."""
        old = {sentence: self._slots[sentence] for sentence in sentences if sentence in self._slots}
        free = iter(sorted(set(range(len(self._positions))).difference(old.values())))
        self._slots = {s: old[s] if s in old else next(free) for s in sentences}

    def _grow(self, capacity: int) -> None:
        held = self._positions.shape[1]
        self._positions = np.pad(self._positions, [(0, 0), (0, capacity - held)])
        for pair in self._storage.values():
            for i, old in enumerate(pair):
                pair[i] = old.new_empty(*old.shape[:2], capacity, old.shape[3])
                pair[i][:, :, :held] = old

    def _mask(self, cells: list[int], cell_count: int, keys: int) -> Tensor:
        size = (keys + 7) // 8
        octets = np.frombuffer(b"".join(p.to_bytes(size, "little") for p in self._paths), np.uint8)
        mask = np.zeros((cell_count, keys), bool)
        mask[cells] = np.unpackbits(octets.reshape(-1, size), axis=1, count=keys, bitorder="little")
        return torch.from_numpy(mask).to(self._device)

    def _bias(
        self, table: Tensor, slots: list[int], positions: list[int], height: int, keys: int
    ) -> Tensor:
        """The relative bias of each node, since nodes are not in the order of their positions."""
        reach, query = table.shape[1] // 2, np.zeros((height, 1), np.int64)
        query[slots, 0] = positions  # the beams of a sentence are all of one length
        columns = (self._positions[:height, :keys] - query).clip(-reach, 0) + reach
        bias = table.index_select(1, self._tensor(columns.ravel()))
        return bias.view(-1, height, 1, keys).transpose(0, 1)

    def _tensor(self, values: list[int] | np.ndarray) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(self._device)
