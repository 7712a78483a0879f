"""Times pretrained models before and after `fastattn.patch`, through the calls that users make.

    python -m benchmarks.whole_models [rerank] [embed] [finetune] [decode] [small] [modules] ...

The stock side is transformers' `sdpa` with its default cache. Results are compared before timing.
"""

import argparse
import copy
import itertools
import random
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import Tensor

import fastattn
import fastattn.hf
from benchmarks.dropin import Contest, run_contests
from fastattn.bench.measure import distance
from fastattn.text import read_lines

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
T5 = "google-t5/t5-small"
VISION = "facebook/dinov2-small"
MPNET = "sentence-transformers/all-mpnet-base-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WHISPER = "openai/whisper-tiny"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"

QUERY = "what is it?"
SENTENCE = "A dog runs after a red ball."
TOLERANCE, INT8_TOLERANCE, BF16_TOLERANCE = 1e-3, 5e-2, 0.15  # by relative norm

Run = Callable[[Any], Tensor]


def contest(title: str, stock: Any, ours: Any, run: Run, tolerance: float = TOLERANCE) -> Contest:
    check(title, run(ours), run(stock), tolerance)
    return Contest(title, lambda: run(stock), lambda: run(ours))


def check(title: str, found: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    if not (away := distance(found, expected)) <= tolerance:
        raise SystemExit(f"{title}: the result is {away:.2g} of its norm from the stock model's")


def twins(stock: Any, unpad: bool = True) -> tuple[Any, Any]:
    return stock, fastattn.patch(copy.deepcopy(stock), unpad=unpad)


def passages(text: str, tokenizer: Any, lengths: list[int]) -> list[str]:
    """Consecutive pieces of the text with about these counts of tokens, in a random order."""
    # Whole words only, since a piece that began inside a word would be split differently.
    words = [token for token in tokenizer.tokenize(text, verbose=False) if token.isalpha()]
    supply = itertools.cycle(words)
    pieces = [" ".join(itertools.islice(supply, length)) for length in lengths]
    return random.Random(0).sample(pieces, len(pieces))


def search_results(text: str, tokenizer: Any, count: int) -> list[str]:
    """With the query they have 11 to 370 tokens, spread evenly on a log scale."""
    beside = len(tokenizer(QUERY, "a").input_ids) - 1
    return passages(text, tokenizer, [round(n) - beside for n in numpy.geomspace(11, 370, count)])


def padding_share(batch: Any) -> str:
    return f"{1 - batch['attention_mask'].float().mean():.0%} padding"


def rerank(text: str) -> Iterator[Contest]:
    stock, ours = twins(CrossEncoder(RERANKER, device="cpu"))
    pairs = [(QUERY, passage) for passage in search_results(text, stock.tokenizer, 64)]
    batch = stock.tokenizer(pairs, padding=True, return_tensors="pt")
    title = f"rerank 64 pairs, one call, {padding_share(batch)}, unpad"
    yield contest(title, stock.model, ours.model, torch.no_grad()(lambda m: m(**batch).logits))
    title = "rerank 64 pairs, CrossEncoder.predict, unpad"
    yield contest(title, stock, ours, lambda m: m.predict(pairs, convert_to_tensor=True))


def embed(text: str) -> Iterator[Contest]:
    stock, ours = twins(SentenceTransformer(EMBEDDER, device="cpu"))
    texts = search_results(text, stock.tokenizer, 128)
    title = "embed 128 passages, SentenceTransformer.encode, unpad"
    yield contest(title, stock, ours, lambda m: m.encode(texts, convert_to_tensor=True))


def finetune(text: str) -> Iterator[Contest]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    models = twins(transformers.AutoModelForSequenceClassification.from_pretrained(BERT))
    texts = passages(text, tokenizer, [round(n) for n in numpy.linspace(1, 126, 16)])
    batch = {**tokenizer(texts, padding=True, return_tensors="pt"), "labels": torch.arange(16) % 2}

    def gradient(model: Any) -> Tensor:
        model.zero_grad()
        model(**batch).loss.backward()
        return model.bert.embeddings.position_embeddings.weight.grad

    title = f"fine-tune BERT, 16 x 128, {padding_share(batch)}, unpad"
    check(title, *map(gradient, reversed(models)))  # while dropout is off

    def trainer(model: Any) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

        def step() -> None:
            gradient(model)
            optimizer.step()

        return step

    yield Contest(title, *map(trainer, models), with_gradients=True)


@torch.no_grad()
def decode(text: str) -> Iterator[Contest]:
    """16 tokens from `generate`, after a prompt that is already in the cache."""
    rows, length, new_tokens = 4, 2048, 16
    stock, ours = twins(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM), unpad=False)
    stock, ours = stock.float(), ours.float()
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, verbose=False).input_ids
    prompt = torch.tensor([list(itertools.islice(itertools.cycle(ids), length + 1))])
    filled = transformers.DynamicCache(config=stock.config)
    stock(prompt[:, :length], past_key_values=filled, logits_to_keep=1)
    prompts = prompt.repeat(rows, 1)

    def holding_prompts(cache: Any) -> Any:
        for index, layer in enumerate(filled.layers):
            cache.update(*(t.repeat(rows, 1, 1, 1) for t in (layer.keys, layer.values)), index)
        return cache

    def run(side: tuple[Any, Any]) -> Tensor:
        model, cache = side
        out = generate(model, prompts, new_tokens, past_key_values=cache)
        cache.crop(-new_tokens)
        return out

    default = stock, holding_prompts(transformers.DynamicCache(config=stock.config))
    title = f"SmolLM2-135M, decoding after {rows} x {length} tokens"
    yield contest(title, default, (ours, holding_prompts(fastattn.hf.Cache(ours.config))), run)
    quantized = holding_prompts(fastattn.hf.Cache(ours.config, quantize="int8"))
    yield contest(f"{title}, int8 cache", default, (ours, quantized), run, INT8_TOLERANCE)


