"""Generation for many sources: checks them, sorts them into batches and restores their order."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from fastattn import checks
from fastattn.models import linear, search
from fastattn.models.config import GenerationConfig
from fastattn.models.decoding import Decoding
from fastattn.models.packing import check_tokens

if TYPE_CHECKING:
    from fastattn.models.model import Transformer

BATCH_SIZE = 32
# Bounds the memory of a batch of long sources.
_SOURCE_TOKENS_A_SENTENCE = 256
# With fewer rows than this in all, laying the weights out costs more than it saves.
_ROWS_WORTH_A_LAYOUT = 4


def generate(
    model: "Transformer",
    sources: Sequence[Sequence[int]],
    settings: GenerationConfig,
    batch_size: int,
    progress: Callable[[int], object] | None,
) -> list[list[int]]:
    _check(model, sources, settings, batch_size)
    config, seed = model.config, settings.seed
    if settings.sample and seed is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    many_rows = len(sources) * settings.beams >= _ROWS_WORTH_A_LAYOUT
    weights = linear.fixed_weights() if many_rows else contextlib.nullcontext()
    outputs: dict[int, list[int]] = {}
    with evaluating(model), weights:
        for batch in _batches([len(source) for source in sources], batch_size):
            limits = [settings.token_limit(len(sources[i]), config) for i in batch]
            decoding = Decoding(model, [sources[i] for i in batch], max(limits))
            if settings.beams > 1:
                found = search.beam_search(decoding, limits, settings, config)
            else:
                # A generator for each source makes samples independent of the batching.
                generators = [np.random.default_rng([seed or 0, i]) for i in batch]
                found = search.single_path(decoding, limits, settings, config, generators)
            outputs.update(zip(batch, found, strict=True))
            if progress is not None:
                progress(len(batch))
    return [outputs[i] for i in range(len(sources))]


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Without dropout or gradients, and afterwards as it was."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with torch.inference_mode():
            yield
    finally:
        for module in training:
            module.training = True


def _batches(lengths: list[int], size: int) -> Iterator[list[int]]:
    """The longest come first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    start = 0
    while start < len(order):
        count = min(size, max(1, size * _SOURCE_TOKENS_A_SENTENCE // lengths[order[start]]))
        yield order[start : start + count]
        start += count


def _check(
    model: "Transformer",
    sources: Sequence[Sequence[int]],
    settings: GenerationConfig,
    batch_size: int,
) -> None:
    checks.integer("batch_size", batch_size, 1)
    if settings.first_id is not None:
        checks.integer("first_id", settings.first_id, 0, model.config.logits - 1)
    for i, source in enumerate(sources):
        if not isinstance(source, (list, tuple)):
            raise TypeError(
                f"each source must be a list of ids without padding, not {type(source).__name__}"
            )
        if not source:
            raise ValueError(f"sources[{i}] is empty")
        check_tokens(f"sources[{i}]", source, len(source), model.config)
