"""What a back end offers. Each is a module of this package with these functions."""

from typing import Protocol

from torch import Tensor

from fastattn.core.problem import Gradients, KernelDescription, Problem, Result, Wanted


class Backend(Protocol):
    def unavailable(self) -> str | None:
        """Why this back end can run nothing on this machine, or None."""

    def unsupported(self, problem: Problem) -> str | None:
        """Why this back end cannot run `problem` (being unavailable too), or None."""

    def describe(self, problem: Problem) -> KernelDescription: ...

    def forward(self, problem: Problem, with_stats: bool) -> Result:
        """The forward pass. Without `with_stats`, nobody reads its `stats` or `tiles`."""

    def backward(
        self, problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, wanted: Wanted
    ) -> Gradients:
        """Runs the backward pass. `d_out`, `d_lse` and `result.out` have any strides.

        `result` may come from another back end, or be merged over more keys than `problem` has.
        """
