"""LLVM mode as it is on other CPUs."""

import contextlib
import itertools
import os
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np

import graphc as gx
from graphc.llvm.plan.machine import INSTRUCTION_SETS, Target
from graphc.llvm.plan.memory import Word
from graphc.llvm.runtime import jit, pool, session

RUNNER = Path(__file__).with_name("arm_runner.c")


class _AsWideAsAvx512(Target):
    """It gets the same schedules and IR, and LLVM splits the vectors to fit the host."""

    core = INSTRUCTION_SETS["avx512"].core


def instruction_set(name):
    """A context in which LLVM mode generates code for it, or None if that could not be run."""
    try:
        with mock.patch.dict(os.environ, GRAPHC_ISA=name):
            jit.target()
    except gx.BackendError:
        if name != "avx512":
            return None
        wide = _AsWideAsAvx512(*jit.target())
        return mock.patch.object(jit, "target", lambda: wide)
    return mock.patch.dict(os.environ, GRAPHC_ISA=name)


@contextlib.contextmanager
def emulated_arm(folder):
    """Code is compiled for AArch64 and run under qemu-user, on one thread."""
    numbers = itertools.count()

    def link(module, names):
        program = folder / f"program{next(numbers)}"
        program.with_suffix(".o").write_bytes(jit.object_code(module))
        sources = [RUNNER, program.with_suffix(".o"), "-lm"]
        subprocess.run(
            ["aarch64-linux-gnu-gcc", "-w", "-static", *sources, "-o", program], check=True
        )
        return {"run": 0, "path": program}

    def call(self):
        def entry(_address):
            arrays = {0: self._block, int(Word.ARENA): self._arena} | self._bound
            header = np.array([len(arrays), *(n for w, a in arrays.items() for n in (w, a.nbytes))])
            path = folder / "memory"
            path.write_bytes(b"".join(a.tobytes() for a in (header, *arrays.values())))
            command = ["qemu-aarch64", self._program._library["path"], path, str(int(Word.POLL))]
            status = int(subprocess.run(command, check=True, capture_output=True).stdout)
            after, start = np.fromfile(path, np.uint8), header.nbytes
            for array in arrays.values():
                if array.flags.writeable:
                    array.reshape(-1).view(np.uint8)[:] = after[start : start + array.nbytes]
                start += array.nbytes
            return status

        self._program.entry = entry
        real_call(self)

    real_call = session.NativeSession._call
    with (
        mock.patch.object(jit, "target", lambda: INSTRUCTION_SETS["neon"]),
        mock.patch.object(jit, "load", link),
        mock.patch.object(session.NativeSession, "_call", call),
        mock.patch.object(session.NativeSession, "_call_with_threads", call),
        # These need native code that works inside this process.
        mock.patch.object(session.NativeSession, "borrower", lambda self, inputs: None),
        mock.patch.object(pool, "shared_pool", mock.Mock),
    ):
        yield
