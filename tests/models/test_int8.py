import math
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastattn.cli import main
from fastattn.models import TextModel, Transformer
from fastattn.models.architecture import int8
from tests.models.toys import VERSION_1, made_up_text, tiny_model


@given(st.integers(0, 40), st.integers(1, 200), st.integers(1, 70), st.booleans())
def test_the_product_is_that_of_the_rounded_operands(rows, inputs, outputs, with_bias):
    """Integers that reach the largest value in each row are rounded to themselves."""
    largest = int8._largest_weight()
    x = torch.randint(-127, 128, (rows, inputs)).index_fill(1, torch.tensor(0), -127)
    weight = torch.randint(-largest, largest + 1, (outputs, inputs))
    weight[:, -1] = largest
    row_scales, scales = 10 ** (4 * torch.randn(rows, 1)), 10 ** torch.randn(outputs, 1)
    bias = torch.randn(outputs) if with_bias else None
    nudged = x + 0.49 * torch.randint(-1, 2, x.shape) * (x.abs() < 127)
    found = int8.Int8Weight(weight * scales, bias)(nudged * row_scales)
    product = (x @ weight.T) * row_scales * scales.T
    expected = product + bias if with_bias else product
    assert found.shape == expected.shape
    assert ((found - expected).abs() <= 1e-5 * (product.abs() + expected.abs())).all()


def test_zeros_and_nan_stay_in_their_rows():
    weight, x, bias = torch.randn(5, 8), torch.randn(4, 8), torch.randn(5)
    weight[0], x[0], x[1, 3], x[2, 3] = 0, 0, math.nan, math.inf
    product = int8.Int8Weight(weight, bias)
    found = product(x)
    assert torch.equal(found[0], bias)
    assert not found[1:3].isfinite().any()
    assert torch.equal(found[3:], product(x[3:]))
    assert found[3, 0] == bias[0]


@pytest.mark.full
def test_a_processor_without_vnni_does_not_saturate():
    script = """if True:
        import torch
        from fastattn.models.architecture.int8 import Int8Weight
        ones = torch.ones(512, 512)
        torch.testing.assert_close(Int8Weight(ones, None)(ones), 512 * ones)
    """
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


@pytest.mark.parametrize("tied", [False, True])
def test_every_linear_layer_is_rounded_and_the_logits_stay_close(tmp_path, tied):
    exact = tiny_model(tie_embeddings=tied, output_bias=True, target_vocab_size=15, gated=True)
    exact.save(tmp_path)
    rounded, ids = Transformer.from_pretrained(tmp_path, int8=True), torch.randint(23, (3, 9))
    matrices = [name for name, parameter in rounded.named_parameters() if parameter.dim() > 1]
    assert matrices == ["encoder.embedding.weight"]
    assert 0 < (rounded(ids, ids) - exact(ids, ids)).norm() < 0.05 * exact(ids, ids).norm()


def test_a_rounded_model_translates_and_is_never_saved_without_its_weights(tmp_path, capsys):
    model, text = TextModel.from_pretrained(VERSION_1, int8=True), made_up_text(20)
    assert model.generate(text.sources) == TextModel.from_pretrained(VERSION_1).generate(
        text.sources
    )
    for save in (lambda: model.save(tmp_path), model.model.state_dict):
        with pytest.raises(ValueError, match="cannot be saved"):
            save()
    with pytest.raises(ValueError, match="need the CPU and float32"):
        TextModel.from_pretrained(VERSION_1, int8=True, dtype=torch.bfloat16)
    assert main(["generate", str(VERSION_1), "--int8", "red cat"]) == 0
    assert capsys.readouterr().out == "miko rölo\n"
