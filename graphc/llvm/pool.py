"""The process's worker threads. They are Python threads, which spend their time in native code."""

from __future__ import annotations

import atexit
import ctypes
import os
import queue
import threading

from graphc.llvm import jit
from graphc.llvm.buffers import aligned_bytes
from graphc.llvm.runtime import POOL_WORDS, PoolWord, pool_module
from graphc.llvm.threads import get_num_threads, usable_cores


class Pool:
    """Serves one native call at a time. Another runs on its own thread, with the same result."""

    def __init__(self) -> None:
        self._library = jit.load(pool_module(jit.target()), ["dispatch", "serve"])
        self.dispatch = self._library["dispatch"]
        self._words = aligned_bytes(8 * POOL_WORDS).view("int64")
        self.address = self._words.ctypes.data
        self._workers: list[tuple[threading.Thread, queue.SimpleQueue[bool]]] = []
        self._owners: dict[None, object] = {}
        self._process = os.getpid()
        atexit.register(self._stop)

    def acquire(self, owner: object) -> bool:
        """Wake the workers, unless they are taken. Always follow it with `release`."""
        # More threads than cores would only wait for each other.
        threads = min(get_num_threads(), usable_cores())
        if threads == 1 or self._owners.setdefault(None, owner) is not owner:
            return False
        while len(self._workers) < threads - 1:
            bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
            arguments = (len(self._workers) + 1, bell)
            thread = threading.Thread(
                target=self._serve, args=arguments, name="graphc", daemon=True
            )
            thread.start()
            self._workers.append((thread, bell))
        self._words[PoolWord.THREADS], self._words[PoolWord.ACTIVE] = threads, 1
        for _, bell in self._workers[: threads - 1]:
            if bell.empty():
                bell.put(True)
        return True

    def release(self, owner: object) -> None:
        if self._owners.get(None) is owner:
            self._words[PoolWord.ACTIVE] = 0
            del self._owners[None]

    def _serve(self, number: int, bell: queue.SimpleQueue[bool]) -> None:
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self._library["serve"])
        while bell.get():
            serve(self.address, number)

    def _stop(self) -> None:
        """No worker may be in native code when the interpreter frees it."""
        if os.getpid() == self._process:
            self._words[PoolWord.ACTIVE] = 0
            for thread, bell in self._workers:
                bell.put(False)
                thread.join()


_pools: dict[int, Pool] = {}


def shared_pool() -> Pool:
    """One for each process, since a forked child has none of its parent's threads."""
    process = os.getpid()
    return _pools.get(process) or _pools.setdefault(process, Pool())
