"""What the lower precisions gain on whole models, and what they and 8-bit weights do to results."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import fastattn
import fastattn.hf
from benchmarks.contest import BERT, MINILM, MPNET, OURS, SMOLLM, WHISPER, Contest, Figure, Texts
from benchmarks.suites import translation
from fastattn.bench.runner import Agreement
from fastattn.models import scoring

_TOLERANCES = {"high": 4e-3, "int8": 0.1}


def encoders(texts: Texts) -> Iterator[Contest | Figure]:
    ids = texts.token_ids(transformers.AutoTokenizer.from_pretrained(BERT), 512)
    for title, model, x in (
        ("BERT on 512 tokens", transformers.AutoModel.from_pretrained(BERT), ids),
        ("Whisper's encoder", transformers.AutoModel.from_pretrained(WHISPER).encoder, _sound()),
    ):
        exact = partial(_states, fastattn.patch(copy.deepcopy(model), precision="exact"), x)
        for precision in filter(_runs_here, _TOLERANCES):
            ours = partial(_states, fastattn.patch(model, precision=precision), x)
            name = f'{title}, `precision="{precision}"`'
            yield Contest(
                name, {'our `"exact"`': exact, OURS: ours}, Agreement(_TOLERANCES[precision])
            )
            yield Figure(f"{name}: least cosine", _least_cosine(ours(), exact()))


def embeddings(texts: Texts) -> Iterator[Figure]:
    for name, label in ((MINILM, "MiniLM"), (MPNET, "MPNet")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        batch = tokenizer(texts.lines()[:100], padding=True, return_tensors="pt")
        model, real = transformers.AutoModel.from_pretrained(name), batch.attention_mask.bool()
        both = [_states(fastattn.patch(model, weights=w), **batch)[real] for w in (None, "int8")]
        yield Figure(f"{label} on 100 lines, 8-bit weights: least cosine", _least_cosine(*both))


def perplexity(texts: Texts) -> Iterator[Figure]:
    rows = texts.token_ids(transformers.AutoTokenizer.from_pretrained(SMOLLM), 2048).view(2, -1)
    stock = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    for title, options, quantize in (
        ("exact", {}, None),
        *((f'`precision="{p}"`', {"precision": p}, None) for p in filter(_runs_here, _TOLERANCES)),
        ("int8 cache", {}, "int8"),
        ("8-bit weights", {"weights": "int8"}, None),
    ):
        model = fastattn.patch(copy.deepcopy(stock), **options)
        cache = fastattn.hf.Cache(model.config, quantize)
        with torch.no_grad():  # the first token goes alone, so that all others read the cache
            logits = [model(x, past_key_values=cache).logits for x in (rows[:, :1], rows[:, 1:-1])]
        loss = torch.nn.functional.cross_entropy(torch.cat(logits, 1).mT, rows[:, 1:])
        yield Figure(
            f"SmolLM2-135M on 2 x 1024 tokens, {title}: perplexity", f"{math.exp(loss):.2f}"
        )


def bleu(texts: Texts) -> Iterator[Figure]:
    sources = [translation.PREFIX + line for line in texts.lines("test_2016.en")]
    for title, is_int8 in (("exact", False), ("8-bit weights", True)):
        found = translation.translate(is_int8, sources, beams=1, batch_size=64)
        score = scoring.score(found, texts.lines("test_2016.de")).values["BLEU"]
        yield Figure(f"t5-small on {len(sources)} lines, greedy, {title}: BLEU", f"{score:.1f}")


def _runs_here(precision: str) -> bool:
    """A processor without the instructions for a precision runs a higher one in its place."""
    q = torch.zeros(1, 1, 512, 64)
    return fastattn.explain(q, q, q, precision=precision).precision == precision


@torch.no_grad()
def _states(model: Any, *inputs: Tensor, **named: Tensor) -> Tensor:
    return model(*inputs, **named)[0]


def _least_cosine(found: Tensor, exact: Tensor) -> str:
    return f"{torch.cosine_similarity(found.double(), exact.double(), dim=-1).min():.4f}"


def _sound() -> Tensor:
    """The features of 30 s of a gliding, pulsing tone with overtones and noise. It is no speech."""
    seconds = torch.arange(30 * 16000, dtype=torch.float64) / 16000
    phase = 2 * math.pi * (150 * seconds + 10 * torch.sin(3 * seconds))
    tone = sum(torch.sin(n * phase) / n for n in range(1, 12)) * torch.sin(9 * seconds).relu()
    audio = 0.1 * tone + 0.003 * torch.randn(len(tone), generator=torch.Generator().manual_seed(0))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    return extractor(audio.numpy(), sampling_rate=16000, return_tensors="pt").input_features


PARTS = (encoders, embeddings, perplexity, bleu)
