"""t5-small from text to text: our encoder-decoder beside transformers and CTranslate2."""

import tempfile
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import Any

import torch
import transformers

from benchmarks.contest import OURS, STOCK, T5, Contest, Texts, quiet_transformers
from fastattn.bench.runner import Check, Disagreement
from fastattn.bench.sides import remote
from fastattn.bench.timing import Function
from fastattn.models import TextModel, scoring

PREFIX = "translate English to German: "
_MAX_NEW_TOKENS, _BATCH_SIZES = 100, (16, 32, 64)
_LEAST_CHRF = {False: 98, True: 85}  # by whether the weights have 8 bits


def lines(texts: Texts) -> Iterator[Contest]:
    for is_int8 in (False, True):
        _our_model(is_int8)
    _stock_model()  # so that no first call pays for loading
    sources = [PREFIX + line for line in texts.lines("test_2016.en")]
    for is_int8 in (False, True):
        for title, count, beams, sizes in (
            ("64 lines, greedy", 64, 1, _BATCH_SIZES),
            ("64 lines, 4 beams", 64, 4, _BATCH_SIZES),
            ("10 lines, one at a time", 10, 1, (1,)),
        ):
            contenders: dict[str, Any] = {STOCK: {}, "CTranslate2": {}, OURS: {}}
            for size in sizes:
                setting = f"batches of {size}" if size > 1 else ""
                work = (sources[:count], beams, size)
                theirs = remote("ctranslate2", _on_ctranslate2, is_int8, *work, key=size)
                contenders[STOCK][setting] = partial(_on_transformers, *work)
                contenders["CTranslate2"][setting] = theirs
                contenders[OURS][setting] = partial(translate, is_int8, *work)
            if is_int8:
                del contenders[STOCK]
            name = f"t5-small: translate {title}{', 8-bit weights' if is_int8 else ''}"
            yield Contest(name, contenders, _alike(_LEAST_CHRF[is_int8]))


def _alike(least_chrf: float) -> Check:
    """Holds the lines to the first contender's. Rounding, or the end of a search, changes a few."""
    first: list[str] = []

    def check(name: str, found: list[str]) -> None:
        first[:] = first or found
        (chrf,) = scoring.score(found, first, "chrf").values.values()
        if chrf < least_chrf:
            raise Disagreement(f"its lines have a chrF of {chrf:.0f} against the first side's")

    return check


def translate(is_int8: bool, sources: list[str], beams: int, batch_size: int) -> list[str]:
    model, settings = _our_model(is_int8), {"beams": beams, "max_new_tokens": _MAX_NEW_TOKENS}
    if batch_size == 1:
        return [line for source in sources for line in model.generate([source], **settings)]
    return model.generate(sources, batch_size=batch_size, **settings)


@torch.inference_mode()
def _on_transformers(sources: list[str], beams: int, batch_size: int) -> list[str]:
    model, tokenizer = _stock_model(), _tokenizer()
    order = sorted(sources, key=lambda line: len(tokenizer.encode(line)))
    found: dict[str, str] = {}
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, num_beams=beams, max_new_tokens=_MAX_NEW_TOKENS)
        found |= zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
    return [found[line] for line in sources]


def _on_ctranslate2(is_int8: bool, sources: list[str], beams: int, batch_size: int) -> Function:
    translator, tokenizer = _translator(is_int8), _tokenizer()

    def run() -> list[str]:
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(sources).input_ids],
            max_batch_size=batch_size,
            beam_size=beams,
            max_decoding_length=_MAX_NEW_TOKENS,
        )
        ids = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return run


@cache
def _our_model(is_int8: bool) -> TextModel:
    return TextModel.from_pretrained(T5, int8=is_int8)


@cache
def _stock_model() -> Any:
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=torch.float32)


@cache
def _tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(T5)


@lru_cache(1)
def _translator(is_int8: bool) -> Any:
    import ctranslate2

    quiet_transformers()
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(T5).convert(folder, force=True)
        precision = "int8" if is_int8 else "float32"
        return ctranslate2.Translator(
            folder, compute_type=precision, intra_threads=torch.get_num_threads()
        )


PARTS = (lines,)
