"""Which back end each card gets, and which calls a converted model leaves to torch there."""

import pytest
import torch

from fastattn.backends import cards, choice, handover, score_samples, tuning
from fastattn.backends.tuning import Timing, Tuning, kind_of
from fastattn.core.arguments import build_problem
from tests.choice.stand_ins import pretended

FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
# For fp16, bf16 and fp32: the back ends that take it, best first.
ORDERS = {
    "sm_70": ("", "", ""),
    "sm_75": ("cuda", "", ""),
    "sm_80": ("cuda triton", "cuda triton", "triton"),
    "sm_86": ("cuda triton", "cuda triton", "triton"),
    "sm_89": ("cuda triton", "cuda triton", "triton"),
    "sm_90": ("triton cuda", "triton cuda", "triton"),
    "sm_100": ("triton cuda", "triton cuda", "triton"),
    "sm_120": ("triton cuda", "triton cuda", "triton"),
    "gfx942": ("triton", "triton", "triton"),
}


def on_gpu(dtype=FP16, length=512, dim=64, batch=2, grad=False):
    return torch.empty(batch, 4, length, dim, dtype=dtype, device="cuda:0", requires_grad=grad)


@pytest.mark.parametrize("installed", ["triton cuda", "triton", "cuda", ""])
@pytest.mark.parametrize("architecture", ORDERS)
def test_every_card_dtype_and_install_has_a_way(architecture, installed):
    orders = zip((FP16, BF16, FP32, FP64), (*ORDERS[architecture], ""), strict=True)
    with pretended(architecture, installed.split()):
        for dtype, order in orders:
            q, usable = on_gpu(dtype), [name for name in order.split() if name in installed]
            name, why = choice.choose(build_problem(q, q, q))
            assert name == [*usable, "reference"][0], dtype
            assert (handover.why_torch(q, q, q, "unfused") is None) == bool(usable)
            for other in {"triton", "cuda"} - set(usable):
                assert usable or f"the {other} back end cannot run this call" in why
                with pytest.raises(RuntimeError, match=f"the {other} back end cannot run"):
                    choice.choose(build_problem(q, q, q, backend=other))


def test_cuda_leads_on_sm_8x_only_at_the_head_dims_that_were_counted():
    with pretended("sm_86"):
        found = [choice.choose(build_problem(*[on_gpu(dim=dim)] * 3))[0] for dim in (128, 192)]
    assert found == ["cuda", "triton"]


@pytest.mark.parametrize(("architecture", "other"), [("sm_86", "triton"), ("sm_75", "reference")])
def test_cuda_takes_a_block_mask_and_leaves_a_score_function_to_the_next(architecture, other):
    with pretended(architecture):
        q = on_gpu()
        cells, bits = (q.new_empty(x, dtype=torch.int32) for x in ((1, 1, 8, 8), (1, 64, 2)))
        masked = build_problem(q, q, q)._replace(mask_cells=cells, mask_bits=bits)
        assert choice.choose(masked)[0] == "cuda"
        name, why = choice.choose(
            masked._replace(score_program=score_samples.smooth_program(False))
        )
    assert name == other
    assert "it runs no score function" in why


def test_a_head_dim_that_only_the_missing_back_end_takes():
    with pretended("sm_80", ["cuda"]):
        q = on_gpu(dim=320)
        assert choice.choose(build_problem(q, q, q))[0] == "reference"
        assert "head dims to 256" in handover.why_torch(q, q, q, "masked")


@pytest.mark.parametrize(
    ("inputs", "ours"),
    [
        ({}, "masked unfused"),
        ({"dtype": BF16, "grad": True}, "masked unfused"),
        ({"length": 64}, "unfused"),
        ({"dtype": FP32}, "unfused"),
        ({"dim": 20}, "masked bias unfused"),
        ({"dtype": FP32, "dim": 10}, "dense causal masked bias unfused"),
        ({"dim": 2048}, ""),
    ],
)
def test_an_unmeasured_card_gives_us_only_what_we_win_by_structure(inputs, ours):
    with pretended("sm_90"):
        q, works = on_gpu(**inputs), ("dense", "causal", "masked", "bias", "unfused")
        assert [work for work in works if not handover.why_torch(q, q, q, work)] == ours.split()


