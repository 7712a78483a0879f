"""One block's forward pass, with its first and second derivatives written out.

With z = scale q kᵀ, s = f(z) + biases, P = softmax(s) and dropout's factors M, the weights are
W = P∘M and the output is W v. Here f is the soft cap or a score function. A name that starts with
`d_` is a gradient, and one with `t_` a tangent. A term that is None is zero, and costs nothing.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastattn.core import eager
from fastattn.core.mods import program
from fastattn.core.problem import UNBOUNDED
from fastattn.reference import formula
from fastattn.reference.blocks import ScoreBlock, Tensors


class Tangents(NamedTuple):
    inputs: Tensors  # those of the problem's tensors; q's is scaled, as `Forward.q` is
    products: Tensor | None  # of z
    probabilities: Tensor | None
    sink_share: Tensor | None
    lse: Tensor | None


class Backward(NamedTuple):
    d_out: Tensor | None
    delta: Tensor  # each row's sum(P∘dP) - d_lse
    centred: Tensor  # dP - delta
    d_logits: Tensor  # P∘(dP - delta)


class Forward:
    def __init__(self, block: ScoreBlock, names: Collection[str] = ()) -> None:
        """Given the `names` that `gradients` will get, a score function runs only once."""
        self.block, self._names = block, names
        self._pullback: Callable[[Tensor], tuple[Tensor, ...]] | None = None
        p = self.problem = block.problem
        self.q, self.k = self._operand("q", p.q), self._operand("k", p.k)
        self._capped = formula.soft_cap(p, formula.grouped_product(self.q, self.k.mT))
        self._dropout = block.dropout_factors()

    @functools.cached_property
    def v(self) -> Tensor:
        return self._operand("v", self.problem.v)

    def logits(self) -> Tensor:
        p = self.problem
        if p.score_program is None:
            return formula.logits(p, self._capped)
        if self._names and self.block.trace is not None:
            scored, self._pullback, faults = self._by_autograd(self._sources(self._names))
        else:
            scored, faults = self._score_function(self._capped)
        return formula.checked_logits(p, scored, faults)

    def normalise(self, probabilities: Tensor | None = None) -> "Forward":
        """Takes the softmax, unless its result is given, with or without the sinks' column."""
        p, self.sink_share = self.problem, None
        if probabilities is None:
            logits = formula.with_sink_column(p, self.logits())
            if self._may_have_empty_rows():
                seen = logits.detach().amax(-1, keepdim=True) != -math.inf
                probabilities = torch.softmax(torch.where(seen, logits, 0), -1) * seen
            else:
                probabilities = torch.softmax(logits, -1)
        if probabilities.shape[-1] > p.max_k:
            probabilities, self.sink_share = probabilities.split([p.max_k, 1], -1)
        self.probabilities = probabilities
        return self

    @functools.cached_property
    def weights(self) -> Tensor:
        return self._dropped(self.probabilities)

    def output(self) -> Tensor:
        return self._valid_rows(formula.grouped_product(self.weights, self.v))

    def tangents(self, given: Tensors) -> Tangents:
        """Carries tangents of the whole problem's tensors as far as the probabilities."""
        t = {name: self._operand(name, self.block.take(name, x)) for name, x in given.items()}
        t_products = _sum(
            _grouped_product(t.get("q"), self.k.mT),
            _grouped_product(self.q, _transposed(t.get("k"))),
        )
        p, t_table = self.problem, t.get("relative_bias")
        t_logits = _sum(
            self._through_cap(t_products)
            if p.score_program is None
            else self._score_tangent(t_products, t),
            t.get("bias"),
            None if t_table is None else formula.look_up(t_table, self._distances),
        )
        weighted = _times(self.probabilities, t_logits)
        t_sink = t["sinks"][:, None, None] if "sinks" in t else None
        t_lse = _sum(_row_sums(weighted), _times(self.sink_share, t_sink))
        if t_lse is None:
            return Tangents(t, None, None, None, None)
        t_sink_share = None
        if self.problem.sinks is not None:
            t_sink_share = _times(self.sink_share, _sum(t_sink, -t_lse))
        t_probabilities = _add_product(weighted, self.probabilities, -t_lse)
        return Tangents(t, t_products, t_probabilities, t_sink_share, t_lse)

    def output_tangent(self, t: Tangents) -> Tensor | None:
        t_weights = None if t.probabilities is None else self._dropped(t.probabilities)
        t_out = _sum(
            _grouped_product(t_weights, self.v), _grouped_product(self.weights, t.inputs.get("v"))
        )
        return None if t_out is None else self._valid_rows(t_out)

    def backward(self, upstream: Tensors, delta: Tensor | None = None) -> Backward:
        """Carries any of "d_out", "d_lse" and "d_weights" back as far as the logits."""
        given = {name: self.block.take(name, x) for name, x in upstream.items()}
        d_out = self._valid_rows(given["d_out"]).contiguous() if "d_out" in given else None
        d_weights = _sum(
            None if d_out is None else _grouped_product(d_out, self.v.mT), given.get("d_weights")
        )
        if d_weights is None:
            d_weights = torch.zeros_like(self.probabilities)
        d_probabilities = self._dropped(d_weights)
        if delta is None:
            delta = (self.probabilities * d_probabilities).sum(-1, keepdim=True)
            delta = delta - given["d_lse"] if "d_lse" in given else delta
        centred = d_probabilities - delta
        return Backward(d_out, delta, centred, self.probabilities * centred)

    def gradients(self, back: Backward, names: Collection[str]) -> Tensors:
        d_products, d_floats = self._through_cap(back.d_logits), None
        if self.problem.score_program is not None:
            d_products, d_floats, *_ = *self._score_gradients(back.d_logits, names), None
        terms = {
            "score_floats": lambda: d_floats,
            "q": lambda: self._scaled(_grouped_product(d_products, self.k)),
            "k": lambda: self._by_keys(d_products, self.q),
            "v": lambda: self._by_keys(self.weights, back.d_out),
            "bias": lambda: self._to_bias(back.d_logits),
            "relative_bias": lambda: self._to_table(back.d_logits),
            "sinks": lambda: _to_sinks(_times(self.sink_share, back.delta)),
        }
        return {name: term for name in names if (term := terms[name]()) is not None}

    def gradient_tangents(self, back: Backward, t: Tangents, names: Collection[str]) -> Tensors:
        """How `gradients` change along `t`, with what came from upstream held fixed."""
        t_d_weights = _grouped_product(back.d_out, _transposed(t.inputs.get("v")))
        t_d_logits = _times(t.probabilities, back.centred)
        if t_d_weights is not None:
            t_d_logits = _add_product(t_d_logits, self.weights, t_d_weights)
        if t_d_logits is None:
            return {}
        # A row's probabilities and its sink's share sum to 1, so their tangents sum to 0.
        through_sink = _times(t.sink_share, back.delta)
        t_delta = t_d_logits.sum(-1, keepdim=True)
        t_delta = t_delta if through_sink is None else t_delta - through_sink
        t_d_logits = _add_product(t_d_logits, self.probabilities, -t_delta)

        d_products, t_d_products = self._through_cap(back.d_logits), self._through_cap(t_d_logits)
        if self.problem.softcap and t.products is not None:
            # The slope of the cap is 1 - tanh², and its derivative is -2 tanh slope / softcap.
            # In this order, a slope of 0 under a tiny cap never meets an overflow.
            cap = self.problem.softcap
            bend = back.d_logits * self._cap_slopes * t.products * (self._capped / cap)
            t_d_products = _sum(t_d_products, bend * -2 / cap)
        t_d_floats = None
        if self.problem.score_program is not None:
            d_products = self._score_gradients(back.d_logits, ())[0]
            t_d_products, t_d_floats = self._score_gradient_tangents(
                back.d_logits, t_d_logits, t, names
            )
        t_q, t_k = t.inputs.get("q"), t.inputs.get("k")
        terms = {
            "score_floats": lambda: t_d_floats,
            "q": lambda: self._scaled(
                _sum(_grouped_product(t_d_products, self.k), _grouped_product(d_products, t_k))
            ),
            "k": lambda: _sum(self._by_keys(t_d_products, self.q), self._by_keys(d_products, t_q)),
            "v": lambda: self._by_keys(
                None if t.probabilities is None else self._dropped(t.probabilities), back.d_out
            ),
            "bias": lambda: self._to_bias(t_d_logits),
            "relative_bias": lambda: self._to_table(t_d_logits),
            "sinks": lambda: _to_sinks(_sum(through_sink, _times(self.sink_share, t_delta))),
        }
        return {name: term for name in names if (term := terms[name]()) is not None}

    def _operand(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor or its tangent, ready for a product: padding is zero, and q is scaled."""
        if name == "q":
            return (self._valid_rows(tensor) * self.problem.scale).contiguous()
        if name in ("k", "v"):
            return formula.without_padded_keys(self.problem, tensor).contiguous()
        return tensor

    def _valid_rows(self, tensor: Tensor) -> Tensor:
        return formula.without_padded_rows(self.problem, tensor)

    def _may_have_empty_rows(self) -> bool:
        p = self.problem
        addends = (p.bias, p.relative_bias, p.alibi_slopes, p.score_program)
        if any(x is not None for x in (*addends, p.mask, p.q_lengths, p.kv_lengths)) or not p.max_k:
            return True
        if p.q_offset is None:
            return min(p.left, p.right) < UNBOUNDED
        return p.q_offset + p.right < 0 or p.q_offset + p.max_q - p.left > p.max_k

    def _dropped(self, tensor: Tensor) -> Tensor:
        return tensor if self._dropout is None else tensor * self._dropout

    def _scaled(self, d_q: Tensor | None) -> Tensor | None:
        return None if d_q is None else self._valid_rows(d_q * self.problem.scale)

    def _through_cap(self, tensor: Tensor | None) -> Tensor | None:
        return _times(tensor, self._cap_slopes) if self.problem.softcap else tensor

    def _sources(self, names: Collection[str]) -> tuple[Any, ...]:
        """What the score function is differentiated by: the products, and perhaps its floats."""
        return self._capped, *[self.problem.score_floats] * ("score_floats" in names)

    def _score_function(self, products: Tensor, *floats: Tensor) -> tuple[Tensor, list[Tensor]]:
        block, at = self.block, (self.block.points(), self.block.first_positions())
        if floats:
            return formula.score_function(
                self.problem._replace(score_floats=floats[0]), products, *at
            )
        return formula.score_function(self.problem, products, *at, block.trace)

    def _by_autograd(self, sources: tuple[Tensor, ...]) -> Any:
        return torch.func.vjp(self._score_function, *sources, has_aux=True)

    def _score_gradients(self, d_logits: Tensor, names: Collection[str]) -> tuple[Tensor, ...]:
        """The gradients of `_sources`."""
        if self._pullback is None:
            return self._gradients_at(d_logits, *self._sources(names))
        return self._without_hidden(d_logits, *self._pullback(d_logits))

    def _gradients_at(self, d_logits: Tensor, products: Tensor, *floats: Tensor) -> Any:
        p, block = self.problem, self.block
        assert p.score_program is not None
        if block.trace is not None:
            return self._without_hidden(
                d_logits, *self._by_autograd((products, *floats))[1](d_logits)
            )
        p = p._replace(score_floats=floats[0]) if floats else p
        part = program.backward_part(p.score_program, bool(floats))
        at = block.points(), block.first_positions()
        found = formula.run_program(p, part, *at, score=products, d_result=d_logits)
        d_floats = [torch.zeros_like(x) for x in floats]
        for address, term in found.gradient_terms:
            terms = term.sum_to_size(address.shape).flatten()
            d_floats[0] = d_floats[0].index_add(0, address.flatten(), terms)
        return found.outputs["d_score"].expand_as(d_logits), *d_floats

    def _without_hidden(self, d_logits: Tensor, d_products: Tensor, *others: Tensor) -> Any:
        """Zeroes hidden scores' gradients, as a program does: their slope may be infinite."""
        if d_products.is_cpu and not eager.is_traced() and d_products.sum().isfinite():
            return d_products, *others
        return torch.where(d_logits == 0, 0, d_products), *others

    def _source_tangents(
        self, t_products: Tensor | None, t: Tensors, names: Collection[str]
    ) -> Any:
        """The tangents of `_sources`."""
        formula.refuse_own_gradient(self.problem, "forward mode or a double backward")
        given = t_products, t.get("score_floats")
        pairs = zip(given, self._sources(names), strict=False)
        return tuple(torch.zeros_like(source) if x is None else x for x, source in pairs)

    def _score_tangent(self, t_products: Tensor | None, t: Tensors) -> Tensor:
        """The score function's tangent, as the transpose of its backward pass, which is linear."""
        sources, ones = self._sources(t), torch.ones_like(self._capped)
        transposed = torch.func.vjp(lambda d: self._gradients_at(d, *sources), ones)[1]
        (found,) = transposed(self._source_tangents(t_products, t, t))
        return torch.where(self.probabilities == 0, 0, found)

    def _score_gradient_tangents(
        self, d_logits: Tensor, t_d_logits: Tensor, t: Tangents, names: Collection[str]
    ) -> tuple[Tensor, Tensor | None]:
        """The tangents of the gradients of the products and of the score function's floats."""
        names = {*names, *t.inputs}
        second = torch.func.vjp(
            functools.partial(self._gradients_at, d_logits), *self._sources(names)
        )
        bends = second[1](self._source_tangents(t.products, t.inputs, names))
        parts = self._score_gradients(t_d_logits, names), self._without_hidden(d_logits, *bends)
        t_d_products, t_d_floats, *_ = *map(torch.add, *parts), None
        return t_d_products, t_d_floats

    @functools.cached_property
    def _cap_slopes(self) -> Tensor:
        return 1 - (self._capped / self.problem.softcap).square()

    @functools.cached_property
    def _distances(self) -> Tensor:
        return formula.distances(self.problem)

    def _by_keys(self, scores: Tensor | None, rows: Tensor | None) -> Tensor | None:
        """scoresᵀ rows, summed over the query heads that share a key head."""
        if scores is None or rows is None:
            return None
        p = self.problem
        if p.heads != p.kv_heads:
            stacked = (p.batch, p.kv_heads, p.heads // p.kv_heads * p.max_q)
            scores, rows = (x.reshape(*stacked, x.shape[3]) for x in (scores, rows))
        return formula.without_padded_keys(p, scores.mT @ rows)

    def _to_bias(self, d_logits: Tensor) -> Tensor:
        assert self.problem.bias is not None
        return d_logits.sum_to_size(self.problem.bias.shape)

    def _to_table(self, d_logits: Tensor) -> Tensor:
        table = self.problem.relative_bias
        assert table is not None
        columns = formula.table_columns(table, self._distances)
        terms = d_logits.sum_to_size(columns.shape[0], *d_logits.shape[1:]).transpose(0, 1)
        return terms.new_zeros(table.shape).index_add(1, columns.flatten(), terms.flatten(1))


def _to_sinks(by_row: Tensor | None) -> Tensor | None:
    return None if by_row is None else -by_row.sum((0, 2, 3))


def _grouped_product(by_head: Tensor | None, by_kv_head: Tensor | None) -> Tensor | None:
    if by_head is None or by_kv_head is None:
        return None
    return formula.grouped_product(by_head, by_kv_head)


def _sum(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(torch.add, present) if present else None


def _times(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return None if first is None or second is None else first * second


def _add_product(total: Tensor | None, first: Tensor, second: Tensor) -> Tensor:
    return first * second if total is None else torch.addcmul(total, first, second)


def _row_sums(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.sum(-1, keepdim=True)


def _transposed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.mT
