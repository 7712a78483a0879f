"""Executes launches of Triton's GPU IR (TTGIR) on host memory. No other module uses ttsem.

ttsem needs Python 3.12, so this is a program of its own, with no torch. It reads pickled
launches, and answers each with the buffers as the kernel left them, or with what went wrong.
"""

import functools
import pickle
import re
import sys
import tempfile
import traceback

import numpy as np
from triton._C import libtriton
from ttsem import Interp, Memory, mlir, ops, pidraces, values
from ttsem.ir_types import Type

# ttsem declines inline PTX. These meanings are ours, from the PTX manual.
_PTX = {
    "mov.b32 $0, $1;": lambda x: x,
    "shl.b32 $0, -1, $1;": lambda n: np.where(n.astype(np.uint32) < 32, -1 << (n & 31), 0),
    "{.reg .pred p; setp.ne.b32 p, $2, 0; selp.f32 $0, $1, 0fFF800000, p;}": (
        lambda score, visible: np.where(visible != 0, score, -np.inf)
    ),
}
_LOAD = re.compile(r"ld\.global\.nc\.[bu](\d+) \$0, \[\$1\];")
_OLD_DESCRIPTOR = re.compile(r"tensordesc<tensor<([^<>]*)>>")  # as Triton 3.6 spells the type


def _inline_ptx(interp, op, operands):
    text, operands = op.attrs["asm_string"], [np.asarray(x) for x in operands]
    if load := _LOAD.fullmatch(text):
        result = interp.memory.load(operands[0], None, None, np.dtype(f"uint{load[1]}"))
    else:
        result = _PTX[text](*operands)
    return [np.asarray(result).astype(values.to_numpy(op.result_types[0]))]


def _fma(interp, op, operands):
    """fp64 holds the product of two fp32 exactly. ttsem's own takes fractions, one by one."""
    x, y, z = (np.asarray(operand) for operand in operands)
    assert x.dtype == np.float32
    return [np.asarray(x.astype(np.float64) * y + z).astype(np.float32)]


ops.OPS.update({"tt.elementwise_inline_asm": _inline_ptx, "math.fma": _fma})


class _Memory(Memory):
    def atomic(self, kind, addresses, terms, mask, sem="acq_rel", codec=None):
        """ttsem adds lane by lane, which would take most of a backward pass's time."""
        flat = np.ravel(addresses)
        is_whole = mask is None or np.all(mask)
        if kind != "fadd" or codec or not is_whole or len(np.unique(flat)) < len(flat):
            return super().atomic(kind, addresses, terms, mask, sem, codec)
        self._log("a", flat, terms.itemsize, None)
        old = self._read(flat, terms.dtype)
        self._write(flat, old + np.ravel(terms))
        return old.reshape(np.shape(addresses))


@functools.lru_cache(32)
def _parse(text):
    """ttsem reads only MLIR's generic form, in which it can make Triton 3.8 print."""
    mlir.enable_generic_printing()
    context = libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    libtriton.nvidia.load_dialects(context)
    with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
        file.write(_OLD_DESCRIPTOR.sub(r"tensordesc<\1>", text))
        file.flush()
        return mlir.parse(str(libtriton.ir.parse_mlir_module(file.name, context)))


def execute(text, name, programs, arguments, buffers):
    """`buffers` has bytes by their address. An argument is a number, or a descriptor's fields."""
    module, memory = _parse(text), _Memory()
    for address, content in buffers.items():
        memory.register(address, np.frombuffer(content, np.uint8))
    memory.access_budget = sys.maxsize  # past it, races would go unchecked
    memory.trace()
    parameters = module.funcs[name].regions[0].blocks[0].args
    given = [_value(x, of_type) for x, (_, of_type) in zip(arguments, parameters, strict=True)]
    with np.errstate(all="ignore"):
        Interp(module, memory, (programs, 1, 1)).run_grid(name, given)
    if race := pidraces.find_race(_accesses_to_written(memory.access_log, buffers)):
        raise RuntimeError(f"programs race: {race}")
    return buffers


def _value(argument, of_type):
    if isinstance(argument, dict):
        element = Type("float", width=16, name=argument.pop("element"))
        return values.Descriptor(**argument, elem=element)
    return np.array(argument, values.to_numpy(of_type))


def _accesses_to_written(log, buffers):
    """Most accesses read inputs, which cannot race, and the search sorts every byte."""
    starts = sorted(buffers)

    def buffers_of(addresses):
        return set(np.searchsorted(starts, (addresses.min(), addresses.max()), "right"))

    touched = [buffers_of(entry[3]) for entry in log]
    written = {n for entry, ns in zip(log, touched, strict=True) if entry[1] != "r" for n in ns}
    return [entry for entry, ns in zip(log, touched, strict=True) if len(ns) > 1 or ns & written]


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        try:
            answer = execute(**pickle.load(sys.stdin.buffer))
        except Exception:
            answer = traceback.format_exc(limit=-3)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()
