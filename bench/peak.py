"""The machine's peak float32 rate: independent multiply-adds in registers, on every core."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

from contenders import CORES, least_time

from graphc.llvm.emit.builder import Function, Local, Module
from graphc.llvm.runtime import jit

CHAINS, STEPS = 12, 5_000_000


def peak_flops():
    module = Module(jit.target(), jit.target().core.vector_bytes)
    lanes = module.vector_bytes // 4
    fn = Function(module, ["float"], "float")
    x = fn.parameters[0].splat(lanes)
    chains = [Local(x + i) for i in range(CHAINS)]
    for _ in fn.range(0, STEPS):
        for chain in chains:
            chain.set(chain.get().fma(x, x))
    total = sum(chain.get() for chain in chains)
    fn.leave(sum(total.lane(lane) for lane in range(lanes)))
    module.define(fn, "spin", export=True)
    library = jit.load(module, ["spin"])
    spin = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(library["spin"])
    with ThreadPoolExecutor(CORES) as threads:
        seconds = least_time(lambda: list(threads.map(spin, [0.5] * CORES)), rounds=200)
    return 2 * lanes * CHAINS * STEPS * CORES / seconds
