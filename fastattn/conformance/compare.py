"""Runs one call on a back end and on the formula, and compares outputs and gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastattn import functional
from fastattn.conformance import tolerance
from fastattn.core.arguments import Packing, build_problem
from fastattn.core.problem import Problem, Wanted
from fastattn.reference import chunked

# A row whose largest score is below this has lost its scores' digits to a bias.
_SATURATED = -1e4

Results = dict[str, Tensor]
# Gives the output and log-sum-exp of the call that a problem came from.
Kernels = Callable[[Problem], tuple[Tensor, Tensor]]


@dataclass
class CaseInputs:
    """The arguments of a call. The tensors that require a gradient get theirs checked."""

    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any] = field(default_factory=dict)
    packing: Packing | None = None
    page_table: Tensor | None = None
    use_lse: bool = False  # whether a gradient also arrives through the log-sum-exp
    d_out: Tensor | None = None  # by default random

    def problem(self) -> Problem:
        return build_problem(self.q, self.k, self.v, self.packing, self.page_table, **self.options)

    def run(self, backend: str | None, **tensors: Tensor) -> tuple[Tensor, Tensor]:
        """The output and log-sum-exp from the public function, with some arguments replaced."""
        options: Any = {"q": self.q, "k": self.k, "v": self.v} | self.options | tensors
        options |= {"backend": backend, "return_lse": True}
        q, k, v = options.pop("q"), options.pop("k"), options.pop("v")
        result: Any
        if self.page_table is not None:
            result = functional.paged_attention(q, k, v, self.page_table, **options)
        elif self.packing is None:
            result = functional.attention(q, k, v, **options)
        else:
            q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
            out, lse = functional.varlen_attention(q, k, v, **self.packing._asdict(), **options)
            result = out.transpose(0, 1)[None], lse[None]
        return result


def verify(call: CaseInputs, backend: str | None, compiled: bool = False) -> None:
    """Raise `Mismatch` unless the output, log-sum-exp and gradients pass the tolerance rule."""
    generators: Any = torch.cuda if call.q.is_cuda else torch
    device = (call.q.device,) if call.q.is_cuda else ()
    state = generators.get_rng_state(*device)
    problem = call.problem()
    run = torch.compile(call.run, fullgraph=True, backend="aot_eager") if compiled else call.run

    def kernels(problem: Problem) -> tuple[Tensor, Tensor]:
        generators.set_rng_state(state, *device)  # so that dropout draws the problem's seed
        return run(backend, **_trained(problem))

    q = problem.q
    generator = torch.Generator().manual_seed(0)
    d_out = call.d_out
    if d_out is None:
        d_out = torch.randn(*q.shape[:3], problem.v.shape[3], generator=generator).to(q)
    d_lse = torch.randn(q.shape[:3], generator=generator).to(q) if call.use_lse else None

    saturated = _saturated_rows(problem)
    if saturated is None:
        _compare(problem, kernels, _Probe(None, d_out, d_lse))
    else:
        _compare(problem, kernels, _Probe(~saturated, d_out, d_lse))
        _compare_saturated(problem, kernels, _Probe(saturated, d_out, d_lse))


@dataclass
class _Probe:
    """Reads the results of some rows (None for all), and the gradients that flow from them."""

    rows: Tensor | None
    d_out: Tensor
    d_lse: Tensor | None

    def backend(self, problem: Problem, kernels: Kernels) -> Results:
        out, lse = kernels(problem)
        if out.dtype != problem.q.dtype or lse.dtype != problem.score_dtype:
            raise tolerance.Mismatch(f"the results have dtypes {out.dtype} and {lse.dtype}")
        return self._read(problem, out, lse)

    def formula(self, problem: Problem, dtype: torch.dtype) -> Results:
        return self._read(*_run_formula(problem, dtype))

    def exact(self, problem: Problem, dtype: torch.dtype) -> tuple[Results, dict[str, float]]:
        """The formula's results, and the magnitude of each."""
        problem, out, lse = _run_formula(problem, dtype)
        results = self._read(problem, out, lse)
        scales = {name: tolerance.magnitude(value) for name, value in results.items()}
        # Softmax's gradient is a difference, and rounding follows its terms even where they cancel.
        # The term that comes through the denominator measures them. A table's gradient is only a
        # few sums, any of which can be small by chance, so those get more draws of the signs.
        size = self._keep((out.detach() * self.d_out).norm(dim=-1))
        generator = torch.Generator().manual_seed(0)
        for _ in range(1 if problem.sinks is None and problem.relative_bias is None else 4):
            signs = torch.randn(size.shape, generator=generator).sign().to(size)
            for name, term in _gradients(problem, [lse], [size * signs]).items():
                scales[name] = max(scales[name], tolerance.magnitude(term))
        # An error in the log-sum-exp is a relative error in the sum.
        scales["lse"] = max(scales["lse"], 1.0)
        return results, scales

    def _read(self, problem: Problem, out: Tensor, lse: Tensor) -> Results:
        outputs, cotangents = [out], [self._keep(self.d_out).to(out.dtype)]
        if self.d_lse is not None:
            outputs.append(lse)
            cotangents.append(self._keep(self.d_lse).to(lse.dtype))
        gradients = _gradients(problem, outputs, cotangents)
        return {"out": self._keep(out), "lse": self._keep(lse), **gradients}

    def _keep(self, values: Tensor) -> Tensor:
        if self.rows is None:
            return values
        return torch.where(self.rows if values.dim() == 3 else self.rows[..., None], values, 0)


