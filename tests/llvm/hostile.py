"""A setting in which native code that strays from its arrays crashes or computes NaN."""

import contextlib
import ctypes
import mmap
import sys
from unittest import mock

import numpy as np

from graphc.ir.program import Column
from graphc.llvm.runtime import session

PAGE = mmap.PAGESIZE
POISON = 0xFF
"""As a float it is NaN, and as an index it is the row before the first."""


def _forbid(page):
    address, size = ctypes.c_void_p(page), ctypes.c_size_t(PAGE)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, before)
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def guarded(array, at_end=True):
    """A copy that touches a page which cannot be read or written: after its end, or before it."""
    inner = -(-array.nbytes // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), np.uint8)
    for start in (0, PAGE + inner):
        _forbid(memory.ctypes.data + start)
    first = PAGE + (inner - array.nbytes if at_end else 0)
    copy = memory[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@contextlib.contextmanager
def hostile_memory(at_end=True):
    """Guard pages round inputs, outputs and work space. Scratch is NaN before every block."""
    run, grow = session.NativeSession.run, session.NativeSession._grow

    def guarded_run(self, block, outputs):
        plan = self._program.memory
        self._block[plan.header + plan.scratch :] = POISON
        for buffer, offset in plan.offsets.items():
            if 0 in buffer.shape:  # its spare row is promised to stay zero
                self._block[plan.header + offset :][: buffer.row_bytes] = 0
        self._arena[:] = POISON
        data = {
            port.name: Column(guarded(block.data[port.name].take(port.buffer.dtype), at_end))
            for port in plan.arrays
            if port.role == "data"
        }
        bounds = {axis: guarded(np.asarray(edges), at_end) for axis, edges in block.bounds.items()}
        copies = {name: guarded(array, at_end) for name, array in outputs.items()}
        for copy in copies.values():
            copy.reshape(-1).view(np.uint8)[:] = 1 if copy.dtype == bool else POISON
        run(self, block._replace(data=data, bounds=bounds), copies)
        for name, copy in copies.items():
            outputs[name][...] = copy

    def poisoned_grow(self, needed):
        grow(self, needed)
        self._arena[:] = POISON

    def guarded_bytes(size):
        return guarded(np.zeros(-(-size // 64) * 64, np.uint8), at_end)

    with (
        mock.patch.object(session.NativeSession, "run", guarded_run),
        mock.patch.object(session.NativeSession, "_grow", poisoned_grow),
        mock.patch.object(session, "aligned_bytes", guarded_bytes),
    ):
        yield
