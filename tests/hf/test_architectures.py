"""Every transformers architecture that can be shrunk, on fastattn against `eager`."""

import contextlib
import copy
import inspect
import random
from unittest import mock

import pytest
import torch

import fastattn.hf
from fastattn.hf import attention as hook
from fastattn.hf.switching import switch
from fastattn.host.families import FAMILIES
from fastattn.layers import product
from tests.hf import shrinking
from tests.hf.common import assert_agree, assert_same_results
from tests.hf.shrinking import LENGTH, CannotShrink

pytestmark = pytest.mark.filterwarnings("ignore")

ARCHITECTURES = shrinking.architectures() | {"videoprism_text": "VideoPrismTextModel"}
# Text, vision, audio and multimodal, each with a habit that the common path does not cover.
ALWAYS = ["falcon", "granite_swa", "gpt_neo", "llava", "sam_vision_model", "wav2vec2"]
ALWAYS += ["videoprism_text"]
AMPLIFY_ROUNDING = ["mask2former"]  # so they are compared in fp64
# Why a layer of the table may run its own code inside another architecture.
NOT_FUSED = ["its inputs are not those of its kind"]


def results(output):
    """The float tensors at the top of a model's output."""
    values = output.values() if isinstance(output, dict) else output
    values = [output] if torch.is_tensor(output) else values
    return [v for v in values if torch.is_tensor(v) and v.is_floating_point() and v.numel()]


def with_padding(inputs, side):
    main = next(inputs[k] for k in ("input_ids", "input_values", "input_features") if k in inputs)
    mask = torch.ones(main.shape[:2], dtype=torch.long)
    mask[1, main.shape[1] * 2 // 3 :] = 0
    return inputs | {"attention_mask": mask.flip(1) if side == "left" else mask}


def outputs_and_gradients(model, inputs):
    """At real tokens. `eager` lets a padding token that sees nothing attend to everything."""
    outputs = results(model(**inputs))
    if (mask := inputs.get("attention_mask")) is not None and mask.shape[1] == LENGTH:
        if type(model).__name__ == "VideoPrismTextModel":  # it appends a class token
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        outputs = [out[mask.bool()] if out.shape[:2] == mask.shape else out for out in outputs]
    # Some models mark the classes that cannot occur with a huge logit.
    outputs = torch.cat([out[~(out.abs() > 1e9)] for out in outputs])
    model.zero_grad()
    (outputs * torch.randn(outputs.shape)).sum().backward()
    gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    return outputs.detach(), gradients


@torch.no_grad()
def weights(model, inputs):
    output = model(**inputs, output_attentions=True)
    found = [w for key, layers in output.items() if "attentions" in key for w in layers]
    return results(output) + results(found), [torch.is_tensor(w) for w in found]


@torch.no_grad()
def generated(model, inputs):
    inputs = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    settings = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    output = model.generate(**inputs, **settings, max_new_tokens=4, pad_token_id=0, use_cache=True)
    return [logits.clamp(min=-1e4) for logits in output.logits], output.sequences.tolist()


@torch.no_grad()
def image_features(model, _):
    return results(model.get_image_features(**shrinking.image_inputs(model))), None


@torch.no_grad()
def inference(model, inputs):
    return [out[~(out.abs() > 1e9)] for out in results(model(**inputs))], None


def compare_fused(kind, eager, patched, inputs):
    """With every linear layer on our kernel, however small. The table's layers must run fused."""
    torch.manual_seed(1)
    expected = inference(eager, inputs)
    with mock.patch.object(product, "_FEWEST_WEIGHTS", 0), fastattn.report() as report:
        torch.manual_seed(1)
        assert_same(inference(fastattn.patch(patched), inputs), expected)
    found = {(type(x.module).__name__, x.why_not) for x in report.layers}
    known = {x.layer for x in FAMILIES if x.source == type(eager).__module__}
    assert {(name, None) for name in known} <= found, f"{kind}: {found}"
    assert {why for _, why in found} <= {None, *NOT_FUSED}, f"{kind}: {found}"


def assert_same(found, expected):
    """Each is a list of tensors, and something that must be equal."""
    assert found[1] == expected[1]
    for ours, theirs in zip(found[0], expected[0], strict=True):
        assert_agree(ours, theirs)


def checks(model, inputs):
    yield "no mask", outputs_and_gradients, inputs
    yield "weights", weights, inputs
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    if takes_mask and inputs.keys() & {"input_ids", "input_values", "input_features"}:
        for side in ("right", "left"):
            yield f"{side} padding", outputs_and_gradients, with_padding(inputs, side)
    if model.can_generate():
        yield (
            "generation",
            generated,
            with_padding(inputs, "left") if "input_ids" in inputs else inputs,
        )
    if hasattr(model, "get_image_features"):
        yield "images", image_features, inputs


def compare(kind):
    """Returns the names of the checks that ran: those that `eager` itself passes."""
    fastattn.hf.register("fastattn_cpu", backend="cpu")
    eager, config, inputs = shrinking.tiny_model(ARCHITECTURES[kind])
    loaded = shrinking.build(type(eager), config, "fastattn_cpu")
    loaded.load_state_dict(eager.state_dict())
    if kind in AMPLIFY_ROUNDING:
        eager, loaded = eager.double(), loaded.double()
        inputs = {name: tensor.double() for name, tensor in inputs.items()}
    patched = copy.deepcopy(eager)
    # Some generating models get no images.
    is_switched = any("image" not in layer for layer in switch(patched).switched)
    ran = []
    with mock.patch.object(hook, "are_wanted", wraps=hook.are_wanted) as every_call:
        for name, run, arguments in checks(eager, inputs):
            torch.manual_seed(1)
            try:
                expected = run(eager, arguments)
            except Exception:
                continue
            if not all(tensor.isfinite().all() for tensor in results(expected[0])):
                continue
            for model in (loaded, patched) if name in ("no mask", "right padding") else (loaded,):
                torch.manual_seed(1)
                same = assert_same_results if run is outputs_and_gradients else assert_same
                try:
                    same(run(model, arguments), expected)
                except Exception as error:
                    raise AssertionError(f"{kind}, {name}: {error}") from error
            ran.append(name)
    if not ran:
        raise CannotShrink("eager passes no check")
    if "no mask" in ran and kind not in AMPLIFY_ROUNDING:
        compare_fused(kind, eager, patched, inputs)
    assert every_call.called or not is_switched, f"{kind} never called fastattn"
    return ran


@pytest.mark.parametrize("kind", ALWAYS)
def test_one_of_each_kind(kind):
    assert {"no mask", "weights"} <= set(compare(kind))


def test_a_seeded_sample():
    sample, compared = random.Random(0).sample(sorted(ARCHITECTURES), 20), 0
    for kind in sample:
        with contextlib.suppress(CannotShrink):
            compared += bool(compare(kind))
    assert compared >= len(sample) // 2


@pytest.mark.full
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architecture(kind):
    try:
        compare(kind)
    except CannotShrink as reason:
        pytest.skip(str(reason))
