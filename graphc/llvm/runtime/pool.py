"""The process's worker threads. They are Python threads, which spend their time in native code."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable

from graphc.llvm.emit.pool import POOL_WORDS, PoolWord, pool_module
from graphc.llvm.runtime import jit
from graphc.llvm.runtime.buffers import aligned_bytes
from graphc.llvm.runtime.threads import get_num_threads, usable_cores

_Task = Callable[[int], object]
"""What a worker is woken for. It takes the worker's number."""
_WAKING_SECONDS = 0.1
"""Not every system ends a wait when a signal comes."""


def most_threads() -> int:
    return min(get_num_threads(), usable_cores())  # more would only wait for each other


class Pool:
    """Serves one call at a time. Another runs on its own thread, with the same result."""

    def __init__(self) -> None:
        self._library = jit.load(pool_module(jit.target()), ["dispatch", "serve"])
        self.dispatch = self._library["dispatch"]
        memory = aligned_bytes(8 * POOL_WORDS)
        self.address, self.words = memory.ctypes.data, memory.data.cast("q")
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self._library["serve"])
        self._serve: _Task = functools.partial(serve, self.address)
        self._workers: list[tuple[threading.Thread, queue.SimpleQueue[_Task]]] = []
        self._owners: dict[None, object] = {}
        self._process = os.getpid()
        atexit.register(self._stop)

    def acquire(self, owner: object) -> int:
        """Wake the workers, unless they are taken, and count the threads. `release` must follow."""
        threads = most_threads()
        if threads == 1 or self._owners.setdefault(None, owner) is not owner:
            return 1
        self.words[PoolWord.ACTIVE] = 1
        return self._ring(threads, self._serve)

    def release(self, owner: object) -> None:
        if self._owners.get(None) is owner:
            self.words[PoolWord.ACTIVE] = 0
            del self._owners[None]

    def together(self, work: Callable[[], None], threads: int) -> None:
        """Call `work` here, and on each worker that wakes before that ends. Then wait for those."""
        turns = [threading.Lock() for _ in range(threads - 1)]

        def join_in(number: int) -> None:
            if turns[number - 1].acquire(blocking=False):
                try:
                    work()
                finally:
                    turns[number - 1].release()

        self._ring(threads, join_in)
        work()
        for turn in turns:
            while not turn.acquire(timeout=_WAKING_SECONDS):
                pass

    def _ring(self, threads: int, task: _Task) -> int:
        """Wake so many, the caller included, or as many as there can be."""
        with contextlib.suppress(RuntimeError):  # Python is ending, or has no thread to give
            while (number := len(self._workers) + 1) < threads:
                self._start_worker(number)
        workers = self._workers[: threads - 1]
        for _, bell in workers:
            if not bell.empty():  # its caller has managed without the worker
                with contextlib.suppress(queue.Empty):
                    bell.get_nowait()
            bell.put(task)
        return len(workers) + 1

    def _start_worker(self, number: int) -> None:
        bell: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        thread = threading.Thread(
            target=self._answer, args=(number, bell), name="graphc", daemon=True
        )
        thread.start()
        self._workers.append((thread, bell))

    def _answer(self, number: int, bell: queue.SimpleQueue[_Task]) -> None:
        while not self.words[PoolWord.CLOSED]:
            bell.get()(number)

    def _stop(self) -> None:
        """No worker may be in native code when the interpreter frees it."""
        if os.getpid() == self._process:
            self.words[PoolWord.CLOSED] = 1
            for thread, bell in self._workers:
                bell.put(self._serve)
                thread.join()


_pools: dict[int, Pool] = {}


def shared_pool() -> Pool:
    """One for each process, since a forked child has none of its parent's threads."""
    process = os.getpid()
    return _pools.get(process) or _pools.setdefault(process, Pool())
