"""Switches nest in any order, and the last to end leaves torch and transformers as they were."""

import asyncio
import copy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError, checkpoint

import fastattn
from fastattn import sdpa
from fastattn.host import changes
from tests.dropin.test_patch import Mixer, ran

X = torch.randn(1, 2, 9, 8)


@pytest.fixture(autouse=True)
def _disable():
    yield
    fastattn.disable()


def is_ours():
    """Our dropout drops other entries than torch's."""
    results = []
    for attend in F.scaled_dot_product_attention, fastattn.scaled_dot_product_attention:
        torch.manual_seed(0)
        results.append(attend(X, X, X, dropout_p=0.5))
    return torch.equal(*results)


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_the_last_unpatch_and_disable_leave_torch_and_transformers_as_they_were():
    program = "from tests.dropin import as_they_were; as_they_were.main()"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)


def test_a_kernel_stays_in_the_dispatcher_only_while_another_thread_could_be_in_it():
    removed, stop, started = mock.Mock(), [], threading.Event()
    change = changes.Change("a test's", lambda x: (x.aten_library(), x.on_undo(removed)))

    def spin():
        started.set()
        while not stop:
            pass

    change.hold(mock.sentinel.holder)
    changes.release(mock.sentinel.holder)
    thread = threading.Thread(target=spin)
    thread.start()
    started.wait()
    changes.undo_unused()
    stop.append(True)
    thread.join()
    assert not removed.called
    with mock.patch.object(changes, "other_threads_sleep", return_value=True):
        changes.undo_unused()
    assert removed.called


def test_blocks_end_in_any_order():
    first, second = fastattn.override_sdpa(), fastattn.override_sdpa()
    first.__enter__(), second.__enter__()
    first.__exit__()
    fastattn.disable()
    assert is_ours()
    assert not in_a_thread(is_ours)
    second.__exit__()
    assert not is_ours()


def test_each_asyncio_task_has_its_own_block():
    block = fastattn.override_sdpa()

    async def request(turns):
        with block:
            for _ in range(turns):
                await asyncio.sleep(0)
            inside = is_ours()
        return inside, is_ours()

    async def bystander():
        return is_ours()

    async def serve():
        return await asyncio.gather(request(1), request(3), bystander())

    assert asyncio.run(serve()) == [(True, False), (True, False), False]
    assert not is_ours()


def test_the_compilers_cache_tag_follows_the_switches_of_every_thread():
    def tag():
        return torch.compiler.config.cache_key_tag

    with torch.compiler.config.patch(cache_key_tag="mine"):
        in_a_thread(partial(fastattn.enable, "int8"))
        assert (tag(), in_a_thread(tag)[-14:]) == ("mine+fastattn-int8", "+fastattn-int8")
        with fastattn.override_sdpa():
            in_a_thread(fastattn.disable)
            assert tag() == "mine+fastattn-default"
        assert tag() == "mine"


def gradient(function, between=tuple):
    x = torch.linspace(-2, 2, 288).view(2, 9, 16).requires_grad_()
    torch.manual_seed(1)
    loss = function(x).square().sum()
    between()
    loss.backward()
    return x.grad


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("before", ["nothing", "a patch elsewhere", "enable", "int8"])
def test_a_checkpoint_is_recomputed_as_it_ran_whatever_is_switched(before, dropout, reentrant):
    module, is_on = Mixer(dropout), before in ("enable", "int8")
    elsewhere = fastattn.patch(Mixer()) if before == "a patch elsewhere" else Mixer()
    if is_on:
        fastattn.enable("int8" if before == "int8" else None)
    expected = gradient(module)
    saved = partial(checkpoint, module, use_reentrant=reentrant)
    assert torch.equal(gradient(saved, fastattn.disable if is_on else fastattn.enable), expected)
    fastattn.unpatch(elsewhere)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("between", [fastattn.patch, fastattn.unpatch])
@pytest.mark.parametrize("kind", [Mixer, partial(nn.TransformerEncoderLayer, 16, 2, 8)])
def test_a_patch_between_the_passes_is_refused_where_it_would_change_dropout(
    kind, between, reentrant
):
    module = kind(0.5) if between is fastattn.patch else fastattn.patch(kind(0.5))
    with pytest.raises(RuntimeError if reentrant else CheckpointError, match="heckpoint"):
        gradient(partial(checkpoint, module, use_reentrant=reentrant), partial(between, module))


def test_another_librarys_checkpoint_survives_disable():
    module = Mixer(0.5)

    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x, ctx.state = x.detach(), torch.get_rng_state()
            ctx.out = module(x)
            return ctx.out.clone()

        @staticmethod
        def backward(ctx, d_out):
            torch.set_rng_state(ctx.state)
            with torch.enable_grad():
                out = module(ctx.x.requires_grad_())
            assert_close(out, ctx.out)
            return torch.autograd.grad(out, ctx.x, d_out)

    gradient(Recomputed.apply, fastattn.enable)
    gradient(Recomputed.apply)
    gradient(Recomputed.apply, fastattn.disable)


def wrap_forward(module):
    inner = module.forward
    module.forward = lambda *args, **kwargs: inner(*args, **kwargs)


@pytest.mark.parametrize("order", ["wrap, patch", "patch, wrap"])
@pytest.mark.parametrize("kind", ["caller", "torch's module"])
def test_a_wrapped_forward_follows_patch_and_unpatch(kind, order):
    module, x = Mixer() if kind == "caller" else nn.MultiheadAttention(16, 2), torch.randn(2, 9, 16)
    inputs = (x,) if kind == "caller" else (x, x, x, None, False)
    expected = copy.deepcopy(module)(*inputs)
    for step in order.split(", "):
        wrap_forward(module) if step == "wrap" else fastattn.patch(module)
    for backend in ("cpu", "torch"):
        found, backends = ran(module, *inputs)
        assert backends == [backend]
        assert_close(found, expected)
        fastattn.unpatch(module)


def test_a_bug_of_ours_is_not_taken_for_a_refusal():
    fastattn.enable()
    with (
        mock.patch.object(sdpa, "from_options", side_effect=TypeError("a bug")),
        pytest.raises(TypeError, match="a bug"),
    ):
        F.scaled_dot_product_attention(X, X, X)
