"""`fastattn info`."""

import argparse
from typing import Any

import torch

import fastattn
from fastattn import backends
from fastattn.backends import cards, tuning
from fastattn.bench import machine


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("info", help="print versions, back ends and instruction set")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    facts = machine.environment(torch.device("cpu"))
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        facts[f"cuda:{index}"] = f"{card.name}, compute capability {card.major}.{card.minor}"
        facts[f"cuda:{index} tuning"] = _tuning(torch.device("cuda", index))
    facts |= {f"{name} back end": _state(name) for name in backends.NAMES}
    for name, value in facts.items():
        print(f"{name:20}{value}")


def _tuning(device: torch.device) -> str:
    card = cards.at(device)
    tuned = card and tuning.for_card(card)
    if not tuned:
        return "none: fastattn tune measures this card"
    if tuned.versions == tuning.versions():
        return "in use"
    versions = ", ".join(f"{name} {version}" for name, version in tuned.versions.items())
    return f"in use, but measured with {versions}: run fastattn tune again"


def _state(name: str) -> str:
    if reason := backends.load(name).unavailable():
        return f"unavailable: {reason}"
    device = "cuda" if name in ("triton", "cuda") and torch.cuda.is_available() else "cpu"
    kernels: dict[str, list[str]] = {}
    for dtype in ("float32", "bfloat16", "float16"):
        q = torch.zeros(1, 1, 128, 64, dtype=getattr(torch, dtype), device=device)
        try:
            kernels.setdefault(fastattn.explain(q, q, q, backend=name).kernel, []).append(dtype)
        except RuntimeError:
            continue  # it does not take this dtype here
    return "; ".join(["ready", *(f"{k} kernel for {', '.join(d)}" for k, d in kernels.items())])
