"""What users stored with release 0.1.0 still opens."""

from pathlib import Path

import torch

import fastattn
from fastattn.autograd import operators

# Exported and traced programs call this.
RELEASED_SCHEMA = (
    "fastattn::attention(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? relative_bias, "
    "Tensor? sinks, Tensor? alibi_slopes, Tensor? mask, Tensor? seed, Tensor? q_lengths, "
    "Tensor? kv_lengths, Tensor? q_offsets, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? page_table, SymInt batch, SymInt max_q, SymInt max_k, SymInt? q_offset, SymInt left, "
    "SymInt right, float scale, float softcap, float dropout_p, SymInt dropout_q_origin, "
    "SymInt dropout_k_origin, str? backend, bool deterministic) -> (Tensor, Tensor, Tensor)"
)


def test_the_operator_takes_the_released_arguments():
    released = torch._C.parse_schema(RELEASED_SCHEMA)
    assert operators.forward._schema.is_backward_compatible_with(released)


def test_saved_caches_go_on_decoding():
    """Each took the first 20 and 7 tokens of `past`, and was then reordered by [0, 0]."""
    past, *caches = torch.load(Path(__file__).with_name("caches_v1.pt"), weights_only=False)
    tokens = past[[0, 0]]
    for cache in caches:
        assert cache.lengths == [20, 20]
        cache.truncate([10, 20])
        cache.append(past[[1, 1], :, :1], past[[1, 1], :, :1])
        tokens[0, :, 10] = tokens[1, :, 20] = past[1, :, 0]
        expected = fastattn.attention(past, tokens, tokens, kv_lengths=[11, 21])
        torch.testing.assert_close(cache.attend(past), expected)
