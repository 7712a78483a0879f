"""Models before and after `patch`, through the calls that their users make."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import Tensor

import fastattn
from benchmarks.contest import (
    BERT,
    GPT2,
    MINILM,
    MODEL_TOLERANCE,
    MPNET,
    OURS,
    SMOLLM,
    STOCK,
    T5,
    WHISPER,
    Contest,
    Texts,
)
from benchmarks.suites.decoding import generate
from fastattn.bench.runner import Agreement

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VISION = "facebook/dinov2-small"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"

QUERY = "what is it?"
SENTENCE = "A dog runs after a red ball."
BF16_TOLERANCE = 0.15
_BATCH_SIZES = (2, 4, 8, 16, 64)


def contest(
    title: str,
    stock: Any,
    ours: Any,
    run: Callable[..., Tensor],
    tolerance: float = MODEL_TOLERANCE,
    sizes: Sequence[int] = (),
) -> Contest:
    """With `sizes`, each side runs with the batch size that suits it best."""
    contenders = {
        name: {f"batches of {n}": partial(run, model, n) for n in sizes} or partial(run, model)
        for name, model in ((STOCK, stock), (OURS, ours))
    }
    return Contest(title, contenders, Agreement(tolerance))


def twins(stock: Any, unpad: bool = True) -> tuple[Any, Any]:
    return stock, fastattn.patch(copy.deepcopy(stock), unpad=unpad)


def search(texts: Texts) -> Iterator[Contest]:
    """Through sentence-transformers, which sorts by length. The tokenizer is timed too."""
    models = twins(CrossEncoder(RERANKER, device="cpu"))
    found = texts.search_results(models[0].tokenizer, 64)
    pairs = [(QUERY, passage) for passage in found]

    def predict(model: Any, size: int) -> Tensor:
        return model.predict(pairs, batch_size=size, convert_to_tensor=True)

    def encode(model: Any, size: int) -> Tensor:
        return model.encode(found, batch_size=size, convert_to_tensor=True)

    yield contest("MiniLM: rerank 64 pairs", *models, predict, sizes=_BATCH_SIZES)
    title = "MiniLM: rerank one pair"
    yield contest(title, *models, lambda m: m.predict([(QUERY, SENTENCE)], convert_to_tensor=True))
    models = twins(SentenceTransformer(MINILM, device="cpu"))
    yield contest("MiniLM: `encode` 64 passages", *models, encode, sizes=_BATCH_SIZES)
    for name, label in ((MINILM, "MiniLM"), (MPNET, "MPNet")):
        models = twins(SentenceTransformer(name, device="cpu"), unpad=False)
        title = f"{label}: `encode` one query"
        yield contest(title, *models, lambda m: m.encode(SENTENCE, convert_to_tensor=True))


def families(_: Texts) -> Iterator[Contest]:
    models = twins(transformers.pipeline("text-classification", CLASSIFIER), unpad=False)
    title = "DistilBERT: a pipeline on one sentence"
    yield contest(title, *models, lambda m: torch.tensor(m(SENTENCE)[0]["score"]))
    models = twins(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER), unpad=False)
    sound, sizes = torch.randn(1, 80, 3000), {"min_new_tokens": 64, "max_new_tokens": 64}
    title = "Whisper tiny: 64 tokens for 30 seconds"
    yield contest(title, *models, lambda m: m.generate(sound, language="en", **sizes).float())
    image = torch.randn(1, 3, 224, 224)
    models = twins(transformers.AutoModel.from_pretrained(VISION), unpad=False)
    yield contest("DINOv2-small: one image", *models, lambda m: m(image).pooler_output)


def small(texts: Texts) -> Iterator[Contest]:
    """Batches with little padding or none, where `unpad=True` must not cost more than it gains."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    models = twins(transformers.AutoModel.from_pretrained(BERT))
    for title, lengths in (
        ("two sentences with one padding token", [8, 7]),
        ("8 x 64 tokens with no padding", [62] * 8),
    ):
        batch = tokenizer(texts.passages(tokenizer, lengths), padding=True, return_tensors="pt")
        yield contest(f"BERT: {title}", *models, lambda m, b=batch: m(**b).pooler_output)


def modules(_: Texts) -> Iterator[Contest]:
    """torch's own modules of width 512 in eval, where they take their fast path."""
    attention = torch.nn.MultiheadAttention(512, 8, batch_first=True)
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    attentions = twins(attention.eval(), unpad=False)
    encoders = twins(torch.nn.TransformerEncoder(layer, 6).eval(), unpad=False)
    for tokens in (16, 512):
        x = torch.randn(1, tokens, 512)
        title = f"`nn.MultiheadAttention`: {tokens} tokens"
        yield contest(title, *attentions, lambda m, x=x: m(x, x, x, need_weights=False)[0])
        yield contest(f"{title}, with its weights", *attentions, lambda m, x=x: m(x, x, x))
        yield contest(f"`nn.TransformerEncoder`: {tokens} tokens", *encoders, lambda m, x=x: m(x))


def generation(texts: Texts) -> Iterator[Contest]:
    prompt = torch.arange(100, 116)[None]
    for name, label, auto in (
        (LARGER, "SmolLM2-360M", "CausalLM"),
        (GPT2, "DistilGPT2", "CausalLM"),
        (T5, "t5-small in transformers", "Seq2SeqLM"),
    ):
        stock = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(name).float()
        title = f"{label}: 16 tokens after 16"
        yield contest(title, *twins(stock, unpad=False), lambda m: generate(m, prompt, 16))

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    ids = texts.token_ids(tokenizer, 1024)[0].tolist()
    rows = [ids[length:][:length] for length in (512, 40, 30, 22, 16, 14, 12, 9)]

    def continued(model: Any, size: int) -> Tensor:
        """Batches of one, of all but the long prompt, or of all."""
        groups = [rows[max(0, end - size) : end] for end in range(len(rows), 0, -size)]
        batches = [tokenizer.pad({"input_ids": x}, return_tensors="pt") for x in groups[::-1]]
        options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
        return torch.cat([model.generate(**batch, **options)[:, -8:] for batch in batches])

    models = twins(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM).float())
    title = "SmolLM2-135M: 8 tokens after 8 prompts of 9 to 512"
    yield contest(title, *models, continued, tolerance=0, sizes=(1, 7, 8))


def bf16(texts: Texts) -> Iterator[Contest]:
    """A checkpoint as it loads, against the stock model in fp32, which is the faster one."""
    ours = fastattn.patch(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM))
    stock = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    ids = texts.token_ids(transformers.AutoTokenizer.from_pretrained(SMOLLM), 256)
    title = "SmolLM2-135M in bf16: a prompt of 256"
    yield contest(title, stock, ours, lambda m: m(ids, logits_to_keep=1).logits, BF16_TOLERANCE)


PARTS = (search, families, small, modules, generation, bf16)
