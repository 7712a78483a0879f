import importlib
from unittest import mock

import pytest
import torch

import fastattn
from fastattn import backends
from fastattn.backends import cpu
from tests.targets.cpu import installed

Q = torch.ones(1, 1, 20, 8)


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    installed()
    monkeypatch.delenv("FASTATTN_CPU_ISA", raising=False)
    cpu._best_up_to.cache_clear()
    yield
    cpu._best_up_to.cache_clear()


def test_the_best_set_runs_by_default():
    sets = cpu.instruction_sets()
    assert sets == tuple(name for name in cpu.INSTRUCTION_SETS if name in sets)
    assert sets[-1] == "portable"
    assert fastattn.explain(Q, Q, Q).kernel == cpu.instruction_set() == sets[0]


def test_no_set_that_torch_finds_is_missed():
    found = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    assert (found or "portable") in cpu.instruction_sets()


@pytest.mark.parametrize("cap", cpu.INSTRUCTION_SETS)
def test_the_environment_caps_the_set(monkeypatch, cap):
    monkeypatch.setenv("FASTATTN_CPU_ISA", cap)
    rank = cpu.INSTRUCTION_SETS.index
    expected = min((s for s in cpu.instruction_sets() if rank(s) >= rank(cap)), key=rank)
    assert fastattn.explain(Q, Q, Q).kernel == expected


def test_a_bad_cap_is_an_error(monkeypatch):
    monkeypatch.setenv("FASTATTN_CPU_ISA", "sse9")
    with pytest.raises(ValueError, match=r"FASTATTN_CPU_ISA must be one of .*'sse9'"):
        fastattn.attention(Q, Q, Q)
    with pytest.raises(ValueError, match="sse9"), cpu.limit_instruction_set("sse9"):
        pass


def test_a_limit_ends_with_its_block():
    before = cpu.instruction_set()
    with cpu.limit_instruction_set("portable"):
        assert fastattn.explain(*[Q.double()] * 3).kernel == "portable"
    assert cpu.instruction_set() == before


def test_a_missing_extension_says_what_to_run():
    import_module = importlib.import_module

    def without_extension(name):
        return import_module("fastattn._absent" if name == "fastattn._cpu" else name)

    with (
        mock.patch.object(backends, "working", backends.working.__wrapped__),
        mock.patch.object(cpu, "_extension", cpu._extension.__wrapped__),
        mock.patch.object(importlib, "import_module", without_extension),
        pytest.raises(RuntimeError, match="pip install"),
    ):
        fastattn.attention(Q, Q, Q)


def test_few_queries_take_the_decode_path():
    assert "few queries" in fastattn.explain(Q[:, :, :1], Q, Q).why
    assert "64x96" in fastattn.explain(Q, Q, Q).why


def test_the_fma_peak_is_a_rate_in_gflops():
    assert 0 < cpu.fma_peak(1) < 2000
    with pytest.raises(ValueError, match="threads"):
        cpu.fma_peak(0)
