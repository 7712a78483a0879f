"""Times generation with t5-small beside CTranslate2 and transformers, on the CPU.

    python -m benchmarks.translation test_2016.en test_2016.de --work batches single summaries

Each contender takes text and gives text. They take turns on the same work, and a ratio is the
median over the turns of a peer's time over ours in the same precision. Each has a process of its
own, since OpenMP's threads stop spinning once a process has more of them than there are cores.
"""

import argparse
import contextlib
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.processes import in_own_process
from fastattn.cli.options import positive
from fastattn.models import GenerationConfig, TextModel, scoring
from fastattn.models.config import TRANSFORMERS_NAMES
from fastattn.models.training.data import ParallelText, read_parallel

Generate = Callable[[list[str], GenerationConfig], list[str]]
MAX_NEW_TOKENS = 100
SINGLE_SENTENCES = 10
DOCUMENTS, LINES_A_DOCUMENT = 4, 30  # about 450 tokens each
# What T5 stores for its summarization task.
SUMMARY = GenerationConfig(
    beams=4,
    min_new_tokens=29,
    max_new_tokens=199,
    no_repeat_ngram=3,
    length_penalty=2.0,
    early_stopping=True,
)


class Work(NamedTuple):
    title: str
    calls: list[list[str]]
    settings: GenerationConfig
    references: list[str] | None


def with_fastattn(name: str, batch_size: int, precision: str) -> Generate:
    model = TextModel.from_pretrained(name, int8=precision == "int8")
    return lambda lines, settings: model.generate(lines, batch_size=batch_size, **vars(settings))


def with_transformers(name: str, batch_size: int) -> Generate:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def generate(lines: list[str], settings: GenerationConfig) -> list[str]:
        options = {theirs: getattr(settings, ours) for theirs, ours in TRANSFORMERS_NAMES.items()}
        order = sorted(lines, key=lambda line: len(tokenizer.encode(line)))
        found: dict[str, str] = {}
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            ids = model.generate(**inputs, **options, early_stopping=settings.early_stopping)
            found |= zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
        return [found[line] for line in lines]

    return generate


def with_ctranslate2(name: str, batch_size: int, precision: str) -> Generate:
    import ctranslate2

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        translator = ctranslate2.Translator(
            folder, compute_type=precision, intra_threads=torch.get_num_threads()
        )

    def generate(lines: list[str], settings: GenerationConfig) -> list[str]:
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(lines).input_ids],
            max_batch_size=batch_size,
            beam_size=settings.beams,
            min_decoding_length=settings.min_new_tokens,
            max_decoding_length=settings.max_new_tokens,
            no_repeat_ngram_size=settings.no_repeat_ngram,
            length_penalty=settings.length_penalty,
        )
        ids: list[Any] = [tokenizer.convert_tokens_to_ids(r.hypotheses[0]) for r in results]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return generate


def workloads(args: argparse.Namespace, text: ParallelText) -> Iterator[Work]:
    lines, references = [args.prefix + line for line in text.sources], text.targets
    for beams in args.beams:
        settings = GenerationConfig(beams=beams, max_new_tokens=MAX_NEW_TOKENS)
        if "batches" in args.work:
            title = f"{args.lines} lines in batches of {args.batch_size}, {beams} beams"
            yield Work(title, [lines[: args.lines]], settings, references[: args.lines])
        if "single" in args.work:
            calls = [[line] for line in lines[:SINGLE_SENTENCES]]
            yield Work(f"{len(calls)} lines, one a call, {beams} beams", calls, settings, None)
    if "summaries" in args.work:
        starts = range(0, DOCUMENTS * LINES_A_DOCUMENT, LINES_A_DOCUMENT)
        texts = ["summarize: " + " ".join(text.sources[i : i + LINES_A_DOCUMENT]) for i in starts]
        yield Work(f"{DOCUMENTS} summaries of {LINES_A_DOCUMENT} lines", [texts], SUMMARY, None)


def compare(contenders: dict[str, Generate], work: Work, turns: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    outputs = {}
    for generate in contenders.values():
        generate(work.calls[0][:2], work.settings.updated(min_new_tokens=0, max_new_tokens=3))
    for _ in range(turns):
        for name, generate in contenders.items():
            start = time.perf_counter()
            outputs[name] = [line for call in work.calls for line in generate(call, work.settings)]
            seconds[name].append(time.perf_counter() - start)
    print(f"\n{work.title:46}{'seconds':>8}{'over ours':>11}{'BLEU':>7}{'as ours':>9}{'words':>7}")
    for name, lines in outputs.items():
        bleu = scoring.score(lines, work.references).values["BLEU"] if work.references else None
        pairs = zip(seconds[name], seconds["fastattn"], strict=True)
        print(
            f"  {name:44}{statistics.median(seconds[name]):8.2f}"
            f"{statistics.median(theirs / ours for theirs, ours in pairs):11.2f}"
            f"{'' if bleu is None else f'{bleu:.1f}':>7}"
            f"{sum(map(str.__eq__, lines, outputs['fastattn'])):9}"
            f"{sum(len(line.split()) for line in lines):7}",
            flush=True,
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, peers = parser.add_argument, ["ctranslate2", "transformers"]
    add("source", type=Path)
    add("references", type=Path)
    add("--model", default="google-t5/t5-small")
    add("--prefix", default="translate English to German: ")
    add("--work", nargs="+", choices=["batches", "single", "summaries"], default=["batches"])
    add("--precision", nargs="+", choices=["float32", "int8"], default=["float32", "int8"])
    add("--peers", nargs="*", choices=peers, default=peers, help="transformers has no int8")
    add("--lines", type=positive, default=200)
    add("--turns", type=positive, default=7)
    add("--beams", type=positive, nargs="+", default=[1, 4])
    add("--batch-size", type=positive, default=32)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if "ctranslate2" in args.peers and not importlib.util.find_spec("ctranslate2"):
        print("CTranslate2 is left out: pip install ctranslate2")
        args.peers = [name for name in args.peers if name != "ctranslate2"]
    text = read_parallel(args.source, args.references)
    for precision in args.precision:
        print(f"\n{precision}, {torch.get_num_threads()} threads")
        makers = {"fastattn": partial(with_fastattn, args.model, args.batch_size, precision)}
        if "ctranslate2" in args.peers:
            makers["CTranslate2"] = partial(
                with_ctranslate2, args.model, args.batch_size, precision
            )
        if "transformers" in args.peers and precision == "float32":
            makers["transformers"] = partial(with_transformers, args.model, args.batch_size)
        with contextlib.ExitStack() as processes:
            contenders = {
                name: processes.enter_context(in_own_process(make)) for name, make in makers.items()
            }
            for work in workloads(args, text):
                compare(contenders, work, args.turns)


if __name__ == "__main__":
    main()