def generate(model: Any, ids: Tensor, new_tokens: int, **more: Any) -> Tensor:
    """Gives the first step's logits: later ones follow tokens that rounding may have changed."""
    more |= {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "do_sample": False}
    more |= {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **more).logits[0]


@torch.no_grad()
def small(text: str) -> Iterator[Contest]:
    """Calls that leave little or nothing to gain, and that must not get slower."""
    for name, label in ((EMBEDDER, "MiniLM"), (BERT, "BERT")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        models = twins(transformers.AutoModel.from_pretrained(name))
        for title, lengths in (
            ("one short sentence", [8]),
            ("two sentences, one padding token", [8, 7]),
            ("two sentences, five padding tokens", [8, 3]),
            ("8 x 64 with no padding", [62] * 8),
        ):
            batch = tokenizer(passages(text, tokenizer, lengths), padding=True, return_tensors="pt")
            yield contest(f"{label}, {title}", *models, lambda m, b=batch: m(**b).pooler_output)
    for name, auto in ((GPT2, "CausalLM"), (SMOLLM, "CausalLM"), (T5, "Seq2SeqLM")):
        stock = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(name).float()
        ids = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")
        title = f"{name.partition('/')[2]}, 8 tokens after a sentence"
        models = twins(stock, unpad=name == SMOLLM)
        yield contest(title, *models, lambda m, ids=ids: generate(m, ids.input_ids, 8))
    image = torch.randn(1, 3, 224, 224)
    models = twins(transformers.AutoModel.from_pretrained(VISION), unpad=False)
    yield contest("DINOv2-small, one image", *models, lambda m: m(image).pooler_output)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    models = twins(torch.nn.TransformerEncoder(layer, 4).eval())
    x, padding = torch.randn(2, 16, 256), torch.arange(16) >= torch.tensor([[16], [15]])
    yield contest("nn.TransformerEncoder, 16 tokens", *models, lambda m: m(x[:1]))
    title = "nn.TransformerEncoder, 2 x 16, one padding token"
    yield contest(title, *models, lambda m: m(x, src_key_padding_mask=padding))


@torch.no_grad()
def modules(text: str) -> Iterator[Contest]:
    """torch's own modules in eval, where they take their fast path."""
    attention = torch.nn.MultiheadAttention(512, 8, batch_first=True)
    encoder = torch.nn.TransformerEncoder(
        torch.nn.TransformerEncoderLayer(512, 8, batch_first=True), 6
    )
    for tokens in (8, 16, 512):
        x = torch.randn(1, tokens, 512)
        title, models = f"nn.MultiheadAttention, {tokens} tokens", twins(attention.eval(), False)
        yield contest(title, *models, lambda m, x=x: m(x, x, x, need_weights=False)[0])
        title, models = f"nn.TransformerEncoder, {tokens} tokens", twins(encoder.eval(), False)
        yield contest(title, *models, lambda m, x=x: m(x))


def bf16(text: str) -> Iterator[Contest]:
    """A checkpoint as it loads, against the stock model in fp32."""
    ours = fastattn.patch(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM))
    stock = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, :256]
    prompt = torch.no_grad()(lambda m: m(ids, logits_to_keep=1).logits.float())
    yield contest("SmolLM2-135M in bf16, a prompt of 256", stock, ours, prompt, BF16_TOLERANCE)

    def gradient(model: Any) -> Tensor:
        model.zero_grad()
        model(ids, labels=ids).loss.backward()
        return model.model.layers[0].mlp.up_proj.weight.grad.float()

    title = "SmolLM2-135M in bf16, gradients of 256 tokens"
    yield contest(title, stock, ours, gradient, BF16_TOLERANCE)._replace(with_gradients=True)


