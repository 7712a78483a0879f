"""Mask and score functions as researchers write them. Each maker takes a `Setting`."""

import math
from dataclasses import dataclass, field

import torch
from torch.nn.attention.flex_attention import BlockMask, and_masks, or_masks

import fastattn


@dataclass
class Setting:
    batch: int = 2
    heads: int = 4
    queries: int = 150
    keys: int = 201
    device: str = "cpu"
    dtype: torch.dtype = torch.float32  # of the captured floats
    trained: list = field(default_factory=list)

    def __post_init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def integers(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator).to(self.device)

    def parameter(self, *shape):
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32)
        self.trained.append(values.to(self.device, self.dtype).requires_grad_())
        return self.trained[-1]


def causal(s):
    return lambda b, h, i, j: i + (s.keys - s.queries) >= j


def prefix(s):
    lengths = s.integers(s.keys, s.batch)
    return or_masks(causal(s), lambda b, h, i, j: j < lengths[b])


def document(s):
    ids = s.integers(4, s.batch, max(s.queries, s.keys)).sort().values
    return and_masks(lambda b, h, i, j: ids[b, i] == ids[b, j], lambda b, h, i, j: i >= j)


def dilated(s):
    return lambda b, h, i, j: ((i - j).abs() <= 40) & ((i - j) % (h + 1) == 0)


def neighbourhood(s, width=12, reach=2):
    def mask(b, h, i, j):
        rows = (i // width - j // width).abs() <= reach
        return rows & ((i % width - j % width).abs() <= reach)

    return mask


def tree(s):
    """The queries are drafted tokens, and each sees the prompt and its own ancestors."""
    sees = torch.eye(s.queries, dtype=torch.bool, device=s.device)
    for node in range(1, s.queries):
        sees[node] |= sees[s.integers(node)]
    prompt = s.keys - s.queries
    return lambda b, h, i, j: (j < prompt) | sees[i, (j - prompt).clamp(min=0)]


MASKS = (causal, prefix, document, dilated, neighbourhood, tree)


def block_mask(maker, s, size=32):
    """The `BlockMask`, and the function that says the same."""
    if maker is top_blocks:
        return top_blocks(s, size)
    function = maker(s)
    sizes = s.batch, s.heads, s.queries, s.keys
    return fastattn.create_block_mask(function, *sizes, s.device, size), function


def top_blocks(s, size, count=2):
    """From lists of blocks, with no mask function."""
    height, width = size if isinstance(size, tuple) else (size, size)
    rows, columns = math.ceil(s.queries / height), math.ceil(s.keys / width)
    order = s.integers(1000, s.batch, s.heads, rows, columns).argsort(-1)
    counts = torch.full(order.shape[:3], min(count, columns), dtype=torch.int32, device=s.device)
    mask = BlockMask.from_kv_blocks(
        counts, order.int(), BLOCK_SIZE=size, seq_lengths=(s.queries, s.keys)
    )
    is_chosen = order.argsort(-1) < count
    return mask, lambda b, h, i, j: is_chosen[b, h, i // height, j // width]


def alibi(s):
    return lambda x, b, h, i, j: x + torch.exp2(-(h + 1).to(x.dtype) * 8 / s.heads) * (j - i)


def softcap(s):
    return lambda x, b, h, i, j: 2.5 * torch.tanh(x / 2.5)


def temperature(s):
    logs = s.parameter(s.heads)
    return lambda x, b, h, i, j: x * (logs[h] / 4).exp()


def graph_distance(s):
    hops, table = s.integers(6, s.batch, s.queries, s.keys).to(torch.uint8), s.parameter(s.heads, 6)
    return lambda x, b, h, i, j: x + table[h, hops[b, i, j].long()]


def relative(s):
    table = s.parameter(s.heads, 41)
    return lambda x, b, h, i, j: x + table[h, (j - i).clamp(-20, 20) + 20]


def forgetting(s):
    """Tensors indexed by the query alone and by the key alone."""
    gates, gains = s.parameter(s.batch, s.keys), s.parameter(s.queries)
    return lambda x, b, h, i, j: x * torch.sigmoid(gains[i]) + torch.log(gates[b, j].sigmoid())


def exact_steps(s):
    """Bits, doubles, a product that must not fuse, and a dot product."""
    rows, times = s.parameter(max(s.queries, s.keys), 2), 1e9 + s.integers(9, s.keys).double() / 8

    def score(x, b, h, i, j):
        steps = ((i ^ j) >> 1).int() * 1103515245 % 3 + (j * 0.1 - j / 10 > 0)
        return x.erf() + steps + (times[j] - times[h]).float() + (rows[i] * rows[j]).sum(-1)

    return score


SCORES = (alibi, softcap, temperature, graph_distance, relative, forgetting)
