import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastattn.models import TextModel, Transformer, splitting
from tests.models.toys import VERSION_1

MODEL = TextModel.from_pretrained(VERSION_1)


def tokens(text):
    return len(MODEL.encode([text], "the text")[0])


def test_parts_end_with_sentences_and_not_with_lines():
    sentence = "Red dog\nsees cat."
    parts = MODEL.split(f"{sentence} " * 4, 2 * tokens(sentence) + 3)
    assert parts == ["Red dog sees cat. Red dog sees cat."] * 2


@pytest.mark.parametrize(
    "sentences",
    [
        ["We met Mrs. J. Day.", "She paid 3.50 for it."],
        ['He said "Go away!"', '"Why?" she asked us.'],
        ["\u732b\u732b\u732b\u3002\u300d", "\u72ac\u72ac\uff1f"],
    ],
)
def test_sentences_are_found(sentences):
    text = (" " if sentences[0].isascii() else "").join(sentences)
    assert splitting.split(text, len, len(text) - 1) == sentences


def test_a_part_is_measured_whole():
    assert splitting.split("a b c d", len, 4) == ["a b", "c d"]
    assert splitting.split("a b c", len, 3) == ["a b", "c"]


def test_a_text_just_over_the_limit_is_halved():
    assert [len(part.split()) for part in MODEL.split("dog " * 520)] == [260, 260]


def test_a_model_with_learned_positions_gets_parts_of_its_full_length():
    config = dataclasses.replace(MODEL.model.config, positions="learned", max_length=1024)
    model = TextModel(Transformer(config), MODEL.vocabulary)
    assert [len(model.split("dog " * count)) for count in (1023, 1024)] == [1, 2]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.text("dog Cat.?\n\u3002\u732b\xe9", max_size=300), st.integers(8, 40))
def test_every_part_fits_and_nothing_is_lost(text, limit):
    parts = MODEL.split(text, limit, prefix="red ")
    assert all(part and tokens(f"red {part}") <= limit for part in parts)
    assert "".join("".join(parts).split()) == "".join(text.split())


@pytest.mark.parametrize(
    ("text", "limit", "error", "message"),
    [
        (["dog"], None, TypeError, "must be a string"),
        ("dog \udc80", None, ValueError, "not UTF-8"),
        ("dog", 1, ValueError, "no room: an empty one takes"),
        ("\u732b", 3, ValueError, "no room for '\u732b'"),
    ],
)
def test_what_cannot_be_split_is_refused(text, limit, error, message):
    with pytest.raises(error, match=message):
        MODEL.split(text, limit)
