"""SmolLM2-135M, greedy: `generate` beside llama.cpp. Each side gives its first logits."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

import fastattn
import fastattn.hf
from benchmarks import llama_engine
from benchmarks.contest import OURS, SMOLLM, STOCK, Contest, Texts
from fastattn.bench.runner import Agreement, Contender
from fastattn.bench.sides import remote
from fastattn.bench.timing import Function

_NEW_TOKENS, _SHORT, _LONG = 32, 16, 2048
# llama.cpp keeps its cache in fp16, and rounds activations along with the weights.
_TOLERANCES = {"fp32": 1e-2, "16-bit": 0.2, "8-bit": 0.2}


def tokens(texts: Texts) -> Iterator[Contest]:
    for weights, tolerance in _TOLERANCES.items():
        ours = _patched(weights)
        for past in (_SHORT, _LONG):
            ids, contenders = _token_ids(texts, past + 1), {}
            if weights == "fp32":
                stock = _load(torch.float32)
                contenders[STOCK] = _decoding(stock, ids, transformers.DynamicCache())
            contenders["llama.cpp"] = _on_llama(weights, ids, _NEW_TOKENS)
            contenders[OURS] = {
                f"{quantize} cache" if quantize else "": _decoding(
                    ours, ids, fastattn.hf.Cache(ours.config, quantize)
                )
                for quantize in ((None, "int8") if weights == "8-bit" else (None,))
            }
            title = f"SmolLM2-135M: {_NEW_TOKENS} tokens after {past}"
            title += "" if weights == "fp32" else f", {weights} weights"
            yield Contest(title, contenders, Agreement(tolerance))


def prompt(texts: Texts) -> Iterator[Contest]:
    ids, stock, ours = _token_ids(texts, _LONG), _load(torch.float32), _patched("fp32")
    contenders = {
        STOCK: lambda: generate(stock, ids, 1),
        "llama.cpp": _on_llama("fp32", ids, 0),
        OURS: lambda: generate(ours, ids, 1),
    }
    yield Contest(f"SmolLM2-135M: a prompt of {_LONG}", contenders, Agreement(_TOLERANCES["fp32"]))


@torch.inference_mode()
def generate(model: Any, ids: Tensor, new_tokens: int, **more: Any) -> Tensor:
    """Gives the first step's logits: later ones follow tokens that rounding may have changed."""
    more |= {"max_new_tokens": new_tokens, "eos_token_id": None, "do_sample": False}
    more |= {"return_dict_in_generate": True, "output_logits": True}
    logits = model.generate(ids, attention_mask=torch.ones_like(ids), **more).logits
    assert len(logits) == new_tokens
    return logits[0]


@torch.inference_mode()
def _decoding(model: Any, ids: Tensor, cache: Any) -> Function:
    model(ids[:, :-1], past_key_values=cache, logits_to_keep=1)

    @torch.inference_mode()
    def decode() -> Tensor:
        logits = generate(model, ids, _NEW_TOKENS, past_key_values=cache)
        cache.crop(-_NEW_TOKENS)
        return logits

    return decode


def _on_llama(weights: str, ids: Tensor, new_tokens: int) -> Contender:
    return {
        f"flash attention {'on' if is_flash else 'off'}": remote(
            "llama",
            llama_engine.prepare,
            weights,
            is_flash,
            ids[0].tolist(),
            new_tokens,
            key=is_flash,
        )
        for is_flash in (False, True)
    }


def _token_ids(texts: Texts, count: int) -> Tensor:
    return texts.token_ids(transformers.AutoTokenizer.from_pretrained(SMOLLM), count)


def _load(dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype)


def _patched(weights: str) -> Any:
    model = _load(torch.bfloat16 if weights == "16-bit" else torch.float32)
    return fastattn.patch(model, weights="int8" if weights == "8-bit" else None)


PARTS = (tokens, prompt)
