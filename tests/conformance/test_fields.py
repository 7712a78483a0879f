"""No layer may ignore a field of the table: each has an example in which it changes the result."""

import pytest
import torch

from fastattn.autograd import function, operators
from fastattn.backends import tuning
from fastattn.cache import quantize
from fastattn.conformance import compare
from fastattn.core.arguments import build_problem
from fastattn.core.problem import FIELDS, SIZES, Wanted
from fastattn.flex.attention import with_score_mod
from fastattn.reference import chunked
from tests.conformance.every_target import TARGETS, marks

# These choose how a result is computed, not what it is.
TESTED_ELSEWHERE = {"backend", "deterministic", "precision"}
WITHOUT_INT8_KEYS = ("cuda",)


def examples(device, dtype, queries=20):
    """For each field, the problem without it and the problem with it."""

    def normal(*shape, dtype=dtype):
        return torch.randn(shape).to(device, dtype)

    def integers(*values):
        return torch.tensor(values, device=device)

    dense = build_problem(normal(2, 2, queries, 16), normal(2, 2, 32, 16), normal(2, 2, 32, 16))
    causal = dense._replace(right=0)
    dropped = dense._replace(dropout_p=0.5, seed=integers(1))
    packed = dense._replace(
        **{name: getattr(dense, name)[:1] for name in "qkv"},
        cu_seqlens_q=integers(0, queries // 2, queries),
        cu_seqlens_k=integers(0, 9, 32),
    )
    paged = dense._replace(page_table=integers([0], [1]))
    (k, k_scales), (v, v_scales) = quantize(dense.k), quantize(dense.v)
    quantized = dense._replace(k=k, v=v, k_scales=k_scales, v_scales=v_scales)
    cells = torch.tensor([0, -2], dtype=torch.int32, device=device).view(2, 1, 1, 1)
    bits = torch.randint(2**31, (1, 64, 2), dtype=torch.int32).to(device)
    blocked = dense._replace(mask_cells=cells, mask_bits=bits)
    table, places = normal(32, dtype=torch.float32), torch.arange(32, device=device)
    scored, _ = with_score_mod(dense, lambda x, b, h, i, j: x.tanh() + 2.0 * table[places[j]])
    negated, _ = with_score_mod(dense, lambda x, b, h, i, j: x.tanh() - 2.0 * table[places[j]])
    changes = {
        "mask_cells": (blocked, cells.flip(0)),
        "mask_bits": (blocked, ~bits),
        "score_program": (scored, negated.score_program),
        "score_constants": (scored, torch.cat([integers(0), scored.score_constants[1:]])),
        "score_floats": (scored, -table),
        "score_integers": (scored, places.flip(0)),
        "k_scales": (quantized, k_scales.flip(2) * 2),
        "v_scales": (quantized, v_scales.flip(2) * 2),
        "q": (dense, normal(2, 2, queries, 16)),
        "k": (dense, normal(2, 2, 32, 16)),
        "v": (dense, normal(2, 2, 32, 16)),
        "bias": (dense, normal(1, 2, queries, 32)),
        "relative_bias": (dense, normal(2, 21, dtype=torch.float32)),
        "sinks": (dense, 4 + normal(2, dtype=torch.float32)),
        "alibi_slopes": (dense, torch.full((1, 2), 0.5, device=device)),
        "mask": (dense, normal(2, 1, queries, 32) > 0),
        "seed": (dropped, integers(2)),
        "q_lengths": (dense, integers(queries, 3)),
        "kv_lengths": (dense, integers(32, 3)),
        "q_offsets": (causal, integers(0, 5)),
        "cu_seqlens_q": (packed, integers(0, queries * 3 // 4, queries)),
        "cu_seqlens_k": (packed, integers(0, 20, 32)),
        "page_table": (paged, integers([1], [0])),
        "q_offset": (causal, 0),
        "left": (dense, 2),
        "right": (dense, 2),
        "scale": (dense, 0.01),
        "softcap": (dense, 0.3),
        "dropout_p": (dropped, 0.2),
        "dropout_q_origin": (dropped, 7),
        "dropout_k_origin": (dropped, 7),
    }
    return {name: (p, p._replace(**{name: value})) for name, (p, value) in changes.items()}


NAMES = list(examples("cpu", torch.float32))


def formula(problem, dtype):
    return chunked.attend(problem, dtype)[0]


def test_every_field_has_an_example():
    assert {*NAMES, *SIZES, *TESTED_ELSEWHERE} >= set(FIELDS)


@pytest.mark.parametrize("name", NAMES)
def test_the_formula_reads_the_field(name):
    without, problem = examples("cpu", torch.float32)[name]
    assert (formula(problem, torch.float64) - formula(without, torch.float64)).abs().max() > 0.1
    assert name in {"q", "k", "v", *problem.options()}


@pytest.mark.parametrize("name", NAMES)
def test_the_operator_and_its_batching_rule_read_the_field(name):
    _, problem = examples("cpu", torch.float32)[name]
    expected = formula(problem, torch.float32)
    mapped = torch.vmap(lambda q: operators.forward(q, *problem[1:])[0])
    torch.testing.assert_close(operators.forward(*problem)[0], expected)
    torch.testing.assert_close(mapped(torch.stack([-problem.q, problem.q]))[1], expected)


def passes():
    """On a GPU, deterministic mode takes the gradient of q from another kernel."""
    return [
        pytest.param(target, way, id=f"{target.name}-{way}", marks=marks(target))
        for target in TARGETS
        for way in ("training", "decoding", "deterministic")
        if way != "deterministic" or target.backend in tuning.GPU_BACKENDS
    ]


@pytest.mark.parametrize(("target", "way"), passes())
@pytest.mark.parametrize("name", NAMES)
def test_the_back_end_reads_the_field_in_every_result(target, launches, name, way):
    """The output, the log-sum-exp, and the gradients of q, k, v and the field's own table."""
    _, problem = examples(target.device, torch.float16, 6 if way == "decoding" else 20)[name]
    problem = problem._replace(backend=target.backend, deterministic=way == "deterministic")
    if target.backend == "cuda" and (problem.is_quantized or problem.score_program):
        with pytest.raises(RuntimeError, match=r"does not read int8 keys|runs no score function"):
            function.run(problem)
        return
    if way != "decoding" and not (problem.is_paged or problem.is_quantized):
        for field in Wanted._fields:
            if getattr(problem, field) is not None:
                getattr(problem, field).requires_grad_()
    d_out = torch.randn(problem.q.shape).to(problem.q)
    probe = compare._Probe(None, d_out, None)
    compare._compare(problem, lambda p: function.run(p, with_lse=True), probe)
    assert launches() > 0
