"""The shape of a model, and how it generates.

Checkpoints store every field of both classes. A field is never renamed or given a new meaning,
and a new one must default to what older checkpoints did.
"""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from fastattn.core import checks
from fastattn.core.problem import MAX_HEAD_DIM, MAX_LENGTH
from fastattn.text import is_unicode

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
NORMS = ("layer", "rms")
POSITIONS = ("sinusoidal", "learned", "relative", "sinusoidal+relative", "learned+relative")
MAX_BEAMS = 1024
MAX_LAYERS = 4096
# The generation settings that mean the same in transformers, by their names there.
TRANSFORMERS_NAMES = {
    "max_new_tokens": "max_new_tokens",
    "min_new_tokens": "min_new_tokens",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "repetition_penalty": "repetition_penalty",
    "renormalize_logits": "renormalize_logits",
    "forced_bos_token_id": "first_id",
    "num_beams": "beams",
    "length_penalty": "length_penalty",
    "do_sample": "sample",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
_NEAREST_OF_OURS = TRANSFORMERS_NAMES | {
    "max_length": "max_new_tokens",
    "min_length": "min_new_tokens",
    "forced_eos_token_id": "force_end or last_id",
    "num_return_sequences": "the method n_best",
    "streamer": "the method stream",
}


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """The shape of a `Transformer`. The manual's encoder-decoder page explains the fields.

    The defaults are the base model of "Attention Is All You Need".
    """

    vocab_size: int = 37000  # source and target share one vocabulary
    target_vocab_size: int | None = None  # only the first so many tokens can be produced
    start_id: int = 0  # the decoder's first input
    end_id: int = 1
    max_length: int = 4096  # tokens on either side; also the rows of learned positions

    encoder_layers: int = 6
    decoder_layers: int = 6
    width: int = 512
    heads: int = 8
    kv_heads: int | None = None  # None: as many as heads
    head_dim: int | None = None  # None: width / heads
    attention_scale: float | None = None  # None: 1 / sqrt(head_dim)
    feed_forward: int = 2048
    activation: str = "relu"
    gated: bool = False
    bias: bool = True  # in the linear layers and layer norms

    norm: str = "layer"
    norm_first: bool = False  # each stack then also ends with a norm
    norm_eps: float = 1e-5

    positions: str = "sinusoidal"
    relative_buckets: int = 32
    relative_max_distance: int = 128

    tie_embeddings: bool = True  # the output layer is the embedding
    scale_embeddings: bool = True  # by sqrt(width)
    embedding_norm: bool = False
    scale_output: bool = False  # by 1 / sqrt(width), before the output layer
    output_bias: bool = False

    dropout: float = 0.1  # on the embeddings and on each sublayer's output
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0

    def __post_init__(self) -> None:
        check_flags(self)
        for name in ("vocab_size", "width", "heads", "feed_forward", "max_length"):
            checks.integer(name, getattr(self, name), 1, MAX_LENGTH)
        for name in ("encoder_layers", "decoder_layers"):
            checks.integer(name, getattr(self, name), 1, MAX_LAYERS)
        for name in ("dropout", "attention_dropout", "activation_dropout", "norm_eps"):
            checks.number(name, getattr(self, name), 0, 1)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("norm", self.norm, NORMS)
        check_choice("positions", self.positions, POSITIONS)

        checks.integer("target_vocab_size", self.logits, 1, self.vocab_size)
        checks.integer("start_id", self.start_id, 0, self.vocab_size - 1)
        checks.integer("end_id", self.end_id, 0, self.logits - 1)
        if self.head_dim is None and self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide width {self.width}: set head_dim")
        checks.integer("head_dim", self.head_width, 1, MAX_HEAD_DIM)
        if self.heads % checks.integer("kv_heads", self.key_heads, 1):
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")
        if self.attention_scale is not None:
            checks.number("attention_scale", self.attention_scale)
        exact = checks.integer("relative_buckets", self.relative_buckets, 4) // 2
        checks.integer("relative_max_distance", self.relative_max_distance, exact + 1, MAX_LENGTH)

    @property
    def logits(self) -> int:
        return self.vocab_size if self.target_vocab_size is None else self.target_vocab_size

    @property
    def key_heads(self) -> int:
        return self.heads if self.kv_heads is None else self.kv_heads

    @property
    def head_width(self) -> int:
        return self.width // self.heads if self.head_dim is None else self.head_dim


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    """How to generate. A field means what its counterpart does in transformers.

    The search is greedy, unless `beams` is over 1 or `sample` is set. `first_id` forces the first
    token. At the limit on new tokens, `force_end` forces the end token, or `last_id` another.
    """

    max_new_tokens: int | None = None  # None: twice the source's tokens, plus 64
    min_new_tokens: int = 0  # the end token is held back until there are so many
    no_repeat_ngram: int = 0
    repetition_penalty: float = 1.0  # above 1, lowers the scores of the tokens produced so far
    first_id: int | None = None  # forced as the first token
    force_end: bool = False  # the end token is forced as the last that the limit allows
    last_id: int | None = None  # forced there in the end token's place
    prefix: str = ""  # TextModel puts it before each line

    beams: int = 1
    length_penalty: float = 1.0  # a finished beam scores log-probability / length ** this
    early_stopping: bool = False  # stop once `beams` beams have finished, whatever their scores
    renormalize_logits: bool = False  # beams are scored by a softmax after the bans and penalties

    sample: bool = False
    temperature: float = 1.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    seed: int | None = None  # None: drawn from torch's generator

    def __post_init__(self) -> None:
        check_flags(self)
        for name, low in (("max_new_tokens", 1), ("first_id", 0), ("last_id", 0), ("seed", 0)):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), low)
        for name in ("min_new_tokens", "no_repeat_ngram", "top_k"):
            checks.integer(name, getattr(self, name), 0)
        checks.integer("beams", self.beams, 1, MAX_BEAMS)
        checks.number("length_penalty", self.length_penalty, -10, 10)
        checks.number("repetition_penalty", self.repetition_penalty, 1e-4, 1e4)
        checks.number("temperature", self.temperature, 1e-4)
        checks.number("top_p", self.top_p, 0, 1)
        if not isinstance(self.prefix, str):
            raise TypeError(f"prefix must be text, not {self.prefix!r}")
        if not is_unicode(self.prefix):
            raise ValueError("prefix holds bytes that are not UTF-8")
        if self.sample and self.beams > 1:
            raise ValueError("sampling and beams cannot be combined: choose one")

    def updated(self, **options: Any) -> "GenerationConfig":
        """With `options` in force. One that belongs to a method of search chooses that method."""
        ours = [field.name for field in dataclasses.fields(self)]
        for name in sorted(options.keys() - set(ours)):
            hint = _NEAREST_OF_OURS.get(name) or f"one of task, {', '.join(ours)}"
            raise TypeError(f"generation has no setting {name}: use {hint}")
        if options.keys() & {"temperature", "top_k", "top_p"}:
            options.setdefault("sample", True)
        if options.get("sample"):
            options.setdefault("beams", 1)
        elif "beams" in options:
            options.setdefault("sample", False)
        return dataclasses.replace(self, **options)

    def token_limit(self, source_length: int, model: TransformerConfig) -> int:
        default = max(2 * source_length, self.min_new_tokens) + 64
        return min(self.max_new_tokens or default, model.max_length)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_flags(settings: Any) -> None:
    for field in dataclasses.fields(settings):
        if field.type is bool:
            checks.flag(field.name, getattr(settings, field.name))
