"""Scores of generated text against references, each from 0 to 100."""

import statistics
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastattn.models import extra
from fastattn.models.config import check_choice

METRICS = ("bleu", "chrf", "rouge")
TOKENIZERS = ("13a", "intl", "zh", "ja-mecab", "ko-mecab", "char", "none")  # sacreBLEU's
MAX_ROUGE_WORDS = 50_000  # in a line; ROUGE-L's cost grows with the square
_ROUGE_N = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2"}
# The scripts that put no spaces between words.
_KANA = r"\p{Hiragana}\p{Katakana}"
_OTHER_UNSPACED = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# MeCab is an extra of sacreBLEU: its name, and the tokeniser that serves without it.
_WITHOUT_MECAB = {"ja-mecab": ("ja", "char"), "ko-mecab": ("ko", "13a")}


class Scores(NamedTuple):
    values: dict[str, float]
    method: str  # what someone needs to know to compare them with their own


def score(
    hypotheses: Sequence[str],
    references: Sequence[str],
    metric: str = "bleu",
    tokenize: str | None = None,
) -> Scores:
    """Scores a corpus. BLEU's tokeniser, `tokenize`, by default suits the references' script."""
    check_choice("metric", metric, METRICS)
    if tokenize is not None:
        check_choice("tokenize", tokenize, TOKENIZERS)
        if metric != "bleu":
            raise ValueError(f"only BLEU takes a tokeniser, and the metric is {metric}")
    if len(hypotheses) != len(references) or not references:
        raise ValueError(f"cannot score {len(hypotheses)} lines against {len(references)}")
    # An accent means the same whether it was stored with its letter or after it.
    hypotheses, references = (
        [unicodedata.normalize("NFC", line) for line in lines] for lines in (hypotheses, references)
    )
    if metric == "rouge":
        return _rouge(hypotheses, references)
    with extra.required():
        import sacrebleu
    scorer = _bleu(references, tokenize) if metric == "bleu" else sacrebleu.CHRF()
    result = scorer.corpus_score(hypotheses, [references])
    return Scores({result.name: result.score}, f"sacreBLEU {scorer.get_signature()}")


def _bleu(references: Sequence[str], tokenize: str | None) -> Any:
    import sacrebleu

    name = tokenize or _tokenizer_for(references)
    try:
        return sacrebleu.BLEU(tokenize=name)
    except RuntimeError as error:
        if name not in _WITHOUT_MECAB:
            raise
        language, substitute = _WITHOUT_MECAB[name]
        message = f"the tokeniser {name} needs pip install 'sacrebleu[{language}]'"
        if tokenize:
            raise ImportError(message) from error
        warnings.warn(f"{message}: this score is with {substitute}", stacklevel=3)
        return sacrebleu.BLEU(tokenize=substitute)


def _tokenizer_for(references: Sequence[str]) -> str:
    """sacreBLEU's choice for the language, which we infer from the script of most words."""
    with extra.required():
        import regex
    script = regex.compile(
        rf"(?P<han>\p{{Han}})|(?P<kana>[{_KANA}])|(?P<hangul>\p{{Hangul}})"
        rf"|(?P<unspaced>[{_OTHER_UNSPACED}])|(?P<spaced>\p{{L}})"
    )
    words = _WordsOfAnyScript()
    sample = references[:: max(1, len(references) // 1000)]
    starts = (script.match(word) for line in sample for word in words.tokenize(line[:1000]))
    found = Counter(start.lastgroup for start in starts if start)
    # Japanese mixes kana with Chinese characters.
    east_asian = "ja-mecab" if 10 * found["kana"] > found["han"] else "zh"
    votes = {
        "13a": found["spaced"],
        east_asian: found["han"] + found["kana"],
        "ko-mecab": found["hangul"],
        "char": found["unspaced"],
    }
    return max(votes, key=votes.__getitem__)


def _rouge(hypotheses: Sequence[str], references: Sequence[str]) -> Scores:
    with extra.required():
        from rouge_score.rouge_scorer import RougeScorer
    words = _WordsOfAnyScript()
    scorer, by_line = RougeScorer(list(_ROUGE_N), tokenizer=words), defaultdict(list)
    for number, pair in enumerate(zip(references, hypotheses, strict=True), 1):
        first, second = map(words.tokenize, pair)
        if max(len(first), len(second)) > MAX_ROUGE_WORDS:
            raise ValueError(f"line {number} has over {MAX_ROUGE_WORDS} words, the most for ROUGE")
        for kind, found in scorer.score(*pair).items():
            by_line[_ROUGE_N[kind]].append(found.fmeasure)
        common = _longest_common_subsequence(first, second)
        by_line["ROUGE-L"].append(2 * common / max(1, len(first) + len(second)))
    values = {name: 100 * statistics.fmean(scores) for name, scores in by_line.items()}
    return Scores(values, "mean F1 of the lines, lower-cased, not stemmed")


def _longest_common_subsequence(first: list[str], second: list[str]) -> int:
    """The length of the longest common subsequence, by the bit-parallel algorithm: one integer
    holds a row of the usual table.

    The library keeps the whole table in lists, which takes gigabytes for a line of 15,000 words.
    """
    positions: dict[str, int] = defaultdict(int)
    for i, word in enumerate(first):
        positions[word] |= 1 << i
    row = ones = (1 << len(first)) - 1
    for word in second:
        matches = row & positions[word]
        row = ((row + matches) | (row - matches)) & ones
    return len(first) - row.bit_count()


class _WordsOfAnyScript:
    """A ROUGE tokenizer for any script. The library's own drops every letter outside ASCII, and on
    ASCII the two agree."""

    def __init__(self) -> None:
        with extra.required():
            import regex
        unspaced = rf"[\p{{Han}}{_KANA}{_OTHER_UNSPACED}]"  # one character counts as a word
        self._word = regex.compile(rf"(?V1){unspaced}|[[\p{{L}}\p{{M}}\p{{N}}]--{unspaced}]+")

    def tokenize(self, text: str) -> list[str]:
        return self._word.findall(text.lower())
