"""Scores of generated text against references, each from 0 to 100."""

import statistics
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from fastattn.models import extra
from fastattn.models.config import check_choice

METRICS = ("bleu", "chrf", "rouge")
_ROUGE_KINDS = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L"}


class Scores(NamedTuple):
    values: dict[str, float]
    method: str  # what someone needs to know to compare them with their own


def score(hypotheses: Sequence[str], references: Sequence[str], metric: str = "bleu") -> Scores:
    check_choice("metric", metric, METRICS)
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
    scorer = sacrebleu.BLEU() if metric == "bleu" else sacrebleu.CHRF()
    result = scorer.corpus_score(hypotheses, [references])
    return Scores({result.name: result.score}, f"sacreBLEU {scorer.get_signature()}")


def _rouge(hypotheses: Sequence[str], references: Sequence[str]) -> Scores:
    with extra.required():
        from rouge_score.rouge_scorer import RougeScorer
    scorer = RougeScorer(list(_ROUGE_KINDS), tokenizer=_WordsOfAnyScript())
    lines = [scorer.score(*pair) for pair in zip(references, hypotheses, strict=True)]
    values = {
        name: 100 * statistics.fmean(line[kind].fmeasure for line in lines)
        for kind, name in _ROUGE_KINDS.items()
    }
    return Scores(values, "mean F1 of the lines, lower-cased, not stemmed")


class _WordsOfAnyScript:
    """The library's own tokenizer drops every letter outside ASCII. On ASCII, this equals it."""

    def __init__(self) -> None:
        with extra.required():
            import regex
        unspaced = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"  # one character counts as a word
        self._word = regex.compile(rf"(?V1){unspaced}|[[\p{{L}}\p{{M}}\p{{N}}]--{unspaced}]+")

    def tokenize(self, text: str) -> list[str]:
        return self._word.findall(text.lower())
