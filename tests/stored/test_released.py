"""What users stored with a released version still opens, and gives the results that it gave.

Each folder was written by the release of its name, with torch 2.14.1 and transformers 5.27.1.
Never write these files again with newer code.
"""

from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from torch.testing import assert_close

import fastattn

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(
        torch.__version__ < "2.14" or Version(transformers.__version__) < Version("5.27"),
        reason="torch and transformers do not read the files of their later releases",
    ),
]
HERE = Path(__file__).parent
NEAR = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def load(name):
    return torch.load(HERE / f"{name}.pt", weights_only=False)


def backends_and_result(model, inputs):
    with fastattn.report() as report:
        out = model(**inputs)
    return {call.backend for call in report.calls}, out if torch.is_tensor(out) else out[0]


@pytest.mark.parametrize("file", ["torch_models", "hf_models"])
@pytest.mark.parametrize("release", ["v0_1", "v0_2"])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_patched_models(release, file, with_gradients):
    """The expected results are the stock models'."""
    if release == "v0_1":
        fastattn.hf.register()  # as that release asked of its users
    for name, (model, inputs, expected) in load(f"{release}/{file}").items():
        real = inputs["attention_mask"] if "llama" in name else ...
        with torch.set_grad_enabled(with_gradients):
            backends, found = backends_and_result(model, inputs)
            assert_close(found[real], expected[real], **NEAR, msg=name)
            if with_gradients and name != "layer from a table":
                assert backends == {"cpu"}, name
            backends, found = backends_and_result(fastattn.unpatch(model), inputs)
        assert_close(found[real], expected[real], **NEAR, msg=name)
        if name != "grouped heads" and (release, file) != ("v0_1", "hf_models"):
            assert "cpu" not in backends, name


def test_an_unpadded_model_is_still_unpadded():
    model, inputs, _ = load("v0_2/hf_models")["unpadded llama"]
    assert not model.model(**inputs)[0][~inputs["attention_mask"]].any()


def test_caches_go_on_decoding():
    past, caches = load("v0_2/caches")
    for name, (cache, expected) in caches.items():
        assert cache.lengths == [7, 20]
        cache.append(past[:, :, 20:], -past[:, :, 20:])
        assert_close(cache.attend(past[:, :, :1]), expected, **NEAR, msg=name)


def test_transformers_caches_go_on_decoding():
    model, token, caches = load("v0_2/hf_caches")
    for name, (cache, expected) in caches.items():
        assert cache.get_seq_length() == 11
        assert_close(model(token, past_key_values=cache).logits, expected, **NEAR, msg=name)


def test_encoder_decoders():
    for name, (model, ids, logits, generated) in load("v0_2/encoder_decoders").items():
        assert_close(model(ids, ids), logits, **NEAR, msg=name)
        assert model.generate(ids.tolist(), max_new_tokens=6, beams=2) == generated


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("*/*.pt2")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_exported_programs(path):
    """The expected results are the formula's."""
    program = torch.export.load(path)
    with fastattn.report() as report:
        found = program.module()(*program.example_inputs[0])
    assert {call.backend for call in report.calls} == {"cpu"}
    assert_close(found, load(f"{path.parent.name}/program_results")[path.stem], **NEAR)
