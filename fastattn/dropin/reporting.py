"""Shows which kernels ran."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from fastattn.backends import events
from fastattn.backends.events import CallRecord, LayerRecord
from fastattn.core import eager
from fastattn.dropin import hook
from fastattn.host import changes

_HEADER = ("back end", "kernel", "pass", "dtype", "q", "k", "calls", "ms", "skipped", "why")
_FIGURES = ("calls", "ms", "skipped")


@dataclass
class Report:
    """The calls and layers that ran, in order. Printing groups them, costliest first."""

    calls: list[CallRecord] = field(default_factory=list)
    layers: list[LayerRecord] = field(default_factory=list)

    def __str__(self) -> str:
        counts = Counter((type(x.module).__name__, x.feature, x.why_not) for x in self.layers)
        lines = [
            f"{name} ({count}x): " + (f"not {feature}, since {why_not}" if why_not else feature)
            for (name, feature, why_not), count in counts.items()
        ]
        return "\n".join([self._table(), *lines])

    def _table(self) -> str:
        if not self.calls:
            return "No call reached fastattn or torch's scaled_dot_product_attention."
        groups: defaultdict[tuple[object, ...], list[CallRecord]] = defaultdict(list)
        for c in self.calls:
            # Lengths are left out, or decoding would have a line for each token.
            sizes = c.q_shape[:-2], c.q_shape[-1], c.q_shape[-2] == 1, len(c.k_shape)
            groups[c.backend, c.kernel, c.step, c.dtype, sizes, c.why].append(c)
        ordered = sorted(groups.values(), key=lambda calls: -sum(c.seconds for c in calls))
        lines = [_HEADER, *map(_line, ordered)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligns = [str.rjust if name in _FIGURES else str.ljust for name in _HEADER]
        return "\n".join(
            "  ".join(f(x, n) for f, x, n in zip(aligns, line, widths, strict=True)).rstrip()
            for line in lines
        )


def _line(calls: list[CallRecord]) -> tuple[str, ...]:
    first = calls[0]
    return (
        first.backend,
        first.kernel,
        first.step,
        str(first.dtype).removeprefix("torch."),
        _span([call.q_shape for call in calls]),
        _span([call.k_shape for call in calls]),
        str(len(calls)),
        f"{1000 * sum(call.seconds for call in calls):.2f}",
        f"{sum(call.skipped for call in calls) / len(calls):.0%}",
        first.why,
    )


def _span(shapes: list[tuple[int, ...]]) -> str:
    """Formats shapes with a range for each axis that varies, as 1,12,40-90,64."""
    ends = [(min(sizes), max(sizes)) for sizes in zip(*shapes, strict=True)]
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in ends)


@contextlib.contextmanager
def report() -> Iterator[Report]:
    """Within `with report() as r:`, `r.calls` gathers the attention calls of every thread.

    `print(r)` gives a table. Each call has a `backend` ("torch" if it stayed with torch), `kernel`,
    `step`, `q_shape`, `k_shape`, `v_shape`, `dtype`, `seconds`, `skipped` and `why`. `r.layers` has
    a `module`, a `feature` such as "unpadded", and `why_not`, which is None if the feature ran.

    Each call is timed alone, so on a GPU the block waits for the device and runs more slowly.
    """
    found = Report()

    def listen(record: CallRecord | LayerRecord) -> None:
        if isinstance(record, LayerRecord):
            found.layers.append(record)
        else:
            found.calls.append(record)

    hook.CHANGE.hold(listen)
    events.listeners.append(listen)
    try:
        with eager.observed():
            yield found
    finally:
        events.listeners.remove(listen)
        changes.release(listen)
        changes.undo_unused()
