import pytest
import torch

from fastattn.cli import main
from fastattn.models import TextModel, Transformer
from tests.models.toys import VERSION_1, made_up_text, tiny_model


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
