"""What nvcc makes of the kernels. The sample compiles a few variants, and --full all of them."""

import functools

import pytest

from benchmarks.gpu_counts.cuda_kernels import (
    PARTIAL_TILE,
    TILED_KERNELS,
    KernelTraits,
    compile_kernel,
    count,
    main_loop,
)
from benchmarks.gpu_counts.peers import FLASH_ATTENTION_2
from tests.cuda import building

# The matrix products of a kernel, each of which takes dim / 2 m16n8k16 for 1,024 scores.
PRODUCTS = {"forward": 2, "decode": 2, "key_gradients": 5, "query_gradients": 3}


@functools.cache
def compiled(name, architecture, everything=False):
    building.nvcc()
    element = "BFloat16" if architecture >= 80 else "Half"
    if name == "decode":
        variants = [KernelTraits(element, 128, True)]
    else:
        variants = [
            KernelTraits(element, dim, False)
            for dim in ((64, 128) if architecture == 80 else (128,))
        ]
    folder = building.BUILD / ("all" if everything else "sample")
    with building.lock():
        kernels = compile_kernel(name, architecture, None if everything else variants, folder)
    assert len(kernels) == (2 * (3 if name == "decode" else 9) if everything else len(variants))
    # On sm_75 the bf16 kernels are empty.
    return {v: kernel for v, kernel in kernels.items() if architecture >= 80 or v.element == "Half"}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("architecture", [75, 80, 90])
@pytest.mark.parametrize(
    "everything", [False, pytest.param(True, marks=pytest.mark.full)], ids=["sample", "all"]
)
def test_a_main_loop_wastes_no_product_spills_nothing_and_copies_ahead(
    name, architecture, everything
):
    for variant, kernel in compiled(name, architecture, everything).items():
        loop = main_loop(kernel)
        assert 0 < count(kernel).products <= PRODUCTS[name] * variant.dim / 2, variant
        assert loop.spills == 0, variant
        if architecture >= 80:
            assert loop.asynchronous_copies >= 2, variant
            assert not any(i.mnemonic.startswith("LDG.E.128") for i in loop.trip), variant


@pytest.mark.parametrize(("name", "step"), [("forward", "forward"), ("key_gradients", "backward")])
def test_no_more_instructions_than_flash_attention_2(name, step):
    for variant, kernel in compiled(name, 80).items():
        ours, theirs = count(kernel), FLASH_ATTENTION_2[step, variant.dim]
        assert ours.products == theirs.products
        assert ours.instructions <= theirs.instructions


@pytest.mark.parametrize("name", TILED_KERNELS)
def test_a_partly_masked_tile_costs_less_than_half_as_much_again(name):
    for kernel in compiled(name, 80).values():
        assert 1 < count(kernel, PARTIAL_TILE).instructions / count(kernel).instructions < 1.5
