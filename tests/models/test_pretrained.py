import json

import pytest
import torch
import transformers

from fastattn.models import TextModel, Transformer
from tests.models.against_transformers import (
    assert_same_logits,
    assert_same_model,
    assert_same_tokens,
)

LINES = [
    "translate English to German: A man in a café reads the paper.",
    "translate English to German: Two dogs run.",
]
T5 = {"vocab_size": 12, "d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 3}
BART = {"vocab_size": 12, "d_model": 16, "max_position_embeddings": 200} | {
    f"{stack}_{size}": value
    for stack in ("encoder", "decoder")
    for size, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 24))
}
CONFIGS = {
    "t5": ("t5", T5),
    "gated-t5": (
        "t5",
        T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        | {"num_decoder_layers": 1, "relative_attention_max_distance": 20},
    ),
    "bart": ("bart", BART | {"scale_embedding": True}),
}  # fmt: skip


def saved(folder, name, shard_size="1GB", **generation):
    kind, options = CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, decoder_start_token_id=0, **options)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    for tensor in [*model.parameters(), *model.buffers()]:
        tensor.data = 0.4 * torch.randn_like(tensor) + (tensor == 1)
    model.generation_config.update(**generation)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model


def padded(lengths):
    source = torch.randint(3, 12, (len(lengths), max(lengths)))
    return source, (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_are_transformers_at_every_distance(tmp_path, name):
    theirs = saved(tmp_path, name, shard_size="10KB")
    ours = Transformer.from_pretrained(tmp_path)
    assert_same_logits(ours, theirs, *padded([150, 9]), torch.randint(12, (2, 140)))


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    "generation",
    [
        {"min_length": 4},
        {"num_beams": 3},
        {"num_beams": 4, "length_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"num_beams": 2, "length_penalty": 2.0, "early_stopping": True, "min_length": 5}
        | {"no_repeat_ngram_size": 3, "forced_bos_token_id": 4},
    ],
)
def test_stored_generation_settings_give_transformers_tokens(tmp_path, name, generation):
    theirs = saved(tmp_path, name, max_length=14, **generation)
    assert_same_tokens(Transformer.from_pretrained(tmp_path), theirs, *padded([7, 2, 9, 4, 5, 1]))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_published_models_give_transformers_logits_and_tokens(name):
    searches = [{"max_new_tokens": 30}, {"max_new_tokens": 8, "beams": 4}]
    assert_same_model(name, LINES, searches)


def test_a_setting_that_we_lack_is_named(tmp_path):
    saved(tmp_path, "t5", repetition_penalty=1.3)
    with pytest.warns(UserWarning, match="will not apply repetition_penalty"):
        Transformer.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "config.json describes a gpt2 model; only T5"),
        ({"d_ff": 25}, r"config.json does not fit .*up.weight is \(24, 16\)"),
        ({"num_layers": 3}, "encoder.block.2.* is missing"),
        ({"num_layers": 1}, "more than the config's 1 encoder layers"),
    ],
)
def test_a_config_that_cannot_be_used_is_named(tmp_path, changes, message):
    saved(tmp_path, "t5")
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        Transformer.from_pretrained(tmp_path)


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a folder nor a model"):
        Transformer.from_pretrained(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="holds no model"):
        Transformer.from_pretrained(tmp_path)
    saved(tmp_path, "bart")
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        TextModel.from_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cannot load .*model\.safetensors"):
        Transformer.from_pretrained(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickled weights are never read"):
        Transformer.from_pretrained(tmp_path)
