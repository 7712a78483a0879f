"""The table of families says what transformers' classes do."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import fastattn
from fastattn.host import families, stock
from tests.unpad.common import SETTINGS, batch, twins


def test_every_family_is_tested():
    found = {families.family_of(type(twins(kind)[0])) for kind in SETTINGS}
    assert found == set(families.UNPADDED)


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_layer_runs_its_parts_in_the_order_of_the_table(kind):
    model = twins(kind)[0]
    family = families.family_of(type(model))
    layer, layout = family.layers_of(model)[1], family.layout
    assert type(layer) is family.class_named(family.layer)
    assert type(families.part_at(layer, layout.attention_module)).__name__ == family.attention

    ran = []
    for path, part in layer.named_modules():
        if not list(part.children()) and not isinstance(part, nn.Dropout | nn.Identity):
            part.register_forward_hook(lambda *_, path=path: ran.append(path))
    model(**batch())
    stages = []
    for block, inner in (
        (layout.attention, layout.qk_norms),
        (layout.feed_forward, [layout.activation]),
    ):
        stages += [[block.norm_before], [*block.inputs, *inner], [block.output]]
        stages += [[block.norm_after], [block.norm_of_sum]]
    for stage in filter(all, stages):
        assert {ran.pop(0) for _ in stage} == set(stage)
    assert not ran


class Scaled(torch.Tensor):
    pass


EDITS = {
    "not a plain Linear": lambda x: setattr(x, "__class__", type("Own", (nn.Linear,), {})),
    "wrapped forward": lambda x: setattr(x, "forward", x.forward),
    "hook": lambda x: x.register_full_backward_pre_hook(print),
    "parametrized": lambda x: parametrize.register_parametrization(x, "weight", nn.Tanh()),
    "holds a Scaled": lambda x: setattr(x, "bias", nn.Parameter(x.bias.data.as_subclass(Scaled))),
    "config of its own": lambda x: setattr(x, "config", object()),
    "compiled": lambda x: x.compile(backend="eager"),
}


@pytest.mark.parametrize("reason", EDITS)
def test_an_edited_module_is_not_stock(reason):
    module, config = nn.Linear(2, 2), object()
    assert stock.why_not_stock(module, nn.Linear, config) is None
    EDITS[reason](module)
    assert reason in stock.why_not_stock(module, nn.Linear, config)


def test_our_own_subclass_counts_as_its_original():
    plain, unpadded = twins("bert")
    assert type(unpadded) is not type(plain)
    assert stock.why_not_stock(unpadded, type(plain), unpadded.config) is None
    assert type(fastattn.unpatch(unpadded)) is type(plain)
