"""all-MiniLM-L6-v2, from token ids to mean-pooled vectors. A setting is the batch size."""

import tempfile
import time
from typing import Any, NamedTuple

import numpy
import torch
import transformers

import fastattn
from benchmarks.whole_models import EMBEDDER, search_results

_EXPORT = "Xenova/all-MiniLM-L6-v2"  # the same weights in ONNX
_QUERY = "how many people live in the city of Berlin"


class Work(NamedTuple):
    title: str
    passages: int  # 0 for the query
    is_int8: bool
    engine_settings: tuple[int, ...] = (1,)
    our_settings: tuple[int, ...] = (1,)

    @property
    def tolerance(self) -> float:
        return 0.3 if self.is_int8 else 1e-3  # ONNX Runtime rounds activations to 8 bits too


WORK = [
    Work(f"{title}, {'8-bit weights' if is_int8 else 'fp32'}", passages, is_int8, *sizes)
    for title, passages, sizes in (
        ("one query of 11 tokens", 0, ()),
        ("96 passages of 5 to 364 tokens", 96, ((1, 4, 16), (16, 48, 96))),
    )
    for is_int8 in (False, True)
]


class _Side:
    def __init__(self, lines: list[str]) -> None:
        self.text, self.models = " ".join(lines[:200]), {}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)

    def __call__(self, work: Work, batch_size: int) -> tuple[float, Any]:
        texts = search_results(self.text, self.tokenizer, work.passages) or [_QUERY]
        texts.sort(key=lambda text: len(self.tokenizer(text).input_ids))
        batches = [
            dict(self.tokenizer(texts[i : i + batch_size], padding=True, return_tensors="np"))
            for i in range(0, len(texts), batch_size)
        ]
        if work.is_int8 not in self.models:
            self.models[work.is_int8] = self.load(work.is_int8)
        model, repeats, start = (
            self.models[work.is_int8],
            1 if work.passages else 50,
            time.perf_counter(),
        )
        for _ in range(repeats):
            states = [model(batch) for batch in batches]
        seconds = (time.perf_counter() - start) / repeats
        masks = [batch["attention_mask"][..., None] for batch in batches]
        means = [(x * mask).sum(1) / mask.sum(1) for x, mask in zip(states, masks, strict=True)]
        return seconds, numpy.concatenate(means)

    def load(self, is_int8: bool) -> Any:
        raise NotImplementedError


class Ours(_Side):
    def load(self, is_int8: bool) -> Any:
        model = transformers.AutoModel.from_pretrained(EMBEDDER, add_pooling_layer=False)
        fastattn.patch(model, unpad=True, weights="int8" if is_int8 else None)

        @torch.inference_mode()
        def run(batch: dict[str, Any]) -> Any:
            return model(**{name: torch.from_numpy(x) for name, x in batch.items()})[0].numpy()

        return run


class Engine(_Side):
    def load(self, is_int8: bool) -> Any:
        import onnx
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        with tempfile.TemporaryDirectory() as folder:
            path, exported = f"{folder}/model.onnx", hf_hub_download(_EXPORT, "onnx/model.onnx")
            optimize_model(exported, "bert", num_heads=12, hidden_size=384).save_model_to_file(path)
            if is_int8:  # without VNNI, its products overflow at the full range
                extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
                quantize_dynamic(
                    path, path, per_channel=True, reduce_range=True, extra_options=extra
                )
            session = onnxruntime.InferenceSession(path, options)
        return lambda batch: session.run(None, batch)[0]
