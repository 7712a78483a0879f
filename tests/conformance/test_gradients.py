import contextlib

import pytest
import torch

import fastattn
from fastattn.conformance import Case, make_call
from tests.conformance.every_target import each_target

TABLES = (("bias", "shared"), ("relative_bias", "near"), ("sinks", "on"))
THE_REST = (("causal", "on"), ("softcap", "on"), ("alibi_slopes", "heads"), ("dropout_p", "on"))


def trained(call):
    tables = {n: x for n, x in call.options.items() if getattr(x, "requires_grad", False)}
    return {"q": call.q, "k": call.k, "v": call.v, **tables}


@each_target(lambda target: torch.float64 in target.limits.dtypes)
@pytest.mark.parametrize("features", [(), TABLES + THE_REST], ids=["plain", "everything"])
def test_gradcheck(target, launches, features):
    call = make_call(Case(torch.float64, 2, 2, 1, 5, 7, 3, 2, features))
    inputs = {name: x.detach().double().requires_grad_() for name, x in trained(call).items()}

    def attend(*tensors):
        torch.manual_seed(0)
        arguments = call.options | dict(zip(inputs, tensors, strict=True))
        return fastattn.attention(**arguments, return_lse=True, backend=target.backend)

    assert torch.autograd.gradcheck(attend, tuple(inputs.values()), fast_mode=True)
    assert launches() > 0


@contextlib.contextmanager
def repeatable(device):
    """The CPU needs no asking, but with one thread it could show no race."""
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.use_deterministic_algorithms(device != "cpu")
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(threads)


@each_target(lambda target: not target.emulated and target.backend != "reference")
@pytest.mark.parametrize("features", [(), TABLES + THE_REST], ids=["plain", "everything"])
@pytest.mark.parametrize(("batch", "heads"), [(1, 1), (3, 4)])
def test_gradients_repeat_bit_for_bit(target, launches, features, batch, heads):
    call = make_call(
        Case(torch.bfloat16, batch, heads, 1, 500, 700, 32, 32, features), target.device
    )

    def run():
        torch.manual_seed(0)
        out = fastattn.attention(call.q, call.k, call.v, **call.options, backend=target.backend)
        return out, *torch.autograd.grad(out, list(trained(call).values()), call.d_out)

    with repeatable(target.device):
        first = run()
        for _ in range(3):
            assert all(map(torch.equal, run(), first))
    assert launches() > 0
