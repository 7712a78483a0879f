"""Subword vocabularies: text to ids and back."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from fastattn.models import extra

with extra.required():
    from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
    from tokenizers.models import BPE
    from tokenizers.processors import TemplateProcessing
    from tokenizers.trainers import BpeTrainer

START, END = "<s>", "</s>"  # ids 0 and 1 of a vocabulary that we learn
_LINES_AT_ONCE = 10_000
# Everything that some reader takes for the end of a line.
_LINE_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029\0]+")


class Vocabulary:
    def __init__(self, description: str) -> None:
        """`description` is the JSON of the tokenizers library."""
        try:
            self._tokenizer = Tokenizer.from_str(description)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"the tokenizer is damaged: {error}") from error
        # A stored tokenizer may ask for either, and would then cut or pad without a word.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.description = description

    def __len__(self) -> int:
        return self._tokenizer.get_vocab_size()

    def encode(self, lines: Sequence[str]) -> Iterator[list[int]]:
        """Each line's ids, with the end token."""
        for start in range(0, len(lines), _LINES_AT_ONCE):
            chunk = list(lines[start : start + _LINES_AT_ONCE])
            yield from (encoding.ids for encoding in self._tokenizer.encode_batch_fast(chunk))

    def unknown_characters(self, text: str, ids: Sequence[int]) -> list[str]:
        """Those characters of `text` that became the unknown token in `ids`, its encoding."""
        if self._unknown_id not in ids:
            return []
        characters = list(dict.fromkeys(text))
        alone = zip(characters, self.encode(characters), strict=True)
        return [character for character, its_ids in alone if self._unknown_id in its_ids]

    @functools.cached_property
    def _unknown_id(self) -> int | None:
        model = json.loads(self.description)["model"]
        token = model.get("unk_token")
        return self._tokenizer.token_to_id(token) if token else model.get("unk_id")

    def decode(self, ids: Sequence[int]) -> str:
        """The text of these ids, always as a single line."""
        return _LINE_BREAKS.sub(" ", self._tokenizer.decode(list(ids))).strip()

    def label(self, token: int) -> str:
        """One token, readable even where it is a space or a part of a character."""
        text = self._tokenizer.decode([token], skip_special_tokens=False)
        text = "\N{OPEN BOX}" if text == " " else text.strip()
        readable = text and text.isprintable() and "\ufffd" not in text
        return text if readable else self._tokenizer.id_to_token(token) or f"<{token}>"


def learn(sources: Sequence[str], targets: Sequence[str], size: int) -> tuple[str, int]:
    """Learns a byte-pair encoding over bytes, so that no text is unknown.

    Returns its description, and the number of tokens that the targets use. Those get the lowest
    ids, which lets the output layer leave the others out.
    """
    learner = _tokenizer(BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(
        vocab_size=size - 2, min_frequency=2, initial_alphabet=alphabet, show_progress=False
    )
    learner.train_from_iterator(chain(sources, targets), trainer)
    learned = json.loads(learner.to_str())["model"]
    ids = learned["vocab"]
    used = set(chain.from_iterable(Vocabulary(learner.to_str()).encode(targets)))
    # START and END are ordinary entries that no merge reaches, so text that spells one stays text.
    order = [START, END, *sorted(ids, key=lambda token: (ids[token] not in used, ids[token]))]
    merges = [tuple(pair) for pair in learned["merges"]]
    tokenizer = _tokenizer(BPE({token: i for i, token in enumerate(order)}, merges))
    tokenizer.post_processor = TemplateProcessing(single=f"$A {END}", special_tokens=[(END, 1)])
    return tokenizer.to_str(), 2 + len(used)


def _tokenizer(model: BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(
        [
            normalizers.NFC(),
            normalizers.Replace(Regex(r"\s+"), " "),
            normalizers.Strip(),
            normalizers.Prepend(" "),
        ]
    )
    # Marks stay with their letters, which the byte level's own pattern would part.
    pieces = Regex(r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(pieces, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
