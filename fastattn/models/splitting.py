"""Cuts a document into parts that a model can take."""

import math
from collections.abc import Callable, Iterator, Sequence

from fastattn.models import extra

with extra.required():
    import regex

_CLOSERS = r"""[\p{Close_Punctuation}\p{Final_Punctuation}\p{Initial_Punctuation}"']*"""
_ABBREVIATION = r"\b(?:\p{Upper}|Mrs?|Ms|Dr|Prof|St)\. "  # an initial or a title
_SENTENCE_END = (
    rf"\p{{Sentence_Terminal}}{_CLOSERS} \K(?<!{_ABBREVIATION})(?!\p{{Lower}})"
    r"|[\u3002\uff01\uff1f]++\p{Close_Punctuation}*+ ?\K"  # Chinese and Japanese have no spaces
)
# Where a text may be cut, best first: after a sentence, a word or a character with its marks.
_BOUNDARIES = [regex.compile(pattern) for pattern in (_SENTENCE_END, r" \K", r"\X\K")]


def split(text: str, count_tokens: Callable[[str], int], limit: int) -> list[str]:
    """Parts of similar size, for each of which `count_tokens` gives at most `limit`."""
    overhead = count_tokens("")  # the prefix and the end token
    if overhead >= limit:
        raise ValueError(f"a part of {limit} tokens has no room: an empty one takes {overhead}")
    found = list(_pieces(" ".join(text.split()), count_tokens, limit, _BOUNDARIES))
    pieces, sizes = [piece for piece, _ in found], [max(n - overhead, 1) for _, n in found]
    parts, start, left, room = [], 0, sum(sizes), limit - overhead
    while start < len(pieces):
        # Full parts would leave a scrap at the end, whose summary would be mostly invented.
        share = left / math.ceil(left / room)
        end, size = start + 1, sizes[start]
        while end < len(pieces) and size < share and size + sizes[end] <= room:
            end, size = end + 1, size + sizes[end]
        # Pieces can take more tokens together than apart.
        while count_tokens(part := "".join(pieces[start:end]).strip()) > limit:
            end -= 1
        parts.append(part)
        start, left = end, left - sum(sizes[start:end])
    return [part for part in parts if part]


def _pieces(
    text: str, count_tokens: Callable[[str], int], limit: int, boundaries: Sequence[regex.Pattern]
) -> Iterator[tuple[str, int]]:
    """The sentences with their tokens. One that is over `limit` is cut at the next boundaries."""
    for piece in filter(None, boundaries[0].splititer(text)):
        if (tokens := count_tokens(piece.strip())) <= limit:
            yield piece, tokens
        elif boundaries[1:]:
            yield from _pieces(piece, count_tokens, limit, boundaries[1:])
        else:
            raise ValueError(f"a part of {limit} tokens has no room for {piece[:10]!r}")
