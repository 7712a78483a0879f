"""Most tests here are about plumbing. They run in fp64, where a slip stands far above rounding."""

import contextlib
from unittest import mock

import torch

from fastattn import backends
from fastattn.backends import events
from fastattn.core.arguments import build_problem
from fastattn.layers import planned
from fastattn.reference import chunked


def randn(*shape, grad=False):
    return torch.randn(shape, dtype=torch.float64, requires_grad=grad)


def qkv(batch=2, heads=4, kv_heads=2, queries=7, keys=9, dim=8, value_dim=6, grad=True):
    return (
        randn(batch, heads, queries, dim, grad=grad),
        randn(batch, kv_heads, keys, dim, grad=grad),
        randn(batch, kv_heads, keys, value_dim, grad=grad),
    )


def naive(q, k, v, return_lse=False, **options):
    """The formula as ordinary tensor operations, which torch differentiates and maps by itself."""
    problem = build_problem(q, k, v, **options)
    out, stats = chunked.attend(problem, q.dtype)
    return (out, stats.sum(0)) if return_lse else out


def with_gradients(outputs, inputs):
    """The outputs, then the gradients of a fixed uneven sum of them."""
    outputs = [outputs] if torch.is_tensor(outputs) else [o for o in outputs if o is not None]
    loss = sum((o * torch.arange(o.numel()).view(o.shape).cos().to(o)).sum() for o in outputs)
    return *outputs, *torch.autograd.grad(loss, list(inputs), materialize_grads=True)


@contextlib.contextmanager
def watch_kernels():
    """Records the attention calls of the CPU back end. Fused layers then make theirs one by one."""
    cpu, spy = backends.load("cpu"), mock.Mock()
    spy.forward.side_effect, spy.backward.side_effect = cpu.forward, cpu.backward
    spy.weights.side_effect = cpu.weights

    def forward(*args, **kwargs):
        is_first_use = events._is_muted.get()
        return (spy.forward.side_effect if is_first_use else spy.forward)(*args, **kwargs)

    no_plans = mock.Mock(**{"call.return_value": None})
    with (
        mock.patch.multiple(cpu, forward=forward, backward=spy.backward, weights=spy.weights),
        mock.patch.multiple(planned, _DENSE=no_plans, _PACKED=no_plans),
    ):
        yield spy


def problems(spy):
    return [call.args[0] for call in spy.forward.call_args_list]


def passes(spy):
    return spy.forward.call_count, spy.backward.call_count


class Doubled(torch.nn.MultiheadAttention):
    """patched_v1.pt names this class."""

    def forward(self, *args, **kwargs):
        return 2 * super().forward(*args, **kwargs)[0], None
