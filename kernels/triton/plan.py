"""What is worked out once for each kind of call, whatever its lengths, strides and addresses."""

import functools
import math
from typing import NamedTuple

import torch

from fastattn.kernels import structs, tiles
from fastattn.kernels.devices import Device
from fastattn.kernels.rows import pieces_of
from fastattn.kernels.score_hooks import SOFT_CAP, hook_for
from fastattn.kernels.structs import Operands, Tiles, Variant

# Between these, scale * log2(e) is not flushed to zero, and is at most 1 as `softmax` needs.
SMALLEST_FOLDED_SCALE = 1e-30
LARGEST_FOLDED_SCALE = math.log(2)
_COPY_ELEMENTS = 4096  # in a tile of a kernel that only moves rows


class Kind(NamedTuple):
    device: Device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    tensors: tuple[bool, ...]  # which of the tensors among the `Operands` are given
    few_queries: bool
    mask_form: int
    key_mask: bool
    bias_form: int
    bias_dtype: torch.dtype | None
    heads_share_bias: bool
    softcap: bool
    score_program: str | None
    integers_dtype: torch.dtype | None
    can_fold_scale: bool
    allows_tf32: bool


class Plan:
    def __init__(self, kind: Kind) -> None:
        self.device = device = kind.device
        fields = zip(Operands._fields, kind.tensors, strict=False)
        given = {name for name, is_given in fields if is_given}
        self.few_queries = kind.few_queries
        hook = SOFT_CAP if kind.softcap else None
        if kind.score_program is not None:
            hook = hook_for(kind.score_program)
        self.reads_floats = hook is not None and hook.add_gradients is not None
        self.mask_is_scanned = "mask" in given and not kind.few_queries
        # A bias that serves as a mask is shared by the heads, so its scan is cheap. But the scan's
        # bound on the scores would not hold after a score function.
        self.bias_is_scanned = kind.heads_share_bias and not (
            kind.few_queries or kind.score_program
        )
        size = kind.dtype.itemsize
        self.row_bytes = (kind.head_dim + kind.value_dim) * size
        self.pieces = pieces_of(kind.head_dim), pieces_of(kind.value_dim)
        self.has_descriptors = (
            device.has_descriptors
            and not given & {"page_table", "k_scales"}
            and size == 2
            and kind.head_dim % 8 == kind.value_dim % 8 == 0
        )
        width = next(w for w in tiles.WIDTHS if w >= max(kind.head_dim, kind.value_dim))
        self.copy_rows = min(structs.CELL.value, _COPY_ELEMENTS // width)

        is_changed = hook is not None or bool(given & {"bias", "relative_bias", "alibi_slopes"})
        with_options = is_changed or "seed" in given or kind.mask_form == structs.STRIDED.value
        self.slots = {
            kernel: tiles.Slot(device.name, size, width, kernel, with_options)
            for kernel in (*tiles.TUNABLE, "bias")
        }
        self.uses_tf32 = kind.allows_tf32 and device.ptx
        fixed = functools.partial(
            Variant,
            dtypes=f"{kind.dtype}_{kind.bias_dtype}_{kind.integers_dtype}".replace("torch.", ""),
            tensors="_".join(sorted(given)),
            head_dim=kind.head_dim,
            value_dim=kind.value_dim,
            few_queries=kind.few_queries,
            mask=kind.mask_form,
            bias=kind.bias_form,
            mask_is_scanned=self.mask_is_scanned,
            bias_is_scanned=self.bias_is_scanned,
            block_mask="mask_cells" in given,
            key_mask=kind.key_mask,
            padded_queries=bool(given & {"cu_seqlens_q", "q_lengths"}),
            padded_keys=bool(given & {"cu_seqlens_k", "kv_lengths"}) or kind.key_mask,
            relative_bias="relative_bias" in given,
            hook=hook,
            only_scaled=not is_changed and kind.can_fold_scale and size == 2,
            precision="tf32" if self.uses_tf32 else "ieee",
            ptx=device.ptx,
            wgmma=device.has_wgmma,
            vector_atomics=device.has_vector_atomics,
        )

        @functools.cache
        def variant(shape: Tiles) -> Variant:
            return fixed(*shape)

        self.variant = variant


@functools.cache
def plan_for(*kind: object) -> Plan:
    """Takes the fields of a `Kind`."""
    return Plan(Kind._make(kind))
