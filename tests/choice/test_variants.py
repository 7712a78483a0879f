"""No call runs code that its check at first use did not."""

from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fastattn
from fastattn import conformance
from fastattn.backends import choice, cuda, selfcheck, tuning, verdicts
from fastattn.cache import quantize
from fastattn.core import eager, variants
from fastattn.core.arguments import build_problem
from fastattn.core.problem import FIELDS, Wanted
from fastattn.flex.attention import with_score_mod
from tests.choice.stand_ins import INTERPRETER, forget
from tests.cuda.emulation import emulate
from tests.flex import patterns


@pytest.fixture
def compiled(card, monkeypatch):
    """What an H100's launcher compiles outside any check. It runs no kernel and judges nothing."""
    from triton.backends.compiler import GPUTarget

    from fastattn.kernels import devices

    device, unchecked = devices.Device(GPUTarget("cuda", 90, 32), 0, 132, 2**25), []
    find_fault = selfcheck.find_fault

    def check(*args):
        known = len(unchecked)
        find_fault(*args)
        del unchecked[known:]

    device.compile = lambda kernel, *_: unchecked.append(kernel.__name__) or kernel
    device.run = lambda *_: None
    monkeypatch.setattr(devices, "device_at", lambda index: device)
    monkeypatch.setattr(selfcheck, "find_fault", check)
    monkeypatch.setattr(selfcheck, "_exact", lambda *_: {"the output": torch.ones(())})
    monkeypatch.setattr(selfcheck, "_mismatch", lambda *_: None)
    monkeypatch.setattr(selfcheck, "_int8_fault", lambda *_: None)
    monkeypatch.setattr(verdicts.VerdictFile, "write", lambda *_: None)

    def by(call):
        forget()
        device.kernels.clear()
        unchecked.clear()
        call()
        assert device.kernels
        return unchecked

    return by


def expanded(name, axis):
    def change(p):
        x = getattr(p, name)
        if x is None:
            return p
        size = {"mask": p.q.shape, "bias": p.q.shape}.get(name, x.shape)[axis]
        size = p.max_q if axis == 2 and name in ("mask", "bias") else size
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        return p._replace(**{name: x.narrow(axis, 0, 1).expand(shape)}) if x.numel() else p

    return change


def with_int8_keys(p):
    if p.is_packed or p.is_quantized:
        return p
    (k, k_scales), (v, v_scales) = quantize(p.k.detach()), quantize(p.v.detach())
    return p._replace(k=k, v=v, k_scales=k_scales, v_scales=v_scales)