@torch.no_grad()
def families(text: str) -> Iterator[Contest]:
    """Other kinds of model, through the calls that their users make."""
    for name in (MPNET, EMBEDDER):
        title = f"{name.partition('/')[2]}, encode one query"
        models = twins(SentenceTransformer(name, device="cpu"), unpad=False)
        yield contest(title, *models, lambda m: m.encode(SENTENCE, convert_to_tensor=True))
    models = twins(CrossEncoder(RERANKER, device="cpu"))
    title = "ms-marco-MiniLM-L6-v2, predict one pair"
    yield contest(title, *models, lambda m: m.predict([(QUERY, SENTENCE)], convert_to_tensor=True))
    models = twins(transformers.pipeline("text-classification", CLASSIFIER), unpad=False)
    title = "DistilBERT, a pipeline on one sentence"
    yield contest(title, *models, lambda m: torch.tensor(m(SENTENCE)[0]["score"]))
    models = twins(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER), unpad=False)
    sound, sizes = torch.randn(1, 80, 3000), {"min_new_tokens": 64, "max_new_tokens": 64}
    title = "Whisper tiny, 64 tokens for 30 seconds"
    yield contest(title, *models, lambda m: m.generate(sound, language="en", **sizes).float())
    image = torch.randn(1, 3, 224, 224)
    models = twins(transformers.AutoModel.from_pretrained(VISION), unpad=False)
    yield contest("DINOv2-small, one image", *models, lambda m: m(image).pooler_output)
    ids = torch.arange(100, 116)[None]
    for name, auto in ((LARGER, "CausalLM"), (GPT2, "CausalLM"), (T5, "Seq2SeqLM")):
        stock = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(name).float()
        title = f"{name.partition('/')[2]}, 16 tokens after 16"
        yield contest(title, *twins(stock, unpad=False), lambda m: generate(m, ids, 16))


@torch.no_grad()
def prompts(text: str) -> Iterator[Contest]:
    """The stock model's best is a loop over the prompts, since a batch pays for its padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    stock, ours = twins(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM).float())
    ids = tokenizer(text, verbose=False).input_ids
    rows = [ids[length:][:length] for length in (512, 40, 30, 22, 16, 14, 12, 9)]
    batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
    sizes = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}

    def one_by_one() -> Tensor:
        return torch.cat([stock.generate(torch.tensor([row]), **sizes)[:, -8:] for row in rows])

    title = f"8 tokens after 8 prompts, {padding_share(batch)}, unpad"
    check(title, ours.generate(**batch, **sizes)[:, -8:].float(), one_by_one().float(), 0)
    yield Contest(title, one_by_one, lambda: ours.generate(**batch, **sizes))


CONTESTS = {
    each.__name__: each
    for each in (rerank, embed, finetune, decode, small, modules, bf16, families, prompts)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("method.md"))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # 5.17 has no other name
    run_contests(parser, CONTESTS, lambda args: (" ".join(read_lines(args.text)),), rounds=10)


if __name__ == "__main__":
    main()
