import json
import warnings

import huggingface_hub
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
    "summarize: The council closed the old bridge. Engineers had found cracks in its supports.",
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
        {"repetition_penalty": 1.7, "forced_eos_token_id": 5, "min_length": 14},
        {"num_beams": 3, "repetition_penalty": 1.4, "forced_eos_token_id": [5]},
        {"num_beams": 4, "renormalize_logits": True, "min_length": 8, "no_repeat_ngram_size": 2},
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


def test_the_best_outputs_and_their_scores_are_transformers(tmp_path):
    theirs = saved(tmp_path, "bart", max_length=9, num_beams=4, repetition_penalty=1.2)
    source, _ = padded([7])
    more = {"num_return_sequences": 3, "return_dict_in_generate": True, "output_scores": True}
    expected = theirs.generate(source, attention_mask=torch.ones_like(source), **more)
    (found,) = Transformer.from_pretrained(tmp_path).n_best(source.tolist(), 3)
    assert [each.score for each in found] == pytest.approx(expected.sequences_scores, abs=1e-4)
    for each, ids in zip(found, expected.sequences.tolist(), strict=True):
        assert each.output == ids[1 : 1 + len(each.output)]


def test_a_task_or_its_prefix_applies_the_stored_settings_and_survives_a_save(tmp_path):
    saved(tmp_path, "t5", repetition_penalty=1.5)
    task = {"prefix": "sum: ", "num_beams": 4, "min_length": 30, "max_length": 200}
    edit(tmp_path / "config.json", task_specific_params={"summarization": task, "bare": {}})
    Transformer.from_pretrained(tmp_path).save(tmp_path / "ours")
    settings = Transformer.from_pretrained(tmp_path / "ours").generation_settings
    expected = settings().updated(prefix="sum: ", beams=4, min_new_tokens=29, max_new_tokens=199)
    assert settings(task="summarization") == settings(prefix="sum: ") == expected
    assert (expected.repetition_penalty, settings(task="summarization", beams=2).beams) == (1.5, 2)
    assert settings(prefix="other: ").beams == settings(prefix="").beams == 1
    with pytest.raises(ValueError, match="one of summarization, bare, not 'summary'"):
        settings(task="summary")


def test_every_stored_setting_is_applied_or_named(tmp_path):
    saved(tmp_path, "t5")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        defaults = {"num_return_sequences": 1, "suppress_tokens": [], "diversity_penalty": 0.0}
        edit(tmp_path / "generation_config.json", typical_p=1.0, min_p=None, **defaults)
        Transformer.from_pretrained(tmp_path)
    lacking = {"typical_p": 0.5, "of_the_future": 3, "forced_eos_token_id": [4, 5]}
    edit(tmp_path / "generation_config.json", **lacking)
    edit(tmp_path / "config.json", task_specific_params={"a": {"min_p": 0.1}}, stop_strings=["."])
    with pytest.warns(UserWarning, match=rf"apply {', '.join(lacking)}, min_p \(of the task a\)$"):
        Transformer.from_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    with pytest.warns(UserWarning, match="will not apply stop_strings, min_p"):
        Transformer.from_pretrained(tmp_path)


def test_every_download_matches_a_file_of_a_model_without_a_tokenizer_config(tmp_path, monkeypatch):
    """The hub prints a line about `allow_patterns` for one that does not."""

    def download(name, allow_patterns):
        assert any(any(tmp_path.glob(pattern)) for pattern in allow_patterns)
        return tmp_path

    saved(tmp_path, "t5")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert Transformer.from_pretrained("some/model").config.encoder_layers == 2


def test_a_mistyped_folder_gets_one_line(tmp_path, monkeypatch):
    def offline(*args, **options):
        raise huggingface_hub.errors.LocalEntryNotFoundError("a page\n" * 20)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "en-de").mkdir()
    with pytest.raises(FileNotFoundError, match=r"^en-ed is not a folder.*did you mean en-de\?$"):
        Transformer.from_pretrained("en-ed")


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
