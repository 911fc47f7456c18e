"""The native side of the thread pool, and the floating-point mode that all native code runs in.

A job is cut into tasks, and each thread gets a run of them on a ticket counter of its own, so the
same part of a weight stays in the same core's cache. A thread that is done takes others' tickets;
the caller therefore never waits for a worker that is asleep, only for a task that has begun.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from graphc.llvm.emit.builder import Count, Function, Local, Module, Value
from graphc.llvm.plan.machine import MOST_THREADS, Target
from graphc.llvm.plan.memory import WORDS_APART


class PoolWord(IntEnum):
    TASK = 0
    BLOCK = 1
    UNITS = 2
    TASKS = 3
    THREADS = 4
    ACTIVE = WORDS_APART
    """Whether workers stay even when no job comes."""
    CLOSED = WORDS_APART + 1
    """Whether they leave even while jobs come."""
    DONE = 2 * WORDS_APART
    TICKETS = 3 * WORDS_APART
    """For each thread: its next task in the low half, and the end of its run in the high half."""


POOL_WORDS = PoolWord.TICKETS + MOST_THREADS * WORDS_APART
_TASKS_PER_THREAD = 8
"""Enough that a slow thread holds up the others by an eighth at most."""
_SPINS = 20_000
"""About half a millisecond."""


@contextmanager
def flushing_subnormals(fn: Function) -> Iterator[None]:
    """Results too small to be normal become 0, as most CPUs compute with them very slowly."""
    target = fn.module.target
    if target.is_x86:
        saved, changed = fn.stack("i32", 1), fn.stack("i32", 1)
        fn.call("llvm.x86.sse.stmxcsr", [saved])
        changed.store(saved.load("i32") | 0x8000)
        fn.call("llvm.x86.sse.ldmxcsr", [changed])
        yield
        fn.call("llvm.x86.sse.ldmxcsr", [saved])
    elif target.is_arm:
        saved = fn.call("llvm.aarch64.get.fpcr", [], "i64")
        fn.call("llvm.aarch64.set.fpcr", [saved | 1 << 24])
        yield
        fn.call("llvm.aarch64.set.fpcr", [saved])
    else:
        yield


def _wait(fn: Function, waited: Local) -> None:
    """Spin, then sleep. Yielding instead would hand a busy process a whole time slice."""
    target, count = fn.module.target, waited.get()
    waited.set(count + 1)
    if target.is_x86:
        fn.call("llvm.x86.sse2.pause", [])
    elif target.is_arm:
        fn.call("llvm.aarch64.hint", [fn.constant(1, "i32")])
    sleep, duration = ("Sleep", 1) if "windows" in target.triple else ("usleep", 20)
    fn.module.declarations[sleep] = f"declare void @{sleep}(i32)"
    with fn.when(count > _SPINS):
        fn.call(sleep, [fn.constant(duration, "i32")])


def _word(pool: Value, word: Count) -> Value:
    return pool.at(word, "i64")


def _tickets(pool: Value, thread: Count) -> Value:
    return _word(pool, thread * WORDS_APART + PoolWord.TICKETS)


def _is_valid(ticket: Value) -> Value:
    return (ticket & 0xFFFFFFFF) < (ticket >> 32)


def _work(module: Module) -> str:
    """Runs tasks until none is left. A valid ticket keeps its job from ending."""
    fn = Function(module, ["ptr", "i64"])
    pool, me = fn.parameters
    threads, done = _word(pool, PoolWord.THREADS).load_atomic(), Local(fn.constant(0, "i64"))
    for turn in fn.range(0, threads):
        counter = _tickets(pool, (me + turn) % threads)
        with fn.repeat() as go_on_if:
            go_on_if(_is_valid(counter.load_atomic()))
            ticket = counter.fetch_add(1)
            with fn.when(_is_valid(ticket)):
                units, tasks = (
                    _word(pool, w).load("i64") for w in (PoolWord.UNITS, PoolWord.TASKS)
                )
                task, block = (_word(pool, w).load("ptr") for w in (PoolWord.TASK, PoolWord.BLOCK))
                number = ticket & 0xFFFFFFFF
                fn.call(task, [block, number * units // tasks, (number + 1) * units // tasks])
                done.set(done.get() + 1)
    with fn.when(done.get() > 0):
        _word(pool, PoolWord.DONE).fetch_add(done.get())
    return module.define(fn, "work")


def _dispatch(module: Module, work: str) -> None:
    fn = Function(module, ["ptr", "ptr", "ptr", "i64", "i64", "i64"])
    pool, task, block, units, tasks, threads = fn.parameters
    tasks = tasks.at_most(threads * _TASKS_PER_THREAD)
    tasks = (tasks > threads).select(tasks - tasks % threads, tasks)
    for word, value in enumerate([task, block, units, tasks]):
        _word(pool, word).store(value)
    _word(pool, PoolWord.THREADS).store_atomic(threads)
    _word(pool, PoolWord.DONE).store_atomic(0)
    for thread in fn.range(0, threads):
        first, end = ((tasks * (thread + i) + threads - 1) // threads for i in (0, 1))
        _tickets(pool, thread).store_atomic(first | end << 32)
    fn.call(work, [pool, 0])
    waited = Local(fn.constant(0, "i64"))
    with fn.repeat() as go_on_if:
        go_on_if(_word(pool, PoolWord.DONE).load_atomic() < tasks)
        _wait(fn, waited)
    module.define(fn, "dispatch", export=True)


def _serve(module: Module, work: str) -> None:
    """A worker's loop. It returns to Python, to sleep there, when a spin has met no job.

    Waking is slow, and another call often follows at once. During a call it always stays.
    """
    fn = Function(module, ["ptr", "i64"])
    pool, me = fn.parameters
    waited = Local(fn.constant(0, "i64"))
    with flushing_subnormals(fn), fn.repeat() as go_on_if:
        active, closed = (_word(pool, w).load_atomic() for w in (PoolWord.ACTIVE, PoolWord.CLOSED))
        go_on_if(closed.eq(0) & (active.ne(0) | (waited.get() < _SPINS)))
        with fn.either(_is_valid(_tickets(pool, me).load_atomic())) as otherwise:
            fn.call(work, [pool, me])
            waited.set(0)
            otherwise()
            _wait(fn, waited)
    module.define(fn, "serve", export=True)


def pool_module(target: Target) -> Module:
    module = Module(target)
    work = _work(module)
    _dispatch(module, work)
    _serve(module, work)
    return module
