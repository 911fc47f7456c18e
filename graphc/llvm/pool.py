"""The process's worker threads. They are Python threads, which spend their time in native code."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import queue
import threading
import time

from graphc.llvm import jit
from graphc.llvm.buffers import aligned_bytes
from graphc.llvm.runtime import POOL_WORDS, PoolWord, pool_module
from graphc.llvm.threads import get_num_threads, other_cores, usable_cores

_WINDOW_SECONDS = 0.03
_LEAST_SHARE = 0.7
_SHORTEST_REST, _LONGEST_REST = 0.05, 2.0


class _Crowding:
    """Notices when other processes take the cores, where one thread beats several.

    The calling thread then spends much of its time off the CPU, or waiting for a worker that is.
    """

    def __init__(self) -> None:
        self.until = 0.0
        self._rest = _SHORTEST_REST
        self._wall = self._cpu = 0.0
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter(), time.thread_time()

    def stop(self) -> None:
        now = time.perf_counter()
        self._wall += now - self._started[0]
        self._cpu += time.thread_time() - self._started[1]
        if self._wall < _WINDOW_SECONDS:
            return
        if self._cpu < _LEAST_SHARE * self._wall:
            self.until, self._rest = now + self._rest, min(4 * self._rest, _LONGEST_REST)
        else:
            self._rest = _SHORTEST_REST
        self._wall = self._cpu = 0.0


class Pool:
    """Serves one native call at a time. Another runs on its own thread, with the same result."""

    def __init__(self) -> None:
        self._library = jit.load(pool_module(jit.target()), ["dispatch", "serve"])
        self.dispatch = self._library["dispatch"]
        self._words = aligned_bytes(8 * POOL_WORDS).view("int64")
        self.address = self._words.ctypes.data
        self._workers: list[tuple[threading.Thread, queue.SimpleQueue[bool]]] = []
        self._owners: dict[None, object] = {}
        self._placement: tuple[set[int], int] = set(), 0
        self._crowding = _Crowding()
        self._process = os.getpid()
        atexit.register(self._stop)

    def acquire(self, owner: object) -> int:
        """Wake the workers, unless they are taken, and count the threads. `release` must follow."""
        # More threads than cores would only wait for each other.
        threads = min(get_num_threads(), usable_cores())
        if threads == 1 or time.perf_counter() < self._crowding.until:
            return 1
        if self._owners.setdefault(None, owner) is not owner:
            return 1
        self._crowding.start()
        while len(self._workers) < threads - 1:
            bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
            arguments = (len(self._workers) + 1, bell)
            thread = threading.Thread(
                target=self._serve, args=arguments, name="graphc", daemon=True
            )
            thread.start()
            self._workers.append((thread, bell))
        self._keep_workers_away()
        self._words[PoolWord.THREADS], self._words[PoolWord.ACTIVE] = threads, 1
        for _, bell in self._workers[: threads - 1]:
            if bell.empty():
                bell.put(True)
        return threads

    def _keep_workers_away(self) -> None:
        """Linux often wakes a thread on its waker's core, and leaves it there for milliseconds."""
        placement = other_cores(), len(self._workers)
        if placement[0] and placement != self._placement:
            with contextlib.suppress(OSError):  # a sandbox may forbid it, which only costs time
                for thread, _ in self._workers:
                    os.sched_setaffinity(thread.native_id or 0, placement[0])
            self._placement = placement

    def release(self, owner: object) -> None:
        if self._owners.get(None) is owner:
            self._words[PoolWord.ACTIVE] = 0
            self._crowding.stop()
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
