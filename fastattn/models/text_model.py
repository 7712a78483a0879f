"""A model with its vocabulary: lines of text in, lines of text out."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fastattn.models.architecture.packing import check_tokens
from fastattn.models.config import GenerationConfig, TransformerConfig
from fastattn.models.generation.scheduler import BATCH_SIZE
from fastattn.models.io.stored import Stored
from fastattn.models.model import Transformer

if TYPE_CHECKING:
    from fastattn.models.vocabulary import Vocabulary

_CHARACTERS_A_TOKEN = 64  # far more than any real text averages


@dataclass(frozen=True)
class TextModel:
    model: Transformer
    vocabulary: "Vocabulary"

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> "TextModel":
        """As `Transformer.from_pretrained`."""
        from fastattn.models.io import pretrained

        return cls.from_stored(pretrained.read(name), device, dtype)

    @classmethod
    def from_stored(
        cls, stored: Stored, device: torch.device | str, dtype: torch.dtype
    ) -> "TextModel":
        from fastattn.models import vocabulary
        from fastattn.models.io import checkpoint

        if stored.tokenizer is None:
            raise ValueError(f"{stored.origin} has no tokenizer.json, so it cannot work on text")
        with checkpoint.naming_errors(f"the tokenizer of {stored.origin}"):
            subwords = vocabulary.Vocabulary(stored.tokenizer)
        return cls(Transformer.from_stored(stored, device, dtype), subwords)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        from fastattn.models.io import checkpoint

        checkpoint.save(folder, self.to_stored(), overwrite)

    def to_stored(self) -> Stored:
        return self.model.to_stored()._replace(tokenizer=self.vocabulary.description)

    def generate(
        self,
        lines: Sequence[str],
        *,
        name: str = "the input",
        batch_size: int = BATCH_SIZE,
        progress: Callable[[int], object] | None = None,
        **options: Any,
    ) -> list[str]:
        """A line for each line, and an empty one for a blank one. Messages call them `name`.

        The other arguments are those of `Transformer.generate`. Warns of outputs that the limit
        on new tokens cut short.
        """
        if isinstance(lines, str):
            raise TypeError("lines must be a list of strings, not one string")
        settings = self.model.generation_config.updated(**options)
        sources = self.encode(lines, name, settings.prefix)
        if progress is not None:
            progress(len(lines) - len(sources))
        outputs = self.model.generate(
            list(sources.values()), batch_size=batch_size, progress=progress, **options
        )
        found = dict(zip(sources, outputs, strict=True))
        cut = [i + 1 for i in sources if self._was_cut(sources[i], found[i], settings)]
        if cut:
            listed = ", ".join(map(str, cut[:10])) + (
                f" and {len(cut) - 10} more" * (len(cut) > 10)
            )
            message = f"the limit on new tokens cut short the output for line {listed} of {name}"
            warnings.warn(message, stacklevel=2)
        return [self.decode(found.get(i, [])) for i in range(len(lines))]

    def encode(self, lines: Sequence[str], name: str, prefix: str = "") -> dict[int, list[int]]:
        """The ids of each line that is not blank, by its index. A line too long is an error."""
        config = self.model.config
        check_characters(lines, name, config)
        texts = {i: prefix + line.strip() for i, line in enumerate(lines) if line.strip()}
        encoded = dict(zip(texts, self.vocabulary.encode(list(texts.values())), strict=True))
        for i, ids in encoded.items():
            check_tokens(f"line {i + 1} of {name}", ids, len(ids), config)
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        marks = (self.model.config.start_id, self.model.config.end_id)
        return self.vocabulary.decode([token for token in ids if token not in marks])

    def _was_cut(self, source: list[int], output: list[int], settings: GenerationConfig) -> bool:
        at_limit = len(output) == settings.token_limit(len(source), self.model.config)
        return at_limit and (settings.force_end or output[-1] != self.model.config.end_id)


def check_characters(lines: Sequence[str], name: str, config: TransformerConfig) -> None:
    """Turn a huge line away without the cost of tokenizing it."""
    for i, line in enumerate(lines):
        if len(line) > config.max_length * _CHARACTERS_A_TOKEN:
            raise ValueError(
                f"line {i + 1} of {name} has {len(line)} characters, "
                f"but the model takes {config.max_length} tokens"
            )
