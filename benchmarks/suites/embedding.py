"""all-MiniLM-L6-v2, from token ids to mean-pooled vectors. Batches hold passages of like length."""

import functools
import logging
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
import transformers

import fastattn
from benchmarks.contest import MINILM, MODEL_TOLERANCE, OURS, STOCK, Contest, Texts
from fastattn.bench.runner import Agreement, Contender
from fastattn.bench.sides import remote
from fastattn.bench.timing import Function

_EXPORT = "Xenova/all-MiniLM-L6-v2"  # the same weights in ONNX
_QUERY = "how many people live in the city of Berlin"
_INT8_TOLERANCE = 0.3  # ONNX Runtime rounds activations to 8 bits too
_PADDED_SIZES, _UNPADDED_SIZES = (1, 2, 4, 8, 16), (16, 48, 96)

Batch = dict[str, numpy.ndarray]
Encode = Callable[[Batch], numpy.ndarray]


def query(_: Texts) -> Iterator[Contest]:
    yield from _contests("embed one query of 11 tokens", [_QUERY], (1,), (1,))


def passages(texts: Texts) -> Iterator[Contest]:
    found = texts.search_results(transformers.AutoTokenizer.from_pretrained(MINILM), 96)
    title = "embed 96 passages of 5 to 364 tokens"
    yield from _contests(title, found, _PADDED_SIZES, _UNPADDED_SIZES)


def _contests(
    title: str, texts: list[str], their_sizes: tuple[int, ...], our_sizes: tuple[int, ...]
) -> Iterator[Contest]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    texts = sorted(texts, key=lambda text: len(tokenizer(text).input_ids))

    def in_batches(sizes: tuple[int, ...], make: Callable[[list[Batch]], Function]) -> Contender:
        def batches(size: int) -> list[Batch]:
            parts = (texts[i : i + size] for i in range(0, len(texts), size))
            return [dict(tokenizer(part, padding=True, return_tensors="np")) for part in parts]

        return {
            f"batches of {size}" if len(sizes) > 1 else "": make(batches(size)) for size in sizes
        }

    for weights in (None, "int8"):
        stock, ours = (
            transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False) for _ in "ab"
        )
        fastattn.patch(ours, unpad=True, weights=weights)
        contenders = {
            STOCK: in_batches(their_sizes, functools.partial(_on_torch, stock)),
            "ONNX Runtime": in_batches(
                their_sizes, lambda x, w=weights: remote("onnx", _on_onnx, w, x, key=len(x))
            ),
            OURS: in_batches(our_sizes, functools.partial(_on_torch, ours)),
        }
        if weights:
            del contenders[STOCK]
        check = Agreement(_INT8_TOLERANCE if weights else MODEL_TOLERANCE)
        yield Contest(f"MiniLM: {title}{', 8-bit weights' if weights else ''}", contenders, check)


def _pooled(encode: Encode, batches: list[Batch]) -> torch.Tensor:
    masks = [batch["attention_mask"][..., None].astype("float32") for batch in batches]
    pairs = zip(map(encode, batches), masks, strict=True)
    return torch.from_numpy(numpy.concatenate([(x * m).sum(1) / m.sum(1) for x, m in pairs]))


def _on_torch(model: Any, batches: list[Batch]) -> Function:
    @torch.inference_mode()
    def encode(batch: Batch) -> numpy.ndarray:
        return model(**{name: torch.from_numpy(x) for name, x in batch.items()})[0].numpy()

    return functools.partial(_pooled, encode, batches)


def _on_onnx(weights: str | None, batches: list[Batch]) -> Function:
    session = _session(weights)
    return functools.partial(_pooled, lambda batch: session.run(None, batch)[0], batches)


@functools.lru_cache(1)
def _session(weights: str | None) -> Any:
    import onnx
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    from fastattn.bench.peers.onnx import open_session

    logging.disable()  # the quantiser's advice is for other kinds of model
    with tempfile.TemporaryDirectory() as folder:
        path, exported = f"{folder}/model.onnx", hf_hub_download(_EXPORT, "onnx/model.onnx")
        optimize_model(exported, "bert", num_heads=12, hidden_size=384).save_model_to_file(path)
        if weights:  # without VNNI, its products overflow at the full range
            extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantize_dynamic(path, path, per_channel=True, reduce_range=True, extra_options=extra)
        return open_session(path)


PARTS = (query, passages)
