"""A model with its vocabulary: lines of text in, lines of text out."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fastattn.core import checks
from fastattn.models.architecture.packing import check_tokens
from fastattn.models.config import GenerationConfig, TransformerConfig
from fastattn.models.generation import scheduler
from fastattn.models.generation.search import Scored
from fastattn.models.io.stored import Stored
from fastattn.models.model import Transformer
from fastattn.text import is_unicode

if TYPE_CHECKING:
    from fastattn.models.vocabulary import Vocabulary

_CHARACTERS_A_TOKEN = 64  # far more than any real text averages
_PART_TOKENS = 512  # the longest input that T5 was trained on
_MOST_LISTED = 10  # in a message
# What a later token may still change: a character's first bytes, or the start of a contraction
# that T5's decoder closes up, such as " n't".
_UNSETTLED_END = re.compile(r"(\ufffd+|[ '][ n'vr]*)$")


@dataclass(frozen=True)
class TextModel:
    """A `Transformer` with its vocabulary, which takes and gives text.

    In each method, `name` is what errors and warnings call the input, and `first_line` is the
    number that they give its first line.
    """

    model: Transformer
    vocabulary: "Vocabulary"

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        int8: bool = False,
    ) -> "TextModel":
        """Load a model and its vocabulary. The arguments are those of `Transformer`'s method."""
        from fastattn.models.io import pretrained

        return cls.from_stored(pretrained.read(name), device, dtype, int8)

    @classmethod
    def from_stored(
        cls, stored: Stored, device: torch.device | str, dtype: torch.dtype, int8: bool = False
    ) -> "TextModel":
        from fastattn.models import vocabulary
        from fastattn.models.io import checkpoint

        if stored.tokenizer is None:
            raise ValueError(f"{stored.origin} has no tokenizer.json, so it cannot work on text")
        with checkpoint.naming_errors(f"the tokenizer of {stored.origin}"):
            subwords = vocabulary.Vocabulary(stored.tokenizer)
        return cls(Transformer.from_stored(stored, device, dtype, int8), subwords)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a checkpoint with its vocabulary. Only `overwrite` lets it replace a model."""
        from fastattn.models.io import checkpoint

        checkpoint.save(folder, self.to_stored(), overwrite)

    def to_stored(self) -> Stored:
        return self.model.to_stored()._replace(tokenizer=self.vocabulary.description)

    def generate(
        self,
        lines: Sequence[str],
        *,
        name: str = "the input",
        first_line: int = 1,
        batch_size: int = scheduler.BATCH_SIZE,
        progress: Callable[[int], object] | None = None,
        **options: Any,
    ) -> list[str]:
        """The output text for each of `lines`, in order. A blank line gives an empty one.

        The other arguments are those of `Transformer.generate`. Warns of characters that the
        vocabulary lacks, and of outputs that the limit on new tokens cut short.
        """
        settings = self.model.generation_settings(**options)
        found = self._search(lines, name, first_line, settings, batch_size, progress, scored=False)
        return [self.decode(outputs[0].output) if outputs else "" for outputs in found]

    def n_best(
        self,
        lines: Sequence[str],
        n: int,
        *,
        name: str = "the input",
        first_line: int = 1,
        batch_size: int = scheduler.BATCH_SIZE,
        progress: Callable[[int], object] | None = None,
        **options: Any,
    ) -> list[list[Scored[str]]]:
        """As `Transformer.n_best`, for text. A blank line has no outputs."""
        settings = self.model.n_best_settings(n, **options)
        found = self._search(lines, name, first_line, settings, batch_size, progress, scored=True)
        return [[Scored(self.decode(s.output), s.score) for s in outputs[:n]] for outputs in found]

    def stream(
        self, text: str, *, name: str = "the input", first_line: int = 1, **options: Any
    ) -> Iterator[str]:
        """As `Transformer.stream`. The pieces, joined, are the line that `generate` gives."""
        settings = self.model.stream_settings(**options)
        source = self._sources([text], name, first_line, settings).get(0)
        if source is None:
            return iter(())
        tokens = scheduler.stream(self.model, source, settings, place=first_line - 1)

        def pieces() -> Iterator[str]:
            ids, given = [], 0
            for token in tokens:
                ids.append(token)
                if piece := _UNSETTLED_END.sub("", self.decode(ids))[given:]:
                    given += len(piece)
                    yield piece
            if piece := self.decode(ids)[given:]:
                yield piece
            _warn_of_cuts([first_line] * self._was_cut(source, ids, settings), name)

        return pieces()

    def split(self, text: str, max_tokens: int | None = None, **options: Any) -> list[str]:
        """Cut a long text into parts of similar length, each of which `generate` takes.

        Parts end where sentences do. Only a sentence that is too long by itself is cut, between
        words if possible. Each run of white space becomes one space, and nothing else is lost.

        Args:
            text: the document.
            max_tokens: the most tokens in a part, with the prefix and the end token. By default
                512, or the model's `max_length` if that is less or its positions are learned.
            options: those that `generate` will get, since `task` and `prefix` add tokens.
        """
        from fastattn.models import splitting

        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        if not is_unicode(text):
            raise ValueError("the text holds bytes that are not UTF-8")
        config, prefix = self.model.config, self.model.generation_settings(**options).prefix
        if max_tokens is None:
            is_learned = "learned" in config.positions
            max_tokens = config.max_length if is_learned else min(config.max_length, _PART_TOKENS)
        limit = checks.integer("the tokens of a part", max_tokens, 1, config.max_length)

        def count_tokens(part: str) -> int:
            if len(part) > limit * _CHARACTERS_A_TOKEN:
                return limit + 1
            return len(next(self.vocabulary.encode([prefix + part])))

        return splitting.split(text, count_tokens, limit)

    def encode(
        self, lines: Sequence[str], name: str, prefix: str = "", first_line: int = 1
    ) -> dict[int, list[int]]:
        """The ids of each line that is not blank, by its index. A line too long is an error."""
        config = self.model.config
        check_lines(lines, name, config, first_line)
        texts = {i: prefix + line.strip() for i, line in enumerate(lines) if line.strip()}
        encoded = dict(zip(texts, self.vocabulary.encode(list(texts.values())), strict=True))
        for i, ids in encoded.items():
            check_tokens(f"line {first_line + i} of {name}", ids, len(ids), config)
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        marks = (self.model.config.start_id, self.model.config.end_id)
        return self.vocabulary.decode([token for token in ids if token not in marks])

    def unknown_characters(
        self,
        lines: Sequence[str],
        encoded: Mapping[int, list[int]],
        name: str,
        prefix: str = "",
        first_line: int = 1,
    ) -> str | None:
        """A message that names each character that `encode` lost, with its first line, if any."""
        first_seen: dict[str, int] = {}
        for i, ids in encoded.items():
            for character in self.vocabulary.unknown_characters(prefix + lines[i], ids):
                first_seen.setdefault(character, first_line + i)
        if not first_seen:
            return None
        found = _listed([f"{character!r} (line {line})" for character, line in first_seen.items()])
        return f"{name} has characters that the model's vocabulary cannot hold: {found}"

    def _sources(
        self, lines: Sequence[str], name: str, first_line: int, settings: GenerationConfig
    ) -> dict[int, list[int]]:
        if isinstance(lines, str):
            raise TypeError("lines must be a list of strings, not one string")
        sources = self.encode(lines, name, settings.prefix, first_line)
        if message := self.unknown_characters(lines, sources, name, settings.prefix, first_line):
            warnings.warn(message, stacklevel=4)
        return sources

    def _search(
        self,
        lines: Sequence[str],
        name: str,
        first_line: int,
        settings: GenerationConfig,
        batch_size: int,
        progress: Callable[[int], object] | None,
        *,
        scored: bool,
    ) -> list[list[Scored[list[int]]]]:
        sources = self._sources(lines, name, first_line, settings)
        if progress is not None:
            progress(len(lines) - len(sources))
        outputs = scheduler.generate(
            self.model,
            list(sources.values()),
            settings,
            batch_size=batch_size,
            progress=progress,
            places=[first_line - 1 + i for i in sources],
            scored=scored,
        )
        found = dict(zip(sources, outputs, strict=True))
        cut = [i for i in sources if self._was_cut(sources[i], found[i][0].output, settings)]
        _warn_of_cuts([first_line + i for i in cut], name)
        return [found.get(i, []) for i in range(len(lines))]

    def _was_cut(self, source: list[int], output: list[int], settings: GenerationConfig) -> bool:
        at_limit = len(output) == settings.token_limit(len(source), self.model.config)
        return at_limit and (settings.force_end or output[-1] != self.model.config.end_id)


def max_characters(config: TransformerConfig) -> int:
    """A longer line is turned away without the cost of tokenizing it."""
    return config.max_length * _CHARACTERS_A_TOKEN


def check_lines(
    lines: Sequence[str], name: str, config: TransformerConfig, first_line: int = 1
) -> None:
    for number, line in enumerate(lines, first_line):
        if not isinstance(line, str):
            raise TypeError(f"line {number} of {name} must be a string, not {type(line).__name__}")
        if len(line) > max_characters(config):
            raise ValueError(
                f"line {number} of {name} has {len(line)} characters, "
                f"but the model takes {config.max_length} tokens"
            )
        if not is_unicode(line):
            raise ValueError(f"line {number} of {name} holds bytes that are not UTF-8")


def _warn_of_cuts(line_numbers: list[int], name: str) -> None:
    if line_numbers:
        where = f"line {_listed(line_numbers)} of {name}"
        warnings.warn(f"the limit on new tokens cut short the output for {where}", stacklevel=4)


def _listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(map(str, items[:_MOST_LISTED])) + more
