"""Generation for many sources: checks and sorts them, and keeps a batch of them going.

When a sentence finishes, the next one takes its place (continuous batching). A step costs a pass
over the weights however few its rows are, so a batch that dwindled to its longest sentence would
waste many.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from fastattn.core import checks
from fastattn.models.architecture.network import EncoderDecoder
from fastattn.models.architecture.packing import check_tokens
from fastattn.models.config import GenerationConfig
from fastattn.models.generation import search
from fastattn.models.generation.decoding import IncrementalDecoder
from fastattn.models.generation.prefix_tree import Hypothesis

BATCH_SIZE = 32
# Bounds the memory of a batch of long sources.
_SOURCE_TOKENS_A_SENTENCE = 256
# Sources up to this length are all alike for the sizing of caches.
_SHORT = 64


def generate(
    model: EncoderDecoder,
    sources: Sequence[Sequence[int]],
    settings: GenerationConfig,
    *,
    batch_size: int,
    progress: Callable[[int], object] | None,
    places: Sequence[int],
    scored: bool = False,
) -> list[list[search.Scored[list[int]]]]:
    """Each source's finished outputs, the best first. Only beam search gives scores.

    `places` are the sources' positions in the whole input, which seed their samples. `scored`
    asks for beam search even with one beam.
    """
    _check(model, sources, settings, batch_size)
    settings = _seeded(settings)
    outputs: dict[int, list[search.Scored[list[int]]]] = {}
    with evaluating(model):
        for group in _groups([len(source) for source in sources]):
            batch = _Batch(
                model,
                [sources[i] for i in group],
                settings,
                batch_size=batch_size,
                places=[places[i] for i in group],
                scored=scored,
            )
            while not batch.is_done():
                finished = batch.step()
                if progress is not None:
                    progress(finished)
            outputs |= {group[sentence]: found for sentence, found in batch.outputs.items()}
    return [outputs[i] for i in range(len(sources))]


def stream(
    model: EncoderDecoder, source: Sequence[int], settings: GenerationConfig, place: int
) -> Iterator[int]:
    """The tokens of one output, each as soon as it is chosen. Arguments are checked at once."""
    _check(model, [source], settings, 1)
    return _tokens(model, source, _seeded(settings), place)


def _tokens(
    model: EncoderDecoder, source: Sequence[int], settings: GenerationConfig, place: int
) -> Iterator[int]:
    # The caller runs between two tokens, so no mode may stay in force across a yield.
    modules = list(model.modules())
    with evaluating(model):
        batch = _Batch(model, [source], settings, batch_size=1, places=[place], scored=False)
    while not batch.is_done():
        with _evaluating(modules):
            batch.step()
        yield batch.running[0].history[-1] if batch.running else batch.outputs[0][0].output[-1]


def evaluating(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """Turns off dropout and gradients within the block."""
    return _evaluating(list(model.modules()))


@contextlib.contextmanager
def _evaluating(modules: list[torch.nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        with torch.inference_mode():
            yield
    finally:
        for module in training:
            module.training = True


class _Batch:
    """The search over sources of like length, a batch at a time, the longest first."""

    def __init__(
        self,
        model: EncoderDecoder,
        sources: Sequence[Sequence[int]],
        settings: GenerationConfig,
        *,
        batch_size: int,
        places: list[int],
        scored: bool,
    ) -> None:
        config = model.config
        limits = [settings.token_limit(len(source), config) for source in sources]
        if settings.sample:
            self._search: search.Search = search.Sampling(settings, config.end_id, limits, places)
        elif settings.beams > 1 or scored:
            self._search = search.BeamSearch(settings, config.end_id, limits)
        else:
            self._search = search.Greedy(settings, config.end_id, limits)
        affordable = max(1, batch_size * _SOURCE_TOKENS_A_SENTENCE // len(sources[0]))
        self._size = min(batch_size, affordable, len(sources))
        self._decoder = IncrementalDecoder(model, sources, self._size)
        self._start_id, self._count, self._begun = config.start_id, len(sources), 0
        self.running: list[Hypothesis] = []
        self.outputs = self._search.outputs

    def is_done(self) -> bool:
        return len(self.outputs) == self._count

    def step(self) -> int:
        """Fill the batch, and add a token to each hypothesis. Returns how many sentences ended."""
        done = len(self.outputs)
        new = range(self._begun, min(done + self._size, self._count))
        self._begun += len(new)
        running = self.running + [Hypothesis(sentence, [self._start_id]) for sentence in new]
        self.running = self._search.advance(running, self._decoder.step(running))
        return len(self.outputs) - done


def _groups(lengths: list[int]) -> Iterator[list[int]]:
    """Groups sources whose lengths are within a factor of two. The longest come first, so that a
    lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    for _, group in itertools.groupby(order, lambda i: (lengths[i] // _SHORT).bit_length()):
        yield list(group)


def _seeded(settings: GenerationConfig) -> GenerationConfig:
    if settings.sample and settings.seed is None:
        return settings.updated(seed=int(torch.randint(2**62, (), device="cpu")))
    return settings


def _check(
    model: EncoderDecoder,
    sources: Sequence[Sequence[int]],
    settings: GenerationConfig,
    batch_size: int,
) -> None:
    checks.integer("batch_size", batch_size, 1)
    for name in ("first_id", "last_id"):
        checks.integer(name, getattr(settings, name) or 0, 0, model.config.logits - 1)
    for i, source in enumerate(sources):
        if not isinstance(source, (list, tuple)):
            raise TypeError(
                f"each source must be a list of ids without padding, not {type(source).__name__}"
            )
        if not source:
            raise ValueError(f"sources[{i}] is empty")
        check_tokens(f"sources[{i}]", source, len(source), model.config)