def test_amx_keeps_dense_bf16_and_nothing_else(monkeypatch):
    monkeypatch.setattr(handover, "_HAS_AMX", True)
    single = torch.zeros(1, 1, 4, 8)
    half = single.bfloat16()
    assert "AMX" in handover.why_torch(half, half, half, "dense")
    assert handover.why_torch(half, half, half, "masked") is None
    assert handover.why_torch(half, half, half, "causal", 0.1) is None
    assert handover.why_torch(single, single, single, "dense") is None
    with torch.autocast("cpu", torch.bfloat16):
        assert "AMX" in handover.why_torch(single, single, single, "causal")


def measured(work, training, *rows):
    """Each row is a size, then the times of torch, Triton and CUDA C++."""
    kind = kind_of(work, BF16, 64, False, training)
    names = ("torch", "triton", "cuda")
    return [Timing(kind, scores, dict(zip(names, times, strict=False))) for scores, *times in rows]


TIMINGS = [
    *measured("dense", False, (10**5, 1, 3, 2), (10**6, 3, 2, 1), (10**9, 9, 5, 4)),
    *measured("dense", True, (10**5, 3, 1, 2), (10**9, 1, 2, 3)),
    *measured("masked", False, (10**5, 1, 2), (10**9, 1, 2)),
]


@pytest.mark.parametrize("shipped", [False, True])
def test_the_choice_follows_a_stored_tuning(shipped, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "SHIPPED", tmp_path)
    with pretended("sm_90"):
        q, small, trained = on_gpu(), on_gpu(length=128), on_gpu(grad=True)
        card = cards.at(q.device)
        path = tmp_path / "pretend-sm_90.json" if shipped else tuning.path_for(card)
        Tuning(card, {}, [], TIMINGS).save(path)
        assert choice.choose(build_problem(q, q, q)) == (
            "cuda",
            "fastattn tune measured it on this card",
        )
        assert choice.choose(build_problem(q, q, q), with_stats=True)[0] == "triton"
        assert choice.choose(build_problem(q, q, q, causal=True))[0] == "triton"
        assert handover.why_torch(q, q, q, "dense") is None
        assert "measured torch faster" in handover.why_torch(small, small, small, "dense")
        assert "measured torch faster" in handover.why_torch(trained, q, q, "dense")
        assert "measured torch faster" in handover.why_torch(q, q, q, "dense", dropout_p=0.1)
        assert "measured torch faster" in handover.why_torch(q, q, q, "masked")
        assert "no tiles to skip" in handover.why_torch(q, q, q, "causal")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "[]",
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"torch": 9', '"torch": "9"'),
        lambda text: text.replace('"cuda": 4', '"cuda": -4'),
    ],
)
def test_a_damaged_tuning_is_named_and_ignored(damage):
    with pretended("sm_90"):
        q = on_gpu()
        card = cards.at(q.device)
        path = tuning.path_for(card)
        Tuning(card, {}, [], TIMINGS).save(path)
        path.write_text(damage(path.read_text()))
        with pytest.warns(UserWarning, match="tuning.json is not a result of fastattn tune"):
            assert choice.choose(build_problem(q, q, q))[0] == "triton"


def test_the_compiler_traces_the_rule_for_a_gpu_without_guarding_lengths(monkeypatch):
    monkeypatch.setattr(cards, "at", lambda device: cards.Card("Pretend", "sm_90"))
    monkeypatch.setattr(handover.verdicts, "refusal", lambda *args: None)
    graphs = []

    @torch.compile(fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    def is_left(q, work):
        return q + bool(handover._why_torch_on_a_gpu(q, q, q, work, 0.0))

    for length in (3, 500):
        q = torch.zeros(2, 4, length, 64, dtype=FP16)
        assert is_left(q, "dense").all()
        assert not is_left(q, "masked").any()
    assert len(graphs) == 2
