"""Generation for many sources: checks and sorts them, and keeps a batch of them going.

When a sentence finishes, the next one takes its place. A step costs a pass over the weights however
few its rows are, so a batch that dwindled to its longest sentence would waste many.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from fastattn.core import checks
from fastattn.models.architecture import linear
from fastattn.models.architecture.network import EncoderDecoder
from fastattn.models.architecture.packing import check_tokens
from fastattn.models.config import GenerationConfig
from fastattn.models.generation import search
from fastattn.models.generation.decoding import Decoding, Path

BATCH_SIZE = 32
# Bounds the memory of a batch of long sources.
_SOURCE_TOKENS_A_SENTENCE = 256
# Sources up to this length are all alike for the sizing of caches.
_SHORT = 64
# With fewer rows than this in all, laying the weights out costs more than it saves.
_ROWS_WORTH_A_LAYOUT = 4


def generate(
    model: EncoderDecoder,
    sources: Sequence[Sequence[int]],
    settings: GenerationConfig,
    batch_size: int,
    progress: Callable[[int], object] | None,
) -> list[list[int]]:
    _check(model, sources, settings, batch_size)
    if settings.sample and settings.seed is None:
        settings = settings.updated(seed=int(torch.randint(2**62, (), device="cpu")))
    many_rows = len(sources) * settings.beams >= _ROWS_WORTH_A_LAYOUT
    weights = linear.fixed_weights() if many_rows else contextlib.nullcontext()
    outputs: dict[int, list[int]] = {}
    with evaluating(model), weights:
        for group in _groups([len(source) for source in sources]):
            found = _run(model, [sources[i] for i in group], group, settings, batch_size, progress)
            outputs |= {group[sentence]: output for sentence, output in found.items()}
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


def _groups(lengths: list[int]) -> Iterator[list[int]]:
    """Sources within a factor of two, the longest first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    for _, group in itertools.groupby(order, lambda i: (lengths[i] // _SHORT).bit_length()):
        yield list(group)


def _run(
    model: EncoderDecoder,
    sources: Sequence[Sequence[int]],
    places: list[int],
    settings: GenerationConfig,
    batch_size: int,
    progress: Callable[[int], object] | None,
) -> dict[int, list[int]]:
    config = model.config
    limits = [settings.token_limit(len(source), config) for source in sources]
    if settings.sample:
        method: search.Search = search.Sampling(settings, config.end_id, limits, places)
    elif settings.beams > 1:
        method = search.BeamSearch(settings, config.end_id, limits)
    else:
        method = search.Greedy(settings, config.end_id, limits)
    affordable = max(1, batch_size * _SOURCE_TOKENS_A_SENTENCE // len(sources[0]))
    size = min(batch_size, affordable, len(sources))
    decoding = Decoding(model, sources, size, size * settings.beams, max(limits))
    paths: list[Path] = []
    begun = 0
    while (done := len(method.outputs)) < len(sources):
        new = range(begun, min(done + size, len(sources)))
        paths += [Path(sentence, [config.start_id]) for sentence in new]
        begun += len(new)
        paths = method.advance(paths, decoding.step(paths))
        if progress is not None:
            progress(len(method.outputs) - done)
    return method.outputs


def _check(
    model: EncoderDecoder,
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