def _compare(problem: Problem, kernels: Kernels, probe: _Probe) -> None:
    exact, scales = probe.exact(problem, torch.float64)
    errors = _naive_errors(problem, probe, exact)
    for name, found in probe.backend(problem, kernels).items():
        tolerance.assert_within(
            name, found, exact[name], errors[name], scales[name], _judged_as(problem)
        )


def _compare_saturated(problem: Problem, kernels: Kernels, probe: _Probe) -> None:
    """Compares saturated rows with the formula in fp32, within their bound without the bias."""
    assert problem.bias is not None
    exact, scales = probe.exact(problem, problem.score_dtype)
    flat = torch.zeros_like(problem.bias).masked_fill(problem.bias == -math.inf, -math.inf)
    twin = problem._replace(bias=flat.requires_grad_(problem.bias.requires_grad))
    errors = _naive_errors(twin, probe, probe.formula(twin, torch.float64))
    for name, found in probe.backend(problem, kernels).items():
        tolerance.assert_within(
            f"{name} (saturated rows)",
            found,
            exact[name],
            errors[name],
            scales[name],
            _judged_as(problem),
        )


def _judged_as(problem: Problem) -> torch.dtype:
    """The dtype whose rounding a result is allowed."""
    is_rounded = problem.precision == "high" and problem.q.dtype == torch.float32
    return torch.float16 if is_rounded else problem.q.dtype


def _naive_errors(problem: Problem, probe: _Probe, exact: Results) -> dict[str, float]:
    dtype, factor = _judged_as(problem), 1.0
    if dtype == torch.float64:
        # Nothing finer can measure fp64, so scale fp32's error, once for each of the two sides.
        dtype, factor = torch.float32, 2 * torch.finfo(dtype).eps / torch.finfo(torch.float32).eps
    naive = probe.formula(problem, dtype)
    return {name: factor * tolerance.largest_error(naive[name], exact[name]) for name in exact}


def _run_formula(problem: Problem, dtype: torch.dtype) -> tuple[Problem, Tensor, Tensor]:
    copies: dict[str, Any] = {
        name: tensor.detach().to(torch.promote_types(tensor.dtype, dtype)).requires_grad_()
        for name, tensor in _trained(problem).items()
    }
    problem = problem._replace(**copies)
    out, stats = chunked.attend(problem, dtype)
    return problem, out, stats.sum(0)


def _gradients(problem: Problem, outputs: list[Tensor], cotangents: list[Tensor]) -> Results:
    inputs = _trained(problem)
    pairs = [(o, c) for o, c in zip(outputs, cotangents, strict=True) if o.requires_grad]
    if not pairs:
        return {}
    gradients = torch.autograd.grad(
        [output for output, _ in pairs],
        list(inputs.values()),
        [cotangent for _, cotangent in pairs],
        retain_graph=True,
        materialize_grads=True,
    )
    return {f"d_{name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}


def _trained(problem: Problem) -> Results:
    tensors = {name: getattr(problem, name) for name in Wanted._fields}
    return {name: t for name, t in tensors.items() if t is not None and t.requires_grad}


def _saturated_rows(problem: Problem) -> Tensor | None:
    if problem.bias is None:
        return None
    with torch.no_grad():
        row_max = chunked.attend(problem, torch.float64)[1][0]
    saturated = (row_max < _SATURATED) & row_max.isfinite()
    return saturated if saturated.any() else None
