"""Vocabularies, batches, scores and plots."""

import json
import re
import unicodedata

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from tokenizers import Tokenizer, decoders, models

from fastattn.models import TextModel, plotting, scoring, vocabulary
from fastattn.models.generation import scheduler
from fastattn.models.io import pretrained
from fastattn.models.training.data import Pairs, hold_out, read_tab_separated
from tests.models.toys import VERSION_1, made_up_text, write_lines


@pytest.fixture(scope="module")
def model():
    return TextModel.from_pretrained(VERSION_1)


@pytest.fixture(scope="module")
def learned():
    text = made_up_text(50)
    description, used = vocabulary.learn([*text.sources, *["<s> </s>"] * 50], text.targets, 400)
    return vocabulary.Vocabulary(description), used, text


@given(st.lists(st.text(st.characters(categories="LMNPS"), min_size=1) | st.just("</s>")))
def test_any_text_survives_the_vocabulary_and_stays_text(learned, words):
    line = unicodedata.normalize("NFC", " ".join(words))
    (ids,) = learned[0].encode(["\t".join(words) + " "])
    assert ids[-1] == 1
    assert not {0, 1} & set(ids[:-1])
    assert unicodedata.normalize("NFC", learned[0].decode(ids[:-1])) == line


def test_the_targets_tokens_come_first(learned):
    subwords, used, text = learned
    assert {i for ids in subwords.encode(text.targets) for i in ids} == set(range(1, used))


def test_an_output_is_always_one_line(model):
    ids = range(2, len(model.vocabulary))
    assert len(model.decode(ids).splitlines()) == 1


def test_a_stored_wish_to_truncate_is_ignored(model):
    cut = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    description = json.loads(model.vocabulary.description) | {"truncation": cut}
    (ids,) = vocabulary.Vocabulary(json.dumps(description)).encode(["red cat sees dog"])
    assert len(ids) == 5


@given(st.integers(1, 60), st.integers(1, 100))
def test_an_epoch_holds_each_pair_once_in_batches_of_about_the_size(model, count, tokens):
    pairs = Pairs(made_up_text(count), model)
    batches = pairs.shuffled_batches(tokens, [0])
    assert sorted(np.concatenate(batches)) == list(range(count))
    for indices in batches:
        _, target, labels = pairs.batch(indices, torch.device("cpu"))
        assert 0 < len(labels) < tokens + 5
        assert torch.equal(target.ids, labels.roll(1).masked_fill(target.positions == 0, 0))


def test_blank_pairs_are_left_out_aloud_and_the_rest_stay_aligned(model):
    text = made_up_text(1)._replace(sources=["cat", "", " ", "dog"])
    with pytest.warns(UserWarning, match="left out 1 pairs .* line 3"):
        pairs = Pairs(text._replace(targets=["miko", "", "okul", "wufa"]), model)
    assert [model.decode(ids.tolist()) for ids in pairs.targets] == ["miko", "wufa"]


def test_bleu_is_the_formula():
    found = scoring.score(["a b c d e"], ["a b c d f g"]).values["BLEU"]
    assert found == pytest.approx(100 * np.exp(1 - 6 / 5) * (4 / 5 * 3 / 4 * 2 / 3 / 2) ** 0.25)


@pytest.mark.parametrize("metric", scoring.METRICS)
def test_scores_see_every_script_and_either_form_of_an_accent(metric):
    lines = ["größe ändern für café", "кошка видит собаку дома"]
    decomposed = [unicodedata.normalize("NFD", line) for line in lines]
    assert list(scoring.score(decomposed, lines, metric).values.values())[-1] == pytest.approx(100)
    assert max(scoring.score(["дом для лодки"], ["кит и тень"], metric).values.values()) < 10


@given(*[st.text("ab C1_-.'", max_size=20)] * 2)
def test_rouge_on_ascii_is_the_librarys(hypothesis, reference):
    expected = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(reference, hypothesis).values()
    found = scoring.score([hypothesis], [reference], "rouge").values.values()
    assert list(found) == pytest.approx([100 * score.fmeasure for score in expected])


def test_maps_are_labelled_with_their_tokens(model):
    source, output = ["red", "cat", "</s>"], ["miko", "rölo", "</s>"]
    cross, encoder, decoder = (plotting.attention_maps(model, "red cat", k) for k in plotting.KINDS)
    assert (cross.queries, cross.keys) == (output, source)
    assert (encoder.queries, encoder.keys) == (source, source)
    assert (decoder.queries, decoder.keys) == (output, ["<s>", "miko", "rölo"])
    assert not decoder.weights.triu(1).any()
    assert cross.weights.triu(1).any()
    torch.testing.assert_close(cross.weights.sum(-1), torch.ones(1, 4, 3))


