"""Times generation with t5-small beside transformers and, if it is installed, CTranslate2.

    python benchmarks/translation.py test_2016.en test_2016.de --lines 200 --beams 4

Each contender takes text and gives text, in fp32 on the CPU. The lines are split into rounds, and
the contenders take turns on each.
"""

import argparse
import importlib.util
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from fastattn.cli.options import positive
from fastattn.models import TextModel, scoring
from fastattn.models.training.data import read_parallel

Translate = Callable[[list[str], int], list[str]]  # lines, beams
MAX_NEW_TOKENS = 100


def with_fastattn(name: str, batch_size: int) -> Translate:
    model = TextModel.from_pretrained(name)
    return lambda lines, beams: model.generate(
        lines, beams=beams, batch_size=batch_size, max_new_tokens=MAX_NEW_TOKENS
    )


def with_transformers(name: str, batch_size: int, sort: bool) -> Translate:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def translate(lines: list[str], beams: int) -> list[str]:
        order = sorted(lines, key=lambda line: len(tokenizer.encode(line))) if sort else lines
        found: dict[str, str] = {}
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            ids = model.generate(**inputs, num_beams=beams, max_new_tokens=MAX_NEW_TOKENS)
            found |= zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
        return [found[line] for line in lines]

    return translate


def with_ctranslate2(name: str, batch_size: int) -> Translate:
    import ctranslate2

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        translator = ctranslate2.Translator(
            folder, compute_type="float32", intra_threads=torch.get_num_threads()
        )

    def translate(lines: list[str], beams: int) -> list[str]:
        sources = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(lines).input_ids]
        results = translator.translate_batch(
            sources, max_batch_size=batch_size, beam_size=beams, max_decoding_length=MAX_NEW_TOKENS
        )
        ids: list[Any] = [
            tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results
        ]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return translate


def compare(
    contenders: dict[str, Translate], rounds: list[list[str]], references: list[str], beams: int
) -> None:
    seconds = dict.fromkeys(contenders, 0.0)
    outputs: dict[str, list[str]] = {name: [] for name in contenders}
    for translate in contenders.values():
        translate(rounds[0][:2], beams)
    for lines in rounds:
        for name, translate in contenders.items():
            start = time.perf_counter()
            outputs[name] += translate(lines, beams)
            seconds[name] += time.perf_counter() - start
    print(f"\n{len(references)} lines, {beams} beams, {torch.get_num_threads()} threads")
    print(f"{'':14}{'seconds':>8}{'its time / ours':>17}{'BLEU':>7}{'lines as ours':>15}")
    for name, lines in outputs.items():
        bleu = scoring.score(lines, references).values["BLEU"]
        same = sum(a == b for a, b in zip(lines, outputs["fastattn"], strict=True))
        ratio = seconds[name] / seconds["fastattn"]
        print(f"{name:14}{seconds[name]:8.1f}{ratio:17.2f}{bleu:7.1f}{same:15}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("references", type=Path)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--prefix", default="translate English to German: ")
    parser.add_argument("--lines", type=positive, default=75)
    parser.add_argument("--round", type=positive, default=100, help="lines in one turn")
    parser.add_argument("--beams", type=positive, nargs="+", default=[1, 4])
    parser.add_argument("--batch-size", type=positive, default=25)
    parser.add_argument("--sort", action="store_true", help="sort transformers' lines by length")
    args = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = read_parallel(args.source, args.references)
    lines = [args.prefix + line for line in text.sources[: args.lines]]
    rounds = [lines[start : start + args.round] for start in range(0, len(lines), args.round)]
    contenders = {
        "fastattn": with_fastattn(args.model, args.batch_size),
        "transformers": with_transformers(args.model, args.batch_size, args.sort),
    }
    if importlib.util.find_spec("ctranslate2"):
        contenders["CTranslate2"] = with_ctranslate2(args.model, args.batch_size)
    else:
        print("CTranslate2 is left out: pip install ctranslate2")
    for beams in args.beams:
        compare(contenders, rounds, text.targets[: args.lines], beams)


if __name__ == "__main__":
    main()
