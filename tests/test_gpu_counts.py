"""The reader of machine code, on listings small enough to count by eye."""

import pytest

from benchmarks.gpu_counts import main_loops, miscompiles, parse_kernels


def assemble(*lines):
    listing = "".join(f"/*{16 * n:04x}*/  {line} ;\n" for n, line in enumerate(lines))
    (kernel,) = parse_kernels(f"Function : example\n{listing}")
    return kernel


def test_a_trip_takes_the_copies_and_leaves_the_rare_work():
    kernel = assemble(
        "MOV R0, RZ",
        "MOV R1, RZ",  # the outer loop
        "LDSM.16.M88.4 R4, [R0]",  # the inner loop
        "@P0 BRA 0x50",
        "LDGSTS.E.128 [R0], [R2.64]",
        "@P1 BRA 0x80",
        "STL [R1], R4",
        "FADD R4, R4, R4",
        "HMMA.16816.F32.BF16 R8, R4, R6, R8",
        "HMMA.1688.F32 R8, R4, R6, R8",
        "@P2 BRA 0x20",
        "@P3 BRA 0x10",
        "FADD R4, R4, R4",  # a loop with no products
        "@P4 BRA 0xc0",
        "EXIT",
    )
    (loop,) = main_loops(kernel)
    assert loop.counts(scores=512) == (14, 3, 2)
    assert (loop.asynchronous_copies, loop.spills, loop.opcodes["FADD"]) == (1, 1, 0)
    assert main_loops(kernel, through="FADD")[0].opcodes["FADD"] == 1


DESCRIPTOR = "UMOV UR6, 0x1", "UMOV UR7, 0x40000040"
PRODUCT = "HGMMA.64x64x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x0"


def test_sound_wgmma_passes_and_counts_by_its_width():
    kernel = assemble(*DESCRIPTOR, PRODUCT, WAIT, "MOV R5, RZ", "@P0 BRA 0x20", "EXIT")
    assert miscompiles(kernel) == []
    assert main_loops(kernel)[0].products == 8


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([DESCRIPTOR[0], PRODUCT, WAIT], "reads UR7"),
        ([*DESCRIPTOR, PRODUCT, "MOV R5, RZ", WAIT], "overwrites R5"),
        ([*DESCRIPTOR, "MOV R5, RZ", PRODUCT, "@P0 BRA 0x20", WAIT], "overwrites R5"),
        ([*DESCRIPTOR, PRODUCT, "WARPGROUP.DEPBAR.LE gsb0, 0x1", "MOV R7, RZ"], "overwrites R7"),
        (
            [
                "UMOV UR8, 0x1",
                "UIADD3 UR6, UP0, UR8, 0x2, URZ",
                "UIADD3.X UR7, UR8, 0x40000040, URZ, UP0, !UPT",
                PRODUCT,
            ],
            "both halves",
        ),
    ],
)
def test_planted_miscompiles_are_found(lines, message):
    (finding,) = miscompiles(assemble(*lines, "EXIT"))
    assert message in finding