def with_block_mask(p):
    if p.is_packed:
        return p
    cells = torch.zeros(1, 1, -(-p.max_q // 64), -(-p.max_k // 64), dtype=torch.int32)
    return p._replace(mask=None, mask_cells=cells, mask_bits=torch.ones(1, 64, 2).int())


def with_score_function(p):
    if p.is_packed or p.is_paged:
        return p
    score_mod = patterns.temperature(patterns.Setting(heads=p.heads))
    return with_score_mod(p._replace(softcap=0.0), score_mod)[0]


CHANGES = {
    **{f"{name} repeats on {n}": expanded(name, n) for name in "qkv" for n in range(3)},
    **{f"{name} repeats on {n}": expanded(name, n) for name in ("mask", "bias") for n in (1, 2)},
    "tiny scale": lambda p: p._replace(scale=1e-35),
    "large scale": lambda p: p._replace(scale=1.0),
    "deterministic": lambda p: p._replace(deterministic=True),
    "high": lambda p: p._replace(precision="high"),
    "int8": lambda p: p._replace(precision="int8"),
    "block mask": with_block_mask,
    "score function": with_score_function,
    "int8 keys": with_int8_keys,
}
LIMITS = conformance.Limits(head_dim=64, length=193, heads=4)


def case(*features, **sizes):
    return conformance.Case(torch.float16, features=features, **sizes)


@settings(max_examples=60)
@given(
    st.integers(0, 10**6).map(lambda seed: conformance.random_case(LIMITS, seed)),
    st.sets(st.sampled_from(list(CHANGES)), max_size=3),
)
@example(case(("lse", "on")), set())
@example(case(), {"k repeats on 0"})
@example(case(), {"q repeats on 1"})
@example(case(), {"tiny scale"})
@example(case(), {"int8"})
@example(case(queries=20), {"int8"})
@example(case(("bias", "full")), {"bias repeats on 2"})
@example(case(("mask", "keys")), {"mask repeats on 1"})
@example(case(("layout", "packed")), {"k repeats on 2"})
def test_no_launch_compiles_what_its_check_did_not(compiled, case, changes):
    call = conformance.make_call(case)
    problem = call.problem()._replace(backend="triton")
    for name in filter(changes.__contains__, CHANGES):
        problem = CHANGES[name](problem)
    tensors = [getattr(problem, name) for name in Wanted._fields]
    wanted = Wanted._make(x is not None and x.requires_grad for x in tensors)
    has_backward = not (problem.is_paged or problem.is_quantized or problem.precision == "int8")

    @torch.no_grad()
    def passes():
        result = choice.forward(problem, any(wanted))
        if any(wanted) and has_backward:
            d_lse = result.stats[0] if call.use_lse else None
            choice.backward(problem, result, call.d_out, d_lse, wanted)

    assert compiled(passes) == []


def test_triton_s_decode_is_checked_with_one_split_and_with_several(interpreted_card):
    from fastattn.kernels import decode

    q, splits, count = torch.randn(1, 1, 1, 16), [], decode.count_programs

    def counted(*args):
        splits.append(count(*args)[1])
        return count(*args)

    with mock.patch.object(decode, "count_programs", counted):
        assert selfcheck.find_fault("triton", variants.variant_of(build_problem(q, q, q))) is None
    assert min(splits) == 1 < max(splits)


def test_so_is_that_of_cuda():
    q = torch.randn(1, 1, 1, 16).half()
    with emulate(), mock.patch.object(cuda, "_decode", wraps=cuda._decode) as decode:
        assert selfcheck.find_fault("cuda", variants.variant_of(build_problem(q, q, q))) is None
        splits = [cuda._splits(call.args[1]) for call in decode.call_args_list]
    assert min(splits) == 1 < max(splits)


@pytest.mark.parametrize("kind", [fastattn.KVCache, fastattn.PagedKVCache])
@pytest.mark.parametrize("masked", [False, True])
def test_a_cache_s_step_is_one_variant_before_and_during_capture(kind, masked, monkeypatch):
    """Both sequences fill their pages to the same length, which needs no lengths in eager code."""
    cache, x, seen = kind(2, 1, 1024, 16), torch.randn(2, 1, 256, 16), []
    cache.append(x, x)
    options = {"mask": torch.ones(2, 1, 1, 1024, dtype=torch.bool)} if masked else {}
    monkeypatch.setattr(cache, "_is_on_cpu", False)
    forward = choice.forward
    monkeypatch.setattr(choice, "forward", lambda p, *rest: seen.append(p) or forward(p, *rest))
    for is_recording in (False, True):
        with eager.observed(), mock.patch.object(cache, "_is_recording", return_value=is_recording):
            cache.attend(x[:, :, :1], **options)
    warm_up, captured = map(variants.variant_of, seen)
    assert warm_up == captured


def test_an_option_with_no_sample_is_not_run_unchecked_nor_taken_for_a_timed_one(card):
    variant = variants.Variant(torch.device("cpu"), torch.float16, 16, 16, options=("new",))
    assert "has no sample of new" in verdicts.refusal("triton", INTERPRETER, variant)
    assert tuning.kind_of_variant(variant).work == "unfused"
    assert set(tuning._WORK_OF) <= set(FIELDS)
