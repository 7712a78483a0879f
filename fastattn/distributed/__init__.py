"""Attention over one sequence that is split among the processes of a group."""

from fastattn.distributed.ring import ring_attention
from fastattn.distributed.zigzag import positions, shard, unshard

__all__ = ["positions", "ring_attention", "shard", "unshard"]
