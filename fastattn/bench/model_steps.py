"""A pretrained transformers model, a batch of the user's text, and the steps to time on them."""

import copy
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

import fastattn.hf

_QUERY_TOKENS = 16
_LINES_A_BATCH, _IMAGES_A_BATCH = 32, 8
_LONGEST_LINE = 512  # for a model that states no limit

Batch = dict[str, Tensor]


@dataclass
class Subject:
    model: Any
    kind: str  # "encoder", "decoder", "encoder-decoder", "speech encoder" or "vision encoder"
    batch: Batch
    new_cache: Callable[[], Any] = lambda: None  # None leaves it to the model
    cache: Any = field(default=None, repr=False)  # it holds the prompt, for `decoding`
    decoded_tokens: ClassVar[int] = 16

    @property
    def reads_text(self) -> bool:
        return "input_ids" in self.batch

    @property
    def shape(self) -> str:
        if self.kind == "speech encoder":
            return f"{len(self.batch['input_features'])} x {self.model.config.max_source_positions}"
        if self.kind == "vision encoder":
            images, _, height, width = self.batch["pixel_values"].shape
            return f"{images} x {height} x {width} pixels"
        return " x ".join(map(str, self.batch["input_ids"].shape))

    def shortened(self) -> "Subject":
        """Two sequences of at most 32 tokens. Speech and images keep their full size."""
        cut = slice(-32, None) if self.kind == "decoder" else slice(32)
        cut = cut if self.reads_text else slice(None)
        return replace(self, batch={name: x[:2, cut] for name, x in self.batch.items()})

    def query(self) -> "Subject":
        """The first image or recording, or the start of the first sequence without padding."""
        batch = {name: tensor[:1] for name, tensor in self.batch.items()}
        if self.reads_text:
            real = batch["attention_mask"][0].bool()
            batch = {name: tensor[:, real][:, :_QUERY_TOKENS] for name, tensor in batch.items()}
        return replace(self, batch=batch)

    def why_not_decode(self) -> str | None:
        if self.kind != "decoder":
            return f"decoding needs a decoder-only model, and this is of kind {self.kind}"
        length = self.batch["input_ids"].shape[1] + self.decoded_tokens
        if length > (limit := getattr(self.model.config, "max_position_embeddings", length)):
            return f"decoding would reach {length} tokens, but the model takes {limit}"
        return None

    def step(self, name: str) -> Callable[[], list[Tensor]]:
        return getattr(self, name)

    @torch.no_grad()
    def inference(self) -> list[Tensor]:
        if self.kind != "decoder":
            return [self.real_rows(self.outputs())]
        return [self._read_prompt(self.new_cache()).logits[:, -1]]

    def filled_cache(self) -> Any:
        cache = self._read_prompt(self.new_cache())[self._cache_keyword()]
        if isinstance(cache, fastattn.hf.Cache):
            cache.activate_past_recording()  # so that a window can move back
        return cache

    @torch.no_grad()
    def decoding(self) -> list[Tensor]:
        """Feeds tokens one at a time after the prompt: the same ones to each contender."""
        cache, is_ours = self.cache, isinstance(self.cache, fastattn.hf.Cache)
        if not is_ours:
            # Its layers replace their tensors as they grow, so a copy can share them.
            cache = copy.copy(cache)
            cache.layers = [copy.copy(layer) for layer in cache.layers]
        ids, mask = self.batch["input_ids"], self.batch["attention_mask"]
        given = {"use_cache": True, self._cache_keyword(): cache}
        logits = []
        for _ in range(self.decoded_tokens):
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            logits.append(self.model(ids[:, -1:], attention_mask=mask, **given).logits)
        if is_ours:
            cache.crop(-self.decoded_tokens)
        return [torch.cat(logits, 1)]

    def past(self) -> list[Tensor]:
        """The prompt's keys and values, layer by layer, as an exported graph takes them."""
        return _tensors_of(self._read_prompt(transformers.DynamicCache())[self._cache_keyword()])

    def next_token(self, past: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The logits of a batch of one token each, and then the longer `past`."""
        cache = transformers.DynamicCache()
        for index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys[:, :, :0], values[:, :, :0], index)  # makes the layer
            layer: Any = cache.layers[index]
            layer.keys, layer.values = keys, values
        return self._read_prompt(cache).logits, *_tensors_of(cache)

    @torch.no_grad()
    def _read_prompt(self, cache: Any) -> Any:
        given = {"use_cache": True, self._cache_keyword(): cache}
        if self._takes("logits_to_keep"):
            given["logits_to_keep"] = 1
        return self.model(**self.batch, **given)

    def _cache_keyword(self) -> str:
        return "cache" if self._takes("cache") else "past_key_values"

    def _takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.model.forward).parameters

    def training(self) -> list[Tensor]:
        """Gives the gradient of the first weights, which has passed through every layer."""
        outputs = self.real_rows(self.outputs()).float()
        # Any labels cost the same. An encoder's features stand in for the logits of a task's head.
        labels = torch.arange(len(outputs), device=outputs.device) % outputs.shape[1]
        loss = torch.nn.functional.cross_entropy(outputs, labels)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        return [
            next(g for g in torch.autograd.grad(loss, weights, allow_unused=True) if g is not None)
        ]

    def outputs(self) -> Tensor:
        """Logits or features, those of padding too."""
        extra: dict[str, Any] = {"use_cache": False} if self.kind.endswith("decoder") else {}
        if self.kind == "encoder-decoder":
            extra["decoder_input_ids"] = self.batch["input_ids"]
        return self.model(**self.batch, **extra)[0]

    def real_rows(self, outputs: Tensor) -> Tensor:
        """A row for each real token."""
        if not self.reads_text:
            return outputs.flatten(0, -2)
        return outputs[self.batch["attention_mask"].bool()]


def _tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def load(
    name: str,
    lines: list[str] | None,
    length: int | None,
    batch_size: int | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Subject:
    """With a `length`, lines are joined into sequences of that many tokens."""
    config = transformers.AutoConfig.from_pretrained(name)
    if config.model_type == "whisper":
        kind, auto = "speech encoder", "AutoModel"
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
        batch = {"input_features": _noise(batch_size or 1, shape, dtype)}
    elif hasattr(config, "image_size") and hasattr(config, "num_channels"):
        kind, auto, size = "vision encoder", "AutoModel", config.image_size
        sides = (size, size) if isinstance(size, int) else size
        shape = (config.num_channels, *sides)
        batch = {"pixel_values": _noise(batch_size or _IMAGES_A_BATCH, shape, dtype)}
    else:
        kind, auto = _kind(config)
        if lines is None:
            raise ValueError(f"{name} reads text: give it some with --text FILE")
        batch = _tokenize(name, config, kind, lines, length, batch_size)
    model = getattr(transformers, auto).from_pretrained(
        name, dtype=dtype, attn_implementation="eager"
    )
    model = model.get_encoder() if kind == "speech encoder" else model
    return Subject(model.to(device), kind, {n: tensor.to(device) for n, tensor in batch.items()})


def _noise(batch_size: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(batch_size, *shape, generator=generator).to(dtype)


def _kind(config: Any) -> tuple[str, str]:
    if getattr(config, "is_encoder_decoder", False):
        return "encoder-decoder", "AutoModelForSeq2SeqLM"
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_masked:
        return "decoder", "AutoModelForCausalLM"
    return "encoder", "AutoModel"


def _tokenize(
    name: str, config: Any, kind: str, lines: list[str], length: int | None, batch_size: int | None
) -> Batch:
    side = "left" if kind == "decoder" else "right"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    limit = getattr(config, "max_position_embeddings", None)
    limit = limit and min(limit, tokenizer.model_max_length)
    if length and limit and length > limit:
        raise ValueError(f"--length is {length}, but {name} takes at most {limit} tokens")
    texts = lines[: batch_size or _LINES_A_BATCH]
    if length:
        supply = itertools.cycle(lines)
        texts = [_joined(supply, tokenizer, length) for _ in range(batch_size or 1)]
    longest = length or min(limit or _LONGEST_LINE, _LONGEST_LINE)
    found = tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
    return {key: found[key] for key in ("input_ids", "attention_mask")}


def _joined(supply: Any, tokenizer: Any, length: int) -> str:
    pieces, tokens = [], 0
    while tokens < length + 8:  # a few spare, since tokens can merge at the seams
        pieces.append(next(supply))
        tokens += max(1, len(tokenizer.tokenize(f" {pieces[-1]}", verbose=False)))
    return " ".join(pieces)
