"""Every mask and score function of attention-gym is fused, and agrees with the formula."""

import importlib
import pkgutil

import pytest
import torch
import torch.nn.functional as F
from attn_gym import masks, mods
from attn_gym.masks import batchify, document_mask, natten, sta, svg, vsa
from torch.nn.attention import flex_attention as torch_flex

import fastattn
from fastattn.core.mods import lowering, tracing
from tests.flex import judging
from tests.flex.patterns import Setting

LENGTH = 144
OFFSETS = torch.tensor([0, 30, 41, 100, LENGTH], dtype=torch.int32)


def gym(module, name):
    return getattr(importlib.import_module(f"attn_gym.masks.{module}"), name)


# Each takes a `Setting`, and has the name of the gym's function that it calls.
MASKS = {
    "causal_mask": lambda s: masks.causal_mask,
    "batchify_mask_mod": lambda s: batchify.batchify_mask_mod(masks.causal_mask, 50),
    "generate_doc_mask_mod": lambda s: document_mask.generate_doc_mask_mod(
        masks.causal_mask, OFFSETS
    ),
    "generate_vsa_mask_mod": lambda s: vsa.generate_vsa_mask_mod(
        s.integers(9, s.batch, s.heads, 9, 3).int(), 16, s.integers(16, 9) + 1
    ),
    **{
        function.__name__: lambda s, function=function, arguments=arguments: function(*arguments)
        for function, *arguments in [
            (gym("block_diffusion", "generate_block_diffusion_mask"), 72, 8),
            (gym("dilated_sliding_window", "generate_dilated_sliding_window"), 40, 3),
            (document_mask.generate_packed_causal_doc_mask_mod, OFFSETS),
            (
                gym("flamingo", "generate_vision_cross_attention_mask_mod"),
                OFFSETS[:4].view(2, 2),
                72,
            ),
            (
                gym("global_sliding_window", "generate_global_sliding_window"),
                5,
                torch.arange(LENGTH) % 50 == 0,
            ),
            (gym("jetspec", "generate_jetspec_tree_causal_mask_mod"), 20, torch.eye(LENGTH)),
            (gym("jetspec", "generate_jetspec_training_mask_mod"), 20, 8),
            (natten.generate_natten, 12, 12, 5, 3),
            (natten.generate_tiled_natten, 12, 12, 5, 3, 4, 4),
            (natten.generate_morton_natten, 16, 16, 5, 3),
            (gym("prefix_lm", "generate_prefix_lm_mask"), 30),
            (
                gym("shared_prefix", "generate_shared_prefix_mask_mod"),
                OFFSETS,
                torch.tensor([0, 0, 2, 2]),
            ),
            (gym("sliding_window", "generate_sliding_window"), 17),
            (sta.generate_sta_mask_mod_2d, (8, 16), (4, 8), (2, 4), 10),
            (sta.generate_sta_mask_mod_3d, (4, 4, 8), (2, 4, 4), (2, 2, 2), 10),
            (svg.generate_spatial_head_mask_mod, 4, 7, 20, 2, True, 8),
            (svg.generate_temporal_head_mask_mod, 4, 7, 20, 2),
            (vsa.generate_vsa_padding_mask_mod, torch.arange(9) + 5, 16),
        ]
    },
}
SCORES = {
    "generate_alibi_bias": lambda s: mods.generate_alibi_bias(s.heads),
    "generate_activation_score_mod": lambda s: mods.generate_activation_score_mod(),
    "generate_activation_score_mod relu": lambda s: mods.generate_activation_score_mod(F.relu),
    "generate_tanh_softcap": lambda s: mods.generate_tanh_softcap(2),
    "generate_tanh_softcap approximate": lambda s: mods.generate_tanh_softcap(2, approx=True),
    "generate_sandwich_bias": lambda s: mods.generate_sandwich_bias(s.heads, LENGTH),
    "generate_graphormer_spatial_bias": lambda s: mods.generate_graphormer_spatial_bias(
        s.parameter(s.heads, 6), s.integers(6, s.batch, LENGTH, LENGTH).int()
    ),
    "generate_graphormer_edge_bias": lambda s: mods.generate_graphormer_edge_bias(
        s.parameter(s.heads, 3, 5),
        s.integers(5, s.batch, LENGTH, LENGTH, 3).int(),
        s.integers(4, s.batch, LENGTH, LENGTH).int(),
    ),
    "generate_mla_rope_score_mod": lambda s: mods.generate_mla_rope_score_mod(
        s.parameter(s.batch, s.heads, LENGTH, 32), s.parameter(s.batch, 1, LENGTH, 32), s.heads, 0.2
    ),
}


def mapped(function, scores=()):
    """The function on whole tensors, by torch's own mapping."""

    def on_tensors(*arguments):
        flat = [x.flatten() for x in arguments[-4:]]
        with _IndexByTensors():
            return torch_flex._vmap_for_bhqkv(function, prefix=scores)(*arguments[:-4], *flat)

    return on_tensors


class _IndexByTensors(torch.overrides.TorchFunctionMode):
    """torch's own mode for this has no gradient for a whole row."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return torch.ops.aten.index(args[0], [torch.as_tensor(x) for x in indices])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("package", "ours"), [(masks, MASKS), (mods, SCORES)])
def test_none_is_left_out(package, ours):
    modules = [f"{package.__name__}.{x.name}" for x in pkgutil.iter_modules(package.__path__)]
    names = {name for module in modules for name in vars(importlib.import_module(module))}
    assert {x for x in names if x.startswith("generate_")} - {*ours} <= {"generate_random_lengths"}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask(name):
    s = Setting(2, 2, LENGTH, LENGTH)
    function, (q, k, v) = MASKS[name](s), judging.inputs(s, torch.float32)
    assert lowering.lower(tracing.trace(function, q.device)).obstacle is None
    blocks = fastattn.create_block_mask(function, 2, 2, LENGTH, LENGTH, "cpu", 32)
    found = fastattn.flex_attention(q, k, v, block_mask=blocks, backend="cpu")
    expected = judging.formula(q, k, v, None, mapped(function))[0]
    torch.testing.assert_close(
        *((x, torch.autograd.grad(x, (q, k, v), q.detach())) for x in (found, expected))
    )


@pytest.mark.parametrize("name", SCORES)
def test_a_score_function(name):
    def score(s):
        function = SCORES[name](s)
        return lambda x, *at: (mapped(function, (0,)) if x.dim() else function)(x, *at)

    judging.verify(score, MASKS["causal_mask"], Setting(2, 2, LENGTH, LENGTH), backend="cpu")
