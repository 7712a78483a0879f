"""What is worked out once for each variant, whatever its lengths, strides and addresses."""

import functools

from fastattn.core.variants import Axes, Variant
from fastattn.kernels import structs, tiles
from fastattn.kernels.devices import Device
from fastattn.kernels.rows import pieces_of
from fastattn.kernels.score_hooks import SOFT_CAP, hook_for
from fastattn.kernels.structs import Config, Operands, Tiles

_COPY_ELEMENTS = 4096  # in a tile of a kernel that only moves rows
_TENSORS = Operands._fields[: Operands._fields.index("batch")]
# Variants that differ only in what these kernels read as they run get the same object.
_config = functools.cache(Config)


class LaunchPlan:
    """The constants and tile slots of one variant. `few_queries` is for the decode kernel, which
    takes masks and biases as they lie."""

    def __init__(self, device: Device, variant: Variant, few_queries: bool) -> None:
        self.device, self.few_queries = device, few_queries
        given = {"q", "k", "v", *variant.options}.intersection(_TENSORS)
        given.update(name for name in ("mask", "bias") if getattr(variant, name))
        self.mask_form = _form(variant.mask, few_queries)
        self.bias_form = _form(variant.bias, few_queries)
        self.has_key_mask = variant.has_key_mask
        hook = SOFT_CAP if "softcap" in variant.options else None
        if variant.score_program is not None:
            hook = hook_for(variant.score_program)
        self.reads_floats = hook is not None and hook.add_gradients is not None
        self.mask_is_scanned = "mask" in given and not few_queries
        # A bias that serves as a mask is shared by the heads, so its scan is cheap. But the scan's
        # bound on the scores would not hold after a score function.
        heads_share_bias = variant.bias is not None and not variant.bias[0]
        self.bias_is_scanned = heads_share_bias and not (few_queries or variant.score_program)
        size = variant.dtype.itemsize
        self.row_bytes = (variant.head_dim + variant.value_dim) * size
        self.pieces = pieces_of(variant.head_dim), pieces_of(variant.value_dim)
        has_descriptors = (
            device.has_descriptors
            and not given & {"page_table", "k_scales"}
            and size == 2
            and variant.head_dim % 8 == variant.value_dim % 8 == 0
        )
        self.streams_keys_by_tma = has_descriptors and not variant.repeated_keys
        self.streams_queries_by_tma = has_descriptors and not variant.repeated_queries
        width = next(w for w in tiles.WIDTHS if w >= max(variant.head_dim, variant.value_dim))
        self.copy_rows = min(structs.CELL.value, _COPY_ELEMENTS // width)

        is_changed = hook is not None or bool(given & {"bias", "relative_bias", "alibi_slopes"})
        with_options = is_changed or "seed" in given or self.mask_form == structs.STRIDED.value
        self.slots = {
            kernel: tiles.Slot(device.name, size, width, kernel, with_options)
            for kernel in (*tiles.TUNABLE, "bias")
        }
        self.uses_tf32 = variant.tf32 and device.ptx
        dtypes = f"{variant.dtype}_{variant.bias_dtype}_{variant.score_integers}"
        fixed = functools.partial(
            _config,
            dtypes=dtypes.replace("torch.", ""),
            tensors="_".join(sorted(given)),
            head_dim=variant.head_dim,
            value_dim=variant.value_dim,
            few_queries=few_queries,
            mask=self.mask_form,
            bias=self.bias_form,
            mask_is_scanned=self.mask_is_scanned,
            bias_is_scanned=self.bias_is_scanned,
            block_mask="mask_cells" in given,
            key_mask=self.has_key_mask,
            padded_queries=bool(given & {"cu_seqlens_q", "q_lengths"}),
            padded_keys=bool(given & {"cu_seqlens_k", "kv_lengths"}) or self.has_key_mask,
            relative_bias="relative_bias" in given,
            hook=hook,
            only_scaled=not is_changed and not variant.unusual_scale and size == 2,
            precision="tf32" if self.uses_tf32 else "ieee",
            ptx=device.ptx,
            wgmma=device.has_wgmma,
            vector_atomics=device.has_vector_atomics,
        )

        @functools.cache
        def config(shape: Tiles) -> Config:
            return fixed(*shape)

        self.config = config


plan_for = functools.cache(LaunchPlan)


def _form(varies: Axes | None, few_queries: bool) -> int:
    """How a mask or bias is read."""
    if varies is None:
        return structs.ABSENT.value
    heads, queries, keys = varies
    if few_queries and (heads or queries):
        return structs.STRIDED.value
    if not queries:
        return structs.PER_KEY.value
    return structs.ALIGNED.value if keys else structs.PER_QUERY.value
