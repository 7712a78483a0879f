"""The speed and the quality of whole models at each precision, for docs/precision.md.

The text is the language reference that ships with Python. Each model is held against itself at
"exact", and the precisions take turns.
"""

import argparse
import math
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import fastattn
from fastattn.bench import machine
from fastattn.core.problem import PRECISIONS

TEXT = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())


class Trial(NamedTuple):
    model: torch.nn.Module
    run: Callable[[], Tensor]  # gives the last hidden states
    quality: Callable[[Tensor, Tensor], str]  # of those states, and the exact ones


def tokens(name: str, count: int, special: bool) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"max_length": count, "truncation": True, "add_special_tokens": special}
    return tokenizer(TEXT, return_tensors="pt", **options).input_ids


def cosine_similarity(found: Tensor, exact: Tensor) -> str:
    cosines = torch.cosine_similarity(found.double(), exact.double(), dim=-1)
    return f"cosine of the embeddings: mean {cosines.mean():.5f}, least {cosines.min():.5f}"


def bert() -> Trial:
    name = "google-bert/bert-base-uncased"
    model, ids = transformers.AutoModel.from_pretrained(name), tokens(name, 512, True)
    return Trial(model, lambda: model(ids)[0], cosine_similarity)


def smollm() -> Trial:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = tokens(name, 4096, False)

    def perplexity(states: Tensor, _: Tensor) -> str:
        parts = zip(states[0, :-1].split(256), ids[0, 1:].split(256), strict=True)
        losses = [torch.nn.functional.cross_entropy(model.lm_head(x), y) * len(y) for x, y in parts]
        return f"perplexity {math.exp(sum(losses) / (ids.numel() - 1)):.3f}"

    return Trial(model, lambda: model.model(ids, use_cache=False)[0], perplexity)


def whisper() -> Trial:
    """It hears 30 s of a gliding, pulsing tone with overtones and noise. That is no speech."""
    name = "openai/whisper-tiny"
    model: Any = transformers.AutoModel.from_pretrained(name)
    seconds = torch.arange(30 * 16000, dtype=torch.float64) / 16000
    phase = 2 * math.pi * (150 * seconds + 10 * torch.sin(3 * seconds))
    tone = sum(torch.sin(n * phase) / n for n in range(1, 12)) * torch.sin(9 * seconds).relu()
    audio = 0.1 * tone + 0.003 * torch.randn(len(tone), generator=torch.Generator().manual_seed(0))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(audio.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    return Trial(model, lambda: model.encoder(features)[0], cosine_similarity)


TRIALS = {"bert": bert, "smollm": smollm, "whisper": whisper}


def measure(name: str, trial: Trial, rounds: int) -> None:
    states, seconds = {}, {precision: [] for precision in PRECISIONS}
    for turn in range(rounds):
        for precision in PRECISIONS[:: (-1) ** turn]:
            fastattn.patch(trial.model, precision=precision)
            began = time.perf_counter()
            states[precision] = trial.run()
            seconds[precision].append(time.perf_counter() - began)
    for precision, found in states.items():
        exact = states["exact"]
        gain = median(a / b for a, b in zip(seconds["exact"], seconds[precision], strict=True))
        error = (found - exact).norm() / exact.norm()
        print(
            f"{name:8} {precision:6} {1000 * median(seconds[precision]):6.0f} ms {gain:5.2f}x  "
            f"error {error:.0e}  {trial.quality(found, exact)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine.environment(torch.device("cpu")))
    with torch.no_grad():
        for name in args.models:
            measure(name, TRIALS[name](), args.rounds)


if __name__ == "__main__":
    main()
