"""Whatever is done to a model, and in whatever order it is switched, it gives the stock result."""

import contextlib
import copy
import pickle
from unittest import mock

import peft
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import fastattn
from fastattn.dropin.unpad import chunks
from fastattn.host.families import family_of, part_at
from tests.hf.common import assert_agree
from tests.unpad.common import SETTINGS, batch, twins


def mixing(x):
    """It shows at once if rows are packed, or if padding is left out."""
    return x + x.roll(1, 1)


class MixingAdapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(mixing(x))


def mix_inputs(module, args):
    return mixing(*args)


def edit(model, name):
    """The edits that mix tokens do so before the first attention, so padding has one value."""
    family = family_of(type(model))
    layers, path = part_at(model, family.layers), family.layout.attention.inputs[-1]
    linear = part_at(layers[0], path)
    if name == "copied layer":
        layers[1] = copy.deepcopy(layers[1])
    elif name == "wrapped forward":
        inner = linear.forward
        linear.forward = lambda x: inner(mixing(x))
    elif name == "hook":
        linear.register_forward_pre_hook(mix_inputs)
    elif name == "adapter":
        layers[0].set_submodule(path, MixingAdapter(linear))
    elif name == "lora":
        torch.manual_seed(1)
        targets = [path.rpartition(".")[2]]
        lora = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        peft.inject_adapter_in_model(lora, model).eval()


EDITS = ["nothing", "copied layer", "wrapped forward", "hook", "adapter", "lora"]
STEPS = ["unpad", "patch", "unpatch", "enable", "disable", "block", "end block", "pickle"]
STEPS += ["patch a model with this config", "unpatch that model"]
ROWS = st.lists(st.tuples(st.integers(0, 3), st.integers(1, 6)), min_size=1, max_size=3)


def check(kind, edit_name, edit_at, steps, rows, more):
    stock, _ = twins(kind, use_cache=more == "cache")
    model = copy.deepcopy(stock)
    sibling, blocks = type(model)(model.config), []
    edit(stock, edit_name)
    index = torch.arange(9)
    real = torch.stack([(index >= first) & (index < first + count) for first, count in rows])
    inputs = batch(real)
    if more == "falling positions":
        inputs["position_ids"] = (index % 4 + 1).expand(real.shape)
    expected = stock(**inputs)[0][real]

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(fastattn.disable)
        for number, step in enumerate(steps):
            if number == min(edit_at, len(steps) - 1):
                edit(model, edit_name)
            if step in ("patch", "unpad"):
                fastattn.patch(model, unpad=step == "unpad")
            elif step == "block":
                blocks.append(cleanup.enter_context(contextlib.ExitStack()))
                blocks[-1].enter_context(fastattn.override_sdpa())
            elif step == "end block" and blocks:
                blocks.pop(0).close()
            elif step == "pickle" and edit_name != "wrapped forward":
                model = pickle.loads(pickle.dumps(model))
            elif "model" in step:
                getattr(fastattn, step.split()[0])(sibling)
            elif step in ("unpatch", "enable", "disable"):
                getattr(fastattn, step)(*[model] * (step == "unpatch"))
            if number >= min(edit_at, len(steps) - 1):
                assert_agree(model(**inputs)[0][real], expected)


def for_any_edit(examples):
    @pytest.mark.filterwarnings("ignore")
    @settings(max_examples=examples, phases=[Phase.generate])  # shrinking takes minutes
    @given(
        kind=st.sampled_from(list(SETTINGS)),
        edit_name=st.sampled_from(EDITS),
        edit_at=st.integers(0, 2),
        first=st.sampled_from(["unpad", "patch"]),
        steps=st.lists(st.sampled_from(STEPS), max_size=5),
        rows=ROWS,
        more=st.sampled_from(["nothing", "cache", "falling positions"]),
    )
    def test(kind, edit_name, edit_at, first, steps, rows, more):
        with torch.no_grad(), mock.patch.object(chunks, "_COST_OF_PACKING", 1):
            check(kind, edit_name, edit_at, [first, *steps], rows, more)

    return test


test_a_sample = for_any_edit(80)
test_many = pytest.mark.full(for_any_edit(800))