def test_labels_are_never_read_as_mathtext(tmp_path):
    maps = plotting.AttentionMaps("cross", torch.rand(2, 2, 1, 2), [r"$\bad{$"], ["$x^$", "b"])
    figure = plotting.draw(maps, layers=[2])
    figure.savefig(tmp_path / "maps.png")
    assert [axes.get_title() for axes in figure.axes[:2]] == ["layer 2, head 1", "layer 2, head 2"]
    assert np.array_equal(figure.axes[1].images[0].get_array(), maps.weights[1, 1])
    assert figure.axes[0].get_yticklabels()[0].get_text() == r"$\bad{$"


def test_rouge_takes_long_lines_up_to_its_limit():
    words = [f"w{i % 700}" for i in range(15_000)]
    found = scoring.score([" ".join(words[::2])], [" ".join(words)], "rouge")
    assert found.values["ROUGE-L"] == pytest.approx(200 / 3)
    with pytest.raises(ValueError, match="line 2 has over 50000 words"):
        scoring.score(["a", "a " * 50_001], ["a", "a"], "rouge")


@pytest.mark.parametrize(
    ("line", "tokenizer"),
    [
        ("两只狗在 Central Park 的雪地里玩耍。", "zh"),
        ("二匹の犬が雪の中で遊んでいる。", "(char|ja-mecab)"),
        ("สุนัขสองตัวเล่นในหิมะ", "char"),
        ("The sign on the door says 出口.", "13a"),
    ],
)
@pytest.mark.filterwarnings("ignore:the tokeniser ja-mecab needs")
def test_bleu_takes_the_tokeniser_of_the_script(line, tokenizer):
    found = scoring.score([line], [line])
    assert found.values["BLEU"] == pytest.approx(100)
    assert re.search(f"tok:{tokenizer}", found.method)
    assert "tok:intl" in scoring.score([line], [line], tokenize="intl").method


@given(st.integers(5, 300))
def test_held_out_pairs_keep_their_lines_and_are_never_trained_on(count):
    text = made_up_text(count)
    rest, held = hold_out(text)
    assert set(rest.sources) & set(held.sources) == {""}
    assert 0 < len(set(held.sources) - {""}) <= max(1, count / 20)
    assert list(map(str.__add__, rest.sources, held.sources)) == text.sources
    assert list(map(str.__add__, rest.targets, held.targets)) == text.targets


def test_characters_that_the_vocabulary_lacks_are_named_with_their_lines(model):
    letters = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["?", "!", *"abc "]], unk_id=0))
    poor = TextModel(model.model, vocabulary.Vocabulary(letters.to_str()))
    with pytest.warns(UserWarning, match=r"cannot hold: 'ř' \(line 3\), 'ž' \(line 4\)$"):
        poor.generate(["a b", "", "ař", "řž"], first_id=1)
    text = made_up_text(1)._replace(sources=["a", "b"], targets=["c", "ců"])
    with pytest.raises(ValueError, match=r"targets .*'ů' \(line 2\).*--allow-unknown-characters"):
        Pairs(text, poor, allow_unknown=False)
    with pytest.warns(UserWarning, match="'ů'"):
        assert len(Pairs(text, poor, allow_unknown=True)) == 2


@given(st.text("a 漢😀\n\ufffd"))
def test_streamed_pieces_hold_whole_characters_and_add_up_to_the_line(model, output):
    (ids,) = model.vocabulary.encode([output])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "stream", lambda *args, **options: iter(ids))
        assert "".join(model.stream("cat")) == model.decode(ids)


@pytest.fixture(scope="module")
def cleaning(tmp_path_factory, model):
    """transformers' tokenizer that closes up spaces, and ours from its files."""
    pieces = ["<s>", "</s>", "▁", "▁a", "▁n", "▁'", *"n'tsver.,"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces]))
    tokenizer.decoder, folder = decoders.Metaspace(), tmp_path_factory.mktemp("tokenizer")
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, clean_up_tokenization_spaces=True
    )
    theirs.save_pretrained(folder)
    return theirs, TextModel(model.model, vocabulary.Vocabulary(pretrained._tokenizer(folder)))


@settings(max_examples=300)
@given(st.lists(st.integers(2, 14), max_size=12))
def test_spaces_are_closed_up_as_transformers_does_in_a_stream_too(cleaning, ids):
    theirs, ours = cleaning
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "stream", lambda *args, **options: iter(ids))
        assert "".join(ours.stream("n")) == ours.decode(ids) == theirs.decode(ids).strip()


@pytest.mark.parametrize(
    ("lines", "sources"),
    [
        (['"Go."\t"Geh."', "a\tb"], ['"Go."', "a"]),
        (['"Go," he said\tb', '"x ""y"""\tb'], ['"Go," he said', '"x ""y"""']),
        (['"""Go,"" he said"\tb', "a\tb"], ['"Go," he said', "a"]),
        (['"Go."\t"Geh."', '"a"\t"b"'], ["Go.", "a"]),
    ],
)
def test_quotation_marks_are_text_unless_a_spreadsheet_added_them(tmp_path, lines, sources):
    assert read_tab_separated(write_lines(tmp_path / "pairs", lines)).sources == sources
